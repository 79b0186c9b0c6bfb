//! What tests of rollouts share: a Deployment with a disruption budget, watched throughout.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use hostel_packages::{BUSYBOX_IMAGE, DEFAULT_VERSION};
use hostel_reconcile::{Cache, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};

use crate::harness::{Cluster, run};

/// One of two nodes has at least two of these, so a drain that ignored the budget would show.
const PODS: usize = 4;
const MIN_AVAILABLE: usize = 3;

pub struct Workload {
    pods: Cache<Pod>,
    fewest: Arc<AtomicUsize>,
}

impl Workload {
    pub async fn start(guest: &Cluster) -> Self {
        let labels = json!({"app": "steady"});
        let container = json!({"name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", "exec sleep 3600"]});
        guest.apply(json!({
            "apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"name": "steady"},
            "spec": {
                "replicas": PODS,
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}},
            },
        }))
        .await;
        // By default the budget would keep a dead node's pods until their tolerations run out.
        guest.apply(json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
            "metadata": {"name": "steady"},
            "spec": {"minAvailable": MIN_AVAILABLE, "selector": {"matchLabels": labels}, "unhealthyPodEvictionPolicy": "AlwaysAllow"},
        }))
        .await;
        let pods = guest.api.cache_where(Filter::labels("app=steady"));
        let workload = Self {
            pods,
            fewest: Arc::new(PODS.into()),
        };
        workload.all_serving().await;
        let (fewest, pods) = (Arc::clone(&workload.fewest), workload.pods.clone());
        workload
            .pods
            .on_change(move |_, _| _ = fewest.fetch_min(serving(&pods), Ordering::SeqCst));
        workload
    }

    pub async fn all_serving(&self) {
        eventually("every pod to serve", || async {
            (serving(&self.pods) == PODS).then_some(())
        })
        .await;
    }

    /// Asserts that pods were disrupted, and never more than the budget allows.
    pub async fn kept_its_budget(&self) {
        self.all_serving().await;
        assert_eq!(self.fewest.load(Ordering::SeqCst), MIN_AVAILABLE);
    }
}

fn serving(pods: &Cache<Pod>) -> usize {
    let is_serving = |pod: &&Arc<Pod>| {
        let mut conditions = pod
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        pod.metadata.deletion_timestamp.is_none()
            && conditions.any(|found| found.type_ == "Ready" && found.status == "True")
    };
    pods.all().iter().filter(is_serving).count()
}

/// A merge patch of an object such as `nodepool demo`.
pub async fn patch(management: &Cluster, object: &str, patch: Value) {
    run(
        management
            .command(&format!("patch {object} --type merge -p"))
            .arg(patch.to_string()),
        "",
    )
    .await
    .ok();
}

/// Upgrades the control plane of `demo` to the default version, and then asks the same of `pool`.
pub async fn upgrade(management: &Cluster, guest: &Cluster, pool: &str) {
    let release = json!({"spec": {"release": {"image": DEFAULT_VERSION.to_string()}}});
    patch(management, "hostedcluster demo", release.clone()).await;
    eventually("the control plane to be upgraded", || async {
        let version = guest.kubectl("get --raw /version").await.stdout;
        version
            .contains(&format!("v{DEFAULT_VERSION}"))
            .then_some(())
    })
    .await;
    patch(management, &format!("nodepool {pool}"), release).await;
}

/// Without repeats, in the order of the Nodes' names.
pub async fn kubelet_versions(guest: &Cluster) -> Vec<String> {
    let nodes = guest.api.list::<Node>(Filter::default()).await.unwrap();
    let mut versions: Vec<_> = nodes
        .into_iter()
        .map(|node| node.status.unwrap().node_info.unwrap().kubelet_version)
        .collect();
    versions.dedup();
    versions
}
