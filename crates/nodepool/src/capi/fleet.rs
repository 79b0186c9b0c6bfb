//! The object that keeps a pool's Machines: a MachineDeployment, or for InPlace a MachineSet.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::capi::condition::SCALING_UP;
use hostel_api::capi::{
    CLUSTER_NAME_LABEL, MachineDeployment, MachineSet, MachineTemplate, ObjectRef, OtherFields,
    PAUSED_ANNOTATION, RollingUpdate, RolloutStrategy, StrategyType,
};
use hostel_api::conditions::{Condition, find};
use hostel_api::keys;
use hostel_api::node_pool::{UpgradeStrategy, UpgradeType};
use hostel_reconcile::{Write, Writes, named};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{INTERRUPTIBLE, RELEASE_VERSION, Scope, handshake, in_place_budget, marks, seconds};
use crate::checks;
use crate::owned::{Owned, boots_from};
use crate::owner::{annotate, annotation, set_label};
use crate::revision::PackedRevision;
use crate::tokens::user_data_secret_name;

/// What new machines are made from.
#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub revision: String,
    pub version: String,
    pub template: ObjectRef,
}

impl Blueprint {
    /// For a MachineSet that makes no machines and only carries the handshake for those that
    /// users bring. It must name a kind all the same; Cluster API looks up only those of templates.
    pub(crate) fn without_template(pool: &str, revision: &PackedRevision) -> Self {
        let template = ObjectRef {
            api_group: hostel_api::infra::GROUP.to_owned(),
            kind: "UserMachine".to_owned(),
            name: pool.to_owned(),
        };
        Self::new(revision, template)
    }

    pub(crate) fn new(revision: &PackedRevision, template: ObjectRef) -> Self {
        Self {
            revision: revision.id.clone(),
            version: revision.kubernetes_version.to_string(),
            template,
        }
    }
}

/// What a fleet's object says, whichever kind it is.
pub(crate) struct State<'a> {
    pub metadata: &'a ObjectMeta,
    pub template: &'a MachineTemplate,
    pub replicas: Option<i32>,
    pub available: i32,
    /// Whether its controller has reported on it at all.
    pub observed: bool,
    /// Whether every node runs what the object asks for.
    pub finished: bool,
    /// Cluster API's own `Ready`, where Cluster API itself is the controller.
    pub ready: Option<bool>,
    /// What its controller says about Machines that it has yet to make.
    pub scaling_up: Option<String>,
}

impl State<'_> {
    /// `None` if the object boots from user data that is not this pool's.
    pub fn blueprint(&self, pool: &str) -> Option<Blueprint> {
        let spec = &self.template.spec;
        let revision = boots_from(spec)?
            .strip_prefix(&user_data_secret_name(pool, ""))?
            .to_owned();
        Some(Blueprint {
            revision,
            version: spec.version.as_deref()?.trim_start_matches('v').to_owned(),
            template: spec.infrastructure_ref.clone(),
        })
    }
}

/// One way of bringing a new revision to a pool's nodes.
pub(crate) trait Fleet {
    fn state<'a>(&self, scope: Scope<'a>) -> Option<State<'a>>;

    /// Makes the object ask for the pool's number of machines of `blueprint`.
    fn write(&self, scope: Scope, blueprint: &Blueprint, writes: &mut Writes);

    /// Notes the pool's labels and taints on Machines that the template does not reach.
    fn write_marks(&self, scope: Scope, writes: &mut Writes);

    /// The user data from which machines of an earlier revision may yet be made.
    fn still_launching(&self, owned: &Owned) -> BTreeSet<String>;

    /// Whether nodes change revision while their Machines stay.
    fn updates_in_place(&self) -> bool;
}

pub(crate) fn of(upgrade_type: UpgradeType) -> &'static dyn Fleet {
    match upgrade_type {
        UpgradeType::Replace => &Replace,
        UpgradeType::InPlace => &InPlace,
    }
}

/// Pauses or resumes the objects named after the pool, and changes nothing else.
pub(crate) fn set_paused(owned: &Owned, pool: &str, paused: bool, writes: &mut Writes) {
    let mark = |meta: &mut ObjectMeta| {
        annotate(meta, PAUSED_ANNOTATION, paused.then(|| "true".to_owned()));
    };
    let deployment = named(&owned.deployments, pool);
    writes.push(deployment.and_then(|live| Write::edit(live, |it| mark(&mut it.metadata))));
    let set = named(&owned.sets, pool);
    writes.push(set.and_then(|live| Write::edit(live, |it| mark(&mut it.metadata))));
}

