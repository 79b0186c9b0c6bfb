//! What the input does to one pool.

mod create;
mod edit;
mod target;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
    rc::Rc,
    sync::Arc,
};

use hostel_api::{conditions, keys, node_pool::NodePool, version::Release};
use hostel_nodepool::{
    Owned, capi, checks,
    condition::{PROGRAMS_UNAVAILABLE, ROLLOUT_BLOCKED},
    planner::{self, Programs, Reasons},
};
use hostel_reconcile::ObjectKey;
use hostel_tuning::Preview;
use jiff::Timestamp;

use self::{edit::Edit, target::Target};
use crate::{
    baseline::Baseline,
    proposal::{Dependency, Proposal, pruned},
    report::{Action, PoolPlan},
    running::Running,
    side::{self, Planners, Side},
    size::Size,
};

pub(crate) struct Planner<'a> {
    baseline: &'a Baseline,
    proposal: &'a Proposal,
    now: Timestamp,
    before: Planners,
    after: Planners,
}

impl<'a> Planner<'a> {
    pub fn new(baseline: &'a Baseline, proposal: &'a Proposal, now: Timestamp) -> Self {
        Self {
            baseline,
            proposal,
            now,
            before: Planners::default(),
            after: Planners::default(),
        }
    }

    pub fn plan(&mut self, key: &ObjectKey) -> PoolPlan {
        let mut plan = PoolPlan {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            ..Default::default()
        };
        if let Err(problems) = self.explain(key, &mut plan) {
            let mut seen = HashSet::new();
            let problems = problems.iter().filter(|problem| seen.insert(*problem));
            plan.reasons = problems
                .map(|problem| Action::Invalid.because(problem))
                .collect();
        }
        plan.reasons.sort_by_key(|reason| Reverse(reason.action));
        plan.action = Action::heaviest(&plan.reasons);
        plan
    }

    /// Fills in `plan`, or says why the pool is invalid.
    fn explain(&mut self, key: &ObjectKey, plan: &mut PoolPlan) -> Result<(), Vec<String>> {
        let (baseline, proposal) = (self.baseline, self.proposal);
        let refusal = proposal.refusal("NodePool", key);
        let new = proposal
            .objects
            .pools
            .get(key)
            .filter(|_| refusal.is_empty());
        let new = new.ok_or_else(|| refusal.to_vec())?;
        let old = baseline.objects.pools.get(key);
        let old_pool = old.map(|old| &*old.object);
        let running = baseline.running.get(key);
        let cluster = ObjectKey::new(&key.namespace, &new.object.spec.cluster_name);
        let why = match (
            proposal.is_pruned("NodePool", key),
            proposal.is_pruned("HostedCluster", &cluster),
        ) {
            (true, _) => Some("it is not in the files"),
            (_, true) => Some("its cluster is deleted"),
            _ => None,
        };
        if let Some(why) = why {
            plan.reasons.push(pruned(&*new.object, why)?);
            plan.nodes = Size::of(&new.object, running, None).most.unsigned_abs();
            (plan.removed, plan.disruptive) = (plan.nodes, true);
            return Ok(());
        }
        let (before, after) = self.sides(old_pool, &new.object, &mut plan.notes)?;
        let (from, to) = self.targets(before.as_ref(), &after, running, &mut plan.notes)?;
        match old {
            Some(old) => {
                let edit = Edit {
                    old,
                    new,
                    before: before.as_ref().unwrap_or(&after),
                    after: &after,
                    from: &from,
                    to: &to,
                    running,
                    old_objects: &baseline.objects,
                    new_objects: &proposal.objects,
                };
                edit.explain(plan);
            }
            None => create::explain(&after.pool, &to, running, plan),
        }
        Ok(())
    }

