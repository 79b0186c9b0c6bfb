//! Chooses the revision and template that a pool's new machines get, and what follows from that.

use std::{borrow::Cow, sync::Arc};

use hostel_api::aws_machine::DEFAULT_AMI;
use hostel_api::capi::Machine;
use hostel_api::hosted_cluster::policies::WAITING_FOR_WAVE;
use hostel_api::tuning_status::{Gate, VALID_TUNING_CONFIG};
use hostel_api::{conditions, keys};
use hostel_reconcile::Writes;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;

use super::{Inputs, Observed, Programs, deferral::DEFERRED};
use crate::capi::fleet::{self, Blueprint, Fleet, State};
use crate::capi::is_open_invitation;
use crate::capi::{Scope, health, infra_id};
use crate::checks::{self, Consequence, Finding, Pause};
use crate::owned::boots_from;
use crate::owner::annotate;
use crate::revision::PackedRevision;
use crate::tokens::lifecycle::{self, Endpoint, Keeper, Usage};
use crate::tokens::{self, Credential, Token, user_data_secret_name};
use crate::{condition, config, tuning};

/// Annotations on a pool that name what its last finished rollout brought.
pub(super) const CURRENT_CONFIG: &str = "hypershift.openshift.io/nodePoolCurrentConfig";
const CURRENT_REVISION: &str = crate::capi::handshake::CURRENT;
pub(super) const CURRENT_TEMPLATE: &str = "hypershift.openshift.io/nodePoolPlatformMachineTemplate";

/// Why the pool stays on the revision that it has.
#[derive(Clone, Debug)]
pub struct Hold {
    /// As the condition `RolloutBlocked` has it.
    pub reason: &'static str,
    pub message: String,
}

/// What new machines get.
#[derive(Clone)]
pub struct Target {
    /// `None` only if the pool is held on a revision whose token Secret was removed.
    pub revision: Option<PackedRevision>,
    /// `None` where users bring the machines.
    pub blueprint: Option<Blueprint>,
}

impl Target {
    pub fn template(&self) -> Option<&str> {
        Some(&self.blueprint.as_ref()?.template.name)
    }

    fn identity(&self) -> (Option<&String>, Option<&Blueprint>) {
        (
            self.revision.as_ref().map(|revision| &revision.id),
            self.blueprint.as_ref(),
        )
    }

    /// Lets a held pool get back a token that was deleted, if its inputs still describe it.
    fn or_revision_of(self, wanted: Option<Self>) -> Self {
        let id = self.blueprint.as_ref().map(|blueprint| &blueprint.revision);
        let again = wanted
            .and_then(|it| it.revision)
            .filter(|it| Some(&it.id) == id);
        Self {
            revision: self.revision.or(again),
            ..self
        }
    }
}

/// The decisions that both the writes and the status follow from.
pub(super) struct Choice<'a> {
    pub scope: Scope<'a>,
    pub inputs: &'a Inputs,
    pub now: Timestamp,
    pub fleet: &'static dyn Fleet,
    pub state: Option<State<'a>>,
    pub tokens: Vec<Token>,
    endpoint: Option<Endpoint>,
    pub findings: Vec<Finding>,
    pub gate: Gate,
    pub pause: Pause,
    pub hold: Option<Hold>,
    /// What the spec asks for. `None` if it cannot be read.
    pub wanted: Option<Target>,
    /// `None` for a pool that has never been able to start.
    pub target: Option<Target>,
}

