//! What the input does to one pool.

mod edit;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
    rc::Rc,
    sync::Arc,
};

use hostel_api::{node_pool::NodePool, version::Release};
use hostel_nodepool::{capi, checks, revision::Revision};
use hostel_reconcile::ObjectKey;
use hostel_tuning::Preview;
use jiff::Timestamp;

use self::edit::Edit;
use crate::{
    baseline::{Baseline, Running},
    proposal::{Dependency, Proposal},
    report::{Action, PoolPlan},
    revision::{self, Answers, Side},
};

pub(crate) struct Planner<'a> {
    baseline: &'a Baseline,
    proposal: &'a Proposal,
    now: Timestamp,
    old_answers: Answers,
    new_answers: Answers,
}

/// What a pool's nodes get.
struct Target {
    /// `None` for a pool whose configuration is broken and whose nodes cannot be asked.
    revision: Option<Rc<Revision>>,
    template: Option<String>,
    tuning: Rc<Preview>,
}

impl<'a> Planner<'a> {
    pub fn new(baseline: &'a Baseline, proposal: &'a Proposal, now: Timestamp) -> Self {
        Self {
            baseline,
            proposal,
            now,
            old_answers: Answers::default(),
            new_answers: Answers::default(),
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
        let (before, after) = self.sides(old_pool, &new.object, &mut plan.notes)?;

        let running = baseline.running.get(key);
        let (from, to) = self.targets(before.as_ref(), &after, running)?;
        if checks::is_paused(&after.cluster, &after.pool, self.now) {
            plan.notes
                .push("paused: no machine changes until spec.pausedUntil ends".to_owned());
        }
        let unsupported = after.pool.spec.unsupported_fields().into_iter();
        plan.notes
            .extend(unsupported.map(|field| format!("{field} is not acted on")));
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
            None => {
                plan.reasons
                    .push(Action::Create.because("the pool does not exist yet"));
                plan.nodes = capi::desired_replicas(&after.pool, None).unsigned_abs();
            }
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
                && (unknown || matches!(role, Dependency::Cluster | Dependency::SshKey))
        };
        let before = old.and_then(|old| Side::new(old, old_objects, assumed));
        let after = Side::new(new, new_objects, |role, key| {
            let kind = role.kind();
            notes.push(format!(
                "{kind} {} is in none of the files, so it is left out of account",
                key.name
            ));
            true
        });
        let mut after = after.ok_or_else(Vec::new)?;
        if let Some(before) = &before {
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

    fn targets(
        &mut self,
        before: Option<&Side>,
        after: &Side,
        running: Option<&Running>,
    ) -> Result<(Target, Target), Vec<String>> {
        let mut problems = checks::problems(&after.cluster, &after.pool);
        // Offline, what is missing may just be kept elsewhere.
        let unbootable = |side: &Side| side.payload_problem().filter(|_| self.baseline.is_live);
        problems.extend(unbootable(after));
        let was_unbootable = before.and_then(unbootable).is_some();
        let tuning = self
            .new_answers
            .tuning(after)
            .map_err(|why| problems.push(why))
            .unwrap_or_default();
        let old_tuning = before.and_then(|before| self.old_answers.tuning(before).ok());

        // Live ConfigMaps also hold what only nodes can work out, so they are better than a preview.
        let live = running.map_or(&[][..], |running| &running.generated);
        let keep_live = old_tuning.as_ref() == Some(&tuning)
            && live.iter().any(|map| revision::is_from_tuning(map));
        let generated = |tuning: &Preview| match keep_live {
            true => live.to_vec(),
            false => revision::generated(tuning, live),
        };
        let revision = self.new_answers.revision(after, &generated(&tuning));
        let revision = revision.map_err(|why| problems.push(why)).ok();
        if !problems.is_empty() {
            return Err(problems);
        }

        let old_revision = before.zip(old_tuning.as_ref());
        let old_revision = old_revision
            .and_then(|(side, tuning)| self.old_answers.revision(side, &generated(tuning)).ok());
        let held = before.is_none_or(|Side { cluster, pool, .. }| {
            old_revision.is_none()
                || was_unbootable
                || checks::is_paused(cluster, pool, self.now)
                || !checks::problems(cluster, pool).is_empty()
        });
        let template = |side: &Side| capi::template(&side.cluster, &side.pool);
        let mut from = Target {
            revision: old_revision,
            template: template(before.unwrap_or(after)),
            tuning: old_tuning.unwrap_or_default(),
        };
        // The nodes of a paused or broken pool run something older than its spec.
        if let Some(running) = running.filter(|running| held && running.revision.is_some()) {
            from.revision = running.revision.clone().map(Rc::new);
            from.template = running.template.clone();
        }
        let to = Target {
            revision,
            template: template(after),
            tuning,
        };
        Ok((from, to))
    }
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
    // A file has no status to say which version the nodes have reached.
    if after.pool.status.is_none() && checks::problems(&before.cluster, &before.pool).is_empty() {
        let release = before.pool.spec.release.image.parse::<Release>().ok();
        let status = after.pool.status.get_or_insert_default();
        status.version = release.map(|release| release.version.to_string());
    }
}
