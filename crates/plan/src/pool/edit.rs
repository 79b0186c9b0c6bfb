//! The reasons, nodes and waves of a valid change to a pool that exists.

use std::collections::BTreeSet;

use hostel_api::node_pool::{NodePool, PlatformType, TaintEffect, UpgradeType};
use hostel_nodepool::{
    capi,
    changes::{self, Effect, FieldChange},
    tokens,
};
use hostel_reconcile::ObjectKey;
use kube::ResourceExt;

use super::Target;
use crate::{
    baseline::{Objects, Running, Stored},
    fields,
    proposal::Dependency,
    report::{Action, PoolPlan, Reason},
    revision::Side,
    size::{self, Size},
};

pub(super) struct Edit<'a> {
    pub old: &'a Stored<NodePool>,
    pub new: &'a Stored<NodePool>,
    pub before: &'a Side,
    pub after: &'a Side,
    pub from: &'a Target,
    pub to: &'a Target,
    pub running: Option<&'a Running>,
    pub old_objects: &'a Objects,
    pub new_objects: &'a Objects,
}

impl Edit<'_> {
    pub fn explain(&self, plan: &mut PoolPlan) {
        let pool = &self.after.pool;
        let size = Size::of(&self.old.object, self.running);
        let changes = changes::between(&self.before.pool, pool);
        let contents = self.content_reasons(&changes);
        let tuning = self.tuning_reasons();
        let weight = Action::heaviest(&contents).max(Action::heaviest(&tuning));
        let reaches_nodes = weight == Action::Update
            || (changes.iter())
                .any(|it| it.effect == Effect::Live && it.field != "spec.tuningConfig");

        let reasons = &mut plan.reasons;
        reasons.extend(self.source_reasons(Action::heaviest(&contents), Action::heaviest(&tuning)));
        for change in &changes {
            let action = match (change.field, change.effect) {
                ("spec.config", _) => Action::heaviest(&contents),
                ("spec.tuningConfig", _) => weight,
                ("spec.release.image", Effect::None) => Action::None,
                (_, Effect::Scale) if size.change_to(pool) > 0 => Action::Scale,
                (_, Effect::InPlace | Effect::Replace) if self.stays_as_it_runs() => Action::Update,
                (_, Effect::InPlace) => Action::InPlace,
                (_, Effect::Replace) => Action::Replace,
                _ => Action::Update,
            };
            reasons.extend(
                self.field_texts(change.field)
                    .iter()
                    .map(|text| action.because(text)),
            );
        }
        reasons.extend(contents);
        reasons.extend(tuning);
        let pending = self.pending_reasons(reasons, size);
        reasons.extend(pending);

        let all = size.most.unsigned_abs();
        match Action::heaviest(reasons) {
            Action::Replace | Action::InPlace => {
                plan.nodes = all.saturating_sub(self.machines_on_target());
                plan.waves = size::waves(pool, size, plan.nodes);
                plan.notes
                    .extend(size::left_to_user(pool).map(str::to_owned));
            }
            Action::Scale => plan.nodes = size.change_to(pool),
            Action::Update if reaches_nodes => plan.nodes = all,
            _ => {}
        }
        if plan.nodes > 0 && !size.is_known() {
            plan.notes.push(
                "the pool is autoscaled, so this is the most nodes that it can be".to_owned(),
            );
        }
        if pool.spec.platform.type_ != PlatformType::None {
            plan.notes.extend(capi::kept_size(pool, size.most));
        }
        plan.notes.extend(self.side_effects());
    }

    fn rollout(&self) -> Action {
        match self.after.pool.spec.management.upgrade_type {
            UpgradeType::Replace => Action::Replace,
            UpgradeType::InPlace => Action::InPlace,
        }
    }

    /// True when an edit only takes back one that never reached the machines.
    fn stays_as_it_runs(&self) -> bool {
        self.from.revision == self.to.revision && self.from.template == self.to.template
    }

    fn field_texts(&self, field: &str) -> Vec<String> {
        let (old, new) = (&self.old.document.value, &self.new.document.value);
        let differences =
            fields::differences(field, fields::at(old, field), fields::at(new, field));
        match differences.as_slice() {
            [] if field.starts_with("spec") => Vec::new(),
            [] => vec![format!("annotation {field} changed")],
            _ => differences.iter().map(ToString::to_string).collect(),
        }
    }

    /// What differs in the nodes' files, units, kernel arguments and settings.
    fn content_reasons(&self, changes: &[FieldChange]) -> Vec<Reason> {
        let (Some(from), Some(to)) = (&self.from.revision, &self.to.revision) else {
            let why =
                "the old configuration is missing or broken, so what the nodes run is unknown";
            return vec![self.rollout().because(why)];
        };
        let differences = from.config.diff(&to.config).into_iter();
        let mut reasons: Vec<_> = differences.map(|it| self.rollout().because(it)).collect();
        let (old, new) = (from.kubernetes_version, to.kubernetes_version);
        let said = |it: &FieldChange| it.field == "spec.release.image" && it.effect != Effect::None;
        if old != new && !changes.iter().any(said) {
            reasons.push(
                self.rollout()
                    .because(format_args!("Kubernetes {old} -> {new}")),
            );
        }
        reasons
    }

    fn tuning_reasons(&self) -> Vec<Reason> {
        let (old, new) = (&self.from.tuning, &self.to.tuning);
        let unset = "unset".to_owned();
        let describe = |setting: &str, old: Option<&String>, new: Option<&String>| {
            let text = || {
                format!(
                    "{setting}: {} -> {}",
                    old.unwrap_or(&unset),
                    new.unwrap_or(&unset)
                )
            };
            (old != new).then(text)
        };
        let settings: BTreeSet<_> = old.live.keys().chain(new.live.keys()).collect();
        let live = settings
            .into_iter()
            .filter_map(|it| describe(it, old.live.get(it), new.live.get(it)));
        let what = "kernel arguments that nodes work out";
        let on_nodes = describe(what, old.node_decides.as_ref(), new.node_decides.as_ref());
        (live.map(|text| Action::Update.because(text)))
            .chain(on_nodes.map(|text| self.rollout().because(text)))
            .collect()
    }

    /// Names the edited ConfigMaps and Secrets. `contents` and `tuning` are what came of the edits.
    fn source_reasons(&self, contents: Action, tuning: Action) -> Vec<Reason> {
        let used_before = Dependency::of(&self.old.object, self.old_objects);
        let used = Dependency::of(&self.new.object, self.new_objects);
        let reason = |(role, key): &(Dependency, ObjectKey)| {
            let (old, new) = (self.old_objects, self.new_objects);
            let same = match role {
                Dependency::Cluster => true,
                Dependency::SshKey | Dependency::PullSecret => {
                    let [old, new] =
                        [old, new].map(|it| it.secrets.get(key).map(|it| &it.object.data));
                    old == new
                }
                _ => {
                    let [old, new] =
                        [old, new].map(|it| it.config_maps.get(key).map(|it| &it.object.data));
                    old == new
                }
            };
            let (action, remark) = match (role, contents.max(tuning)) {
                _ if same => return None,
                (Dependency::PullSecret | Dependency::TrustBundle, _) => (
                    Action::Update,
                    "; nodes get it when they are next replaced or updated",
                ),
                (Dependency::Tuning, action) if action != Action::None => (action, ""),
                _ if contents != Action::None => (contents, ""),
                _ => (Action::None, ", in nothing that nodes would notice"),
            };
            Some(action.because(format_args!("{} {} changed{remark}", role.kind(), key.name)))
        };
        used.intersection(&used_before).filter_map(reason).collect()
    }

    /// Work that no edited field of the pool accounts for.
    fn pending_reasons(&self, so_far: &[Reason], size: Size) -> Vec<Reason> {
        let (old, new) = (&self.before.pool, &self.after.pool);
        let mut reasons = Vec::new();
        let said = |action, prefix| {
            (so_far.iter()).any(|it| it.action == action && it.text.starts_with(prefix))
        };
        if self.rollout() == Action::Replace
            && self.from.template != self.to.template
            && !said(Action::Replace, "spec.platform")
        {
            reasons.push(Action::Replace.because("the machine template changes"));
        }
        let unpaused = old.spec.paused_until != new.spec.paused_until;
        if unpaused && size.change_to(new) > 0 && !said(Action::Scale, "") {
            reasons.push(Action::Scale.because("the pool was resized while it was paused"));
        }
        let machines = self.running.map_or(0, |running| running.machines.len());
        if size::left_to_user(old).is_some()
            && size::left_to_user(new).is_none()
            && (self.machines_on_target() as usize) < machines
        {
            reasons.push(Action::Replace.because("machines that strategy OnDelete left outdated"));
        }
        reasons
    }

    /// How many machines need no replacing, as when an unfinished rollout is taken back.
    fn machines_on_target(&self) -> u32 {
        let (Some(running), Some(to)) = (self.running, &self.to.revision) else {
            return 0;
        };
        if self.rollout() == Action::InPlace || self.from.template != self.to.template {
            return 0;
        }
        let wanted = tokens::user_data_secret_name(&self.after.pool.name_any(), &to.id());
        running.machines.iter().filter(|it| **it == wanted).count() as u32
    }

    fn side_effects(&self) -> Vec<String> {
        let (old, new) = (&self.before.pool.spec, &self.after.pool.spec);
        let mut notes: Vec<_> = (new.taints.iter())
            .filter(|taint| taint.effect == TaintEffect::NoExecute && !old.taints.contains(taint))
            .map(|taint| {
                format!(
                    "taint {} evicts the pods that do not tolerate it",
                    taint.key
                )
            })
            .collect();
        if self.rollout() == Action::InPlace && self.from.template != self.to.template {
            notes.push(
                "in an InPlace pool, only new machines get the new machine template".to_owned(),
            );
        }
        notes
    }
}
