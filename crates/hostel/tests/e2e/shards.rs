//! Two operators that split one home's clusters by label.

use std::{path::PathBuf, process::Stdio};

use hostel_api::{capi::Machine, conditions, hosted_cluster::HostedCluster, node_pool::NodePool};
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::process::Child;

use crate::harness::{Cluster, Host};

const SHARD: &str = "--no-ignition-server --handover-seconds 2 --cluster-selector";

struct Operator {
    _process: Child,
    log: PathBuf,
}

impl Operator {
    async fn start(host: &Host, name: &str, flags: &str) -> Self {
        let log = host.scratch().join(format!("{name}.log"));
        let mut command = host.command(&format!("operator --metrics-address 127.0.0.1:0 {flags}"));
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        command.stdout(Stdio::null()).kill_on_drop(true);
        command.stderr(std::fs::File::create(&log).unwrap());
        let operator = Self {
            _process: command.spawn().unwrap(),
            log,
        };
        operator.says("the operator is running").await;
        operator
    }

    /// Waits for `words` in the log, and returns the rest of their line.
    async fn says(&self, words: &str) -> String {
        eventually(&format!("the message {words:?}"), || async {
            let log = std::fs::read_to_string(&self.log).unwrap();
            assert!(!log.contains("\nerror: "), "{log}");
            Some(log.split_once(words)?.1.split_once('\n')?.0.to_owned())
        })
        .await
    }

    /// The sorted lines of its metrics that start with `prefix`.
    async fn metrics(&self, prefix: &str) -> Vec<String> {
        let url = self.says("metrics are at ").await;
        let config = kube::Config::new(url.trim_end_matches("/metrics").parse().unwrap());
        let server = Connection::from_config(config).unwrap();
        let request = hyper::Request::get("/metrics").body(Vec::new()).unwrap();
        let page = server.client().request_text(request).await.unwrap();
        let lines = page.lines().filter(|line| line.starts_with(prefix));
        let mut lines: Vec<_> = lines.map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// How often it has written each kind, to any API server.
    async fn writes(&self) -> Vec<String> {
        let mut requests = self.metrics("hostel_api_requests_total").await;
        requests.retain(|line| !line.contains("\"get\"") && !line.contains("\"list\""));
        requests
    }

    async fn serves(&self, cluster: &str) -> bool {
        let series = format!(r#"hostel_cluster_served{{namespace="clusters",name="{cluster}"}}"#);
        self.metrics(&series).await.concat() == format!("{series} 1")
    }

    async fn reports_pools_or_certificates(&self) -> [bool; 2] {
        [
            self.metrics("hypershift_nodepools_size").await,
            self.metrics("hostel_certificate_expiry").await,
        ]
        .map(|lines| !lines.is_empty())
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(&self.log).unwrap_or_default();
            eprintln!("--- {}\n{log}", self.log.display());
        }
    }
}

fn object(kind: &str, name: &str, tier: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "labels": {"tier": tier}});
    json!({"apiVersion": "hypershift.openshift.io/v1beta1", "kind": kind, "metadata": metadata, "spec": spec})
}

fn cluster(name: &str, tier: &str, release: &str) -> Value {
    let spec = json!({"release": {"image": release}, "platform": {"type": "Local"}});
    object("HostedCluster", name, tier, spec)
}

/// Its own label is the other shard's, and means nothing.
fn pool() -> Value {
    let spec = json!({
        "clusterName": "demo", "release": {"image": DEFAULT_VERSION}, "replicas": 2,
        "management": {"upgradeType": "Replace"}, "platform": {"type": "Local", "local": {"simulated": true}},
    });
    object("NodePool", "demo", "b", spec)
}

async fn hosted(management: &Cluster, name: &str) -> HostedCluster {
    let found = management.api.get("clusters", name).await;
    found.unwrap().unwrap()
}

async fn scale(management: &Cluster, guest: &Cluster, replicas: usize) {
    let scale = format!("scale nodepool demo --replicas {replicas}");
    management.kubectl(&scale).await.ok();
    guest.ready_nodes(replicas).await;
    eventually("the Machines to follow", || async {
        (management.machines("demo").await.len() == replicas).then_some(())
    })
    .await;
}

async fn node_uids(guest: &Cluster) -> Vec<String> {
    let nodes = guest.api.list::<Node>(Filter::default()).await.unwrap();
    nodes.iter().filter_map(ResourceExt::uid).collect()
}

fn simulated_disks(host: &Host) -> usize {
    let files = std::fs::read_dir(host.home.path().join("simulated")).unwrap();
    let is_disk = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "json");
    files
        .map(|file| file.unwrap().path())
        .filter(is_disk)
        .count()
}

