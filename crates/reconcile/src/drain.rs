//! Empties a Node through the Eviction API, one pass at a time.
//!
//! Every request here is one that a kubelet may make about its own Node.

use std::fmt;
use std::time::Duration;

use futures::{StreamExt, stream};
use hostel_api::{keys::MIRROR_POD, reported::pod_has_ended};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, EvictParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

/// A pod with this label set to `skip` stays.
const DRAIN_LABEL: &str = "cluster.x-k8s.io/drain";
/// Twice what Kubernetes supports on a node.
const MAX_PODS: u32 = 1000;
const PARALLEL_EVICTIONS: usize = 16;
const EVICTION_TIMEOUT: Duration = Duration::from_secs(5);
const PODS_NAMED: usize = 5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The kubelet does not answer, so nothing will confirm that a pod has stopped. Terminating
    /// pods then count as gone once their grace period is over.
    pub unreachable: bool,
}

/// The pods that still hold up a drain. The text is the same as long as the situation is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    left: Vec<Left>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Left {
    why: Why,
    pod: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Why {
    Refused(String),
    Terminating,
}

impl Progress {
    pub fn is_done(&self) -> bool {
        self.left.is_empty()
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_done() {
            return f.write_str("drained");
        }
        for (index, Left { why, pod }) in self.left.iter().take(PODS_NAMED).enumerate() {
            let separator = if index == 0 { "" } else { "; " };
            match why {
                Why::Refused(why) => write!(f, "{separator}pod {pod} cannot be evicted: {why}")?,
                Why::Terminating => write!(f, "{separator}pod {pod} is terminating")?,
            }
        }
        match self.left.len().saturating_sub(PODS_NAMED) {
            0 => Ok(()),
            more => write!(f, "; and {more} more"),
        }
    }
}

/// Keeps new pods off the Node.
pub async fn cordon(client: &Client, node: &str) -> Result<(), kube::Error> {
    set_unschedulable(client, node, Some(true)).await
}

/// Undoes [`cordon`].
pub async fn uncordon(client: &Client, node: &str) -> Result<(), kube::Error> {
    set_unschedulable(client, node, None).await
}

async fn set_unschedulable(client: &Client, node: &str, value: Option<bool>) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"spec": {"unschedulable": value}}));
    Api::<Node>::all(client.clone())
        .patch(node, &PatchParams::default(), &patch)
        .await
        .map(drop)
}

/// Asks once for the eviction of every pod that must leave a cordoned Node, and waits for none.
pub async fn drain(client: &Client, node: &str, options: &Options) -> kube::Result<Progress> {
    let on_node = ListParams::default()
        .fields(&format!("spec.nodeName={node}"))
        .limit(MAX_PODS);
    let pods = Api::<Pod>::all(client.clone()).list(&on_node).await?;
    let now = Timestamp::now();
    let outcomes = stream::iter(pods.items).map(|pod| async move {
        let why = match next_step(&pod, options, now) {
            Step::Ignore => return None,
            Step::Wait => Why::Terminating,
            Step::Evict => evict(client, &pod, options).await?,
        };
        let pod = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
        Some(Left { why, pod })
    });
    let outcomes: Vec<_> = outcomes
        .buffer_unordered(PARALLEL_EVICTIONS)
        .collect()
        .await;
    let mut left: Vec<_> = outcomes.into_iter().flatten().collect();
    left.sort();
    Ok(Progress { left })
}

#[derive(Debug, PartialEq, Eq)]
enum Step {
    Ignore,
    Wait,
    Evict,
}

fn next_step(pod: &Pod, options: &Options, now: Timestamp) -> Step {
    let from_daemon_set = pod
        .owner_references()
        .iter()
        .any(|owner| owner.controller == Some(true) && owner.kind == "DaemonSet");
    let stays = from_daemon_set
        || pod_has_ended(pod)
        || pod.annotations().contains_key(MIRROR_POD)
        || pod
            .labels()
            .get(DRAIN_LABEL)
            .is_some_and(|value| value == "skip");
    // A pod's deletionTimestamp is the end of its grace period.
    match &pod.metadata.deletion_timestamp {
        _ if stays => Step::Ignore,
        Some(deadline) if options.unreachable && deadline.0 <= now => Step::Ignore,
        Some(_) => Step::Wait,
        None => Step::Evict,
    }
}

/// `None` if the pod had gone already.
async fn evict(client: &Client, pod: &Pod, options: &Options) -> Option<Why> {
    let delete = DeleteParams {
        grace_period_seconds: options.unreachable.then_some(1),
        // A StatefulSet may have made a pod of this name elsewhere by now.
        preconditions: Some(Preconditions {
            uid: pod.uid(),
            resource_version: None,
        }),
        ..DeleteParams::default()
    };
    let params = EvictParams {
        delete_options: Some(delete),
        ..EvictParams::default()
    };
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let why =
        match tokio::time::timeout(EVICTION_TIMEOUT, pods.evict(&pod.name_any(), &params)).await {
            Ok(Ok(_)) => return Some(Why::Terminating),
            Ok(Err(kube::Error::Api(status))) if status.is_not_found() => return None,
            // The cause names the disruption budget; the message does not.
            Ok(Err(kube::Error::Api(status))) => {
                let cause = status
                    .details
                    .iter()
                    .flat_map(|details| &details.causes)
                    .next();
                cause
                    .map_or(&status.message, |cause| &cause.message)
                    .clone()
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the API server did not answer".to_owned(),
        };
    Some(Why::Refused(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(pod: serde_json::Value, unreachable: bool) -> Step {
        let now = "2030-01-01T00:01:00Z".parse().unwrap();
        next_step(
            &serde_json::from_value(pod).unwrap(),
            &Options { unreachable },
            now,
        )
    }

    fn owned_by(kind: &str) -> serde_json::Value {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "a", "uid": "1", "controller": true});
        json!({"metadata": {"ownerReferences": [owner]}})
    }

    #[test]
    fn pods_that_belong_to_the_node_or_have_finished_stay() {
        for pod in [
            owned_by("DaemonSet"),
            json!({"metadata": {"annotations": {MIRROR_POD: "x"}}}),
            json!({"metadata": {"labels": {DRAIN_LABEL: "skip"}}}),
            json!({"status": {"phase": "Succeeded"}}),
        ] {
            assert_eq!(step(pod, false), Step::Ignore);
        }
        assert_eq!(step(owned_by("ReplicaSet"), false), Step::Evict);
        assert_eq!(step(json!({}), true), Step::Evict);
    }

    #[test]
    fn only_an_unreachable_node_gives_up_on_overdue_pods() {
        let due = |time: &str| json!({"metadata": {"deletionTimestamp": time}});
        assert_eq!(step(due("2030-01-01T00:00:30Z"), false), Step::Wait);
        assert_eq!(step(due("2030-01-01T00:00:30Z"), true), Step::Ignore);
        assert_eq!(step(due("2030-01-01T00:01:30Z"), true), Step::Wait);
    }

    #[test]
    fn the_report_is_bounded() {
        let left = (0..8).map(|n| Left {
            why: Why::Terminating,
            pod: format!("ns/p{n}"),
        });
        let text = Progress {
            left: left.collect(),
        }
        .to_string();
        assert!(
            text.ends_with("pod ns/p4 is terminating; and 3 more"),
            "{text}"
        );
    }
}
