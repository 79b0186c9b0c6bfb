//! All controllers, with real control planes and simulated nodes.
//!
//! HOSTEL_BENCH_PLANES and HOSTEL_BENCH_NODES change the sizes. Simulated nodes are tasks of the
//! operator, so a node's share includes the node itself, with its kubelet's and its agent's watches.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use hostel_api::{
    capi::{Machine, condition},
    conditions,
    hosted_cluster::HostedCluster,
    node_pool::NodePool,
};
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::{Cache, Connection, Object};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    harness::Host,
    process::{Usage, usage},
};

const NAMESPACE: &str = "clusters";
/// More API servers than this, starting on two cores, run into their own time limits.
const STARTING_AT_ONCE: usize = 4;
const SURGE: usize = 5;
/// For the watches of hosted clusters to open, and idle connections and threads to close.
const SETTLING: Duration = Duration::from_secs(15);
const LONGEST_STEP: Duration = Duration::from_secs(1800);

fn size(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

pub fn run() {
    let planes = size("HOSTEL_BENCH_PLANES", 20);
    let each = size("HOSTEL_BENCH_NODES", 500) / planes.max(1);
    assert!(
        planes > 1 && each > 1,
        "two planes of two nodes are the least"
    );
    let nodes = planes * each;
    Host::with(async |host| {
        let fleet = Fleet::start(host).await;
        let names: Vec<_> = (0..planes).map(|index| format!("c{index}")).collect();

        fleet.add_clusters(&names[..1]).await;
        let one = fleet.settled("1 cluster, no nodes").await;
        let step = format!("{} more clusters, Available", planes - 1);
        fleet.timed(&step, fleet.add_clusters(&names[1..])).await;
        let empty = fleet.settled(&format!("{planes} clusters, no nodes")).await;

        for name in &names {
            fleet.api.create(&pool(name)).await.unwrap();
        }
        fleet.ready(planes, &HashSet::new()).await;
        let few = fleet
            .settled(&format!("{planes} clusters, 1 node each"))
            .await;

        let grow = fleet.edit_pools(json!({"replicas": each}), nodes, HashSet::new());
        fleet.timed(&format!("{nodes} nodes, Ready"), grow).await;
        let full = fleet
            .settled(&format!("{planes} clusters, {nodes} nodes"))
            .await;

        let old = fleet
            .machines
            .all()
            .iter()
            .filter_map(|it| it.uid())
            .collect();
        let larger = json!({"platform": {"local": {"instanceType": "m5.4xlarge"}}});
        let step = format!("every node replaced, {SURGE} of a pool at a time");
        fleet
            .timed(&step, fleet.edit_pools(larger, nodes, old))
            .await;
        fleet.settled("after the roll").await;
        assert_eq!(host.pid("operator").await, Some(fleet.operator));

        let between = |less: Usage, more: Usage| more.anonymous_mib - less.anonymous_mib;
        let share = between(few, full) / (nodes - planes) as f64;
        let further = (planes - 1) as f64;
        println!("a node's share: {share:.2} MiB");
        println!(
            "a cluster without nodes: {:.2} MiB",
            between(one, empty) / further
        );
        println!(
            "a cluster beyond its nodes' share: {:.2} MiB",
            (between(one, full) - share * nodes as f64) / further
        );
    });
}

/// Work that grows faster than a pool shows as a difference between the two sizes.
pub fn shrink() {
    let largest = size("HOSTEL_BENCH_NODES", 500);
    Host::with(async |host| {
        let fleet = Fleet::start(host).await;
        fleet.add_clusters(&["c".to_owned()]).await;
        fleet.api.create(&pool("c")).await.unwrap();
        for nodes in [largest / 10, largest] {
            for (step, size) in [
                (format!("to {nodes} nodes"), nodes),
                (format!("from {nodes} to 0"), 0),
            ] {
                let resize = fleet.edit_pools(json!({"replicas": size}), size, HashSet::new());
                fleet.timed(&step, resize).await;
            }
        }
    });
}

struct Fleet {
    api: Connection,
    clusters: Cache<HostedCluster>,
    machines: Cache<Machine>,
    operator: u32,
}

impl Fleet {
    async fn start(host: &Host) -> Self {
        host.up("--empty").await;
        let management = host.management().await;
        management.kubectl("create namespace clusters").await.ok();
        Self {
            clusters: management.api.cache(),
            machines: management.api.cache(),
            api: management.api,
            operator: host.pid("operator").await.unwrap(),
        }
    }

    async fn add_clusters(&self, names: &[String]) {
        for name in names {
            let spec =
                json!({"release": {"image": DEFAULT_VERSION}, "platform": {"type": "Local"}});
            let cluster: HostedCluster = object(name, spec);
            self.api.create(&cluster).await.unwrap();
            until(&self.clusters, || self.starting() < STARTING_AT_ONCE).await;
        }
        until(&self.clusters, || self.starting() == 0).await;
    }

    fn starting(&self) -> usize {
        let clusters = self.clusters.all();
        let available = clusters.iter().filter_map(|it| it.status.as_ref());
        let available = available.filter(|it| conditions::is_true(&it.conditions, "Available"));
        clusters.len() - available.count()
    }

    /// Patches every pool's spec, and waits as [`Self::ready`] does.
    async fn edit_pools(&self, spec: Value, count: usize, old: HashSet<String>) {
        for cluster in self.clusters.all() {
            let pool = pool(&cluster.name_any());
            self.api.patch(&pool, json!({"spec": spec})).await.unwrap();
        }
        self.ready(count, &old).await;
    }

    /// Waits until there are exactly `count` Machines, all Ready, and none with a UID in `old`.
    async fn ready(&self, count: usize, old: &HashSet<String>) {
        let is_done = |machine: &Machine| {
            machine.is(condition::READY) && machine.uid().is_some_and(|uid| !old.contains(&uid))
        };
        until(&self.machines, || {
            let machines = self.machines.all();
            machines.len() == count && machines.iter().all(|machine| is_done(machine))
        })
        .await;
    }

    async fn timed(&self, what: &str, step: impl Future<Output = ()>) {
        let (began, before) = (Instant::now(), usage(self.operator));
        step.await;
        println!(
            "{what}: {:.1} s, with {:.2} CPU seconds of the operator",
            began.elapsed().as_secs_f64(),
            usage(self.operator).cpu_seconds - before.cpu_seconds
        );
    }

    async fn settled(&self, what: &str) -> Usage {
        tokio::time::sleep(SETTLING).await;
        let now = usage(self.operator);
        println!(
            "{what}: {:.1} MiB anonymous, {:.1} MiB resident, peak {:.1} MiB",
            now.anonymous_mib, now.resident_mib, now.peak_mib
        );
        now
    }
}

pub async fn until<K: Object>(cache: &Cache<K>, done: impl Fn() -> bool) {
    let mut changes = cache.changes();
    let wait = async {
        cache.ready().await;
        while !done() {
            changes.next().await;
        }
    };
    let finished = tokio::time::timeout(LONGEST_STEP, wait).await;
    finished.expect("the step does not finish");
}

fn object<K: Object>(name: &str, spec: Value) -> K {
    let metadata = json!({"namespace": NAMESPACE, "name": name});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn pool(cluster: &str) -> NodePool {
    let rolling = json!({"maxSurge": SURGE, "maxUnavailable": 0});
    let spec = json!({
        "clusterName": cluster, "release": {"image": DEFAULT_VERSION}, "replicas": 1,
        "management": {"upgradeType": "Replace", "replace": {"strategy": "RollingUpdate", "rollingUpdate": rolling}},
        "platform": {"type": "Local", "local": {"simulated": true}},
    });
    object(cluster, spec)
}
