//! Simulated nodes, and what they let us test cheaply: labels and taints, `plan`, long names.

mod pools;
mod workloads;

use std::os::unix::fs::chown;

use hostel_api::keys;
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::ResourceExt;
use nix::unistd::Uid;
use serde_json::{Value, json};
use tokio::process::Command;

pub use self::pools::shared_config;
use crate::harness::{Host, Site, run};

const NOBODY: u32 = 65534;

impl Site<'_> {
    /// Waits until the pool has exactly `count` Nodes, all Ready and `wanted`.
    async fn nodes(&self, pool: &str, count: usize, wanted: impl Fn(&Node) -> bool) -> Vec<Node> {
        eventually(&format!("{count} such nodes in pool {pool}"), || async {
            let nodes = self
                .guest
                .api
                .list::<Node>(Filter::labels(format!("{}={pool}", keys::NODE_POOL)))
                .await
                .ok()?;
            (nodes.len() == count && nodes.iter().all(|node| is_ready(node) && wanted(node)))
                .then_some(nodes)
        })
        .await
    }

    /// Waits until every node has renewed its Lease `times` times, which it does every 10 s.
    async fn heartbeats(&self, times: usize) {
        let leases = || async {
            self.guest
                .api
                .list::<Lease>(Filter::namespace("kube-node-lease"))
                .await
                .unwrap()
        };
        for _ in 0..times {
            let before = leases().await;
            let renewed = || async {
                leases()
                    .await
                    .iter()
                    .all(|lease| !before.contains(lease))
                    .then_some(())
            };
            eventually("every Lease to be renewed", renewed).await;
        }
    }
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn uids(nodes: &[Node]) -> Vec<String> {
    nodes.iter().filter_map(ResourceExt::uid).collect()
}

pub fn pool(name: &str, replicas: usize, upgrade_type: &str) -> Value {
    json!({
        "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool",
        "metadata": {"namespace": "clusters", "name": name},
        "spec": {
            "clusterName": "demo", "release": {"image": "1.34.3"}, "replicas": replicas,
            "management": {"upgradeType": upgrade_type},
            "platform": {"type": "Local", "local": {"simulated": true}},
        },
    })
}

/// Where the tests run as root, makes commands run as nobody, with downloads that nobody can reach.
async fn without_root(host: &Host) -> impl Fn(&str) -> Command {
    let cache = Uid::effective()
        .is_root()
        .then(|| host.scratch().join("cache"));
    if let Some(cache) = &cache {
        chown(host.scratch(), Some(NOBODY), Some(NOBODY)).unwrap();
        let copy = async |flags| {
            run(
                Command::new("cp")
                    .arg(flags)
                    .arg(host.toolchain.cache())
                    .arg(cache),
                "",
            )
            .await
        };
        // Hard links work only within one file system.
        if copy("-alT").await.code != Some(0) {
            copy("-aT").await.ok();
        }
    }
    move |arguments| {
        let mut command = host.command(arguments);
        if let Some(cache) = &cache {
            command.uid(NOBODY).gid(NOBODY).env("HOSTEL_CACHE", cache);
        }
        command
    }
}

#[test]
fn without_root_up_gives_simulated_nodes_that_run_jobs_and_resume() {
    Host::with(async |host| {
        let command = without_root(host).await;
        let up = run(&mut command("up --isolated -o json"), "").await;
        assert!(
            up.stderr.contains("simulated nodes") && up.stderr.contains("sudo"),
            "{up:#?}"
        );
        assert_eq!(up.json()["cluster"]["simulated"], true);
        let site = Site::of(host).await;
        let nodes = site
            .nodes("demo", 2, |node| {
                node.labels().contains_key(keys::SIMULATED)
            })
            .await;
        workloads::jobs_use_the_instance_types_gpus_and_end(&site).await;

        run(&mut command("down"), "").await.ok();
        run(&mut command("up --isolated"), "").await.ok();
        let site = Site::of(host).await;
        site.heartbeats(1).await;
        assert_eq!(uids(&site.nodes("demo", 2, |_| true).await), uids(&nodes));
        workloads::a_node_that_was_marked_as_lost_recovers(&site, &nodes[0]).await;
        run(&mut command("down --purge"), "").await.ok();
    });
}

#[test]
fn pools_do_what_was_asked_and_planned_and_then_nothing() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let site = Site::of(host).await;
        pools::marks_are_there_at_registration_and_follow_edits(&site).await;
        pools::what_plan_predicts_happens(&site).await;
        pools::the_longest_name_settles_and_goes(&site).await;
    });
}
