//! How the operator and a node's agent agree on an in-place update.
//!
//! The operator names a revision on the Node and opens a Secret to it. The agent does the rest,
//! and keeps its progress on the Node, where it survives the reboot.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;

use crate::reported::node_condition;

/// The revision that the node should run. The operator writes it.
pub const DESIRED: &str = "machineconfiguration.openshift.io/desiredConfig";
/// The Secret in hostel's namespace that offers that revision. The operator writes it.
pub const OFFER: &str = "hostel.dev/update-secret";
/// The revision that the node last reported as running.
pub const CURRENT: &str = "machineconfiguration.openshift.io/currentConfig";
/// A [`State`].
pub const STATE: &str = "machineconfiguration.openshift.io/state";
/// What the update waits for, or why it failed.
pub const REASON: &str = "machineconfiguration.openshift.io/reason";

/// Keys of the Secret that [`OFFER`] names.
pub mod offer {
    pub const REVISION: &str = "revision";
    pub const USER_DATA: &str = "value";
    /// Absent if a drain may take any time.
    pub const DRAIN_TIMEOUT: &str = "drain-timeout-seconds";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Done,
    Working,
    /// Stays until an update succeeds, so that retrying does not set the pool going again.
    Degraded,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Done => "Done",
            Self::Working => "Working",
            Self::Degraded => "Degraded",
        }
    }
}

/// What a Node says about its update.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeUpdate {
    pub desired: Option<String>,
    pub current: Option<String>,
    pub state: State,
    pub reason: String,
    pub ready: bool,
    /// When `ready` last changed.
    pub since: Option<Timestamp>,
}

impl NodeUpdate {
    pub fn of(node: &Node) -> Self {
        let annotation = |key| node.metadata.annotations.as_ref()?.get(key).cloned();
        let ready = node_condition(node, "Ready");
        Self {
            desired: annotation(DESIRED).filter(|revision| !revision.is_empty()),
            current: annotation(CURRENT).filter(|revision| !revision.is_empty()),
            state: match annotation(STATE).as_deref() {
                None | Some("Done") => State::Done,
                Some("Degraded") => State::Degraded,
                Some(_) => State::Working,
            },
            reason: annotation(REASON).unwrap_or_default(),
            ready: ready.is_some_and(|condition| condition.status == "True"),
            since: ready.and_then(|condition| Some(condition.last_transition_time.as_ref()?.0)),
        }
    }

    /// From the moment the node is told to update until it has reported the end.
    pub fn is_under_way(&self) -> bool {
        self.state != State::Done || (self.desired.is_some() && self.desired != self.current)
    }
}
