//! Accidents to one object of the management cluster, on either runtime.

use std::collections::BTreeSet;

use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use super::{Outcome, is_chosen};
use crate::accidents::victim::Victim;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Delete,
    /// Takes away a Secret's or ConfigMap's data, and any other object's status.
    Empty,
    /// `--cascade=orphan`, past any policy that an annotation can lift.
    Orphan,
}

/// The first object whose `kind/name` begins like this, and the outcome of each [`Action`] on it.
pub type Row = (&'static str, [Outcome; 3]);

struct Object {
    namespace: String,
    name: String,
}

impl Victim<'_> {
    /// The objects of these `kinds` in the cluster's two namespaces, and those themselves.
    async fn objects(&self, kinds: &str) -> Vec<Object> {
        let mut objects = Vec::new();
        for namespace in ["clusters".to_owned(), self.plane()] {
            let list = format!("-n {namespace} get {kinds} -o name");
            let names = self.management.kubectl(&list).await.ok();
            let itself = format!("namespace/{namespace}");
            objects.extend(names.lines().chain([&*itself]).map(|name| {
                let (kind, name) = name.split_once('/').unwrap();
                Object {
                    namespace: namespace.clone(),
                    name: format!("{}/{name}", kind.split('.').next().unwrap()),
                }
            }));
        }
        objects
    }

    /// Fails if hostel keeps an object that no row is about.
    pub async fn assert_covered_by(&self, rows: &[Row]) {
        let kinds = "api-resources --namespaced --verbs list -o name";
        let kinds = self.management.kubectl(kinds).await.ok();
        let kinds = Vec::from_iter(kinds.lines().filter(|kind| !kind.starts_with("events")));
        let objects = self.objects(&kinds.join(",")).await;
        let names = objects.into_iter().map(|object| object.name);
        let left =
            Vec::from_iter(names.filter(|name| !rows.iter().any(|row| name.starts_with(row.0))));
        assert!(left.is_empty(), "the table lacks {left:?}");
    }

    /// Differs for a node that was replaced or rebooted.
    async fn boots(&self) -> BTreeSet<String> {
        let nodes = self.guest.api.list::<Node>(Filter::default()).await;
        let boot = |node: Node| node.status.unwrap().node_info.unwrap().boot_id;
        nodes.unwrap().into_iter().map(boot).collect()
    }

    pub async fn suffers(&self, rows: &[Row], reapply: &str) {
        // Kept from row to row, so that harm which comes late is found too.
        let mut boots = self.boots().await;
        for (prefix, outcomes) in rows {
            let actions = [Action::Empty, Action::Delete, Action::Orphan];
            for action in actions {
                let outcome = outcomes[action as usize];
                if outcome != Outcome::NotApplicable && is_chosen(&format!("{action:?} {prefix}")) {
                    self.suffers_one(prefix, action, outcome, reapply).await;
                    let before = std::mem::replace(&mut boots, self.boots().await);
                    let disturbed = before.difference(&boots).count();
                    assert_eq!(disturbed, usize::from(outcome == Outcome::Replaces));
                }
            }
        }
    }

    async fn suffers_one(&self, prefix: &str, action: Action, outcome: Outcome, reapply: &str) {
        let (kind, _) = prefix.split_once('/').unwrap();
        let mut objects = self.objects(kind).await.into_iter();
        let Object { namespace, name } = (objects.find(|it| it.name.starts_with(prefix)))
            .unwrap_or_else(|| panic!("there is no {prefix}"));
        let kubectl = async |verb: &str, flags: &str| {
            let arguments = format!("-n {namespace} {verb} {name} {flags}");
            self.management.kubectl(&arguments).await
        };
        let nodes = self.nodes().await;
        let before = kubectl("get", "-o json").await.json();
        self.write().await;

        let done = match action {
            Action::Delete => kubectl("delete", "--wait=false").await,
            Action::Empty if before["data"].is_object() => {
                kubectl("patch", r#"--type merge -p {"data":null}"#).await
            }
            Action::Empty => {
                kubectl(
                    "patch",
                    r#"--subresource status --type merge -p {"status":null}"#,
                )
                .await
            }
            Action::Orphan => {
                if !matches!(outcome, Outcome::Refused(_)) {
                    let lift = "--overwrite hostel.dev/allow-deletion=true hostel.dev/protected-";
                    kubectl("annotate", lift).await.ok();
                }
                if name.starts_with("hostedcluster/") {
                    let lift = "annotate nodepools --all hostel.dev/protected-";
                    self.management.kubectl(lift).await.ok();
                }
                // kubectl would go on waiting if hostel made the object again too soon.
                let wait = matches!(outcome, Outcome::Reapply(_));
                kubectl("delete", &format!("--cascade=orphan --wait={wait}")).await
            }
        };
        match outcome {
            Outcome::Refused(words) => done.failed_with(words),
            _ => drop(done.ok()),
        }
        self.follow(outcome, reapply).await;

        if outcome == Outcome::Replaces {
            let kept = eventually("one node to be replaced", || async {
                let now = self.nodes().await;
                (now != nodes && now.len() == nodes.len()).then(|| now.intersection(&nodes).count())
            });
            assert_eq!(kept.await, nodes.len() - 1);
        } else {
            let shape = |object: &Value| {
                let data = object["data"].as_object().into_iter().flatten();
                let entries = BTreeSet::from_iter(data.map(|entry| entry.0.clone()));
                (
                    entries,
                    object["status"].is_object() && object["status"] != json!({}),
                )
            };
            eventually(&format!("{name} to be whole again"), || async {
                let now: Value =
                    serde_json::from_str(&kubectl("get", "-o json").await.stdout).ok()?;
                let (is, was) = (shape(&now), shape(&before));
                let is_new = now["metadata"]["uid"] != before["metadata"]["uid"];
                let stays = action == Action::Empty || matches!(outcome, Outcome::Refused(_));
                ((is_new || stays) && is.0.is_superset(&was.0) && is.1 >= was.1).then_some(())
            })
            .await;
        }
        self.becomes_ready().await;
        self.has_every_write().await;
        if outcome != Outcome::Replaces {
            assert_eq!(self.nodes().await, nodes);
        }
    }
}
