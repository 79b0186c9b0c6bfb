//! `hostel operator` over a fleet that exists before it starts.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use tokio::{
    process::{Child, Command},
    time::sleep,
};

use crate::{
    empty,
    harness::program_under_test,
    latency,
    load::{self, POOLS_A_CLUSTER},
    process::{Usage, usage},
    replay::Recording,
    server::{AT_ONCE, Audit, Server},
};

const SAMPLE: Duration = Duration::from_millis(500);
const IDLE_SAMPLES: u32 = 8;
const ALONE: &str = "nodepool";
/// The other two would start a control plane for each cluster, and ask AWS for machines.
const TOGETHER: &str = "nodepool,ignition,tuning,numa,scaler";
const EDITS: usize = 100;

struct Operator(Child);

impl Operator {
    fn start(server: &Server, controllers: &str) -> Self {
        let mut command = Command::new(program_under_test());
        command
            .args(["operator", "--controllers", controllers])
            .args(["--lease", "default/hostel", "--kubeconfig"])
            .arg(server.file("kubeconfig"))
            .env("HOSTEL_HOME", server.file("home"))
            .env("HOSTEL_LOG_FORMAT", "json")
            .stderr(File::create(server.file("operator.log")).unwrap());
        Self(command.kill_on_drop(true).spawn().unwrap())
    }

    fn usage(&self) -> Usage {
        usage(self.0.id().unwrap())
    }

    async fn stop(mut self) {
        let pid = Pid::from_raw(self.0.id().unwrap().cast_signed());
        kill(pid, Signal::SIGTERM).unwrap();
        assert!(self.0.wait().await.unwrap().success());
    }

    /// Returns after 4 s with no request and next to no CPU time.
    async fn idle(&mut self, server: &mut Server) -> Audit {
        let (mut audit, mut quiet) = (Audit::default(), 0);
        let mut before = (0, 0.0);
        while quiet < IDLE_SAMPLES {
            sleep(SAMPLE).await;
            let log = || std::fs::read_to_string(server.file("operator.log")).unwrap();
            assert!(self.0.try_wait().unwrap().is_none(), "{}", log());
            server.read_audit(&mut audit);
            let now = (audit.all_writes() + audit.reads, self.usage().cpu_seconds);
            let busy = now.0 != before.0 || now.1 - before.1 > 0.025;
            quiet = if busy { 0 } else { quiet + 1 };
            before = now;
        }
        audit
    }
}

fn clusters(default: usize) -> usize {
    std::env::var("HOSTEL_BENCH_CLUSTERS").map_or(default, |count| count.parse().unwrap())
}

fn memory(used: Usage, pools: usize) -> String {
    format!(
        "peak {:.1} MiB, {:.1} KiB a pool; now {:.1} MiB, of which {:.1} anonymous",
        used.peak_mib,
        used.peak_mib * 1024.0 / pools as f64,
        used.resident_mib,
        used.anonymous_mib
    )
}

/// Also returns the seconds to the last MachineDeployment, and what the server saw.
async fn from_cold(server: &mut Server, controllers: &str, pools: usize) -> (Operator, f64, Audit) {
    let cpu = |server: &Server| {
        ["kube-apiserver", "etcd"].map(|name| usage(server.api.pid(name)).cpu_seconds)
    };
    let (before, began) = (cpu(server), Timestamp::now());
    let mut operator = Operator::start(server, controllers);
    let audit = operator.idle(server).await;
    assert_eq!(audit.deployments, pools);
    let (after, used) = (cpu(server), operator.usage());
    let (api_server, etcd) = (after[0] - before[0], after[1] - before[1]);
    let seconds = began.duration_until(audit.last_deployment).as_secs_f64();
    println!("{pools} pools from cold: {seconds:.1} s to the last MachineDeployment");
    println!(
        "  CPU: {:.2} s, {:.2} ms a pool, {:.3} of the API server's {api_server:.1} s; etcd {etcd:.1} s",
        used.cpu_seconds,
        used.cpu_seconds * 1000.0 / pools as f64,
        used.cpu_seconds / api_server
    );
    println!("  memory: {}", memory(used, pools));
    println!(
        "  {:.2} writes a pool, {} failed, {} Events, {} reads: {:?}",
        audit.all_writes() as f64 / pools as f64,
        audit.failed,
        audit.events,
        audit.reads,
        audit.writes
    );
    (operator, seconds, audit)
}

