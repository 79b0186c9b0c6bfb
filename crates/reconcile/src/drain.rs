//! Empties a Node through the Eviction API, one attempt at a time.
//!
//! Every request here is one that a kubelet may make about its own Node.

use std::collections::HashSet;
use std::fmt;
use std::time::Duration;

use futures::{StreamExt, stream};
use hostel_api::{keys::MIRROR_POD, names, reported::pod_has_ended};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, EvictParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::quote;

/// A pod with this label set to `skip` stays, and one with `wait-completed` is left to finish.
const DRAIN_LABEL: &str = "cluster.x-k8s.io/drain";
const PAGE_SIZE: u32 = 250;
/// The second gives a graceful stop to pods that arrived during a long first one.
const ROUNDS: u8 = 2;
/// Far more pods than a kubelet runs. It bounds what a hosted cluster can make a drain remember.
const MAX_AWAITED: usize = 5000;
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
    Running,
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
                Why::Running => write!(
                    f,
                    "{separator}pod {pod} is left to complete, as its label {DRAIN_LABEL} asks"
                )?,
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

/// One drain of one cordoned Node. Forgetting it, as a restart does, costs only more evictions.
///
/// A cordon does not stop a pod that tolerates it or names the Node, so the replacement of an
/// evicted pod may come straight back. The drain therefore goes in rounds, each of which evicts the
/// pods that are there at its start and waits until they are gone. After [`ROUNDS`] it evicts what
/// has come back, as disruption budgets allow, and no longer waits for that to stop.
#[derive(Debug, Default)]
pub struct Drain {
    round: u8,
    /// The [`Occupant::id`]s of this round.
    awaited: HashSet<String>,
}

impl Drain {
    /// Asks once for each eviction that is due, and waits for none.
    pub async fn attempt(
        &mut self,
        client: &Client,
        node: &str,
        options: &Options,
    ) -> kube::Result<Progress> {
        let (mut occupants, now) = (Vec::new(), Timestamp::now());
        each_unfinished_pod(client, node, |pod| {
            occupants.extend(Occupant::of(&pod, options, now));
        })
        .await?;
        let (due, waits) = self.choose(occupants);
        let outcomes = stream::iter(due).map(|pod| async move {
            let why = match pod.step {
                Step::AwaitCompletion => Why::Running,
                Step::AwaitTermination => Why::Terminating,
                Step::Evict => evict(client, &pod, options).await?,
            };
            let pod = quote(&format!("{}/{}", pod.namespace, pod.name));
            (waits || why != Why::Terminating).then_some(Left { why, pod })
        });
        let outcomes = outcomes.buffer_unordered(PARALLEL_EVICTIONS);
        let mut left: Vec<_> = outcomes.filter_map(std::future::ready).collect().await;
        left.sort();
        if left.is_empty() {
            *self = Self::default();
        }
        Ok(Progress { left })
    }

    /// The pods to deal with now, and whether to wait for those that terminate.
    fn choose(&mut self, mut occupants: Vec<Occupant>) -> (Vec<Occupant>, bool) {
        // A pod that is left to complete belongs to every round, so nothing is evicted over and over meanwhile.
        let is_due =
            |pod: &Occupant| pod.step == Step::AwaitCompletion || self.awaited.contains(&pod.id());
        if self.round > 0 && occupants.iter().any(is_due) {
            occupants.retain(is_due);
            return (occupants, true);
        }
        if self.round == ROUNDS {
            return (occupants, false);
        }
        self.round += 1;
        self.awaited = (occupants.iter().take(MAX_AWAITED).map(Occupant::id)).collect();
        (occupants, true)
    }
}

