//! Whole pools of simulated nodes.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::*;
use crate::harness::Cluster;

const ROLE: &str = "node-role.kubernetes.io/batch";

fn label<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.labels().get(key).map(String::as_str)
}

fn taints(node: &Node) -> Vec<&str> {
    let taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    taints
        .map(|taint| taint.key.as_str())
        .filter(|key| !key.starts_with("node.kubernetes.io/"))
        .collect()
}

fn boot_ids(nodes: &[Node]) -> Vec<String> {
    nodes
        .iter()
        .filter_map(|node| Some(node.status.clone()?.node_info?.boot_id))
        .collect()
}

pub fn shared_config(text: &str) -> Value {
    let document = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "m"},
        "spec": {"kernelArguments": [text]},
    });
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "clusters", "name": "shared"}, "data": {"config": document.to_string()}})
}

pub async fn marks_are_there_at_registration_and_follow_edits(site: &Site<'_>) {
    let watched = site.guest.api.cache::<Node>();
    watched.ready().await;
    let registered = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&registered);
    watched.on_change(move |old, new| seen.lock().extend(new.filter(|_| old.is_none()).cloned()));

    let mut marked = pool("marked", 2, "Replace");
    marked["spec"]["nodeLabels"] = json!({"team": "a", "brief": "x", ROLE: ""});
    marked["spec"]["taints"] = json!([{"key": "batch", "effect": "NoSchedule"}]);
    site.management.apply(&marked).await;
    let nodes = site
        .nodes("marked", 2, |node| {
            label(node, ROLE).is_some() && taints(node) == ["batch"]
        })
        .await;
    for node in &nodes {
        let as_registered = || async {
            registered
                .lock()
                .iter()
                .find(|first: &&Node| first.uid() == node.uid())
                .cloned()
        };
        let first = eventually("the Node's creation to be seen", as_registered).await;
        assert_eq!(
            (label(&first, keys::NODE_POOL), label(&first, "team")),
            (Some("marked"), Some("a"))
        );
        assert_eq!(taints(&first), ["batch", "hostel.dev/initializing"]);
    }

    site.guest
        .kubectl("label nodes -l team=a mine=1")
        .await
        .ok();
    marked["spec"]["nodeLabels"] = json!({"team": "b"});
    marked["spec"]["taints"] = json!([{"key": "other", "effect": "NoExecute"}]);
    site.management.apply(&marked).await;
    let edited = |node: &Node| {
        ["team", "mine", "brief", ROLE].map(|key| label(node, key))
            == [Some("b"), Some("1"), None, None]
            && taints(node) == ["other"]
    };
    site.nodes("marked", 2, edited).await;
    assert_eq!(uids(&site.settled("marked", 2).await), uids(&nodes));
}

impl Site<'_> {
    /// The pool's Nodes, once it has settled.
    async fn settled(&self, name: &str, count: usize) -> Vec<Node> {
        self.management.settled_pool(name, count).await;
        self.nodes(name, count, |_| true).await
    }

    /// Plans `object`, then applies it. Returns each listed pool's name, action and number of nodes.
    async fn plan_and_apply(&self, object: &Value) -> Value {
        let plan = run(
            &mut self.host.command("plan -f - -o json"),
            &object.to_string(),
        )
        .await
        .json();
        self.management.apply(object).await;
        plan["pools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pool| json!([pool["name"], pool["action"], pool["nodes"]]))
            .collect()
    }
}