impl<'a> Choice<'a> {
    pub fn new(scope: Scope<'a>, observed: &'a Observed, now: Timestamp) -> Self {
        let Scope {
            cluster,
            pool,
            platform,
            owned,
            ..
        } = scope;
        let inputs = &*observed.inputs;
        let fleet = fleet::of(pool.spec.management.upgrade_type);
        let state = fleet.state(scope);
        let finished = state.as_ref().filter(|state| state.finished);
        let finished = finished.and_then(|state| state.template.spec.version.as_deref());
        // A pool that waits for its wave is judged by the version that its control plane is about to have.
        let mut judge = Cow::Borrowed(cluster);
        if observed.awaits_wave
            && let Some(status) = &mut judge.to_mut().status
        {
            status.version = None;
        }
        let mut findings = checks::of_spec(&judge, pool, finished);
        let valid = (inputs.config.as_ref().map_err(Clone::clone))
            .and_then(|_| config::check_core(pool, &inputs.core));
        findings.push(Finding::validated(condition::VALID_MACHINE_CONFIG, &valid));
        findings.extend(platform.findings());
        let endpoint = endpoint(observed)
            .map_err(|finding| findings.push(finding))
            .ok();
        let copies = inputs.tuning.as_deref().ok();
        let mut choice = Self {
            scope,
            inputs,
            now,
            fleet,
            state,
            tokens: lifecycle::read(&owned.secrets).flatten().collect(),
            endpoint,
            findings,
            gate: tuning::gate(
                cluster,
                copies,
                pool.tuning_basis().as_deref(),
                &owned.config_maps,
            ),
            pause: Pause::of(cluster, pool, now),
            hold: None,
            wanted: None,
            target: None,
        };
        let (wanted, running) = (choice.read_wanted(), choice.running());
        let settled = wanted.as_ref().zip(running.as_ref());
        let settled = settled.is_some_and(|(wanted, now)| wanted.identity() == now.identity());
        choice.hold = choice
            .reason_to_hold(running.is_none())
            .or_else(|| {
                choice
                    .wait_for_wave(running.as_ref())
                    .filter(|_| observed.awaits_wave)
            })
            .or_else(|| lack_of(&observed.programs))
            .filter(|_| !settled || choice.is_refused());
        choice.wanted.clone_from(&wanted);
        let held = choice.hold.is_some() || choice.pause.active;
        choice.target = if held {
            running.map(|it| it.or_revision_of(wanted))
        } else {
            wanted
        };
        choice
            .findings
            .push(Finding::validated(VALID_TUNING_CONFIG, &inputs.tuning));
        choice
    }

