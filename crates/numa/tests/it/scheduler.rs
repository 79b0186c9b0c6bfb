//! The NUMAResourcesScheduler.

use hostel_api::numa::{NumaScheduler, SCHEDULER_NAME};
use k8s_openapi::api::{
    apps::v1::Deployment, authorization::v1::SubjectAccessReview, core::v1::ConfigMap,
};
use serde_json::{Value, json};

use crate::world::{NAMESPACE, Platform, World};

const DEPLOYMENT: &str = "secondary-scheduler";

#[tokio::test]
async fn the_users_image_is_deployed_with_its_configuration_and_rights() {
    let Some((world, _turn)) = World::take().await else {
        return;
    };
    let _operator = world.run(Platform::Kubernetes).await;
    let ask = async |spec: Value| {
        let scheduler = json!({"metadata": {"name": SCHEDULER_NAME}, "spec": spec});
        world
            .apply(
                "nodetopology.openshift.io/v1",
                "NUMAResourcesScheduler",
                scheduler,
            )
            .await;
    };
    let reaches = async |kind, reason, words| {
        world
            .reaches::<NumaScheduler>(SCHEDULER_NAME, kind, reason, words)
            .await
    };
    let pods = async |all: u32, updated: u32| {
        let status = json!({"replicas": all, "updatedReplicas": updated, "readyReplicas": 2, "availableReplicas": 2});
        world.report::<Deployment>(DEPLOYMENT, status).await;
    };
    let deployed = async || {
        world
            .get::<Deployment>(NAMESPACE, DEPLOYMENT)
            .await
            .unwrap()
            .spec
    };

    let mut spec = json!({
        "imageSpec": "registry.example/scheduler:1", "replicas": 2, "logLevel": "Trace", "cacheResyncPeriod": "1m",
        "schedulerInformer": "Dedicated", "scoringStrategy": {"type": "MostAllocated", "resources": [{"name": "cpu", "weight": 2}]},
    });
    ask(spec.clone()).await;
    reaches("Progressing", "DeploymentIsUpdating", DEPLOYMENT).await;
    pods(2, 2).await;
    let status = reaches("Available", "Available", "").await;
    assert_eq!(
        json!([
            status["schedulerName"],
            status["cacheResyncPeriod"],
            status["deployment"],
            status["conditions"][4]["status"]
        ]),
        json!(["topo-aware-scheduler", "60s", {"namespace": NAMESPACE, "name": DEPLOYMENT}, "True"])
    );
    let config = world
        .get::<ConfigMap>(NAMESPACE, "topo-aware-scheduler-config")
        .await
        .unwrap();
    insta::assert_snapshot!(
        "scheduler_configuration",
        config.data.unwrap()["config.yaml"]
    );
    let first = deployed().await;
    insta::assert_json_snapshot!("scheduler_deployment", first);

    for (attributes, allowed) in [
        (
            json!({"verb": "create", "resource": "pods", "subresource": "binding"}),
            true,
        ),
        (
            json!({"verb": "watch", "group": "topology.node.k8s.io", "resource": "noderesourcetopologies"}),
            true,
        ),
        (
            json!({"verb": "update", "resource": "persistentvolumeclaims"}),
            true,
        ),
        (
            json!({"verb": "update", "group": "coordination.k8s.io", "resource": "leases", "namespace": NAMESPACE, "name": "numa-scheduler-leader"}),
            true,
        ),
        (
            json!({"verb": "watch", "resource": "configmaps", "namespace": "kube-system", "name": "extension-apiserver-authentication"}),
            true,
        ),
        (json!({"verb": "get", "resource": "secrets"}), false),
    ] {
        let user = format!("system:serviceaccount:{NAMESPACE}:{DEPLOYMENT}");
        let review: SubjectAccessReview = serde_json::from_value(
            json!({"spec": {"user": user, "resourceAttributes": attributes}}),
        )
        .unwrap();
        assert_eq!(
            world
                .admin
                .create(&review)
                .await
                .unwrap()
                .status
                .unwrap()
                .allowed,
            allowed,
            "{attributes}"
        );
    }

    for (field, value, reason) in [
        ("imageSpec", json!(""), "InvalidSchedulerImage"),
        (
            "schedulerName",
            json!("default-scheduler"),
            "ValidationError",
        ),
        ("cacheResyncPeriod", json!("often"), "ValidationError"),
        ("replicas", json!(-1), "ValidationError"),
    ] {
        let mut wrong = spec.clone();
        wrong[field] = value;
        ask(wrong).await;
        reaches("Degraded", reason, field).await;
        assert_eq!(deployed().await, first);
    }

    spec["cacheResyncDetection"] = "Aggressive".into();
    ask(spec).await;
    reaches("Progressing", "DeploymentIsUpdating", "").await;
    assert_ne!(deployed().await, first);
    world.remove::<NumaScheduler>(SCHEDULER_NAME).await;
}
