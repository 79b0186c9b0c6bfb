//! Reads from workloads, pods and claims how a component is doing, and why.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, StatefulSet},
        core::v1::{ContainerStatus, PersistentVolumeClaim, Pod},
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;

use crate::{ComponentState, store::RESTORE_DATA};

/// Time enough for a volume to be made.
const SCHEDULING_LIMIT: SignedDuration = SignedDuration::from_secs(30);
/// Time enough for an image to be pulled, or a load balancer to be made.
pub(super) const START_LIMIT: SignedDuration = SignedDuration::from_mins(5);

pub(super) fn is_older(time: Option<&Time>, limit: SignedDuration, now: Timestamp) -> bool {
    time.is_some_and(|time| now.duration_since(time.0) > limit)
}

pub(super) fn of_deployment(
    deployment: &Deployment,
    pods: &[Arc<Pod>],
    now: Timestamp,
) -> ComponentState {
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas);
    let status = deployment.status.clone().unwrap_or_default();
    let mut conditions = status.conditions.into_iter().flatten();
    if let Some(refusal) = conditions.find(|it| it.type_ == "ReplicaFailure" && it.status == "True")
    {
        let message = refusal.message.unwrap_or_default();
        return ComponentState::Down(format!("cannot have its pods: {message}"));
    }
    let counts = [
        status.replicas,
        status.updated_replicas,
        status.ready_replicas,
    ];
    // A copy that is ending still serves, with its old keys, until its grace period is over.
    let still_serves = |pod: &Arc<Pod>| {
        pod.metadata
            .deletion_timestamp
            .as_ref()
            .is_some_and(|end| now < end.0)
    };
    let settled = status.observed_generation >= deployment.metadata.generation
        && counts == [wanted; 3]
        && !pods.iter().any(still_serves);
    judge(settled, pods, now)
}

pub(super) fn of_member(set: &StatefulSet, pods: &[Arc<Pod>], now: Timestamp) -> ComponentState {
    let status = set.status.clone().unwrap_or_default();
    let settled = status.observed_generation >= set.metadata.generation
        && [status.updated_replicas, status.ready_replicas] == [Some(1); 2]
        && (pods.iter()).any(|pod| pod.metadata.deletion_timestamp.is_none());
    if !settled && pods.iter().any(|pod| found_no_data(pod)) {
        let name = set.name_any();
        return ComponentState::DataLost(format!(
            "member {name} has lost its data; if other members serve the cluster, delete pvc/{name} and pod/{name}-0, and otherwise {RESTORE_DATA}"
        ));
    }
    judge(settled, pods, now)
}

/// Whether etcd last ended as it does on an empty volume: with nobody to join, or behind the log
/// that the others remember it to have.
fn found_no_data(pod: &Pod) -> bool {
    let containers = (pod.status.iter()).flat_map(|it| it.container_statuses.iter().flatten());
    (containers.filter(|container| !container.ready))
        .flat_map(|container| [&container.state, &container.last_state])
        .filter_map(|state| state.as_ref()?.terminated.as_ref()?.message.as_ref())
        .any(|log| log.contains("cannot fetch cluster info") || log.contains("raft log corrupted"))
}

fn judge(settled: bool, pods: &[Arc<Pod>], now: Timestamp) -> ComponentState {
    if settled {
        return ComponentState::Running;
    }
    let trouble = pods.iter().find_map(|pod| {
        let why = trouble(pod, now)?;
        Some(format!("pod {}/{} {why}", pod.namespace()?, pod.name_any()))
    });
    (stuck(pods, now).or(trouble)).map_or(ComponentState::Starting, ComponentState::Down)
}

/// Names a pod that should have ended.
pub(super) fn stuck(pods: &[Arc<Pod>], now: Timestamp) -> Option<String> {
    let overdue = |pod: &Pod| {
        is_older(
            pod.metadata.deletion_timestamp.as_ref(),
            SCHEDULING_LIMIT,
            now,
        )
    };
    let pod = pods.iter().find(|pod| overdue(pod))?;
    Some(format!(
        "pod {}/{} does not end; if its node is gone for good, delete that Node",
        pod.namespace()?,
        pod.name_any()
    ))
}

fn trouble(pod: &Pod, now: Timestamp) -> Option<String> {
    if pod.metadata.deletion_timestamp.is_some() {
        return None;
    }
    // An evicted pod lingers beside the one that replaced it.
    let status = (pod.status.as_ref()).filter(|it| it.phase.as_deref() != Some("Failed"))?;
    let unmet_for = |kind: &str, limit| {
        status.conditions.iter().flatten().find(|it| {
            it.type_ == kind
                && it.status != "True"
                && is_older(it.last_transition_time.as_ref(), limit, now)
        })
    };
    if let Some(condition) = unmet_for("PodScheduled", SCHEDULING_LIMIT) {
        let message = condition.message.as_deref().unwrap_or_default();
        return Some(format!("cannot be scheduled: {message}"));
    }
    let containers = [&status.init_container_statuses, &status.container_statuses];
    (containers.into_iter().flatten().flatten())
        .find_map(container_trouble)
        .or_else(|| {
            unmet_for("Ready", START_LIMIT)
                .map(|_| "is not ready; see its events and log".to_owned())
        })
}

fn container_trouble(container: &ContainerStatus) -> Option<String> {
    let waiting = container.state.as_ref().and_then(|it| it.waiting.as_ref());
    match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ErrImagePull" | "ImagePullBackOff" | "InvalidImageName") => Some(format!(
            "cannot pull {}; check the release, the image mirror and spec.pullSecret",
            container.image
        )),
        _ if container.restart_count > 0 && !container.ready => {
            Some("stopped and is not ready again; see its previous log".to_owned())
        }
        _ => None,
    }
}

/// `exists` tells whether there is a storage class of a name.
pub(super) fn of_claim(
    claim: &PersistentVolumeClaim,
    exists: impl Fn(&str) -> bool,
) -> Option<String> {
    let name = claim.name_any();
    if claim.metadata.deletion_timestamp.is_some() {
        return Some(format!(
            "member {name} is losing its volume; if it is the only member, take a backup now; then delete pod {name}-0 to let that finish"
        ));
    }
    let spec = claim.spec.as_ref().filter(|it| it.volume_name.is_none())?;
    match spec.storage_class_name.as_deref() {
        None => Some(format!(
            "member {name} has no volume: the management cluster has no default storage class; mark one as the default, or create the cluster with spec.etcd.managed.storage.persistentVolume.storageClassName"
        )),
        Some(class) if !class.is_empty() && !exists(class) => Some(format!(
            "member {name} has no volume: storage class {class:?} does not exist; create it"
        )),
        Some(_) => None,
    }
}
