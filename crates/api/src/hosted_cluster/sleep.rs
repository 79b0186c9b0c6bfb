//! The annotation that puts a cluster to sleep, and the status that follows it.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::HostedCluster;
use crate::node_pool::NodePool;

/// Each new value is one request. Its removal, or a value that begins with `false`, asks for waking.
pub const SLEEP: &str = "hostel.dev/sleep";
/// Annotation with the time until which a backup needs the etcd of a sleeping cluster.
pub const ETCD_NEEDED_UNTIL: &str = "hostel.dev/etcd-needed-until";
/// The reason of `Available=False` once nothing of a sleeping cluster runs.
pub const ASLEEP: &str = "Asleep";

/// Whether the cluster sleeps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SleepStatus {
    /// Awake, Draining, Asleep or Waking.
    pub state: SleepState,
    /// The value of the annotation hostel.dev/sleep that was last acted on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// The fewest nodes that its pools have asked for since it fell asleep. Asking for more wakes it.
    #[serde(default)]
    pub nodes: i32,
    /// Why it was not put to sleep.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

/// The states of a cluster, in the order in which they come round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SleepState {
    #[default]
    Awake,
    Draining,
    Asleep,
    Waking,
}

impl HostedCluster {
    pub fn sleep(&self) -> Option<&SleepStatus> {
        self.status.as_ref()?.sleep.as_ref()
    }

    pub fn sleep_state(&self) -> SleepState {
        self.sleep().map(|it| it.state).unwrap_or_default()
    }

    /// Whether it has no API server that controllers could rely on.
    pub fn is_down_on_purpose(&self) -> bool {
        self.has_moved() || matches!(self.sleep_state(), SleepState::Asleep | SleepState::Waking)
    }

    pub fn lends_etcd(&self, now: Timestamp) -> bool {
        let until = self.annotations().get(ETCD_NEEDED_UNTIL);
        until
            .and_then(|it| it.parse().ok())
            .is_some_and(|end: Timestamp| now < end)
    }

    /// One of its pools with the size that counts now: none, unless the cluster is awake.
    pub fn resized_for_sleep(&self, pool: &Arc<NodePool>) -> Arc<NodePool> {
        let mut pool = pool.clone();
        if self.sleep_state() != SleepState::Awake && pool.platform().makes_machines() {
            let spec = &mut Arc::make_mut(&mut pool).spec;
            (spec.replicas, spec.auto_scaling) = (Some(0), None);
        }
        pool
    }
}