    fn sides(
        &self,
        old: Option<&NodePool>,
        new: &NodePool,
        notes: &mut Vec<String>,
    ) -> Result<(Option<Side>, Side), Vec<String>> {
        let (old_objects, new_objects) = (&self.baseline.objects, &self.proposal.objects);
        let used_before = old
            .map(|old| Dependency::of(old, old_objects))
            .unwrap_or_default();
        let used = Dependency::of(new, new_objects);
        let problems = self.unusable(&used, &used_before);
        if !problems.is_empty() {
            return Err(problems);
        }

        // What is left missing now is assumed, and it is the same object on both sides.
        let assumed = |role: Dependency, key: &ObjectKey| {
            let unknown = used.contains(&(role, key.clone())) && !role.exists(key, new_objects);
            !self.baseline.is_live
                && (unknown || !matches!(role, Dependency::Config | Dependency::Tuning))
        };
        let mut before = old.and_then(|old| Side::new(old, old_objects, assumed));
        let after = Side::new(new, new_objects, |role, key| {
            // The contents of these two are no part of a revision.
            if !matches!(role, Dependency::PullSecret | Dependency::TrustBundle) {
                let (kind, name) = (role.kind(), &key.name);
                notes.push(format!(
                    "{kind} {name} is in none of the files, so it is left out of account"
                ));
            }
            !self.baseline.is_live
        });
        let mut after = after.ok_or_else(Vec::new)?;
        if new.hardware().programs().is_the_operator()
            && old.is_none_or(|old| old.spec.release != new.spec.release)
            && let Some(why) = self.baseline.lacks_programs(&new.spec.release.image)
        {
            after.programs = Programs::Unavailable(format!("spec.release.image: {why}"));
        }
        if let Some(before) = &mut before {
            before.programs = reported_programs(&before.pool);
            look_ahead(before, &mut after, notes);
        }
        Ok((before, after))
    }

    /// Why the pool cannot have the objects that it names.
    fn unusable(
        &self,
        used: &BTreeSet<(Dependency, ObjectKey)>,
        used_before: &BTreeSet<(Dependency, ObjectKey)>,
    ) -> Vec<String> {
        let objects = &self.proposal.objects;
        let mut problems = Vec::new();
        for entry @ (role, key) in used {
            let (kind, refusal) = (role.kind(), self.proposal.refusal(role.kind(), key));
            problems.extend(
                refusal
                    .iter()
                    .map(|why| format!("{kind} {}: {why}", key.name)),
            );
            if self.proposal.is_pruned(kind, key) {
                problems.push(format!(
                    "{kind} {key} would be deleted, and the pool still uses it"
                ));
            }
            if !refusal.is_empty() || role.exists(key, objects) {
                continue;
            }
            // Files often leave out what is managed elsewhere, but a new name may be a misspelt one.
            let is_new = !used_before.contains(entry);
            match role {
                Dependency::PullSecret | Dependency::TrustBundle if !is_new => {}
                _ if self.baseline.is_live => problems.push(format!(
                    "{kind} {key} does not exist; create it, or add it to the files"
                )),
                Dependency::Cluster if objects.clusters.is_empty() => {}
                Dependency::Cluster | Dependency::Config | Dependency::Tuning if is_new => problems
                    .push(format!(
                        "{kind} {key} is in none of the files; add it with -f or --from"
                    )),
                _ => {}
            }
        }
        problems
    }

