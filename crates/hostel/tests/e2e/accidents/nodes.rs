//! Drains, and nodes that cannot update or join.

mod drains;
mod joining;
mod versions;

use std::panic::AssertUnwindSafe;

use futures::{FutureExt, future::LocalBoxFuture};
use hostel_api::{capi::Machine, node_pool::NodePool};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::harness::{Host, Site};

const PLANE: &str = "clusters-demo";

#[test]
fn drains_lose_no_pod_and_end_and_a_refused_node_says_why() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let site = &Site::of(host).await;
        let mut cases = vec![
            drains::a_daemon_sets_volume_is_not_waited_for(site).boxed_local(),
            drains::an_annotation_ends_the_wait_for_volumes(site).boxed_local(),
            joining::a_policy_refuses_the_node(site).boxed_local(),
            joining::a_policy_refuses_the_approval(site).boxed_local(),
        ];
        for upgrade in ["Replace", "InPlace"] {
            cases.push(drains::a_pod_tolerates_everything(site, upgrade).boxed_local());
            cases.push(drains::a_pod_is_left_to_complete(site, upgrade).boxed_local());
        }
        side_by_side(cases).await;
        // It comes last, since its load would keep evicted pods from coming back in time.
        drains::finished_pods_hide_no_budget(site).await;
    });
}

#[test]
fn no_node_is_given_up_for_what_it_cannot_run_and_a_kubelet_says_why_it_fails() {
    Host::with_root(async |host| {
        host.up("--nodes 1").await;
        let site = &Site::of(host).await;
        side_by_side(vec![
            versions::a_replace_pool_without_surge_keeps_its_node(site).boxed_local(),
            versions::an_in_place_pool_keeps_its_node(site).boxed_local(),
            versions::a_users_machine_keeps_its_pods(site).boxed_local(),
            joining::a_real_kubelet_fails_and_is_then_refused(site).boxed_local(),
        ])
        .await;
    });
}

#[test]
fn a_pool_with_a_stuck_machine_is_not_ready() {
    Host::with(async |host| {
        host.up("--simulated --nodes 0").await;
        joining::a_rollouts_new_host_fails(&Site::of(host).await).await;
    });
}

/// Each case has a pool of its own, and one that fails hides no other.
async fn side_by_side(cases: Vec<LocalBoxFuture<'_, ()>>) {
    let cases = (cases.into_iter()).map(|case| AssertUnwindSafe(case).catch_unwind());
    let outcomes = futures::future::join_all(cases).await;
    let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
    assert_eq!(failed, 0, "see the panics above");
}

impl Site<'_> {
    /// Makes a pool of one simulated node, except where `spec` says otherwise.
    async fn pool(&self, name: &str, upgrade_type: &str, spec: Value) {
        let mut pool = crate::simulated::pool(name, 1, upgrade_type);
        for (field, value) in spec.as_object().unwrap() {
            pool["spec"][field] = value.clone();
        }
        self.management.apply(pool).await;
    }

    async fn edit(&self, pool: &str, spec: Value) {
        let patch = json!({"spec": spec});
        let command = format!("patch nodepool {pool} --type merge -p {patch}");
        self.management.kubectl(&command).await.ok();
    }

    /// Stores kubelet settings in a ConfigMap, and returns a pool's reference to it.
    async fn kubelet_config(&self, name: &str, settings: Value) -> Value {
        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "KubeletConfig",
            "metadata": {"name": name}, "spec": {"kubeletConfig": settings},
        });
        let data = json!({"config": config.to_string()});
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
        self.management.apply(map).await;
        json!([{"name": name}])
    }

    /// Waits for a pool of one node, and returns the name of that Node and its Machine.
    async fn node_of(&self, pool: &str) -> String {
        self.management.settled_pool(pool, 1).await;
        let of_pool = Filter::labels(format!("{}={pool}", hostel_api::keys::NODE_POOL));
        self.guest.api.list::<Node>(of_pool).await.unwrap()[0].name_any()
    }

    async fn node(&self, name: &str) -> Option<Node> {
        self.guest.api.get("", name).await.unwrap()
    }

    async fn machine(&self, name: &str) -> Option<Machine> {
        self.management.api.get(PLANE, name).await.unwrap()
    }

    async fn pool_has(&self, pool: &str, words: &str) -> bool {
        let pool = self.management.api.get::<NodePool>("clusters", pool).await;
        let status = pool.unwrap().unwrap().status.unwrap_or_default();
        (status.conditions.iter()).any(|condition| condition.message.contains(words))
    }

    /// Waits until the pool's conditions and `hostel status` both have `words`.
    async fn shows(&self, pool: &str, words: &str) {
        eventually(&format!("pool {pool} to say {words:?}"), || async {
            let shown = self.pool_has(pool, words).await
                && self.host.hostel("status").await.stdout.contains(words);
            shown.then_some(())
        })
        .await;
    }
}