/// Visits every pod of the Node that has not finished. It fails rather than leave one out.
pub async fn each_unfinished_pod(
    client: &Client,
    node: &str,
    mut visit: impl FnMut(Pod),
) -> kube::Result<()> {
    let unfinished = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
    let mut params = ListParams::default().fields(&unfinished).limit(PAGE_SIZE);
    loop {
        let page = Api::<Pod>::all(client.clone()).list(&params).await?;
        page.items.into_iter().for_each(&mut visit);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// A pod that holds up the drain.
#[derive(Clone, Debug)]
struct Occupant {
    namespace: String,
    name: String,
    uid: Option<String>,
    step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    AwaitCompletion,
    AwaitTermination,
    Evict,
}

impl Occupant {
    fn of(pod: &Pod, options: &Options, now: Timestamp) -> Option<Self> {
        Some(Self {
            step: next_step(pod, options, now)?,
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid(),
        })
    }

    /// A digest, because it is kept between attempts and the server chooses how long a UID is.
    fn id(&self) -> String {
        names::digest(self.uid.as_deref().unwrap_or_default().as_bytes(), 16)
    }
}

/// `None` for a pod that stays.
fn next_step(pod: &Pod, options: &Options, now: Timestamp) -> Option<Step> {
    let from_daemon_set = pod
        .owner_references()
        .iter()
        .any(|owner| owner.controller == Some(true) && owner.kind == "DaemonSet");
    let asks_for = |behaviour: &str| {
        let value = pod.labels().get(DRAIN_LABEL);
        value.is_some_and(|value| value.eq_ignore_ascii_case(behaviour))
    };
    let stays = from_daemon_set
        || pod_has_ended(pod)
        || pod.annotations().contains_key(MIRROR_POD)
        || asks_for("skip");
    // A pod's deletionTimestamp is the end of its grace period.
    match &pod.metadata.deletion_timestamp {
        _ if stays => None,
        Some(deadline) if options.unreachable && deadline.0 <= now => None,
        // Cluster API takes both spellings.
        _ if asks_for("wait-completed") || asks_for("WaitCompleted") => Some(Step::AwaitCompletion),
        Some(_) => Some(Step::AwaitTermination),
        None => Some(Step::Evict),
    }
}

/// `None` if the pod had gone already.
async fn evict(client: &Client, pod: &Occupant, options: &Options) -> Option<Why> {
    let delete = DeleteParams {
        grace_period_seconds: options.unreachable.then_some(1),
        // A StatefulSet may have made a pod of this name elsewhere by now.
        preconditions: Some(Preconditions {
            uid: pod.uid.clone(),
            resource_version: None,
        }),
        ..DeleteParams::default()
    };
    let params = EvictParams {
        delete_options: Some(delete),
        ..EvictParams::default()
    };
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let why = match tokio::time::timeout(EVICTION_TIMEOUT, pods.evict(&pod.name, &params)).await {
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
    Some(Why::Refused(quote(&why)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(pod: serde_json::Value, unreachable: bool) -> Option<Step> {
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
            json!({"metadata": {"labels": {DRAIN_LABEL: "Skip"}}}),
            json!({"status": {"phase": "Succeeded"}}),
        ] {
            assert_eq!(step(pod, false), None);
        }
        assert_eq!(step(owned_by("ReplicaSet"), false), Some(Step::Evict));
        assert_eq!(step(json!({}), true), Some(Step::Evict));
    }

    #[test]
    fn only_an_unreachable_node_gives_up_on_overdue_pods() {
        let due = |time: &str| json!({"metadata": {"deletionTimestamp": time}});
        assert_eq!(
            step(due("2030-01-01T00:00:30Z"), false),
            Some(Step::AwaitTermination)
        );
        assert_eq!(step(due("2030-01-01T00:00:30Z"), true), None);
        assert_eq!(
            step(due("2030-01-01T00:01:30Z"), true),
            Some(Step::AwaitTermination)
        );
    }

    #[test]
    fn a_pod_that_keeps_coming_back_is_waited_for_twice_and_not_while_another_completes() {
        let pod = |uid: &str, step| Occupant {
            namespace: String::new(),
            name: uid.to_owned(),
            uid: Some(uid.to_owned()),
            step,
        };
        let job = pod("job", Step::AwaitCompletion);
        let mut drain = Drain::default();
        for (present, expected) in [
            (vec![job.clone(), pod("a", Step::Evict)], ("job a", true)),
            (vec![job, pod("b", Step::Evict)], ("job", true)),
            (vec![pod("b", Step::Evict)], ("b", true)),
            (
                vec![pod("b", Step::AwaitTermination), pod("c", Step::Evict)],
                ("b", true),
            ),
            (vec![pod("c", Step::Evict)], ("c", false)),
        ] {
            let (due, waits) = drain.choose(present);
            let due = Vec::from_iter(due.into_iter().map(|pod| pod.name)).join(" ");
            assert_eq!((due.as_str(), waits), expected);
        }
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