pub async fn what_plan_predicts_happens(site: &Site<'_>) {
    site.management.apply(shared_config("quiet")).await;
    let [mut replaced, kept] =
        [("replaced", "Replace"), ("kept", "InPlace")].map(|(name, upgrade_type)| {
            let mut pool = pool(name, 2, upgrade_type);
            pool["spec"]["config"] = json!([{"name": "shared"}]);
            pool
        });
    assert_eq!(
        site.plan_and_apply(&replaced).await,
        json!([["replaced", "create", 2]])
    );
    site.management.apply(&kept).await;
    let (first, kept_before) = (
        site.settled("replaced", 2).await,
        site.settled("kept", 2).await,
    );
    let bystander = site.settled("demo", 1).await;

    assert_eq!(
        site.plan_and_apply(&replaced).await,
        json!([["replaced", "none", 0]])
    );
    assert_eq!(
        site.plan_and_apply(&shared_config("quiet")).await,
        json!([["kept", "none", 0], ["replaced", "none", 0]])
    );

    replaced["spec"]["nodeLabels"] = json!({"tier": "web"});
    assert_eq!(
        site.plan_and_apply(&replaced).await,
        json!([["replaced", "update", 2]])
    );
    site.nodes("replaced", 2, |node| label(node, "tier") == Some("web"))
        .await;
    assert_eq!(uids(&site.settled("replaced", 2).await), uids(&first));

    replaced["spec"]["replicas"] = json!(3);
    assert_eq!(
        site.plan_and_apply(&replaced).await,
        json!([["replaced", "scale", 1]])
    );
    let grown = uids(&site.settled("replaced", 3).await);
    assert!(uids(&first).iter().all(|uid| grown.contains(uid)));
    assert_eq!(
        boot_ids(&site.settled("kept", 2).await),
        boot_ids(&kept_before)
    );

    let predicted = site.plan_and_apply(&shared_config("nosmt")).await;
    assert_eq!(
        predicted,
        json!([["kept", "in-place", 2], ["replaced", "replace", 3]])
    );
    site.nodes("replaced", 3, |node| !grown.contains(&node.uid().unwrap()))
        .await;
    site.nodes("kept", 2, |node| {
        !boot_ids(&kept_before).contains(&boot_ids(std::slice::from_ref(node))[0])
    })
    .await;
    site.settled("replaced", 3).await;
    assert_eq!(uids(&site.settled("kept", 2).await), uids(&kept_before));
    assert_eq!(
        boot_ids(&site.settled("demo", 1).await),
        boot_ids(&bystander)
    );
}

/// The API server's own count of writes, so that those that change nothing show too.
async fn writes(cluster: &Cluster) -> BTreeMap<String, String> {
    let metrics = cluster.kubectl("get --raw /metrics").await.ok();
    let counted = |line: &&str| {
        let is_write = ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
            .iter()
            .any(|verb| line.contains(&format!("verb=\"{verb}\"")));
        // Kubernetes' own heartbeats, authentication and upkeep.
        let routine = ["\"leases\"", "reviews\"", "\"token\"", "flowcontrol"]
            .iter()
            .any(|word| line.contains(word));
        line.starts_with("apiserver_request_total{") && is_write && !routine
    };
    let pairs = metrics
        .lines()
        .filter(counted)
        .filter_map(|line| line.rsplit_once(' '));
    pairs
        .map(|(series, count)| (series.to_owned(), count.to_owned()))
        .collect()
}

pub async fn the_longest_name_settles_and_goes(site: &Site<'_>) {
    let name = format!("{}.{}", "a".repeat(31), "b".repeat(31));
    let mut longest = pool(&name, 1, "Replace");
    longest["spec"]["management"]["autoRepair"] = json!(true);
    longest["spec"]["config"] = json!([{"name": "shared"}]);
    site.management.apply(longest).await;
    site.settled(&name, 1).await;

    // The last writes of settling may still be under way, so the first period need not be the quiet one.
    let all_writes = || async { [writes(&site.management).await, writes(&site.guest).await] };
    eventually("a whole heartbeat period without a write", || async {
        let before = all_writes().await;
        assert!(before.iter().all(|counts| !counts.is_empty()));
        site.heartbeats(2).await;
        let after = all_writes().await;
        let pairs = before.iter().zip(&after);
        let written: Vec<_> = pairs
            .flat_map(|(before, after)| {
                after
                    .iter()
                    .filter(|(series, count)| before.get(*series) != Some(count))
            })
            .collect();
        written
            .iter()
            .for_each(|(series, _)| eprintln!("written: {series}"));
        written.is_empty().then_some(())
    })
    .await;

    let files = || {
        std::fs::read_dir(site.host.home.path().join("simulated"))
            .unwrap()
            .count()
    };
    let files_before = files();
    site.management
        .kubectl(&format!("delete nodepool {name} --timeout 2m"))
        .await
        .ok();
    site.nodes(&name, 0, |_| true).await;
    assert_eq!(files(), files_before - 1);
    eventually("all of the pool's objects to go", || async {
        let left = site
            .management
            .kubectl("get cluster-api,secrets,configmaps -A -o json")
            .await
            .ok();
        let tokens = site
            .guest
            .kubectl("get secrets -n kube-system -o json")
            .await
            .ok();
        let live_tokens = left.matches("\"bootstrap-token\":").count();
        (!left.contains(&"a".repeat(20)) && tokens.matches("\"token-id\":").count() <= live_tokens)
            .then_some(())
    })
    .await;
}
