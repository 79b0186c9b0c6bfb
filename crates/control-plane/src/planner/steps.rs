//! The order in which a control plane is brought up, and what each step waits for.

use std::time::Duration;

use hostel_api::hosted_cluster::controls::OVERLAP;
use hostel_reconcile::{Plan, Write};
use kube::ResourceExt;

use super::{Observed, Progress, Stop, keys, status};
use crate::{Component, ComponentState, Keys, Plane, Role, Settings, Site, objects, store};

/// How long one reconcile waits for a starting API server before it reports.
const START_GRACE: Duration = Duration::from_secs(1);
const STARTING_INTERVAL: Duration = Duration::from_millis(20);
const CHANGING_INTERVAL: Duration = Duration::from_secs(1);
pub const HEALTH_INTERVAL: Duration = Duration::from_secs(5);
/// Nothing but a certificate that ages needs a look at a sleeping cluster.
pub const RESTING_INTERVAL: Duration = Duration::from_secs(600);
/// The entry of the keys that says which data of an unmanaged etcd they belong to.
const DATA_UID: &str = "kube-system-uid";

/// What a control plane is to be. No `Debug`: it holds keys.
pub struct Desired {
    pub plane: Plane,
    pub settings: Settings,
    pub site: Site,
    pub keys: Keys,
    pub components: Vec<Component>,
    /// Some components may still run another version.
    pub(super) is_upgrade: bool,
    pub is_published: bool,
    /// Set if it is to run nothing.
    pub rest: Option<Rest>,
    /// It is starting after sleep, so requests are held for it.
    pub(super) holds_requests: bool,
}

#[derive(Clone, Copy)]
pub struct Rest {
    /// A backup needs it.
    pub keeps_etcd: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Ends this component, and those that come after it.
    StopFrom(Role),
    /// Takes the API server's connections, and holds the requests of users.
    HoldRequests,
    /// Lets those through to an API server that is ready.
    ReleaseRequests,
    Run(Role),
    /// Takes the place of `Run` while the component has settings that it has not taken before.
    Try(Role),
    /// Lets etcd be compacted and defragmented.
    MaintainEtcd,
    /// Writes what users and the other controllers need to reach the cluster.
    PublishAccess,
    /// Asks the API server whether it is ready, for up to this long.
    Probe(Duration),
    /// Reads the UID of the cluster's namespace `kube-system`.
    IdentifyData,
    InstallAddOns,
    /// Ends the phases of rotations that have all that they need.
    Rotate,
    /// Nothing more can be done until then.
    Wait(Duration),
}

impl Desired {
    /// Notes the step in `progress`, so that none is given twice.
    pub fn next_step(&self, progress: &mut Progress) -> Step {
        let step = match self.rest {
            _ if self.holds_requests && progress.done.is_empty() => Step::HoldRequests,
            _ if self.keys.restore().loading => self.while_loading(progress),
            Some(rest) => self.while_resting(rest, progress),
            None => match self.while_serving(progress) {
                Step::Run(role) if self.needs_trial(role) => Step::Try(role),
                step => step,
            },
        };
        progress.done.push(step);
        step
    }

    fn while_loading(&self, progress: &mut Progress) -> Step {
        progress.data = Some(Ok(()));
        progress.waiting = Some(store::LOADING.to_owned());
        match progress.done.last() {
            None | Some(Step::HoldRequests) => Step::StopFrom(Role::ApiServer),
            Some(Step::StopFrom(_)) if progress.have_ended => Step::Run(Role::Etcd),
            _ => Step::Wait(CHANGING_INTERVAL),
        }
    }

    /// The API server's own clients end first, or their requests would wake it again. Users' requests
    /// are taken before it ends, so that none is refused.
    fn while_resting(&self, rest: Rest, progress: &mut Progress) -> Step {
        progress.is_asleep.get_or_insert(false);
        let overlapping = |it| {
            (
                it,
                self.describe_rotation(it, "tokens of the old key are still accepted"),
            )
        };
        progress.rotating = Some(self.rotations().map(overlapping).collect());
        progress.rotated = self.keys.finished_rotations();
        match progress.done.last() {
            None => Step::StopFrom(Role::Tunnel),
            Some(Step::StopFrom(_)) if !progress.have_ended => Step::Wait(CHANGING_INTERVAL),
            Some(Step::StopFrom(Role::Tunnel)) => Step::HoldRequests,
            Some(Step::HoldRequests) => Step::PublishAccess,
            Some(Step::PublishAccess) => Step::StopFrom(Role::ApiServer),
            Some(Step::StopFrom(Role::ApiServer)) if rest.keeps_etcd => Step::Run(Role::Etcd),
            Some(Step::StopFrom(Role::ApiServer)) => Step::StopFrom(Role::Etcd),
            Some(_) => {
                progress.is_asleep = Some(true);
                let lifetime = self
                    .settings
                    .certificate_lifetime
                    .map(|it| it.unsigned_abs() / 6);
                let idle = lifetime.unwrap_or(RESTING_INTERVAL).min(RESTING_INTERVAL);
                Step::Wait(if rest.keeps_etcd {
                    CHANGING_INTERVAL
                } else {
                    idle
                })
            }
        }
    }

