//! Which pods ask for a node, and which keep theirs.

use std::sync::Arc;

use hostel_api::keys::MIRROR_POD;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::ResourceExt;

use super::{plan::World, settings::Settings};
use crate::demand::pods::{CONSUMES, denial};
use crate::packing::{NodeShape, PodGroup, alike, selects};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// The names of volumes that may be lost, joined by commas.
const SAFE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
/// Bounds the work of one reconcile. The rest get their turn when these have been scheduled.
const MAX_WAITING_SHAPES: usize = 1000;

/// Alike pods that the scheduler has found no node for, each group with its oldest pod.
pub(super) fn waiting<'a>(world: &'a World, nodes: &[NodeShape]) -> Vec<(PodGroup, &'a Arc<Pod>)> {
    let mut pods = Vec::from_iter(
        world
            .pods
            .iter()
            .filter(|pod| asks_for_a_node(pod, &world.settings)),
    );
    // Under a flood the newest are served, so that pods which nothing can help block nobody.
    pods.sort_by_key(|pod| std::cmp::Reverse(pod.creation_timestamp()));
    alike(&pods, nodes, &world.context, MAX_WAITING_SHAPES)
}

fn asks_for_a_node(pod: &Pod, settings: &Settings) -> bool {
    denial(pod).is_some()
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
        || pod.labels().contains_key(hostel_api::keys::ADD_ON)
}

/// Whether the pod must not be evicted to save a node.
pub(super) fn must_stay(pod: &Pod, budgets: &[Arc<PodDisruptionBudget>]) -> bool {
    let own = Vec::from_iter(budgets_of(pod, budgets));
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
                || has_data_on_its_node(pod)
                || (own.is_empty() && pod.metadata.namespace.as_deref() == Some("kube-system"))
        }
    }
}

pub(super) fn budgets_of<'a>(
    pod: &Pod,
    budgets: &'a [Arc<PodDisruptionBudget>],
) -> impl Iterator<Item = &'a Arc<PodDisruptionBudget>> {
    budgets.iter().filter(|budget| {
        let selector = budget.spec.as_ref().and_then(|spec| spec.selector.as_ref());
        budget.metadata.namespace == pod.metadata.namespace && selects(selector, pod.labels())
    })
}

fn has_data_on_its_node(pod: &Pod) -> bool {
    let safe = pod
        .annotations()
        .get(SAFE_VOLUMES)
        .map_or("", String::as_str);
    let mut volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten());
    volumes.any(|volume| {
        let is_on_disk = volume
            .empty_dir
            .as_ref()
            .is_some_and(|it| it.medium.as_deref() != Some("Memory"));
        (is_on_disk || volume.host_path.is_some())
            && !safe.split(',').any(|name| name.trim() == volume.name)
    })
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
