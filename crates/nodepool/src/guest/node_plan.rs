//! Brings one Node's labels and taints in line with its pool's, and touches no others.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::keys::INITIALIZING_TAINT;
use hostel_api::node_spec::V1;
use k8s_openapi::api::core::v1::Taint;
use serde::{Deserialize, Serialize};

use super::marks::{Marks, RECEIPT_PREFIX, receipt, taint_id};

/// All the labels and taints of a Node, whoever put them there.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeMarks {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

/// Which of a Node's marks are its pool's. It is kept on the Machine, where a kubelet cannot
/// edit it to have an administrator's taint removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    version: V1,
    /// The Node's UID: a Node that registers again starts from its payload's marks.
    node: String,
    /// Label keys and taint IDs.
    marks: BTreeSet<String>,
}

/// In this order, so that a mark is on record for as long as it may be on the Node.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    Record(Record),
    Node(NodeMarks),
}

pub(super) fn plan(
    wanted: &Marks,
    uid: &str,
    node: &NodeMarks,
    record: Option<&Record>,
) -> Vec<Step> {
    let recorded = record
        .filter(|record| record.node == uid)
        .map(|record| &record.marks);
    let wanted_ids: BTreeSet<_> = ids(&wanted.labels, &wanted.taints).collect();
    let mut ours = recorded.cloned().unwrap_or_else(|| {
        ids(&node.labels, &node.taints)
            .filter(|id| node.labels.contains_key(&receipt(id)))
            .collect()
    });
    ours.extend(wanted_ids.iter().cloned());

    let mut target = node.clone();
    target
        .labels
        .retain(|key, _| !ours.contains(key) && !key.starts_with(RECEIPT_PREFIX));
    target.labels.extend(wanted.labels.clone());
    target.taints.retain(|taint| {
        let id = taint_id(taint);
        taint.key != INITIALIZING_TAINT && (wanted_ids.contains(&id) || !ours.contains(&id))
    });
    for taint in &wanted.taints {
        match target
            .taints
            .iter_mut()
            .find(|held| taint_id(held) == taint_id(taint))
        {
            Some(held) => held.value.clone_from(&taint.value),
            None => target.taints.push(taint.clone()),
        }
    }

    let record = |marks| {
        Step::Record(Record {
            version: V1,
            node: uid.to_owned(),
            marks,
        })
    };
    let releases = ours != wanted_ids;
    let mut steps = Vec::new();
    if recorded != Some(&ours) {
        steps.push(record(ours));
    }
    // Before a mark is forgotten, even an empty write is made: it fails if `node` is out of date.
    if target != *node || releases {
        steps.push(Step::Node(target));
    }
    if releases {
        steps.push(record(wanted_ids));
    }
    steps
}