    fn while_serving(&self, progress: &mut Progress) -> Step {
        let all_run = progress.all_run(|_| true);
        let is_managed = self.settings.external_etcd.is_none();
        let Some(last) = progress.done.last().filter(|it| **it != Step::HoldRequests) else {
            progress.replicated = self.site.orchestrated && self.plane.highly_available;
            let restarting = |it| {
                (
                    it,
                    self.describe_rotation(it, "waiting for the components to restart"),
                )
            };
            progress.rotating = Some(self.rotations().map(restarting).collect());
            return Step::Run(Role::Etcd);
        };
        match *last {
            Step::Run(Role::Etcd) if is_managed => {
                progress.data = progress.data_of_members();
                // An API server without etcd exits, and is then started ever more slowly. Members
                // of a cluster that has served may be unready because they are full, which upkeep mends.
                match progress.has_quorum() || self.is_published {
                    true => Step::MaintainEtcd,
                    false => Step::Wait(CHANGING_INTERVAL),
                }
            }
            Step::Run(Role::Etcd) | Step::MaintainEtcd => Step::Run(Role::ApiServer),
            Step::Run(Role::ApiServer) => {
                progress.version = Some(self.settings.version);
                progress.rotated = self.keys.finished_rotations();
                Step::PublishAccess
            }
            Step::PublishAccess => Step::Probe(if all_run { START_GRACE } else { Duration::ZERO }),
            Step::Probe(_) if !progress.api_ready => Step::Wait(if all_run {
                STARTING_INTERVAL
            } else {
                CHANGING_INTERVAL
            }),
            Step::Probe(_) => Step::ReleaseRequests,
            Step::ReleaseRequests if !is_managed => Step::IdentifyData,
            Step::IdentifyData if matches!(progress.data, Some(Err(_))) => {
                Step::Wait(HEALTH_INTERVAL)
            }
            Step::ReleaseRequests | Step::IdentifyData => Step::InstallAddOns,
            Step::InstallAddOns => Step::Run(Role::Tunnel),
            Step::Run(role) => {
                // No client may be newer than the oldest API server.
                let may_follow =
                    !self.is_upgrade || progress.all_run(|role| role == Role::ApiServer);
                let next = Role::ALL.into_iter().find(|next| *next > role);
                progress.all_started = next.is_none();
                let is_changing = (progress.components.iter())
                    .any(|(_, state)| *state == ComponentState::Starting);
                let rest = Step::Wait(if is_changing {
                    CHANGING_INTERVAL
                } else {
                    HEALTH_INTERVAL
                });
                let is_settled = progress.all_started
                    && progress.all_run(|role| role != Role::CloudControllerManager);
                if is_settled && self.rotations().next().is_some() {
                    return Step::Rotate;
                }
                next.filter(|_| may_follow).map_or(rest, Step::Run)
            }
            Step::Rotate => {
                let is_busy =
                    (progress.rotating.iter().flatten()).any(|(_, it)| it.reason != OVERLAP);
                Step::Wait(if is_busy {
                    CHANGING_INTERVAL
                } else {
                    HEALTH_INTERVAL
                })
            }
            Step::StopFrom(_) | Step::HoldRequests | Step::Try(_) | Step::Wait(_) => {
                Step::Wait(HEALTH_INTERVAL)
            }
        }
    }

    pub fn access(&self, observed: &Observed) -> Plan {
        let cluster = &observed.cluster;
        let mut plan = Plan::default();
        for (wanted, live) in [
            (
                Some(objects::operator_kubeconfig(cluster, self)),
                &observed.operator_kubeconfig,
            ),
            (
                Some(objects::admin_kubeconfig(cluster, self)),
                &observed.kubeconfig,
            ),
            (
                objects::custom_kubeconfig(cluster, self),
                &observed.custom_kubeconfig,
            ),
        ] {
            match wanted {
                Some(wanted) => plan.ordered.push(Write::apply(wanted, live.as_deref())),
                None => plan.ordered.delete(
                    live.iter()
                        .filter(|it| objects::belongs_to(&***it, cluster)),
                ),
            }
        }
        let authority = objects::cluster_ca(cluster, &self.keys);
        plan.ordered
            .push(Write::apply(authority, observed.cluster_ca.as_deref()));
        if let Some(ignition) = &observed.ignition {
            let authority = objects::ignition_ca(cluster, &ignition.ca_pem);
            plan.ordered
                .push(Write::apply(authority, observed.ignition_ca.as_deref()));
        }
        plan
    }

    /// The operator's own way in, which it needs before the cluster is published.
    pub fn kubeconfig(&self, observed: &Observed) -> String {
        self.keys.kubeconfig(
            &observed.cluster.name_any(),
            "operator",
            &self.site.api_server.internal,
        )
    }

    /// Judges an etcd of the user's by the UID of `kube-system`. hostel cannot keep that etcd from
    /// starting empty, but an API server on an empty one makes the namespace anew. The error says
    /// that the data is lost; the write remembers the first UID.
    pub fn judge_data(
        &self,
        observed: &Observed,
        found: Option<String>,
    ) -> Result<Option<Write>, String> {
        match (self.keys.entries.get(DATA_UID), found) {
            (Some(known), found) if Some(known) != found.as_ref() => Err(
                "the unmanaged etcd no longer has this cluster's data; restore it with etcd's own tools".to_owned(),
            ),
            (None, Some(uid)) => {
                let mut keys = self.keys.clone();
                keys.entries.insert(DATA_UID.to_owned(), uid);
                Ok(Some(keys::store(observed, &keys)))
            }
            _ => Ok(None),
        }
    }
}

/// When to try again after a `stop` that is no failure: a new API server makes its namespaces and
/// priority classes just after it is ready.
pub fn interval_after(stop: &Stop, observed: &Observed, progress: &Progress) -> Option<Duration> {
    let is_early = matches!(stop, Stop::Api(error) if matches!(error.code, Some(403 | 404)));
    (is_early && progress.api_ready && !status::is_published(&observed.cluster))
        .then_some(STARTING_INTERVAL)
}
