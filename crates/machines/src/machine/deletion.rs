//! The stages that a deleted Machine goes through. Its `Deleting` condition records the one reached.

use hostel_api::capi::{Machine, SKIP_DRAIN_ANNOTATION, condition};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::node::{NodeObservation, readiness};
use super::status::{HostReport, Observed};
use crate::objects::deadline;

/// Annotation on a Machine whose host is removed without a wait for its Node's volumes.
pub const SKIP_DETACH_ANNOTATION: &str =
    "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Drain,
    DetachVolumes,
    DeleteHost,
    /// Comes after the host is gone, or its kubelet could register again.
    DeleteNode,
}

impl Stage {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Drain => "DrainingNode",
            Self::DetachVolumes => "WaitingForVolumeDetach",
            Self::DeleteHost => "WaitingForInfrastructureDeletion",
            Self::DeleteNode => "DeletingNode",
        }
    }

    /// The stage that the Machine's status records.
    pub fn reached(machine: &Machine) -> Option<Self> {
        machine.metadata.deletion_timestamp.as_ref()?;
        let reason = &machine.condition(condition::DELETING)?.reason;
        [
            Self::Drain,
            Self::DetachVolumes,
            Self::DeleteHost,
            Self::DeleteNode,
        ]
        .into_iter()
        .find(|stage| stage.reason() == reason)
    }

    /// The first stage, from `from` on, that has work left.
    pub fn pending(from: Self, observed: &Observed, now: Timestamp) -> Self {
        let machine = observed.machine;
        let timeouts = machine.spec.deletion.clone().unwrap_or_default();
        let started = machine
            .status
            .as_ref()
            .and_then(|status| status.deletion.clone())
            .unwrap_or_default();
        let in_time = |start: Option<Time>, seconds| {
            start
                .and_then(|start| deadline(start.0, seconds))
                .is_none_or(|deadline| now < deadline)
        };
        let (may_have_pods, may_have_volumes) = match observed.node {
            _ if observed.cluster_is_going => (false, false),
            NodeObservation::Absent => (false, false),
            NodeObservation::Awaited | NodeObservation::Unreachable => {
                (machine.node_name().is_some(), machine.node_name().is_some())
            }
            NodeObservation::Present(node) => {
                let attached = node
                    .status
                    .as_ref()
                    .and_then(|status| status.volumes_attached.as_ref());
                // A dead kubelet unmounts nothing, so its volumes come off only with the host.
                (
                    true,
                    attached.is_some_and(|volumes| !volumes.is_empty())
                        && !observed.kubelet_is_dead(),
                )
            }
        };
        let drains = may_have_pods && !machine.annotations().contains_key(SKIP_DRAIN_ANNOTATION);

        if from <= Self::Drain
            && drains
            && in_time(
                started.node_drain_start_time,
                timeouts.node_drain_timeout_seconds,
            )
        {
            Self::Drain
        } else if from <= Self::DetachVolumes
            && drains
            && may_have_volumes
            && !machine.annotations().contains_key(SKIP_DETACH_ANNOTATION)
            && in_time(
                started.wait_for_node_volume_detach_start_time,
                timeouts.node_volume_detach_timeout_seconds,
            )
        {
            Self::DetachVolumes
        } else if from <= Self::DeleteHost && observed.host != Some(&HostReport::Gone) {
            Self::DeleteHost
        } else {
            Self::DeleteNode
        }
    }
}

impl Observed<'_> {
    pub fn kubelet_is_dead(&self) -> bool {
        self.host.is_some_and(HostReport::has_failed)
            || matches!(self.node, NodeObservation::Present(node) if readiness(node).is_none())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, joined, node, parse, provisioned};

    fn stage(machine: &Machine, node: NodeObservation, cluster_is_going: bool, now: i64) -> Stage {
        let observed = Observed {
            machine,
            host: None,
            node,
            cause: None,
            superseded: false,
            cluster_is_going,
        };
        Stage::pending(Stage::Drain, &observed, at(now))
    }

    #[test]
    fn each_wait_ends_with_its_own_timeout() {
        let mut machine = joined("a");
        machine.status.get_or_insert_default().deletion =
            parse(json!({"nodeDrainStartTime": at(0), "waitForNodeVolumeDetachStartTime": at(60)}));
        let with_volume = |ready| {
            let mut node = node("a", ready, 0);
            node.status.get_or_insert_default().volumes_attached =
                parse(json!([{"name": "v", "devicePath": ""}]));
            node
        };
        let (alive, dead) = (with_volume("True"), with_volume("Unknown"));
        assert_eq!(
            stage(&machine, NodeObservation::Present(&alive), false, 9999),
            Stage::Drain
        );

        machine.spec.deletion =
            parse(json!({"nodeDrainTimeoutSeconds": 60, "nodeVolumeDetachTimeoutSeconds": 30}));
        assert_eq!(
            stage(&machine, NodeObservation::Present(&alive), false, 59),
            Stage::Drain
        );
        assert_eq!(
            stage(&machine, NodeObservation::Present(&alive), false, 60),
            Stage::DetachVolumes
        );
        assert_eq!(
            stage(&machine, NodeObservation::Present(&dead), false, 60),
            Stage::DeleteHost
        );
        assert_eq!(
            stage(&machine, NodeObservation::Present(&alive), false, 90),
            Stage::DeleteHost
        );
    }

    #[test]
    fn a_drain_is_skipped_only_where_no_workload_can_be_left() {
        let node = node("a", "True", 0);
        assert_eq!(
            stage(&joined("a"), NodeObservation::Unreachable, false, 0),
            Stage::Drain
        );
        assert_eq!(
            stage(&joined("a"), NodeObservation::Absent, false, 0),
            Stage::DeleteHost
        );
        assert_eq!(
            stage(&joined("a"), NodeObservation::Present(&node), true, 0),
            Stage::DeleteHost
        );
        assert_eq!(
            stage(&provisioned("a"), NodeObservation::Unreachable, false, 0),
            Stage::DeleteHost
        );
    }
}
