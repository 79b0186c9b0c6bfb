//! Which pods ask for a node, and which keep theirs.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::keys::MIRROR_POD;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::ResourceExt;

use super::settings::Settings;
use crate::demand::pods::CONSUMES;
use crate::packing::{PodGroup, PodShape, selects};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// Bounds the work of one reconcile. The rest get their turn when these have been scheduled.
const MAX_WAITING_SHAPES: usize = 1000;

/// Alike pods that the scheduler has found no node for.
pub(super) struct Waiting<'a> {
    pub group: PodGroup,
    pub first: &'a Arc<Pod>,
}

/// The largest first.
pub(super) fn waiting<'a>(pods: &'a [Arc<Pod>], settings: &Settings) -> Vec<Waiting<'a>> {
    let mut pods = Vec::from_iter(pods.iter().filter(|pod| asks_for_a_node(pod, settings)));
    // Under a flood the newest are served, so that pods which nothing can help block nobody.
    pods.sort_by_key(|pod| std::cmp::Reverse(pod.creation_timestamp()));
    let mut alike = BTreeMap::<PodShape, (u32, &Arc<Pod>)>::new();
    for pod in pods {
        if let Ok(shape) = PodShape::of_pod(pod)
            && (alike.len() < MAX_WAITING_SHAPES || alike.contains_key(&shape))
        {
            let (count, first) = alike.entry(shape).or_insert((0, pod));
            (*count, *first) = (*count + 1, pod);
        }
    }
    let mut groups = Vec::from_iter(alike.into_iter().map(|(pod, (count, first))| Waiting {
        group: PodGroup { pod, count },
        first,
    }));
    groups.sort_by(|a, b| {
        (crate::packing::worth(&b.group.pod.requests))
            .total_cmp(&crate::packing::worth(&a.group.pod.requests))
    });
    groups
}

fn asks_for_a_node(pod: &Pod, settings: &Settings) -> bool {
    let (Some(spec), Some(status)) = (&pod.spec, &pod.status) else {
        return false;
    };
    let is_unschedulable = status.conditions.iter().flatten().any(|it| {
        it.type_ == "PodScheduled"
            && it.status == "False"
            && it.reason.as_deref() == Some("Unschedulable")
    });
    is_unschedulable
        && spec.node_name.is_none()
        && status.phase.as_deref() == Some("Pending")
        // The scheduler is already making room for a nominated pod.
        && status.nominated_node_name.as_deref().is_none_or(str::is_empty)
        && !consumes_request(pod)
        && !goes_with_its_node(pod)
        && !is_expendable(pod, settings)
}

/// It needs no other place when its node goes.
pub(super) fn goes_with_its_node(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
        || pod.annotations().contains_key(MIRROR_POD)
        || controller_kind(pod) == Some("DaemonSet")
}

pub(super) fn is_expendable(pod: &Pod, settings: &Settings) -> bool {
    let priority = pod.spec.as_ref().and_then(|spec| spec.priority);
    i64::from(priority.unwrap_or_default()) < settings.priority_threshold
}

/// Whether the pod must not be evicted to save a node.
pub(super) fn must_stay(pod: &Pod, shape: &PodShape, budgets: &[Arc<PodDisruptionBudget>]) -> bool {
    let own = Vec::from_iter(budgets.iter().filter(|budget| {
        let selector = budget.spec.as_ref().and_then(|spec| spec.selector.as_ref());
        budget.metadata.namespace == pod.metadata.namespace && selects(selector, pod.labels())
    }));
    // The API server refuses to evict a pod that has two budgets.
    if own.len() > 1 || !own.iter().all(|budget| allows_eviction(budget)) {
        return true;
    }
    match pod.annotations().get(SAFE_TO_EVICT).map(String::as_str) {
        Some("true") => false,
        Some("false") => true,
        _ => {
            controller_kind(pod).is_none()
                || consumes_request(pod)
                || shape.has_other_needs
                || (own.is_empty() && pod.metadata.namespace.as_deref() == Some("kube-system"))
        }
    }
}

fn allows_eviction(budget: &PodDisruptionBudget) -> bool {
    budget.status.as_ref().is_some_and(|status| {
        status.observed_generation >= budget.metadata.generation && status.disruptions_allowed > 0
    })
}

/// Its request has its own nodes, or has booked room.
fn consumes_request(pod: &Pod) -> bool {
    (CONSUMES.iter()).any(|key| pod.annotations().contains_key(*key))
}

fn controller_kind(pod: &Pod) -> Option<&str> {
    let mut owners = pod.owner_references().iter();
    Some(&owners.find(|owner| owner.controller == Some(true))?.kind)
}
