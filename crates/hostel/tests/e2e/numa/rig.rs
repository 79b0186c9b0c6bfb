//! One real node with an exporter, for tests and for the benchmark.

use std::{fs, sync::Arc};

use hostel_api::numa::{NodeResourceTopology, NumaOperator, OPERATOR_NAME};
use hostel_packages::BUSYBOX_IMAGE;
use hostel_reconcile::Cache;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::harness::{Cluster, Host};

pub const POOL: &str = include_str!("../../../../../examples/numa/pool.yaml");

pub struct Rig<'a> {
    host: &'a Host,
    pub guest: Cluster,
    pub node: String,
    reports: Cache<NodeResourceTopology>,
}

impl<'a> Rig<'a> {
    /// `manifests` make pool `fast` with one node.
    pub async fn start(host: &'a Host, manifests: &str) -> Self {
        host.up("--nodes 0").await;
        host.management().await.apply(manifests).await;
        let guest = host.guest("demo").await;
        let node = guest.ready_nodes(1).await.remove(0);
        Self {
            host,
            reports: guest.api.cache(),
            guest,
            node,
        }
    }

    /// Returns once exporters with this `config` are ready.
    pub async fn export(&self, config: Value) {
        self.guest
            .apply(json!({
                "apiVersion": "nodetopology.openshift.io/v1", "kind": "NUMAResourcesOperator", "metadata": {"name": OPERATOR_NAME},
                "spec": {"nodeGroups": [{"poolName": "fast", "config": config}]},
            }))
            .await;
        self.available().await;
    }

    pub async fn available(&self) {
        eventually("the exporter to be ready", || async {
            let operator = self
                .guest
                .api
                .get::<NumaOperator>("", OPERATOR_NAME)
                .await
                .ok()??;
            let available = operator.status?.conditions.into_iter().next()?;
            let is_current = available.observed_generation == operator.metadata.generation;
            // With a message, it is available because the DaemonSet has no node yet.
            (is_current && available.status == "True" && available.message.is_empty()).then_some(())
        })
        .await;
    }

    pub fn report(&self) -> Option<Arc<NodeResourceTopology>> {
        self.reports.get("", &self.node)
    }

    /// What is available of a resource in each zone that has it.
    pub fn free(&self, resource: &str) -> Vec<u64> {
        let report = self.report().unwrap_or_default();
        let resources = report.spec.zones.iter().flat_map(|zone| &zone.resources);
        let amount = |amount| json!(amount).as_str().unwrap().parse().unwrap();
        resources
            .filter(|it| it.name == resource)
            .map(|it| amount(&it.available))
            .collect()
    }

    /// Returns the moment that the report says so.
    pub async fn await_free_cpus(&self, cpus: u64) {
        let mut changes = self.reports.changes();
        let reported = async {
            while self.free("cpu").iter().sum::<u64>() != cpus {
                changes.next().await;
            }
        };
        let outcome = tokio::time::timeout(std::time::Duration::from_secs(120), reported).await;
        assert!(
            outcome.is_ok(),
            "{cpus} CPUs never were free: {}",
            json!(self.report())
        );
    }

    /// A Guaranteed pod with one CPU and 64 MiB.
    pub async fn pin(&self, name: &str, script: &str) -> Pod {
        let container = json!({
            "name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script],
            "resources": {"limits": {"cpu": "1", "memory": "64Mi"}},
        });
        let spec = json!({"nodeName": self.node, "restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]});
        let pod = json!({"metadata": {"namespace": "default", "name": name}, "spec": spec});
        self.guest
            .api
            .create(&serde_json::from_value(pod).unwrap())
            .await
            .unwrap()
    }

    /// The process of the node whose command line has `words`.
    pub async fn process(&self, words: &str) -> u32 {
        let sandbox = self
            .host
            .pid(&format!("node.clusters-demo.{}", self.node))
            .await;
        let read = |pid: u32, file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
        let parent = |pid: &u32| {
            let status = read(*pid, "status")?;
            status
                .split_once("PPid:")?
                .1
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        };
        let all = fs::read_dir("/proc").unwrap().flatten();
        all.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|pid| {
                read(*pid, "cmdline").is_some_and(|line| line.replace('\0', " ").contains(words))
            })
            .find(|pid| std::iter::successors(Some(*pid), parent).any(|it| Some(it) == sandbox))
            .unwrap_or_else(|| panic!("the node runs nothing with {words:?}"))
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for arguments in [
                "get numaresop -o jsonpath={..conditions}",
                "get events --all-namespaces",
                "-n hostel-system logs -l name=resource-topology --tail 30",
            ] {
                let output = self.guest.command(arguments).as_std_mut().output().unwrap();
                eprintln!(
                    "--- {arguments}\n{}",
                    String::from_utf8_lossy(&output.stdout)
                );
            }
        }
    }
}