#[test]
fn shards_keep_apart_hand_over_and_finish_what_is_nobodys() {
    Host::with(async |host| {
        host.up("--no-operator").await;
        let management = host.management().await;
        management.kubectl("create namespace clusters").await.ok();
        // On its own, so that every write of the other two is a shard's.
        let only_ignition = "--controllers ignition --cluster-selector tier=none";
        let _ignition = Operator::start(host, "ignition", only_ignition).await;
        let a = Operator::start(host, "a", &format!("{SHARD} tier=a")).await;
        rivals_are_refused(host).await;

        let release = DEFAULT_VERSION.to_string();
        management.apply(cluster("demo", "a", &release)).await;
        management.apply(cluster("stray", "c", "0.0.1")).await;
        management.apply(pool()).await;
        eventually("the cluster to be Available", || async {
            let status = hosted(&management, "demo").await.status?;
            conditions::is_true(&status.conditions, "Available").then_some(())
        })
        .await;
        let guest = host.guest("demo").await;
        guest.ready_nodes(2).await;

        // It sweeps as it starts, and again when a Machine goes.
        let b = Operator::start(host, "b", &format!("{SHARD} tier=b")).await;
        scale(&management, &guest, 1).await;
        eventually("a second sweep", || async {
            let sweeps = r#"hostel_reconciles_total{controller="host-sweep",result="success"} "#;
            let count = b.metrics(sweeps).await.concat().replace(sweeps, "");
            (count.parse::<u32>().ok()? > 2 + u32::from(cfg!(feature = "aws"))).then_some(())
        })
        .await;
        assert_eq!(b.writes().await, [""; 0]);
        assert_eq!(simulated_disks(host), 1);
        assert!(a.serves("demo").await && !b.serves("demo").await);
        assert_eq!(a.reports_pools_or_certificates().await, [true; 2]);
        assert_eq!(b.reports_pools_or_certificates().await, [false; 2]);

        relabelling_hands_over(host, &management, &guest, [&a, &b]).await;
        a_stray_cluster_waits_for_its_label(&management, [&a, &b]).await;
        what_has_lost_its_cluster_is_finalised(host, &management).await;
    });
}

async fn rivals_are_refused(host: &Host) {
    for (flags, words) in [
        ("", "another operator runs control-plane"),
        (&format!("{SHARD} tier==a"), "another --cluster-selector"),
        ("--cluster-selector tier=b", "--no-ignition-server"),
    ] {
        let ran = host.hostel(&format!("operator {flags}")).await;
        ran.failed_with(words);
    }
    let bad = host.hostel("operator --cluster-selector tier>1").await;
    assert!(
        bad.code == Some(2) && bad.stderr.contains("KEY=VALUE"),
        "{bad:?}"
    );
}

async fn relabelling_hands_over(
    host: &Host,
    management: &Cluster,
    guest: &Cluster,
    [a, b]: [&Operator; 2],
) {
    let api_server = || host.pid("kube-apiserver.clusters-demo");
    let (nodes, process) = (node_uids(guest).await, api_server().await.unwrap());
    let relabel = "label hostedcluster demo tier=b --overwrite";
    management.kubectl(relabel).await.ok();
    b.says("HostedCluster clusters/demo is taken over").await;
    let before = a.writes().await;
    assert!(!before.is_empty());

    // Only the node's own kubelet, now in the other process, runs a pod.
    let node = guest.ready_nodes(1).await.remove(0);
    let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec});
    guest.apply(pod).await;
    let running = "wait pod p --for jsonpath={.status.phase}=Running --timeout 5m";
    guest.kubectl(running).await.ok();
    scale(management, guest, 2).await;

    assert!(node_uids(guest).await.contains(&nodes[0]));
    assert_eq!(api_server().await, Some(process));
    assert_eq!(a.writes().await, before);
    assert!(b.serves("demo").await && !a.serves("demo").await);
    assert_eq!(a.reports_pools_or_certificates().await, [false; 2]);
}

async fn a_stray_cluster_waits_for_its_label(management: &Cluster, [a, b]: [&Operator; 2]) {
    let stray = hosted(management, "stray").await;
    assert!(stray.status.is_none() && stray.finalizers().is_empty());
    assert!(!a.serves("stray").await && !b.serves("stray").await);
    let relabel = "label hostedcluster stray tier=a --overwrite";
    management.kubectl(relabel).await.ok();
    eventually("the release to be judged", || async {
        let status = hosted(management, "stray").await.status?;
        conditions::find(&status.conditions, "ValidReleaseImage").map(drop)
    })
    .await;
}

async fn what_has_lost_its_cluster_is_finalised(host: &Host, management: &Cluster) {
    // Out of every shard first, or its finalizer would be put back.
    let abandon = json!({"metadata": {"labels": {"tier": null}, "finalizers": null}});
    let (api, demo) = (&management.api, hosted(management, "demo").await);
    api.delete(&api.patch(&demo, abandon).await.unwrap())
        .await
        .unwrap();
    assert_eq!(management.machines("demo").await.len(), 2);

    management
        .kubectl("delete nodepool demo --wait=false")
        .await
        .ok();
    eventually("the pool to go", || async {
        let pool = api.get::<NodePool>("clusters", "demo").await.ok()?;
        let machines = api.list::<Machine>(Filter::default()).await.ok()?;
        (pool.is_none() && machines.is_empty()).then_some(())
    })
    .await;
    assert_eq!(simulated_disks(host), 0);
}
