//! Workloads in, NodePools out, on a real API server with upstream's CRDs.

mod faults;
mod harness;

use std::sync::Arc;

use harness::*;
use hostel_testkit::eventually;
use kube::ResourceExt;
use serde_json::{Value, json};

const OURS: &str = "atomic.hostel.dev";
const ATOMIC: &str = "best-effort-atomic-scale-up.autoscaling.x-k8s.io";
const CHECK: &str = "check-capacity.autoscaling.x-k8s.io";

async fn pod(fixture: &Fixture, metadata: Value) {
    let spec = json!({"containers": [{"name": "c", "image": "i"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    fixture.apply(&pod.to_string()).await;
}

async fn tolerated(fixture: &Fixture, pod: &str) -> Option<Value> {
    let pod = fixture.get(POD, pod).await?;
    let mut tolerations = pod["spec"]["tolerations"].as_array()?.iter();
    Some(tolerations.find(|it| it["key"] == "hostel.dev/workload")?["value"].clone())
}

#[tokio::test]
async fn instascales_example_gets_its_nodes_and_gives_them_back_once() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.host().await;
    fixture
        .policy("instanceTypes: [m5.4xlarge, g4dn.xlarge], maxNodes: 2")
        .await;
    let _operator = fixture.operator();
    let name = "aw-batch-1";
    let example = upstream_file("manifests-addons/appwrapper-v1beta1-instascale-batch.yaml");
    fixture
        .apply(&example.replace(
            "namespace: default",
            &format!("namespace: {}", fixture.namespace),
        ))
        .await;
    fixture.back_off(name).await;

    let pools = fixture.pools(2).await;
    let mut types = Vec::new();
    for pool in &pools {
        let spec = &pool.spec;
        types.extend(spec.platform.local.clone().unwrap().instance_type);
        assert_eq!(
            (spec.replicas, spec.release.image.as_str()),
            (Some(1), "1.33.5")
        );
        assert_eq!(spec.tuning_config[0].name, "fast");
        let instascales = format!("{name}-{}", fixture.namespace);
        assert_eq!(
            (
                spec.node_labels[name].as_str(),
                &spec.node_labels[&instascales]
            ),
            (name, &instascales)
        );
        assert_eq!(
            json!(spec.taints),
            json!([{"key": "hostel.dev/workload", "value": spec.node_labels["hostel.dev/workload"], "effect": "NoSchedule"}])
        );
        // As the node pool controller does.
        fixture
            .patch(
                POOL,
                &pool.name_any(),
                json!({"metadata": {"finalizers": ["test.hostel.dev/machines"]}}),
            )
            .await;
    }
    types.sort();
    assert_eq!(types, ["g4dn.xlarge", "m5.4xlarge"]);

    pod(&fixture, json!({"name": "a-stranger"})).await;
    pod(
        &fixture,
        json!({"name": "own", "labels": {"appwrapper.mcad.ibm.com": name}}),
    )
    .await;
    fixture.boot(&pools[0]).await;
    eventually("the progress", || async {
        (fixture.told(WRAPPER, name, "Provisioning").await == "1 of 2 nodes are ready")
            .then_some(())
    })
    .await;
    assert_eq!(tolerated(&fixture, "own").await, None);
    fixture.boot(&pools[1]).await;
    fixture.told(WRAPPER, name, "Provisioned").await;
    let id = eventually("the toleration", || tolerated(&fixture, "own")).await;
    assert_eq!(id, pools[0].spec.node_labels["hostel.dev/workload"]);
    assert_eq!(tolerated(&fixture, "a-stranger").await, None);

    fixture
        .set_status(WRAPPER, name, json!({"state": "Completed"}))
        .await;
    fixture.told(WRAPPER, name, "Released").await;
    fixture.wrap("next", "g4dn.xlarge", 2).await;
    assert!(
        fixture
            .told(WRAPPER, "next", "Waiting")
            .await
            .contains("limit of 2 nodes")
    );
    let finalizers =
        async || fixture.get(WRAPPER, name).await.unwrap()["metadata"]["finalizers"].clone();
    assert_eq!(finalizers().await, json!(["hostel.dev/capacity"]));
    // Not even a workload that asks again gets back what it released.
    fixture.back_off(name).await;
    for pool in &pools {
        fixture
            .patch(
                POOL,
                &pool.name_any(),
                json!({"metadata": {"finalizers": null}}),
            )
            .await;
    }
    eventually("no finalizer", || async {
        finalizers().await.is_null().then_some(())
    })
    .await;
    eventually("only the next pool", || async {
        fixture.pools(1).await[0]
            .name_any()
            .starts_with("next-")
            .then_some(())
    })
    .await;
    let releases = eventually("the event", || async {
        let events = fixture.api(EVENT).list(&Default::default()).await.unwrap();
        let releases = events
            .iter()
            .filter(|it| it.data["reason"] == "CapacityReleased");
        Some(releases.count()).filter(|count| *count > 0)
    });
    assert_eq!(releases.await, 1);
}

#[tokio::test]
async fn a_request_is_answered_as_kueue_expects_and_its_nodes_pass_on() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.host().await;
    fixture
        .policy("instanceTypes: [m5.xlarge], maxNodes: 3, keepWarm: 1h")
        .await;
    let operator = fixture.operator();
    fixture
        .request("foreign", "queued.example.com", 1, json!({}))
        .await;
    fixture.request("huge", OURS, 7, json!({})).await;
    fixture.request("train", ATOMIC, 3, json!({})).await;
    assert_eq!(
        fixture.condition(REQUEST, "huge", "Failed").await,
        "ExceedsPolicy"
    );
    fixture.condition(REQUEST, "train", "Accepted").await;
    let pool = fixture.pools(1).await.remove(0);
    assert_eq!(pool.spec.replicas, Some(2));
    fixture.boot(&pool).await;
    assert_eq!(
        fixture.condition(REQUEST, "train", "Provisioned").await,
        "CapacityIsProvisioned"
    );
    let details =
        &fixture.get(REQUEST, "train").await.unwrap()["status"]["provisioningClassDetails"];
    assert_eq!(
        details["hostel.dev/workload"],
        pool.spec.node_labels["hostel.dev/workload"]
    );

    let consumes = json!({"autoscaling.x-k8s.io/consume-provisioning-request": "train"});
    pod(&fixture, json!({"name": "worker", "annotations": consumes})).await;
    eventually("the toleration", || tolerated(&fixture, "worker")).await;
    fixture.told(REQUEST, "train", "InUse").await;

    // A restart changes nothing.
    drop(operator);
    let _operator = fixture.operator();
    fixture
        .set_status(POD, "worker", json!({"phase": "Succeeded"}))
        .await;
    assert_eq!(
        fixture.condition(REQUEST, "train", "BookingExpired").await,
        "CapacityBookingConsumed"
    );
    eventually("a warm pool", || async {
        fixture.pools(1).await[0]
            .spec
            .node_labels
            .get("hostel.dev/warm-since")
            .cloned()
    })
    .await;

    fixture.request("second", OURS, 4, json!({})).await;
    let handed = eventually("the hand-over", || async {
        let held = |it: &hostel_api::node_pool::NodePool| {
            it.spec.node_labels.contains_key("hostel.dev/workload")
        };
        fixture.pools(1).await.pop().filter(held)
    })
    .await;
    assert_eq!(handed.uid(), pool.uid());
    fixture.told(REQUEST, "second", "Provisioning").await;
    fixture.boot(&handed).await;
    fixture.condition(REQUEST, "second", "Provisioned").await;

    fixture.delete(POOL, &handed.name_any()).await;
    fixture
        .condition(REQUEST, "second", "CapacityRevoked")
        .await;
    let foreign = fixture.get(REQUEST, "foreign").await.unwrap();
    assert_eq!(
        [&foreign["status"], &foreign["metadata"]["annotations"]],
        [&Value::Null; 2]
    );
}

#[tokio::test]
async fn late_and_refused_pools_fail_their_workloads() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.host().await;
    fixture
        .policy("instanceTypes: [m5.xlarge, x1.odd], maxNodes: 9, provisionTimeout: 1s")
        .await;
    let _operator = fixture.operator();
    fixture.request("late", OURS, 2, json!({})).await;
    assert_eq!(
        fixture.condition(REQUEST, "late", "Failed").await,
        "ProvisionTimeout"
    );
    fixture.pools(0).await;

    fixture
        .policy("instanceTypes: [m5.xlarge, x1.odd], maxNodes: 9")
        .await;
    eventually("the new policy", || async {
        let policy = fixture.get(POLICY, "limits").await?;
        (policy["status"]["conditions"][0]["observedGeneration"] == 2).then_some(())
    })
    .await;
    fixture.wrap("odd", "m5.xlarge_x1.odd", 1).await;
    let message = fixture.told(WRAPPER, "odd", "Failed").await;
    assert!(
        message.contains("refused") && message.contains("x1.odd"),
        "{message}"
    );
    fixture.pools(0).await;

    fixture
        .request("typo", OURS, 1, json!({"ValidUntilSeconds": "soon"}))
        .await;
    assert!(
        fixture
            .told(REQUEST, "typo", "Failed")
            .await
            .contains("ValidUntilSeconds")
    );
    fixture
        .request("greedy", OURS, 2_000_000_000, json!({}))
        .await;
    assert!(
        fixture
            .told(REQUEST, "greedy", "Failed")
            .await
            .contains("at most")
    );
}

#[tokio::test]
async fn checking_capacity_books_room_and_buys_nothing() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.host().await;
    fixture.policy("maxNodes: 9").await;
    fixture.node("there", &Default::default()).await;
    let _operator = fixture.operator();
    fixture.request("first", CHECK, 2, json!({})).await;
    assert_eq!(
        fixture.condition(REQUEST, "first", "Provisioned").await,
        "CapacityIsFound"
    );
    fixture
        .request("final", CHECK, 1, json!({"noRetry": "true"}))
        .await;
    fixture.request("patient", CHECK, 1, json!({})).await;
    assert_eq!(
        fixture.condition(REQUEST, "final", "Failed").await,
        "CapacityIsNotFound"
    );
    fixture.told(REQUEST, "patient", "Waiting").await;
    fixture.delete(REQUEST, "first").await;
    fixture.condition(REQUEST, "patient", "Provisioned").await;
    fixture.pools(0).await;
}