/// Deletes the templates that are not `wanted` and that no MachineSet refers to.
pub(crate) fn prune_templates(scope: Scope, wanted: &ObjectRef, writes: &mut Writes) {
    let owned = scope.owned;
    let referred = (owned.sets.iter()).map(|set| &set.spec.template.spec.infrastructure_ref);
    // Until the deployment has acted on `wanted`, and its set is in sight, one for an earlier
    // template may yet appear.
    let is_behind = |it: &Arc<MachineDeployment>| {
        it.spec.template.spec.infrastructure_ref != *wanted
            || it.status.as_ref().and_then(|it| it.observed_generation) < it.metadata.generation
    };
    if !referred.clone().any(|it| it == wanted)
        || named(&owned.deployments, &scope.owner.name).is_some_and(is_behind)
    {
        return;
    }
    if named(&owned.sets, &scope.owner.name).is_some_and(|set| !needs_only(set, wanted)) {
        return;
    }
    let used: BTreeSet<&str> = referred.map(|it| it.name.as_str()).collect();
    writes.delete((owned.templates.iter()).filter(|it| !used.contains(it.name())));
}

/// An InPlace pool's one set changes its template. A Machine made from an earlier one copies that
/// only when its host is started, and may not even be in sight yet, so the set's own word counts.
fn needs_only(set: &MachineSet, template: &ObjectRef) -> bool {
    set.spec.template.spec.infrastructure_ref == *template
        && set.status.as_ref().is_some_and(|status| {
            status.observed_generation >= set.metadata.generation
                && status.ready_replicas.unwrap_or_default() >= status.replicas.unwrap_or_default()
        })
}

struct Replace;

impl Fleet for Replace {
    fn state<'a>(&self, scope: Scope<'a>) -> Option<State<'a>> {
        let live = named(&scope.owned.deployments, &scope.owner.name)?;
        let status = live.status.clone().unwrap_or_default();
        let counts = [
            status.replicas,
            status.up_to_date_replicas,
            status.available_replicas,
        ];
        Some(State {
            metadata: &live.metadata,
            template: &live.spec.template,
            replicas: live.spec.replicas,
            available: status.available_replicas.unwrap_or_default(),
            observed: status.observed_generation.is_some(),
            finished: status.observed_generation >= live.metadata.generation
                && counts
                    .iter()
                    .all(|count| Some(count.unwrap_or_default()) == live.spec.replicas),
            ready: legacy_ready(&status.other),
            scaling_up: scaling_up(&status.conditions),
        })
    }

    fn write(&self, scope: Scope, blueprint: &Blueprint, writes: &mut Writes) {
        let name = &scope.owner.name;
        let live = named(&scope.owned.deployments, name);
        let new = || scope.owner.child(scope.namespace, name);
        writes.push(Write::ensure(
            live,
            new,
            |deployment: &mut MachineDeployment| {
                let spec = &mut deployment.spec;
                describe(
                    scope,
                    blueprint,
                    &mut deployment.metadata,
                    &mut spec.template,
                );
                let annotations = &mut spec.template.metadata.annotations;
                annotations.insert(RELEASE_VERSION.to_owned(), blueprint.version.clone());
                scope.cluster_name().clone_into(&mut spec.cluster_name);
                spec.replicas = Some(scope.replicas(spec.replicas.or(survivors(scope))));
                let selector = spec.selector.match_labels.get_or_insert_default();
                selector.extend(scope.selector());
                selector.insert(CLUSTER_NAME_LABEL.to_owned(), spec.cluster_name.clone());
                if checks::management(scope.pool).is_ok() {
                    spec.rollout.get_or_insert_default().strategy = Some(strategy(scope));
                }
            },
        ));
    }

    fn write_marks(&self, scope: Scope, writes: &mut Writes) {
        marks::note_on_machines(scope, writes);
    }

    fn still_launching(&self, owned: &Owned) -> BTreeSet<String> {
        let wanting_machines = owned.sets.iter().filter(|set| set.spec.replicas != Some(0));
        wanting_machines
            .filter_map(|set| boots_from(&set.spec.template.spec))
            .collect()
    }

    fn updates_in_place(&self) -> bool {
        false
    }
}

struct InPlace;