    fn is_refused(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.consequence == Consequence::Refuse)
    }

    fn read_wanted(&self) -> Option<Target> {
        let revision = self.deferred().or(self.inputs.revision())?.clone();
        let blueprint = self
            .scope
            .platform
            .template()
            .map(|template| Blueprint::new(&revision, template));
        Some(Target {
            revision: Some(revision),
            blueprint,
        })
    }

    /// What the last reconcile that was not held left new machines to get.
    pub fn running(&self) -> Option<Target> {
        if !self.scope.makes_machines() {
            let revision = Some(tokens::target(&self.tokens)?.packed.clone());
            return Some(Target {
                revision,
                blueprint: None,
            });
        }
        let blueprint = self.state.as_ref()?.blueprint(&self.scope.owner.name)?;
        let revision = self
            .token(&blueprint.revision)
            .map(|token| token.packed.clone());
        Some(Target {
            revision,
            blueprint: Some(blueprint),
        })
    }

    pub fn token(&self, revision: &str) -> Option<&Token> {
        self.tokens.iter().find(|token| token.revision == revision)
    }

    fn reason_to_hold(&self, first: bool) -> Option<Hold> {
        let hold = |reason, message: &str| {
            Some(Hold {
                reason,
                message: message.to_owned(),
            })
        };
        let finding = |wanted| self.findings.iter().find(|it| it.consequence == wanted);
        if let Some(finding) = finding(Consequence::Refuse) {
            return hold("InvalidConfiguration", &finding.message);
        }
        let cluster = self.scope.cluster;
        let available = cluster
            .status
            .as_ref()
            .is_some_and(|it| it.kubeconfig.is_some());
        if !available || infra_id(cluster).is_empty() {
            return hold(
                "WaitingForControlPlane",
                "the control plane is not available yet",
            );
        }
        if let Some(finding) = finding(Consequence::Wait) {
            return hold("WaitingForControlPlane", &finding.message);
        }
        // A pool that runs keeps its last good tuning. Where there is none, a first machine would
        // only be replaced, and another configuration may differ only by tuning that was lost.
        let needs_tuning = first || self.changes_config();
        match (&self.inputs.tuning, &self.gate) {
            (Err(error), gate) if first || (needs_tuning && *gate == Gate::Untuned) => {
                hold("InvalidConfiguration", &error.to_string())
            }
            (_, Gate::Waiting(_)) => hold(
                "WaitingForTuning",
                "the tuning controller has not judged spec.tuningConfig yet",
            ),
            (_, Gate::Judged(verdict)) if needs_tuning && !verdict.bootable => {
                match conditions::is_true(&verdict.conditions, VALID_TUNING_CONFIG) {
                    true => hold(
                        "WaitingForTuning",
                        "the kernel arguments of spec.tuningConfig are not settled; see TuningConsistent",
                    ),
                    false => hold(
                        "InvalidConfiguration",
                        "spec.tuningConfig is not valid; see ValidTuningConfig",
                    ),
                }
            }
            _ => None,
        }
    }

    /// Only a change of version waits, and a first machine that would be ahead of its control plane.
    fn wait_for_wave(&self, running: Option<&Target>) -> Option<Hold> {
        let wanted = self.inputs.revision()?.kubernetes_version;
        let waits = match running {
            Some(running) => running
                .revision
                .as_ref()
                .is_none_or(|it| it.kubernetes_version != wanted),
            None => self
                .scope
                .cluster
                .reached_version()
                .is_some_and(|it| it.minor < wanted.minor),
        };
        waits.then(|| Hold {
            reason: WAITING_FOR_WAVE,
            message: format!(
                "Kubernetes {wanted} waits for the cluster's wave, and then for its control plane"
            ),
        })
    }

    /// Whether the pool asks for another node configuration than it runs, or that is unknown.
    fn changes_config(&self) -> bool {
        let config = |target: Option<Target>| Some(target?.revision?.config_id);
        config(self.read_wanted()) != config(self.running())
    }

    /// Returns when the tokens next need attention.
    pub fn write_target(
        &self,
        mint: &mut dyn FnMut() -> Credential,
        ordered: &mut Writes,
        independent: &mut Writes,
    ) -> Option<Timestamp> {
        let (scope, target) = (self.scope, self.target.as_ref()?);
        let mut keeper = Keeper {
            pool: scope.owner,
            namespace: scope.namespace,
            secrets: &scope.owned.secrets,
            endpoint: self.endpoint.as_ref(),
            now: self.now,
            mint,
            due: None,
        };
        if let Some(revision) = &target.revision {
            keeper.activate(revision, ordered);
        }
        if let Some(blueprint) = target.blueprint.as_ref().filter(|_| !self.pause.active) {
            if scope.platform.template().as_ref() == Some(&blueprint.template) {
                scope.platform.write_template(scope, ordered);
            }
            self.fleet.write(scope, blueprint, ordered);
            fleet::prune_templates(scope, &blueprint.template, ordered);
            health::write(scope, self.repairs() == Some(true), independent);
            self.fleet.write_marks(scope, independent);
        }
        if let Some(revision) = &target.revision {
            let joined = self.state.is_some() || !scope.owned.machines.is_empty();
            if joined
                && !scope.makes_machines()
                && self.fleet.updates_in_place()
                && !self.pause.active
            {
                let blueprint = Blueprint::without_template(&scope.owner.name, revision);
                self.fleet.write(scope, &blueprint, ordered);
            }
            let usage = Usage {
                launching: self.fleet.still_launching(scope.owned),
                launched: scope
                    .owned
                    .machines
                    .iter()
                    .filter_map(|it| boots_from(&it.spec))
                    .collect(),
            };
            keeper.retire_others(&revision.id, &usage, ordered);
        }
        keeper.due
    }

    /// Whether unhealthy machines are to be replaced; `None` while that has to wait.
    pub fn repairs(&self) -> Option<bool> {
        let scope = self.scope;
        if !scope.pool.spec.management.auto_repair || !scope.makes_machines() {
            return Some(false);
        }
        // Until one machine has got through, a replacement would fail in the same way. After a
        // restore no machine asks for its payload again, so one that has joined is proof too.
        let proven = health::repair_check(scope).is_some()
            || self.tokens.iter().any(|token| token.reached)
            || scope
                .owned
                .machines
                .iter()
                .any(|machine| machine.node_name().is_some());
        proven.then_some(true)
    }

    /// The Machines that booted from another of the pool's revisions than `revision`.
    pub fn booted_otherwise(&self, revision: &str) -> impl Iterator<Item = &Arc<Machine>> {
        let pool = &self.scope.owner.name;
        let (wanted, ours) = (
            user_data_secret_name(pool, revision),
            user_data_secret_name(pool, ""),
        );
        let machines = self.scope.owned.machines.iter();
        machines
            .filter(|it| !is_open_invitation(it))
            .filter(move |it| {
                boots_from(&it.spec).is_some_and(|name| name != wanted && name.starts_with(&ours))
            })
    }

    /// The target, if every node runs it.
    pub fn finished(&self) -> Option<&Target> {
        let target = self.target.as_ref()?;
        let finished = match (&target.blueprint, &self.state) {
            (None, None) => {
                let revision = &target.revision.as_ref()?.id;
                self.fleet.updates_in_place() || self.booted_otherwise(revision).next().is_none()
            }
            (None, Some(state)) => {
                let live = state.blueprint(&self.scope.owner.name)?;
                state.finished && live.revision == target.revision.as_ref()?.id
            }
            (Some(_), None) => self.fleet.updates_in_place(),
            (Some(wanted), Some(state)) => {
                let live = state.blueprint(&self.scope.owner.name)?;
                let same = live == *wanted
                    || (self.fleet.updates_in_place() && live.revision == wanted.revision);
                state.finished && same
            }
        };
        finished.then_some(target)
    }

    pub fn metadata(&self) -> ObjectMeta {
        let mut meta = self.scope.pool.metadata.clone();
        let finalizers = meta.finalizers.get_or_insert_default();
        if !finalizers.iter().any(|held| held == keys::FINALIZER) {
            finalizers.push(keys::FINALIZER.to_owned());
        }
        if let Some(cluster) = self.scope.cluster.owner_ref(&()) {
            let owners = meta.owner_references.get_or_insert_default();
            if !owners.iter().any(|owner| owner.uid == cluster.uid) {
                owners.retain(|owner| owner.kind != cluster.kind);
                owners.push(cluster);
            }
        }
        annotate(
            &mut meta,
            keys::REFRESHED,
            self.scope.pool.refresh().map(str::to_owned),
        );
        annotate(
            &mut meta,
            DEFERRED,
            self.defers().then(|| "true".to_owned()),
        );
        if let Some(image) = self.scope.pool.default_ami() {
            annotate(&mut meta, DEFAULT_AMI, image.to_owned());
        }
        let core = &self.inputs.core;
        if !core.is_empty() && config::check_core(self.scope.pool, core).is_ok() {
            let names = Vec::from_iter(core.iter().map(String::as_str));
            annotate(&mut meta, config::CORE_ANNOTATION, names.join(","));
        }
        if let Some(Target {
            revision: Some(revision),
            blueprint,
        }) = self.finished()
        {
            annotate(&mut meta, CURRENT_CONFIG, revision.config_id.clone());
            annotate(&mut meta, CURRENT_REVISION, revision.id.clone());
            annotate(
                &mut meta,
                CURRENT_TEMPLATE,
                blueprint.clone().map(|it| it.template.name),
            );
        }
        meta
    }
}

