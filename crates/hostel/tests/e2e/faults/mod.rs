//! The operator behind a fault proxy, killed and frozen, with a real control plane and simulated nodes.

mod frozen;
mod observer;
mod operator;
mod storm;

use std::{cell::RefCell, collections::BTreeSet, fs, path::PathBuf};

use hostel_api::{capi::Machine, infra::LocalMachine};
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::{Filter, Object};
use hostel_testkit::{eventually, proxy::FaultProxy};
use kube::ResourceExt;
use serde_json::{Value, json};

use self::observer::Observer;
use crate::{
    failures,
    harness::{Cluster, Host},
    simulated,
};

const CLUSTER: &str = "demo";
const PLANE: &str = "clusters-demo";
/// The pool whose nodes are replaced.
const ROLLED: &str = "rolled";

/// A management plane without an operator. The test reaches it directly, operators through the proxy.
struct Rig<'a> {
    host: &'a Host,
    management: Cluster,
    proxy: FaultProxy,
    observer: Observer,
}

impl<'a> Rig<'a> {
    async fn start(host: &'a Host, seed: u64) -> Self {
        host.up("--no-operator").await;
        let management = host.management().await;
        management.kubectl("create namespace clusters").await.ok();
        let kubeconfig = fs::read_to_string(&management.kubeconfig).unwrap();
        let observer = Observer::default();
        observer.watch_machines(&management);
        Self {
            host,
            management,
            proxy: FaultProxy::start(&kubeconfig, seed).await,
            observer,
        }
    }

    async fn create_cluster(&self) -> Cluster {
        let cluster = failures::cluster(CLUSTER, &DEFAULT_VERSION.to_string(), json!({}));
        self.management.apply(cluster).await;
        failures::condition(&self.management, CLUSTER, "Available", "True").await;
        let guest = self.host.guest(CLUSTER).await;
        self.observer.watch_nodes(&guest);
        guest
    }

    /// Gives every pool another revision.
    async fn configure(&self, edition: usize) {
        let config = simulated::shared_config(&format!("edition={edition}"));
        self.management.apply(config).await;
    }

    /// Waits until the last edit is carried out and reported, and every Machine has exactly one host.
    async fn settle(&self) {
        for (pool, size) in self.observer.done().await {
            self.management.settled_pool(&pool, size).await;
        }
        self.proxy.drained().await;
        self.nothing("hosts that do not match the Machines", async || {
            let machines = self.names::<Machine>().await;
            let (objects, disks) = (self.names::<LocalMachine>().await, self.disks());
            let all = format!("Machines {machines:?}, LocalMachines {objects:?}, disks {disks:?}");
            Vec::from_iter((machines != objects || machines != disks).then_some(all))
        })
        .await;
    }

    /// Waits until `find` finds nothing, and prints what it does find.
    async fn nothing(&self, what: &str, find: impl AsyncFn() -> Vec<String>) {
        let last = RefCell::new(Vec::new());
        eventually(&format!("no {what}"), || async {
            let found = find().await;
            self.observer.check();
            if last.replace(found.clone()) != found && !found.is_empty() {
                eprintln!("{what}: {found:?}");
            }
            found.is_empty().then_some(())
        })
        .await;
    }

    async fn names<K: Object>(&self) -> Vec<String> {
        let objects = self.management.api.list::<K>(Filter::default()).await;
        objects.unwrap().iter().map(ResourceExt::name_any).collect()
    }

    fn files_in(&self, directory: &str) -> BTreeSet<PathBuf> {
        let entries = fs::read_dir(self.host.home.path().join(directory));
        let entries = entries.into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).collect()
    }

    /// The Machine of each simulated disk, sorted. Half-written ones are left out.
    fn disks(&self) -> Vec<String> {
        let owner = |path: PathBuf| {
            path.extension().filter(|ending| *ending == "json")?;
            let stored: Value = serde_json::from_slice(&fs::read(path).ok()?).unwrap();
            Some(stored["state"]["id"]["name"].as_str()?.to_owned())
        };
        let files = self.files_in("simulated").into_iter();
        let mut disks: Vec<_> = files.filter_map(owner).collect();
        disks.sort();
        disks
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut writes = self.proxy.writes();
            writes.retain(|write| !write.call.path.contains("/leases"));
            eprintln!("--- the last writes through the proxy");
            for write in &writes[writes.len().saturating_sub(80)..] {
                eprintln!("{write}");
            }
        }
    }
}

/// A pool that follows [`Rig::configure`].
fn pool(name: &str, replicas: usize, upgrade_type: &str) -> Value {
    let mut pool = simulated::pool(name, replicas, upgrade_type);
    pool["spec"]["config"] = json!([{"name": "shared"}]);
    pool
}

fn rolled_pool(replicas: usize, surge: usize, unavailable: usize) -> Value {
    let mut pool = pool(ROLLED, replicas, "Replace");
    pool["spec"]["management"]["replace"] = json!({
        "strategy": "RollingUpdate",
        "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable},
    });
    pool
}
