use hostel_api::capi::{Machine, condition};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::{Connection, drain};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::rig::Rig;

fn pod(name: &str, node: &str, grace_seconds: i64) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": grace_seconds, "containers": [{"name": "c", "image": "i"}]},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// Stands in for the disruption controller.
async fn allow_disruptions(rig: &Rig<'_>, allowed: i32) {
    let budget = rig.get::<PodDisruptionBudget>("keep-web").await.unwrap();
    let status = json!({
        "observedGeneration": 1, "disruptionsAllowed": allowed, "currentHealthy": 1 + allowed, "desiredHealthy": 1, "expectedPods": 2,
    });
    rig.api
        .patch_subresource(&budget, "status", json!({"status": status}))
        .await
        .unwrap();
}

/// Scales a pool of one to zero, and returns its Machine once a disruption budget holds that up.
async fn blocked(rig: &Rig<'_>) -> String {
    let name = rig.running(1).await[0].name_any();
    rig.apply(pod("web", &name, 0)).await;
    rig.apply(json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "keep-web"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}},
    }))
    .await;
    allow_disruptions(rig, 0).await;
    rig.edit(json!({"replicas": 0})).await;
    rig.says::<Machine>(
        &name,
        condition::DELETING,
        "web cannot be evicted: The disruption budget keep-web",
    )
    .await;
    assert_eq!(
        rig.node(&name).await.unwrap().spec.unwrap().unschedulable,
        Some(true)
    );
    assert_eq!(rig.hosts(), [name.as_str()]);
    name
}

#[tokio::test]
async fn a_disruption_budget_holds_the_host_until_it_allows_the_eviction() {
    let rig = Rig::shared("budget").await;
    let name = blocked(&rig).await;
    allow_disruptions(&rig, 1).await;
    rig.settled(0).await;
    assert!(rig.get::<Pod>("web").await.is_none() && rig.node(&name).await.is_none());
}

#[tokio::test]
async fn a_timeout_set_afterwards_ends_a_blocked_drain() {
    let rig = Rig::shared("timeout").await;
    blocked(&rig).await;
    rig.edit(json!({"template": {"spec": {"deletion": {"nodeDrainTimeoutSeconds": 1}}}}))
        .await;
    rig.settled(0).await;
    assert!(rig.get::<Pod>("web").await.is_some());
}

#[tokio::test]
async fn no_budget_holds_up_a_cluster_that_is_being_deleted() {
    let rig = Rig::shared("going").await;
    blocked(&rig).await;
    let cluster = rig
        .api
        .get::<HostedCluster>(&rig.home, "guest")
        .await
        .unwrap()
        .unwrap();
    rig.api
        .delete(
            &rig.api
                .add_finalizer(&cluster, hostel_api::keys::FINALIZER)
                .await
                .unwrap(),
        )
        .await
        .unwrap();
    rig.settled(0).await;
}

#[tokio::test]
async fn terminating_pods_hold_a_host_only_while_its_kubelet_reports() {
    let rig = Rig::shared("dead").await;
    let name = rig.running(1).await[0].name_any();
    rig.apply(pod("slow", &name, 1)).await;
    rig.edit(json!({"replicas": 0})).await;
    rig.says::<Machine>(&name, condition::DELETING, "slow is terminating")
        .await;
    rig.set_ready(&name, "Unknown").await;
    rig.settled(0).await;
}

#[tokio::test]
async fn a_kubelet_can_drain_its_own_node() {
    let rig = Rig::shared("kubelet").await;
    let name = rig.running(1).await[0].name_any();
    let mut daemon = pod("daemon", &name, 0);
    daemon["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": true}]);
    for pod in [daemon, pod("web", &name, 0), pod("elsewhere", "other", 0)] {
        rig.apply(pod).await;
    }
    // These stay, and fill the first page of the Node's pods.
    for index in 0..250 {
        let mut kept = pod(&format!("kept-{index}"), &name, 0);
        kept["metadata"]["namespace"] = json!(rig.namespace);
        kept["metadata"]["labels"] = json!({"cluster.x-k8s.io/drain": "skip"});
        let kept: Pod = serde_json::from_value(kept).unwrap();
        rig.api.create(&kept).await.unwrap();
    }
    let kubelet = Connection::new(
        rig.server
            .client_as(&format!("system:node:{name}"), &["system:nodes"]),
    );
    let unschedulable = async || rig.node(&name).await.unwrap().spec.unwrap().unschedulable;

    drain::cordon(kubelet.client(), &name).await.unwrap();
    assert_eq!(unschedulable().await, Some(true));
    hostel_testkit::eventually("the drain to finish", || async {
        let progress = drain::Drain::default()
            .attempt(kubelet.client(), &name, &drain::Options::default())
            .await
            .unwrap();
        progress.is_done().then_some(())
    })
    .await;
    let left: Vec<_> = rig
        .all::<Pod>()
        .await
        .iter()
        .map(ResourceExt::name_any)
        .filter(|name| !name.starts_with("kept-"))
        .collect();
    assert_eq!(left, ["daemon", "elsewhere"]);
    drain::uncordon(kubelet.client(), &name).await.unwrap();
    assert_eq!(unschedulable().await, None);
}
