//! Pools of real nodes are given a version that cannot be fetched, and then their own again.

use hostel_api::node_update::NodeUpdate;
use hostel_packages::DEFAULT_VERSION;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::Site;
use crate::harness::UsersMachine;

const UNKNOWN: &str = "1.34.1";

pub async fn a_replace_pool_without_surge_keeps_its_node(site: &Site<'_>) {
    let budget = json!({"maxUnavailable": 1, "maxSurge": 0});
    let replace = json!({"strategy": "RollingUpdate", "rollingUpdate": budget});
    site.edit("demo", json!({"management": {"replace": replace}}))
        .await;
    keeps_its_pod_through_a_slip(site, "demo").await;
}

pub async fn an_in_place_pool_keeps_its_node(site: &Site<'_>) {
    site.pool("kept", "InPlace", json!({"platform": {"type": "Local"}}))
        .await;
    keeps_its_pod_through_a_slip(site, "kept").await;
}

pub async fn a_users_machine_keeps_its_pods(site: &Site<'_>) {
    site.pool("rack", "InPlace", json!({"platform": {"type": "None"}}))
        .await;
    let machine = UsersMachine::new(site.host).await;
    let invite = format!(
        "node invite rack --name rack-1 --address {}",
        machine.address
    );
    machine
        .boot_with(&site.host.hostel(&invite).await.ok())
        .await;
    keeps_its_pod_through_a_slip(site, "rack").await;
}

async fn keeps_its_pod_through_a_slip(site: &Site<'_>, pool: &str) {
    let node = site.node_of(pool).await;
    site.guest.start_pod(pool, &node, "exec sleep 3600").await;
    let is_undisturbed = async || {
        let pod = site.guest.api.get::<Pod>("default", pool).await.unwrap();
        let is_kept = pod.is_some_and(|pod| pod.metadata.deletion_timestamp.is_none());
        assert!(is_kept, "{node} was drained");
    };

    site.edit(pool, json!({"release": {"image": UNKNOWN}}))
        .await;
    let cause = format!("no download of Kubernetes {UNKNOWN}");
    eventually(&format!("pool {pool} to be held"), || async {
        is_undisturbed().await;
        site.pool_has(pool, &cause).await.then_some(())
    })
    .await;
    site.shows(pool, &cause).await;

    site.edit(
        pool,
        json!({"release": {"image": DEFAULT_VERSION.to_string()}}),
    )
    .await;
    eventually(&format!("pool {pool} to recover"), || async {
        let update = NodeUpdate::of(&site.node(&node).await?);
        (!update.is_under_way() && !site.pool_has(pool, &cause).await).then_some(())
    })
    .await;
    assert_eq!(site.node_of(pool).await, node);
    is_undisturbed().await;
    assert_eq!(
        site.node(&node).await.unwrap().spec.unwrap().unschedulable,
        None
    );
}