/// A node that is drained or deleted for programs that cannot be had would be lost.
fn lack_of(programs: &Programs) -> Option<Hold> {
    let (reason, message) = match programs {
        Programs::Available => return None,
        Programs::Fetching(version) => (
            "FetchingPrograms",
            format!("fetching the node programs of Kubernetes {version}"),
        ),
        Programs::Unavailable(why) => (condition::PROGRAMS_UNAVAILABLE, why.clone()),
    };
    Some(Hold { reason, message })
}

fn endpoint(observed: &Observed) -> Result<Endpoint, Finding> {
    let wait =
        |reason, message| Finding::wait(condition::IGNITION_ENDPOINT_AVAILABLE, reason, message);
    let address = observed
        .cluster
        .status
        .as_ref()
        .and_then(|it| it.ignition_endpoint.clone());
    Ok(Endpoint {
        address: address
            .filter(|address| !address.is_empty())
            .ok_or_else(|| {
                wait(
                    "IgnitionEndpointMissing",
                    "the cluster has no Ignition endpoint yet",
                )
            })?,
        ca_pem: observed.ignition_ca.clone().ok_or_else(|| {
            wait(
                "IgnitionCACertMissing",
                "the cluster has no Ignition CA certificate yet",
            )
        })?,
        proxy: config::proxy(&observed.cluster),
    })
}