impl Fleet for InPlace {
    fn state<'a>(&self, scope: Scope<'a>) -> Option<State<'a>> {
        let live = named(&scope.owned.sets, &scope.owner.name)?;
        let status = live.status.clone().unwrap_or_default();
        let noted = |key| annotation(&live.metadata, key);
        Some(State {
            metadata: &live.metadata,
            template: &live.spec.template,
            replicas: live.spec.replicas,
            available: status.available_replicas.unwrap_or_default(),
            observed: status.observed_generation.is_some(),
            // After a revert the two are equal while nodes are still on their way back.
            finished: noted(handshake::CURRENT) == noted(handshake::TARGET)
                && noted(handshake::IN_PROGRESS)
                    .or(noted(handshake::FAILED))
                    .is_none(),
            ready: legacy_ready(&status.other),
            scaling_up: scaling_up(&status.conditions),
        })
    }

    fn write(&self, scope: Scope, blueprint: &Blueprint, writes: &mut Writes) {
        let name = &scope.owner.name;
        let live = named(&scope.owned.sets, name);
        let new = || scope.owner.child(scope.namespace, name);
        writes.push(Write::ensure(live, new, |set: &mut MachineSet| {
            let (meta, spec) = (&mut set.metadata, &mut set.spec);
            describe(scope, blueprint, meta, &mut spec.template);
            let template = &mut spec.template.metadata;
            marks::note_labels(scope.pool, &mut template.labels);
            template
                .annotations
                .insert(marks::TAINTS.to_owned(), marks::taints(scope.pool));
            scope.cluster_name().clone_into(&mut spec.cluster_name);
            let replicas = scope.replicas(spec.replicas.or(survivors(scope)));
            spec.replicas = Some(if scope.makes_machines() { replicas } else { 0 });
            spec.selector
                .match_labels
                .get_or_insert_default()
                .extend(scope.selector());

            let budget = in_place_budget(scope.pool, replicas);
            annotate(meta, handshake::MAX_UNAVAILABLE, budget.to_string());
            annotate(meta, handshake::TARGET, blueprint.revision.clone());
            if live.is_none() {
                // Machines that outlived an earlier set may be in the middle of an update.
                let reached = annotation(&scope.pool.metadata, handshake::CURRENT);
                let reached = reached.filter(|_| survivors(scope).is_some());
                let current = reached.unwrap_or(&blueprint.revision);
                annotate(meta, handshake::CURRENT, current.to_owned());
            }
        }));
    }

    fn write_marks(&self, _: Scope, _: &mut Writes) {}

    fn still_launching(&self, _: &Owned) -> BTreeSet<String> {
        BTreeSet::new()
    }

    fn updates_in_place(&self) -> bool {
        true
    }
}

/// How many Machines have outlived the pool's MachineDeployment or MachineSet. Its successor adopts
/// them, and in an autoscaled pool would otherwise start at the minimum and delete the rest.
/// Those that are being deleted or replaced count too, so that a pool without a size keeps their places.
fn survivors(scope: Scope) -> Option<i32> {
    let machines = i32::try_from(scope.owned.machines.len()).ok();
    let asked = (scope.owned.sets.iter()).filter_map(|set| set.spec.replicas);
    (machines.max(asked.max())).filter(|count| *count > 0 && scope.makes_machines())
}

/// What both kinds say alike.
fn describe(
    scope: Scope,
    blueprint: &Blueprint,
    meta: &mut ObjectMeta,
    template: &mut MachineTemplate,
) {
    set_label(meta, CLUSTER_NAME_LABEL, scope.cluster_name());
    annotate(meta, PAUSED_ANNOTATION, None);
    scope.tell_autoscaler(meta);

    let labels = &mut template.metadata.labels;
    labels.extend(scope.selector());
    labels.insert(
        CLUSTER_NAME_LABEL.to_owned(),
        scope.cluster_name().to_owned(),
    );
    if scope.platform.is_interruptible() {
        labels.insert(INTERRUPTIBLE.to_owned(), String::new());
    } else {
        labels.remove(INTERRUPTIBLE);
    }
    template
        .metadata
        .annotations
        .insert(keys::NODE_POOL.to_owned(), scope.owner.to_string());

    let spec = &mut template.spec;
    scope.cluster_name().clone_into(&mut spec.cluster_name);
    spec.bootstrap.data_secret_name = Some(user_data_secret_name(
        &scope.owner.name,
        &blueprint.revision,
    ));
    spec.infrastructure_ref = blueprint.template.clone();
    // Cluster API's webhook puts a `v` in front, and undoing that would never end.
    if spec.version.as_deref().map(|it| it.trim_start_matches('v')) != Some(&blueprint.version) {
        spec.version = Some(blueprint.version.clone());
    }
    let mut deletion = spec.deletion.take().unwrap_or_default();
    let pool = &scope.pool.spec;
    deletion.node_drain_timeout_seconds = pool.node_drain_timeout.as_deref().and_then(seconds);
    deletion.node_volume_detach_timeout_seconds =
        pool.node_volume_detach_timeout.as_deref().and_then(seconds);
    spec.deletion = Some(deletion).filter(|deletion| *deletion != Default::default());
}

fn strategy(scope: Scope) -> RolloutStrategy {
    let management = &scope.pool.spec.management;
    match management.strategy() {
        UpgradeStrategy::OnDelete => RolloutStrategy {
            type_: StrategyType::OnDelete,
            rolling_update: None,
        },
        UpgradeStrategy::RollingUpdate => RolloutStrategy {
            type_: StrategyType::RollingUpdate,
            rolling_update: Some(RollingUpdate {
                max_surge: Some(management.max_surge()),
                max_unavailable: Some(management.max_unavailable()),
            }),
        },
    }
}

fn scaling_up(conditions: &[Condition]) -> Option<String> {
    let condition = find(conditions, SCALING_UP).filter(|it| it.status == "True")?;
    Some(condition.message.clone())
}

fn legacy_ready(status: &OtherFields) -> Option<bool> {
    let conditions = status
        .get("deprecated")?
        .pointer("/v1beta1/conditions")?
        .as_array()?;
    let ready = conditions
        .iter()
        .find(|condition| condition["type"] == "Ready")?;
    Some(ready["status"] == "True")
}