#[tokio::test]
async fn what_a_vanished_workload_left_is_swept() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.host().await;
    fixture.policy("maxNodes: 9").await;
    let operator = fixture.operator();
    for name in ["gone", "stays", "fails"] {
        fixture.wrap(name, "m5.xlarge", 1).await;
    }
    fixture.pools(3).await;
    drop(operator);
    fixture
        .patch(WRAPPER, "gone", json!({"metadata": {"finalizers": null}}))
        .await;
    fixture.delete(WRAPPER, "gone").await;
    fixture
        .set_status(WRAPPER, "fails", json!({"state": "Failed"}))
        .await;
    fixture.delete(POLICY, "limits").await;
    let _operator = fixture.operator();
    assert!(fixture.pools(1).await[0].name_any().starts_with("stays-"));
    assert!(fixture.get(POOL, "base").await.is_some());
}

#[tokio::test]
async fn a_protected_pool_is_left_to_the_user_and_holds_no_workload_up() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.host().await;
    fixture.policy("maxNodes: 9").await;
    let _operator = fixture.operator();
    fixture.wrap("job", "m5.xlarge", 1).await;
    let name = fixture.pools(1).await[0].name_any();
    let protect = json!({"metadata": {"annotations": {"hostel.dev/protected": "true"}}});
    fixture.patch(POOL, &name, protect).await;
    fixture.delete(WRAPPER, "job").await;
    eventually("the workload goes", || async {
        fixture.get(WRAPPER, "job").await.is_none().then_some(())
    })
    .await;
    let pool = fixture.get(POOL, &name).await.unwrap();
    assert!(pool["metadata"]["deletionTimestamp"].is_null());
}

#[tokio::test]
async fn definitions_and_policies_that_come_later_are_noticed() {
    if hostel_testkit::upstream().is_none() {
        return;
    }
    let fixture = Fixture::on(Arc::new(start_server().await.into())).await;
    fixture.host().await;
    let _operator = fixture.operator();
    fixture.policy("maxNodes: 1").await;
    fixture.condition(POLICY, "limits", "Ready").await;
    fixture.delete(POLICY, "limits").await;

    install_workload_kinds(&fixture.server).await;
    fixture.request("early", OURS, 1, json!({})).await;
    assert!(
        fixture
            .told(REQUEST, "early", "Waiting")
            .await
            .contains("no CapacityPolicy")
    );
    fixture.policy("maxNodes: 1").await;
    fixture.pools(1).await;
    eventually("the policy counts the node", || async {
        (fixture.get(POLICY, "limits").await?["status"]["nodes"] == 1).then_some(())
    })
    .await;
    fixture.delete(REQUEST, "early").await;
    eventually("the request goes", || async {
        fixture.get(REQUEST, "early").await.is_none().then_some(())
    })
    .await;
    fixture.pools(0).await;
}