async fn restart(
    operator: Operator,
    server: &mut Server,
    controllers: &str,
    pools: usize,
) -> Operator {
    operator.stop().await;
    let operator = Operator::start(server, controllers);
    sleep(Duration::from_secs(60)).await;
    let (mut audit, used) = (Audit::default(), operator.usage());
    server.read_audit(&mut audit);
    println!(
        "restart and the next minute: {} writes, {:.2} CPU s",
        audit.all_writes() + audit.events,
        used.cpu_seconds
    );
    println!("  memory: {}", memory(used, pools));
    operator
}

pub async fn thousand() {
    let count = clusters(100);
    let pools = count * POOLS_A_CLUSTER;
    let mut server = Server::with_clusters(count).await;
    let (operator, seconds, audit) = from_cold(&mut server, ALONE, pools).await;
    let recording = Recording::of(&server.admin).await;
    let mut operator = restart(operator, &mut server, ALONE, pools).await;

    latency::quiet(&server, count).await;
    latency::prepare_flood(&server).await;
    operator.idle(&mut server).await;
    latency::flooded(&mut server, count).await;
    operator.stop().await;
    drop(server);

    let (bare, sent) = (recording.replay(&mut Server::with_clusters(count).await)).await;
    assert_eq!(sent.writes, audit.writes, "the writes are not the same");
    println!(
        "a bare client with the same writes: {bare:.1} s; the operator took {:.2} times that",
        seconds / bare
    );
}

pub async fn ten_thousand() {
    let count = clusters(1000);
    let pools = count * POOLS_A_CLUSTER;
    let mut server = Server::with_clusters(count).await;
    let (operator, ..) = from_cold(&mut server, ALONE, pools).await;
    let operator = restart(operator, &mut server, ALONE, pools).await;
    let [api_server, etcd] =
        ["kube-apiserver", "etcd"].map(|it| usage(server.api.pid(it)).peak_mib);
    println!("peaks of the API server and etcd: {api_server:.0} and {etcd:.0} MiB");
    operator.stop().await;
}

/// Makes each cluster one that the controllers connect to, and render payloads for.
async fn publish_clusters(server: &Server, count: usize) {
    let (admin, kubeconfig) = (&server.admin, empty::start().await);
    let publish = async |name: String| {
        let (secret, plane) = (
            format!("{name}-admin"),
            format!("{}-{name}", load::NAMESPACE),
        );
        let secret = load::object("v1", "Secret", load::NAMESPACE, &secret, json!({}));
        let entry = json!({"stringData": {"kubeconfig": kubeconfig}});
        admin.patch(&secret, "", &entry).await;
        let authority = json!({"data": {"ca.crt": server.api.ca_pem()}});
        let map = hostel_api::keys::CLUSTER_CA_CONFIG_MAP;
        (admin.create(&load::object("v1", "ConfigMap", &plane, map, authority))).await;
        let endpoint = json!({"host": "api.fleet.invalid", "port": 6443});
        let status = json!({"status": {"controlPlaneEndpoint": endpoint}});
        admin.patch(&load::cluster(&name), "/status", &status).await;
    };
    let names = stream::iter((0..count).map(load::cluster_name));
    names.for_each_concurrent(AT_ONCE, publish).await;
}

/// Work that grows faster than the fleet shows as a difference between the two sizes.
pub async fn together() {
    let largest = clusters(1000);
    for count in [largest / 10, largest] {
        let pools = count * POOLS_A_CLUSTER;
        let mut server = Server::with_clusters(count).await;
        publish_clusters(&server, count).await;
        let (operator, ..) = from_cold(&mut server, TOGETHER, pools).await;
        let mut operator = restart(operator, &mut server, TOGETHER, pools).await;

        let (began, before) = (Instant::now(), operator.usage().cpu_seconds);
        for edit in 0..EDITS {
            let pool = load::pool(&load::cluster_name(edit % count), 0);
            let patch = json!({"spec": {"replicas": 3 + edit}});
            server.admin.patch(&pool, "", &patch).await;
            sleep(SAMPLE / 10).await;
        }
        operator.idle(&mut server).await;
        let (length, after) = (began.elapsed(), operator.usage().cpu_seconds);
        sleep(length).await;
        let at_rest = operator.usage().cpu_seconds - after;
        println!(
            "an edit of one pool's replicas: {:.1} ms of CPU; at rest: {:.1} ms a second",
            (after - before - at_rest) * 1000.0 / EDITS as f64,
            at_rest * 1000.0 / length.as_secs_f64()
        );
        operator.stop().await;
    }
}
