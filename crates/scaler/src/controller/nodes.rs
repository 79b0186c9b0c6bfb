//! Counts each pool's Nodes, the one measure of progress that every back end has.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hostel_api::{keys::INITIALIZING_TAINT, reported::pod_has_ended, tuning_status::STARTUP_TAINT};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::{
    backend::Pool,
    claim,
    demand::pods,
    packing::{self, Context, NOT_READY_TAINT, NodeShape, Resources},
    planner::Nodes,
};

/// A node with one of these is Ready, but has yet to get its labels or its tuning, or to be opened by
/// the node controller. A job that started now could put its pods on the wrong nodes.
const STARTING: [&str; 3] = [INITIALIZING_TAINT, STARTUP_TAINT, NOT_READY_TAINT];

/// What matters of a Node of one of the scaler's pools.
#[derive(PartialEq)]
pub(super) struct Member {
    pool: String,
    workload: Option<String>,
    is_up: bool,
    usable: bool,
    devices: Resources,
}

impl Member {
    pub fn of(node: &Node) -> Option<Self> {
        let pool = node.labels().get(claim::POOL)?.clone();
        let workload = node.labels().get(claim::WORKLOAD).cloned();
        let cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true);
        let mut taints = node
            .spec
            .iter()
            .flat_map(|spec| spec.taints.iter().flatten());
        let barred = taints.any(|taint| {
            STARTING.contains(&taint.key.as_str())
                || taint.key == claim::WORKLOAD && taint.value != workload
        });
        Some(Self {
            is_up: packing::is_ready(node),
            usable: packing::is_ready(node) && !cordoned && !barred,
            devices: NodeShape::of_node(node, &Context::default()).free.devices(),
            pool,
            workload,
        })
    }
}

/// `foreseen` has nodes by instance type, of which the devices count.
pub(crate) fn count(
    pools: &[Pool],
    nodes: &[Arc<Node>],
    pods: &[Arc<Pod>],
    foreseen: &BTreeMap<String, NodeShape>,
) -> HashMap<String, Nodes> {
    let holders: HashMap<_, _> = (pools.iter())
        .map(|pool| (&pool.spec.name, &pool.spec))
        .collect();
    let mut counts = HashMap::<String, Nodes>::new();
    let mut pool_of = HashMap::new();
    for node in nodes {
        if let Some(member) = Member::of(node)
            && let Some((pool, spec)) = holders.get_key_value(&member.pool)
        {
            let count = counts.entry(member.pool).or_default();
            count.present += 1;
            let is_ready =
                member.usable && member.workload.as_ref() == spec.labels.get(claim::WORKLOAD);
            let has_devices = foreseen
                .get(&spec.instance_type)
                .is_none_or(|it| member.devices.covers(&it.free.devices()));
            count.ready += u32::from(is_ready && has_devices);
            count.without_devices += u32::from(member.is_up && !has_devices);
            pool_of.insert(node.metadata.name.as_deref().unwrap_or_default(), *pool);
        }
    }
    for pod in pods.iter().filter(|pod| !pod_has_ended(pod)) {
        let comes_with_node = (pod.owner_references().iter())
            .any(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node"));
        let pool = pods::node_name(pod).and_then(|node| pool_of.get(node));
        if let Some(count) = pool.and_then(|pool| counts.get_mut(*pool)) {
            count.busy |= !comes_with_node && pod.metadata.deletion_timestamp.is_none();
        }
    }
    counts
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_ready_node_is_usable_only_once_it_takes_pods() {
        let usable = |key: &str| {
            let node = json!({
                "metadata": {"labels": {claim::POOL: "p"}},
                "spec": {"taints": [{"key": key, "effect": "NoSchedule"}]},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            });
            Member::of(&serde_json::from_value(node).unwrap())
                .unwrap()
                .usable
        };
        assert!(usable("example.com/other"));
        assert!(!usable("node.kubernetes.io/not-ready"));
    }
}
