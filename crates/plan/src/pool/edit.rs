//! The reasons, nodes and waves of a valid change to a pool that exists.

use std::collections::BTreeSet;

use hostel_api::node_pool::{NodePool, Taint, TaintEffect, UpgradeType};
use hostel_nodepool::{
    capi,
    changes::{self, Effect, FieldChange, Subject},
};
use hostel_reconcile::ObjectKey;

use super::Target;
use crate::{
    baseline::{Objects, Stored},
    fields,
    proposal::Dependency,
    report::{Action, PoolPlan, Reason},
    running::Running,
    side::Side,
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
        let size = Size::of(&self.old.object, self.running, self.from.size);
        (plan.added, plan.removed) = size.change_to(pool, self.to.size);
        let resizes = plan.added.max(plan.removed);
        let changes = changes::between(&self.before.pool, pool);
        let contents = self.content_reasons(&changes);
        let tuning = self.tuning_reasons();
        let weight = Action::heaviest(&contents).max(Action::heaviest(&tuning));
        let reaches_nodes = weight == Action::Update
            || (changes.iter())
                .any(|it| it.effect == Effect::Live && it.subject != Subject::Tuning);

        let reasons = &mut plan.reasons;
        reasons.extend(self.source_reasons(Action::heaviest(&contents), Action::heaviest(&tuning)));
        for change in &changes {
            let action = match (change.subject, change.effect) {
                (Subject::Config, _) => Action::heaviest(&contents),
                (Subject::Tuning, _) => weight,
                (Subject::Release, Effect::None) => Action::None,
                (_, Effect::Scale) if resizes > 0 => Action::Scale,
                // It only takes back an edit that never reached the machines.
                (_, Effect::InPlace | Effect::Replace) if !self.rolls() => Action::Update,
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
        reasons.extend(self.pending_reasons(&changes));
        if resizes > 0 && reasons.iter().all(|it| it.action != Action::Scale) {
            reasons.push(Action::Scale.because("the pool was resized while it was paused"));
        }

        let all = size.most.unsigned_abs();
        match Action::heaviest(reasons) {
            Action::Replace | Action::InPlace => {
                plan.nodes = all.saturating_sub(self.machines_on_target());
                plan.waves = size::waves(pool, size, plan.nodes);
                plan.disruptive = plan.waves > 0 || size.is_unbounded;
                plan.notes
                    .extend(size::left_to_user(pool).map(str::to_owned));
            }
            Action::Scale => plan.nodes = resizes,
            Action::Update if reaches_nodes => plan.nodes = all,
            _ => {}
        }
        if plan.nodes > 0 && !size.is_known() {
            plan.notes.push(
                "the pool is autoscaled, so this is the most nodes that it can be".to_owned(),
            );
        }
        if pool.platform().makes_machines() {
            plan.notes.extend(capi::kept_size(pool, size.most));
        }
        let is_new = |taint: &&Taint| !self.before.pool.spec.taints.contains(taint);
        for taint in (pool.spec.taints.iter().filter(is_new))
            .filter(|it| it.effect == TaintEffect::NoExecute)
        {
            let key = &taint.key;
            plan.notes.push(format!("taint {key} evicts the pods that do not tolerate it, whatever their disruption budgets say"));
            plan.disruptive |= all > 0 || size.is_unbounded;
        }
        plan.disruptive |= plan.removed > 0;
        if size.is_unbounded && changes.iter().any(|it| it.effect == Effect::Scale) {
            plan.notes.push(
                "the old file gives no size, so the pool may have more nodes, which would go"
                    .to_owned(),
            );
            plan.disruptive = true;
        }
        if let (Action::InPlace, Some(from), Some(to)) =
            (self.rollout(), &self.from.revision, &self.to.revision)
            && !from.config.has_first_boot_of(&to.config)
        {
            plan.notes.push(
                "running nodes refuse other disks, file systems or groups, so the rollout stops until you delete their Machines".to_owned(),
            );
        }
        if self.rollout() == Action::InPlace && self.from.template != self.to.template {
            plan.notes.push(
                "in an InPlace pool, only new machines get the new machine template".to_owned(),
            );
        }
    }

    fn rollout(&self) -> Action {
        match self.after.pool.spec.management.upgrade_type {
            UpgradeType::Replace => Action::Replace,
            UpgradeType::InPlace => Action::InPlace,
        }
    }

    /// Whether the planners' targets differ in a way that reaches the machines that exist.
    fn rolls(&self) -> bool {
        self.from.revision != self.to.revision || self.replaces_template()
    }

    fn replaces_template(&self) -> bool {
        self.rollout() == Action::Replace && self.from.template != self.to.template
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
        let said = |it: &FieldChange| it.subject == Subject::Release && it.effect != Effect::None;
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
    fn pending_reasons(&self, changes: &[FieldChange]) -> Vec<Reason> {
        let (old, new) = (&self.before.pool, &self.after.pool);
        let mut reasons = Vec::new();
        let said =
            |it: &FieldChange| (it.subject, it.effect) == (Subject::Template, Effect::Replace);
        if self.replaces_template() && !changes.iter().any(said) {
            reasons.push(Action::Replace.because("the machine template changes"));
        }
        let machines = self.running.map_or(0, |running| running.machines().count());
        let is_unfinished = match self.rollout() {
            Action::InPlace => self.from.has_outdated_nodes,
            _ => (self.machines_on_target() as usize) < machines,
        };
        if is_unfinished && size::left_to_user(new).is_none() {
            if size::left_to_user(old).is_some() {
                reasons
                    .push(Action::Replace.because("machines that strategy OnDelete left outdated"));
            } else if self.from.is_paused && !self.to.is_paused && !self.rolls() {
                reasons.push(
                    self.rollout()
                        .because("a rollout that the pause had stopped goes on"),
                );
            }
        }
        reasons
    }

    fn machines_on_target(&self) -> u32 {
        let running = self.running.filter(|_| self.rollout() == Action::Replace);
        running.map_or(0, |it| {
            (self.to).machines_on_it(&self.after.pool, it, self.from.template.as_ref())
        })
    }
}
