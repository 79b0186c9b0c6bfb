//! A pool's status. Its conditions follow from what the planner found and decided, and nothing else.

use hostel_api::conditions::{self, AS_EXPECTED, Condition, Conditions};
use hostel_api::node_pool::{NodePool, NodePoolStatus};
use hostel_api::tuning_status::{
    Gate, TUNING_APPLIED, TUNING_CONSISTENT, VALID_TUNING_CONFIG, comes_from_verdict,
};
use hostel_api::{annotations, capi, keys};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{choice::Choice, deferral, machines};
use crate::capi::{fleet::State, handshake, health, kept_size};
use crate::condition::*;
use crate::mirror::Role;
use crate::owned::boots_from;
use crate::owner::annotation;
use crate::tokens::{TokenError, lifecycle, user_data_secret_name};
use crate::tuning;

/// The pool's last status, with one condition set to False.
pub(super) fn with(
    pool: &NodePool,
    now: Timestamp,
    kind: &str,
    reason: &str,
    message: &str,
) -> NodePoolStatus {
    let status = pool.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&status.conditions, pool.metadata.generation, now);
    conditions.set(kind, false, reason, message);
    NodePoolStatus {
        conditions: conditions.into_vec(),
        ..status
    }
}

impl Choice<'_> {
    /// The status that goes with `metadata`, and when time alone will change it.
    pub(super) fn status(&self, metadata: &ObjectMeta) -> (NodePoolStatus, Option<Timestamp>) {
        let (pool, owned) = (self.scope.pool, self.scope.owned);
        let before = pool.status.clone().unwrap_or_default();
        let version = self.finished().and_then(|target| target.revision.as_ref());
        let version = version
            .map(|it| it.kubernetes_version.to_string())
            .or(before.version);

        let mut conditions = Conditions::new(&before.conditions, metadata.generation, self.now);
        for kind in before
            .conditions
            .iter()
            .map(|condition| condition.type_.as_str())
        {
            if OCCASIONAL.contains(&kind) || comes_from_verdict(kind) {
                conditions.remove(kind);
            }
        }
        for it in self.findings.iter().chain([&self.pause.finding]) {
            conditions.set(it.kind, it.status, it.reason, &it.message);
        }
        self.report_options(&mut conditions);
        self.report_tuning(&mut conditions);
        self.report_payload(&mut conditions);
        if let Some(message) = self.out_of_date() {
            conditions.set(REFRESH_AVAILABLE, true, "OutOfDate", message);
        }
        self.report_rollout(metadata, version.as_deref(), &mut conditions);
        machines::report(
            &owned.machines,
            pool.spec.replicas == Some(0),
            &mut conditions,
        );
        if let Some(message) = machines::inside_pod_network(&owned.machines, self.scope.cluster) {
            conditions.set(
                CLUSTER_NETWORK_CIDR_CONFLICT,
                true,
                "InvalidConfiguration",
                message,
            );
        }
        self.report_ready(&mut conditions);

        let mut conditions = conditions.into_vec();
        conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
        let nodes_info = machines::nodes_info(&owned.machines);
        (
            NodePoolStatus {
                replicas: self.available(),
                version,
                nodes_info,
                conditions,
            },
            machines::next_stuck(&owned.machines, self.now),
        )
    }

    /// The object that makes the pool's Machines, if hostel makes them.
    fn maker(&self) -> Option<&State<'_>> {
        self.state.as_ref().filter(|_| self.scope.makes_machines())
    }

    pub(super) fn wanted_replicas(&self) -> i32 {
        let current = self.maker().and_then(|state| state.replicas);
        current
            .filter(|_| self.pause.active)
            .unwrap_or_else(|| self.scope.replicas(current))
    }

    fn available(&self) -> i32 {
        let ready = self
            .scope
            .owned
            .machines
            .iter()
            .filter(|it| it.is(capi::condition::READY));
        let counted = || i32::try_from(ready.count()).unwrap_or(i32::MAX);
        self.maker().map_or_else(counted, |state| state.available)
    }

    fn report_options(&self, conditions: &mut Conditions) {
        let (scope, spec) = (self.scope, &self.scope.pool.spec);
        match scope.bounds() {
            None => conditions.set(AUTOSCALING_ENABLED, false, AS_EXPECTED, ""),
            Some(bounds) => {
                let mut message = format!("between {} and {} nodes", bounds.min, bounds.max);
                if spec.auto_scaling.as_ref() != Some(&bounds) {
                    message += "; not 0, because the capacity of the instance type is unknown";
                }
                conditions.set(AUTOSCALING_ENABLED, true, AS_EXPECTED, message);
            }
        }
        if let Some(message) = kept_size(scope.pool, self.wanted_replicas()) {
            conditions.set(SIZE_SPECIFIED, false, "SizeKept", message);
        }
        let repairs = match self.pause.active || self.target.is_none() {
            true => Some(health::repair_check(scope).is_some()),
            false => self.repairs(),
        };
        if let Some(repairs) = repairs {
            conditions.set(AUTOREPAIR_ENABLED, repairs, AS_EXPECTED, "");
        }

        let fields = self.unsupported();
        if fields.is_empty() {
            conditions.set(UNSUPPORTED_FIELDS, false, AS_EXPECTED, "");
        } else {
            let message = format!("no effect: {}", fields.join("; "));
            conditions.set(UNSUPPORTED_FIELDS, true, "FieldsIgnored", message);
        }
    }

    /// What the pool asks for in vain.
    pub(super) fn unsupported(&self) -> Vec<String> {
        let (scope, spec) = (self.scope, &self.scope.pool.spec);
        let config = self.inputs.config.as_ref().ok();
        // First, so that it is never cut off a long message.
        let mut fields = Vec::from_iter(self.defers().then(|| deferral::NOTICE.to_owned()));
        fields.extend(spec.unsupported_fields());
        if spec.replicas.is_some_and(|replicas| replicas < 0) {
            fields.push("spec.replicas (it is negative, so the pool keeps its size)".to_owned());
        }
        fields.extend(crate::guest::Marks::of(scope.pool).problems);
        fields.extend(health::unreadable_overrides(scope));
        fields.extend(hostel_api::node_model::Declared::read(scope.pool).1);
        fields.extend(config.iter().flat_map(|config| config.unsupported.clone()));
        fields.extend(scope.platform.unsupported(config));
        fields.extend(annotations::without_effect_on_pool(&scope.pool.metadata));
        fields
    }

    fn report_tuning(&self, conditions: &mut Conditions) {
        for it in tuning::reported(&self.gate, &self.scope.owned.config_maps) {
            let status = ["True", "False"]
                .contains(&&*it.status)
                .then(|| it.status == "True");
            // The verdict is on the last good copies, so it cannot excuse a document that is broken.
            let judges = it.kind == VALID_TUNING_CONFIG && self.inputs.tuning.is_ok();
            if judges || comes_from_verdict(&it.kind) {
                conditions.set(
                    &it.kind,
                    status,
                    reason_or(&it.reason, "Unspecified"),
                    it.message,
                );
            }
        }
        if self.gate == Gate::Waiting(None) && self.inputs.tuning.is_ok() {
            let message = "waiting for the tuning controller";
            conditions.set(VALID_TUNING_CONFIG, None, "WaitingForTuning", message);
        }
    }

    fn report_payload(&self, conditions: &mut Conditions) {
        let Some(target) = &self.target else { return };
        let Some(revision) = &target.revision else {
            let message = "the token Secret of the running revision is gone, so new machines \
                           cannot join until the pool's configuration is valid again";
            conditions.set(VALID_GENERATED_PAYLOAD, false, "NotFound", message);
            return conditions.set(REACHED_IGNITION_ENDPOINT, false, "NotFound", message);
        };
        let token = self.token(&revision.id);
        let mut unreadable = lifecycle::read(&self.scope.owned.secrets).filter_map(Result::err);
        match token.map(|token| &token.report) {
            Some(Some(report)) => {
                let (valid, reason) = (report.reason == AS_EXPECTED, &report.reason);
                let reason = reason_or(reason, "InvalidConfig");
                conditions.set(VALID_GENERATED_PAYLOAD, valid, reason, &report.message);
            }
            None if let Some(newer) =
                unreadable.find(|it| matches!(it, TokenError::Newer { .. })) =>
            {
                conditions.set(
                    VALID_GENERATED_PAYLOAD,
                    false,
                    "FailedToGet",
                    newer.to_string(),
                );
            }
            _ => {
                let message = "the Ignition server has not reported yet";
                conditions.set(VALID_GENERATED_PAYLOAD, None, "NotReported", message);
            }
        }

        let user_data = user_data_secret_name(&self.scope.owner.name, &revision.id);
        let joined = self.scope.owned.machines.iter().any(|machine| {
            machine.node_name().is_some()
                && (self.fleet.updates_in_place()
                    || boots_from(&machine.spec).as_ref() == Some(&user_data))
        });
        if joined || token.is_some_and(|token| token.reached) {
            conditions.set(REACHED_IGNITION_ENDPOINT, true, AS_EXPECTED, "");
        } else {
            let message = "no machine has fetched this revision's payload yet";
            conditions.set(
                REACHED_IGNITION_ENDPOINT,
                false,
                "ignitionNotReached",
                message,
            );
        }
    }

    /// What a refresh would bring. Nodes of an earlier revision are about to get it anyway.
    fn out_of_date(&self) -> Option<String> {
        let revision = self.finished()?.revision.as_ref()?;
        let served = self.token(&revision.id)?.programs.as_deref();
        let ready = (self.scope.owned.machines.iter()).filter(|it| it.is(capi::condition::READY));
        let older = ready
            .filter(|it| served.is_some() && annotation(&it.metadata, keys::PROGRAMS) != served)
            .count();
        let programs = (older > 0)
            .then(|| format!("{older} of its nodes have older programs than a new one would"));
        let image = (self.scope.pool.newer_ami()).map(|it| format!("there is a newer image, {it}"));
        let findings = Vec::from_iter(programs.into_iter().chain(image)).join(", and ");
        (!findings.is_empty()).then(|| {
            format!(
                "{findings}; a new value of the annotation {} rolls the pool",
                keys::REFRESH
            )
        })
    }

    fn report_ready(&self, conditions: &mut Conditions) {
        if self.target.is_none() {
            let pause = &self.pause.finding;
            let (reason, message) = (self.hold.as_ref())
                .map_or((pause.reason, &pause.message), |hold| {
                    (hold.reason, &hold.message)
                });
            return conditions.set(READY, false, reason, message);
        }
        let check = health::repair_check(self.scope).and_then(|check| check.status.as_ref());
        let allowed = check.and_then(|status| {
            conditions::find(&status.conditions, capi::condition::REMEDIATION_ALLOWED)
        });
        if let Some(it) = allowed.filter(|it| it.status == "False") {
            let why = machines::summary(&self.scope.owned.machines, machines::unreadiness);
            let why = why.map(|why| format!("; {why}")).unwrap_or_default();
            let reason = reason_or(&it.reason, "TooManyUnhealthy");
            return conditions.set(READY, false, reason, format!("{}{why}", it.message));
        }
        let unreported =
            self.scope.makes_machines() && !self.state.as_ref().is_some_and(|state| state.observed);
        if unreported {
            return conditions.remove(READY);
        }
        let (available, wanted) = (self.available(), self.wanted_replicas());
        if self
            .maker()
            .and_then(|state| state.ready)
            .unwrap_or(available >= wanted)
        {
            return match self.stuck().or_else(|| self.dropped_tuning(conditions)) {
                Some((reason, message)) => conditions.set(READY, false, reason, message),
                None => conditions.set(READY, true, AS_EXPECTED, ""),
            };
        }
        let mut message = format!("{available} of {wanted} nodes are available");
        let why = machines::summary(&self.scope.owned.machines, machines::unreadiness);
        if let Some(why) = why.or_else(|| self.state.as_ref()?.scaling_up.clone()) {
            message = format!("{message}; {why}");
        } else if !self.scope.makes_machines() {
            message += "; add machines with `hostel node invite`";
        }
        conditions.set(READY, false, "WaitingForAvailableMachines", message);
    }

    /// A node that does not get on although the pool has enough that are available.
    fn stuck(&self) -> Option<(&'static str, String)> {
        let state = self.state.as_ref();
        if let Some(why) = state.and_then(|it| annotation(it.metadata, handshake::FAILED)) {
            return Some(("InplaceUpgradeFailed", why.to_owned()));
        }
        let all = &self.scope.owned.machines;
        let named = machines::summary(all, |machine| machines::why_stuck(machine, self.now))?;
        Some(("MachineStuck", named))
    }

    /// Why nodes run without tuning that the pool asks for. Single settings that a node refuses,
    /// as a local one does all of its host's, are left to `TuningApplied`.
    fn dropped_tuning(&self, conditions: &Conditions) -> Option<(&'static str, String)> {
        let failing = |kind| conditions.get(kind).filter(|it| it.status == "False");
        let has_last_good = match &self.gate {
            Gate::Judged(verdict) | Gate::Waiting(Some(verdict)) => verdict.bootable,
            Gate::Untuned | Gate::Waiting(None) => (self.scope.owned.config_maps.iter())
                .any(|map| Role::TUNING.iter().any(|role| role.marks(map))),
        };
        let is_total = |it: &&Condition| matches!(&*it.reason, "Failed" | "NoNodeMatches");
        let cause = (failing(VALID_TUNING_CONFIG).filter(|_| !has_last_good))
            .or(failing(TUNING_CONSISTENT))
            .or(failing(TUNING_APPLIED).filter(is_total))?;
        Some(("TuningNotApplied", cause.message.clone()))
    }
}

/// A reason from another object, unless the API server would refuse it.
fn reason_or<'a>(reason: &'a str, fallback: &'a str) -> &'a str {
    let valid = reason.starts_with(|c: char| c.is_ascii_alphabetic())
        && reason
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_,:".contains(c));
    if valid { reason } else { fallback }
}
