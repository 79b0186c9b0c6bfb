//! A pool's node labels and taints, noted on its Machines in the form that upstream reads.
//!
//! They stay out of a MachineDeployment's template, where an edit could start a rollout.

use std::collections::BTreeMap;

use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Write, Writes};

use super::Scope;
use crate::owner::{annotate, annotation};

const LABEL_PREFIX: &str = "managed.hypershift.openshift.io.";
pub(super) const TAINTS: &str = "hypershift.openshift.io/nodePoolTaints";

pub(super) fn note_labels(pool: &NodePool, labels: &mut BTreeMap<String, String>) {
    labels.retain(|key, _| !key.starts_with(LABEL_PREFIX));
    let prefixed = (pool.spec.node_labels.iter())
        .map(|(key, value)| (format!("{LABEL_PREFIX}{key}"), value.clone()));
    // A key that the prefix makes too long still reaches Nodes, which get theirs from the pool.
    labels.extend(prefixed.filter(|(key, _)| match key.split_once('/') {
        Some((domain, _)) => domain.len() <= 253,
        None => key.len() <= 63,
    }));
}

/// A JSON array, or `null` for none.
pub(super) fn taints(pool: &NodePool) -> String {
    let taints = Some(&pool.spec.taints).filter(|taints| !taints.is_empty());
    serde_json::to_string(&taints).unwrap_or_default()
}

pub(super) fn note_on_machines(scope: Scope, writes: &mut Writes) {
    let taints = taints(scope.pool);
    let staying = scope
        .owned
        .machines
        .iter()
        .filter(|it| it.metadata.deletion_timestamp.is_none());
    for machine in staying {
        let mut labels = machine.metadata.labels.clone().unwrap_or_default();
        note_labels(scope.pool, &mut labels);
        let labels = (!labels.is_empty()).then_some(labels);
        let noted = annotation(&machine.metadata, TAINTS).unwrap_or("null");
        if labels != machine.metadata.labels || noted != taints {
            writes.push(
                Write::edit(machine, |machine| {
                    machine.metadata.labels = labels;
                    annotate(&mut machine.metadata, TAINTS, taints.clone());
                })
                .map(Write::unconditional),
            );
        }
    }
}
