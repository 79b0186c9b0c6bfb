//! Bootstrap tokens and Nodes' labels and taints in the hosted cluster.

use hostel_api::keys::INITIALIZING_TAINT;
use hostel_api::{capi::Machine, names::bootstrap_group};
use k8s_openapi::api::{authentication::v1::TokenReview, core::v1::Node};
use kube::ResourceExt;

use super::*;

const ROLE: &str = "node-role.kubernetes.io/gpu";

impl Site {
    /// The groups that the API server puts the holder of a token in. It remembers its answer for some seconds.
    async fn groups(&self, bootstrap_token: &str) -> Option<Vec<String>> {
        let review =
            serde_json::from_value(json!({"metadata": {}, "spec": {"token": bootstrap_token}}))
                .unwrap();
        self.admin
            .create::<TokenReview>(&review)
            .await
            .unwrap()
            .status?
            .user?
            .groups
    }

    async fn has_bootstrap_secret(&self, token: &Token, wanted: impl Fn(Option<Secret>) -> bool) {
        let name = format!("bootstrap-token-{}", &token.current.bootstrap[..6]);
        eventually(&name, || async {
            wanted(self.admin.get("kube-system", &name).await.unwrap()).then_some(())
        })
        .await;
    }

    /// Registers a Node with the identity of its kubelet, so that NodeRestriction judges the labels.
    async fn register(&self, name: &str, token: &Token) -> Node {
        let registration = self.payload(token, |_| true).await.registration().unwrap();
        let node = json!({
            "metadata": {"name": name, "labels": registration.labels},
            "spec": {"providerID": format!("test://{name}"), "taints": registration.taints},
        });
        let kubelet = self
            .operator
            .server
            .client_as(&format!("system:node:{name}"), &["system:nodes"]);
        Connection::new(kubelet)
            .create(&serde_json::from_value(node).unwrap())
            .await
            .unwrap()
    }

    async fn link(&self, node: &str, pool: &str) {
        let machine = json!({
            "kind": "Machine",
            "metadata": {"name": node, "annotations": {keys::NODE_POOL: format!("{}/{pool}", self.namespace)}},
            "spec": {
                "clusterName": "c", "bootstrap": {"dataSecretName": "d"}, "providerID": format!("test://{node}"),
                "infrastructureRef": {"apiGroup": "infrastructure.hostel.dev", "kind": "LocalMachine", "name": node},
            },
            "status": {"nodeRef": {"name": node}},
        });
        self.operator.put(&self.home, machine).await.unwrap();
    }

    /// Waits until the Node has exactly these marks.
    async fn node_has(&self, name: &str, expected: &[&str]) -> Node {
        let mut expected = expected.to_vec();
        expected.sort_unstable();
        eventually(&format!("{expected:?} on {name}"), || async {
            self.admin
                .get("", name)
                .await
                .unwrap()
                .filter(|node| marks(node) == expected)
        })
        .await
    }
}

/// Without the taint that the API server puts on every new Node.
fn marks(node: &Node) -> Vec<String> {
    let labels = node
        .labels()
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    let taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    let taints = taints.map(|taint| {
        format!(
            "{}={}:{}",
            taint.key,
            taint.value.as_deref().unwrap_or(""),
            taint.effect
        )
    });
    let mut marks: Vec<_> = labels
        .chain(taints)
        .filter(|mark| !mark.contains("not-ready"))
        .collect();
    marks.sort_unstable();
    marks
}

#[tokio::test]
async fn bootstrap_tokens_follow_the_pools_tokens() {
    let site = Site::start().await;
    let foreign = secret("bootstrap-token-theirs", "token-id", "theirs");
    site.operator.put("kube-system", foreign).await.unwrap();
    site.put(motd("one")).await;
    let first = site.pool("p", with_config()).await;
    let groups = eventually("the token to be accepted", || {
        site.groups(&first.current.bootstrap)
    })
    .await;
    assert!(groups.contains(&bootstrap_group("p")), "{groups:?}");

    let second = site.rotate(&first).await;
    let third = site.rotate(&second).await;
    site.has_bootstrap_secret(&first, |secret| secret.is_none())
        .await;
    site.has_bootstrap_secret(&second, |secret| secret.is_some())
        .await;

    // Deleted in the hosted cluster, it comes back.
    site.operator
        .delete(
            "kube-system",
            "Secret",
            &format!("bootstrap-token-{}", &second.current.bootstrap[..6]),
        )
        .await;
    site.has_bootstrap_secret(&second, |secret| secret.is_some())
        .await;

    site.put(motd("two")).await;
    site.has_bootstrap_secret(&third, |secret| {
        secret.is_some_and(|it| it.data.unwrap().contains_key("expiration"))
    })
    .await;
    assert!(site.groups(&third.current.bootstrap).await.is_some());

    site.operator.delete(&site.namespace, "NodePool", "p").await;
    site.has_bootstrap_secret(&third, |secret| secret.is_none())
        .await;
    assert!(
        site.operator
            .get("kube-system", "Secret", "bootstrap-token-theirs")
            .await
            .is_some()
    );
}

#[tokio::test]
async fn a_nodes_marks_follow_its_machines_pool_and_spare_the_others() {
    let site = Site::start().await;
    let spec = json!({
        "nodeLabels": {"team": "a", "brief": "x", ROLE: "", "kubernetes.io/arch": "x"},
        "taints": [{"key": "gpu", "value": "1", "effect": "NoSchedule"}, {"key": "brief", "effect": "NoExecute"}],
    });
    let token = site.pool("p", spec).await;
    site.pool("other", json!({"nodeLabels": {"secret": "yes"}}))
        .await;
    let pool = "hypershift.openshift.io/nodePool=p";

    let node = site.register("marked", &token).await;
    for mark in [
        pool,
        "team=a",
        "gpu=1:NoSchedule",
        &format!("{INITIALIZING_TAINT}=:NoSchedule"),
    ] {
        assert!(
            marks(&node).iter().any(|held| held == mark),
            "{mark} in {:?}",
            marks(&node)
        );
    }

    // Before the Node is linked, the pool is edited, an administrator adds marks, and it claims another pool.
    let taints = json!([{"key": "gpu", "value": "2", "effect": "NoSchedule"}]);
    site.edit(
        "NodePool",
        "p",
        json!({"nodeLabels": {"brief": null}, "taints": taints}),
    )
    .await;
    let mut taints = json!(node.spec.as_ref().unwrap().taints);
    taints
        .as_array_mut()
        .unwrap()
        .push(json!({"key": "gpu", "effect": "NoExecute"}));
    let patch = json!({"metadata": {"labels": {"admin": "1", keys::NODE_POOL: "other"}}, "spec": {"taints": taints}});
    site.admin.patch(&node, patch).await.unwrap();
    site.link("marked", "p").await;
    let foreign = [pool, "admin=1", "gpu=:NoExecute"];
    site.node_has(
        "marked",
        &[
            &foreign[..],
            &["team=a", &format!("{ROLE}="), "gpu=2:NoSchedule"],
        ]
        .concat(),
    )
    .await;

    site.edit("NodePool", "p", json!({"nodeLabels": null, "taints": null}))
        .await;
    site.node_has("marked", &foreign).await;
    eventually("the Machine to forget the removed marks", || async {
        let machine: Machine = site.admin.get(&site.home, "marked").await.unwrap()?;
        (!machine.annotations()["hostel.dev/node-marks"].contains("team")).then_some(())
    })
    .await;
    assert_eq!(
        site.token("p", |token| !token.superseded).await.revision,
        token.revision
    );
}