    /// Asks the planners what the nodes get now, and what they will get once nothing holds the pool back.
    fn targets(
        &mut self,
        before: Option<&Side>,
        after: &Side,
        running: Option<&Running>,
        notes: &mut Vec<String>,
    ) -> Result<(Target, Target), Vec<String>> {
        let (nothing, now) = (Owned::default(), self.now);
        let (owned, live) = running.map_or((&nothing, &[][..]), |it| (&it.owned, &it.generated));
        let tuning = self.after.tuning(after);
        let old_tuning = before.and_then(|before| self.before.tuning(before).ok());
        // Live ConfigMaps also hold what only nodes can work out, so they are better than a preview.
        let keep_live = old_tuning.as_ref() == tuning.as_ref().ok()
            && live.iter().any(|map| side::is_from_tuning(map));
        let generated = |tuning: Option<&Rc<Preview>>| match tuning.filter(|_| !keep_live) {
            Some(tuning) => side::generated(tuning, live),
            None => live.to_vec(),
        };

        let maps = generated(tuning.as_ref().ok());
        let mut next = self.after.pool(after, &maps, owned, now);
        let stays_paused = next.is_paused;
        if stays_paused {
            notes.push(
                "paused: machines wait until spec.pausedUntil ends, but labels and taints do not"
                    .to_owned(),
            );
            next = self.after.pool(&after.resumed(), &maps, owned, now);
        }
        let tuning = match (tuning, next.refusals.is_empty()) {
            (Ok(tuning), true) => tuning,
            (Err(why), true) => return Err(vec![why]),
            (_, false) => return Err(next.refusals),
        };
        notes.extend(
            next.unsupported
                .iter()
                .map(|field| format!("{field} is not acted on")),
        );

        let ask = |side| {
            self.before
                .pool(side, &generated(old_tuning.as_ref()), owned, now)
        };
        let mut last = before.map(ask).unwrap_or_default();
        if running.is_some() {
            notes.extend(standstill(&last, before, after));
        }
        // The nodes of a pool that is held or paused run something older than its spec.
        let runs = (last.target.take()).filter(|it| it.revision.is_some());
        let is_tuning_known =
            before.is_none_or(|it| it.pool.spec.tuning_config.is_empty()) || old_tuning.is_some();
        let runs = runs.or(last.wanted.take().filter(|_| is_tuning_known));
        (last.size, next.size) = running.map_or((None, None), |_| (last.size, next.size));
        next.is_paused = stays_paused;
        let to = self.target(next.wanted.as_ref(), tuning, &next);
        let mut from = self.target(runs.as_ref(), old_tuning.unwrap_or_default(), &last);
        if from.revision.is_none() {
            from.template = before.map_or(to.template.clone(), |it| {
                capi::template(&it.cluster, &it.pool)
            });
        }
        Ok((from, to))
    }

    fn target(
        &mut self,
        target: Option<&planner::Target>,
        tuning: Rc<Preview>,
        reasons: &Reasons,
    ) -> Target {
        Target {
            revision: target.and_then(|it| self.after.unpack(it.revision.as_ref()?)),
            template: target.and_then(|it| it.template()).map(str::to_owned),
            tuning,
            size: reasons.size,
            is_paused: reasons.is_paused,
            has_outdated_nodes: reasons.has_outdated_nodes,
        }
    }
}

/// Only the operator has tried to fetch them, and the status says what came of it.
fn reported_programs(pool: &NodePool) -> Programs {
    let blocked =
        (pool.status.as_ref()).and_then(|it| conditions::find(&it.conditions, ROLLOUT_BLOCKED));
    match blocked.filter(|it| it.reason == PROGRAMS_UNAVAILABLE) {
        Some(it) => Programs::Unavailable(it.message.clone()),
        None => Programs::Available,
    }
}

/// Why the pool is not getting on today, unless the edit is the cure.
fn standstill(today: &Reasons, before: Option<&Side>, after: &Side) -> Option<String> {
    let before = before?;
    let still_lacks_programs = before.programs != Programs::Available
        && before.pool.spec.release == after.pool.spec.release;
    let hold = (today.hold.as_ref()).filter(|_| today.refusals.is_empty() || still_lacks_programs);
    let stuck = (today.stuck.as_ref()).map(|why| format!("a rollout is already stuck: {why}"));
    stuck.or(hold.map(|hold| format!("rollouts are held back: {}", hold.message)))
}

/// Sets the statuses to what they will be when the operator gets to the pool.
fn look_ahead(before: &Side, after: &mut Side, notes: &mut Vec<String>) {
    if before.cluster.spec.release != after.cluster.spec.release {
        let held_until_then = !checks::problems(&before.cluster, &after.pool).is_empty();
        if let Some(status) = &mut Arc::make_mut(&mut after.cluster).status {
            status.version = None;
        }
        if held_until_then && checks::problems(&after.cluster, &after.pool).is_empty() {
            notes.push("starts when the control plane has been upgraded".to_owned());
        }
    }
    // The operator keeps the value of a refresh, so taking it out of the files rolls nothing.
    if let (Some(refresh), None) = (before.pool.refresh(), after.pool.refresh()) {
        let annotations = after.pool.metadata.annotations.get_or_insert_default();
        annotations.insert(keys::REFRESHED.to_owned(), refresh.to_owned());
    }
    // A file has no status to say which version the nodes have reached.
    if after.pool.status.is_none() && checks::problems(&before.cluster, &before.pool).is_empty() {
        let release = before.pool.spec.release.image.parse::<Release>().ok();
        let status = after.pool.status.get_or_insert_default();
        status.version = release.map(|release| release.version.to_string());
    }
}
