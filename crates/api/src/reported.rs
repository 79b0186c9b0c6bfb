//! What kubelets report of Nodes and Pods.

use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod, PodStatus};

pub fn node_condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == kind)
}

pub fn node_is_ready(node: &Node) -> bool {
    node_condition(node, "Ready").is_some_and(|ready| ready.status == "True")
}

pub fn pod_has_ended(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(is_final)
}

/// Whether a pod with this status will never run again.
pub fn is_final(status: &PodStatus) -> bool {
    matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
}
