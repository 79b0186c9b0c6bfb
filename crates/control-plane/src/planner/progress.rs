//! What one reconcile has done and found, from which both its next step and the status follow.

use std::collections::BTreeMap;

use hostel_api::{hosted_cluster::controls::Rotated, version::KubeVersion};
use hostel_reconcile::ConnectError;
use jiff::Timestamp;

use super::{Step, rotation::Rotating};
use crate::{Address, ComponentState, PkiError, Role, RuntimeError};

/// Why a reconcile ended early.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Api(#[from] hostel_reconcile::Error),
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error("the admin kubeconfig cannot be used: {0}")]
    Kubeconfig(#[from] ConnectError),
}

/// What one reconcile has found out. Fields stay empty when it did not get that far.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub release_problem: Option<String>,
    pub configuration_problem: Option<String>,
    pub awaits_wave: bool,
    /// A step that failed and will be tried again.
    pub failure: Option<String>,
    /// What is expected to come by itself.
    pub waiting: Option<String>,
    pub orchestrated: bool,
    pub replicated: bool,
    /// How the endpoints are published, or why they are not.
    pub infrastructure: Option<Result<String, String>>,
    /// The version of the API servers that were started.
    pub version: Option<KubeVersion>,
    pub api_server: Option<Address>,
    pub ignition_endpoint: Option<String>,
    pub components: Vec<(Role, ComponentState)>,
    /// No component is held back.
    pub all_started: bool,
    pub api_ready: bool,
    /// Whether etcd has the cluster's data, or else the remedy. Without news, the last finding stands.
    pub data: Option<Result<(), String>>,
    /// When certificates ended that could not be renewed.
    pub expired: Option<Timestamp>,
    pub add_ons_installed: bool,
    pub has_custom_kubeconfig: Option<bool>,
    /// The rotations under way. Without news, the last finding stands.
    pub rotating: Option<BTreeMap<Rotated, Rotating>>,
    /// The requests for rotations that have been carried out.
    pub rotated: BTreeMap<String, String>,
    /// The steps that have been taken.
    pub(super) done: Vec<Step>,
    /// Whether the components that the last step stopped have all ended.
    pub have_ended: bool,
    /// Set for a cluster that sleeps, to whether its API server has ended.
    pub is_asleep: Option<bool>,
}

impl Progress {
    /// Why the operator would refuse the spec.
    pub fn refusals(self) -> Vec<String> {
        self.release_problem
            .into_iter()
            .chain(self.configuration_problem)
            .collect()
    }

    /// Records why the reconcile cannot go on.
    pub fn note(&mut self, stop: Stop) {
        match stop {
            Stop::Invalid(problem) | Stop::Runtime(RuntimeError::Invalid(problem)) => {
                self.configuration_problem.get_or_insert(problem);
            }
            Stop::Runtime(RuntimeError::Waiting(what)) => self.waiting = Some(what),
            failure => self.failure = Some(failure.to_string()),
        }
    }

    pub fn all_run(&self, among: impl Fn(Role) -> bool) -> bool {
        (self.components.iter())
            .all(|(role, state)| !among(*role) || *state == ComponentState::Running)
    }

    pub fn has_quorum(&self) -> bool {
        let members = self.components.iter().filter(|it| it.0 == Role::Etcd);
        let running = members.clone().filter(|it| it.1 == ComponentState::Running);
        running.count() * 2 > members.count()
    }

    /// One member's loss is mended from the others, as long as they have a quorum.
    pub fn data_of_members(&self) -> Option<Result<(), String>> {
        if self.has_quorum() {
            return Some(Ok(()));
        }
        self.components
            .iter()
            .find_map(|(role, state)| match state {
                ComponentState::DataLost(why) => Some(Err(format!("{role} {why}"))),
                _ => None,
            })
    }

    /// A line for each component `among` the roles that is down.
    pub(super) fn down(&self, among: impl Fn(Role) -> bool) -> Option<String> {
        let lines = self
            .components
            .iter()
            .filter_map(|(role, state)| match state {
                ComponentState::Down(why) | ComponentState::DataLost(why) if among(*role) => {
                    Some(format!("{role} {why}"))
                }
                _ => None,
            });
        Some(lines.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
    }
}