fn ids<'a>(
    labels: &'a BTreeMap<String, String>,
    taints: &'a [Taint],
) -> impl Iterator<Item = String> + 'a {
    labels.keys().cloned().chain(taints.iter().map(taint_id))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::marks::new_taint;
    use super::*;

    struct World {
        node: NodeMarks,
        record: Option<Record>,
    }

    impl World {
        fn registered_with(marks: &Marks) -> Self {
            let registration = marks.registration("token");
            Self {
                node: NodeMarks {
                    labels: registration.labels,
                    taints: registration.taints,
                },
                record: None,
            }
        }

        /// One reconcile that dies after `limit` writes. Returns how many were planned.
        fn pass(&mut self, wanted: &Marks, limit: usize) -> usize {
            let steps = plan(wanted, "uid", &self.node, self.record.as_ref());
            for step in steps.iter().take(limit).cloned() {
                match step {
                    Step::Record(record) => self.record = Some(record),
                    Step::Node(node) => self.node = node,
                }
            }
            steps.len()
        }
    }

    fn marks() -> impl Strategy<Value = Marks> {
        let key =
            || prop::sample::select(vec!["a", "b", "example.com/c", "node-role.kubernetes.io/d"]);
        let value = || prop::sample::select(vec!["x", "y"]);
        let effect = prop::sample::select(vec!["NoSchedule", "NoExecute"]);
        let labels = prop::collection::btree_map(key(), value(), 0..4);
        let taints = prop::collection::btree_map((key(), effect), value(), 0..4);
        (labels, taints).prop_map(|(labels, taints)| Marks {
            labels: labels
                .into_iter()
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
            taints: taints
                .into_iter()
                .map(|((key, effect), value)| Taint {
                    value: Some(value.into()),
                    ..new_taint(key, effect)
                })
                .collect(),
            problems: Vec::new(),
        })
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(256))]

        #[test]
        fn after_any_edits_and_crashes_a_node_has_the_pools_marks_and_all_foreign_ones(
            at_boot in marks(),
            edits in prop::collection::vec((marks(), 0..4_usize), 0..5),
            last in marks(),
        ) {
            let foreign = new_taint("a", "PreferNoSchedule");
            let mut world = World::registered_with(&at_boot);
            world.node.labels.insert("foreign".into(), "1".into());
            world.node.taints.push(foreign.clone());
            for (wanted, writes) in &edits {
                world.pass(wanted, *writes);
            }
            world.pass(&last, usize::MAX);
            prop_assert_eq!(world.pass(&last, usize::MAX), 0);

            let mut expected = NodeMarks { labels: last.labels, taints: last.taints };
            expected.labels.insert("foreign".into(), "1".into());
            expected.taints.push(foreign);
            expected.taints.sort_by_key(taint_id);
            world.node.taints.sort_by_key(taint_id);
            prop_assert_eq!(world.node, expected);
        }
    }

    #[test]
    fn a_key_that_the_pool_gave_up_is_free_for_others() {
        let with_label = Marks {
            labels: [("a".into(), "x".into())].into(),
            ..Marks::default()
        };
        let mut world = World::registered_with(&with_label);
        world.pass(&Marks::default(), usize::MAX);
        assert_eq!(world.node, NodeMarks::default());
        world.node.labels.insert("a".into(), "x".into());
        assert_eq!(world.pass(&Marks::default(), usize::MAX), 0);
    }

    #[test]
    fn a_receipt_counts_only_at_registration() {
        let mut world = World::registered_with(&Marks::default());
        world.pass(&Marks::default(), usize::MAX);
        let quarantine = new_taint("quarantine", "NoExecute");
        world
            .node
            .labels
            .insert(receipt(&taint_id(&quarantine)), String::new());
        world.node.taints.push(quarantine.clone());
        world.pass(&Marks::default(), usize::MAX);
        assert_eq!(
            world.node,
            NodeMarks {
                labels: BTreeMap::new(),
                taints: vec![quarantine]
            }
        );
    }
}

#[cfg(test)]
mod released {
    use hostel_api::{capi::Machine, node_pool::NodePool};
    use hostel_testkit::released::{hosted, management, named, opens_whole_until_later};
    use k8s_openapi::api::core::v1::Node;
    use kube::ResourceExt;

    use super::*;

    #[test]
    fn a_marked_node_is_left_as_it_is() {
        let mut machines = management::<Machine>().into_iter();
        let machine = (machines.find(|it| it.name_any().starts_with("burst-"))).unwrap();
        let record: Record = opens_whole_until_later(&machine.annotations()[crate::guest::RECORD]);
        let node: Node = named(hosted(), machine.node_name().unwrap());
        let marks = NodeMarks {
            labels: node.labels().clone(),
            taints: node.spec.clone().unwrap().taints.unwrap(),
        };
        let wanted = Marks::of(&named::<NodePool>(management(), "burst"));
        assert_eq!(
            plan(&wanted, &node.uid().unwrap(), &marks, Some(&record)),
            []
        );
    }
}
