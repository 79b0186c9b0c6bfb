//! Gives waiting workloads all of their pools or none, in order and within the cap.

use super::{
    Change, Planner, describe,
    sizing::{Need, Offer},
};
use crate::{
    backend::{Pool, PoolSpec},
    demand::PodSet,
    pool_name,
    record::{State, reason},
};

/// A workload's need, set against the pools that exist.
struct Grant<'a> {
    changes: Vec<Change>,
    /// The nodes that it adds.
    growth: u64,
    /// The pools that it uses, its own or warm ones.
    kept: Vec<&'a Pool>,
}

impl<'a> Planner<'a> {
    pub(super) fn admit(&mut self, queue: &[(usize, &[PodSet])]) {
        let input = self.input;
        let cap = u64::from(input.terms.max_nodes);
        let mut first_waiting = None;
        for &(index, sets) in queue {
            let workload = &input.workloads[index];
            // The change of that pool starts the next reconcile.
            if self.is_warming && workload.state() != Some(State::Provisioning) {
                continue;
            }
            if let Some(obstacle) = &input.obstacle {
                self.tell(index, State::Waiting, reason::NOT_FOUND, obstacle);
                continue;
            }
            let need = match self.need(index, sets) {
                Ok(need) => need,
                Err(why) => {
                    self.tell(index, State::Failed, reason::NEVER_FITS, &why);
                    continue;
                }
            };
            let sizes = describe(&need);
            let grant = self.grant(index, &need);
            // Other namespaces are other people's, so the one in front is not named.
            let message = if first_waiting.is_some() {
                format!(
                    "needs {sizes}; waits behind another workload for room within the limit of {cap} nodes"
                )
            } else if self.used + grant.growth > cap && grant.growth > 0 {
                first_waiting = Some(index);
                self.make_room(self.used + grant.growth - cap, &grant.kept, &need);
                format!("needs {sizes}; waits for room within the limit of {cap} nodes")
            } else {
                self.used += grant.growth;
                self.warm.retain(|pool| !grant.kept.contains(pool));
                let message = match input.errors.get(&workload.id) {
                    Some(error) => format!("asking for {sizes} again: {error}"),
                    None => format!("asking for {sizes}"),
                };
                let record = self.record(index, State::Provisioning, "Provisioning", &message);
                self.settle(index, Some(record), grant.changes);
                continue;
            };
            self.tell(index, State::Waiting, reason::NOT_FOUND, &message);
        }
    }

    /// A pool that has shrunk counts with the machines that it still has.
    pub(super) fn size(&self, pool: &Pool) -> u64 {
        let there = pool.machines.max(self.nodes(pool).present);
        pool.spec.replicas.max(there).into()
    }

    fn free_warm_pools(&self) -> impl Iterator<Item = &'a Pool> {
        (self.warm.iter().copied())
            .filter(|pool| !self.nodes(pool).busy && self.nodes(pool).without_devices == 0)
    }

    /// A warm pool that holds the whole workload is better than a tighter fit that has to boot.
    fn need(&self, index: usize, sets: &[PodSet]) -> Result<Need, String> {
        let sizer = self.sizer(index);
        let need = sizer.size(sets)?;
        if !self.pools(index).is_empty() {
            return Ok(need);
        }
        let on_warm = self.free_warm_pools().filter_map(|pool| {
            let (offer, count) = sizer.size_on(&Offer::of(&pool.spec, &self.input.terms), sets)?;
            Some((pool.spec.replicas.checked_sub(count)?, offer, count))
        });
        Ok(on_warm
            .min()
            .map_or(need, |(_, offer, count)| Need::from([(offer, count)])))
    }

    fn grant(&self, index: usize, need: &Need) -> Grant<'a> {
        let workload = &self.input.workloads[index];
        let own = self.pools(index);
        let (mut kept, mut updates, mut creations, mut growth) = (vec![], vec![], vec![], 0);
        for (offer, &replicas) in need {
            // Machines that were asked for and have not come may still come after a pool has
            // shrunk, and nothing would count them. A deleted pool counts in full until it is gone.
            let alike = |pool: &&Pool| {
                Offer::of(&pool.spec, &self.input.terms).place() == offer.place()
                    && !kept.contains(pool)
                    && pool.spec.replicas <= replicas.max(self.nodes(pool).present)
            };
            let existing = own.iter().copied().find(alike).or_else(|| {
                (self.free_warm_pools().filter(alike)).min_by_key(|it| {
                    (
                        it.spec.replicas < replicas,
                        it.spec.replicas.abs_diff(replicas),
                    )
                })
            });
            let name = existing.map_or_else(
                || self.unused_name(index, offer),
                |pool| pool.spec.name.clone(),
            );
            let spec = PoolSpec {
                labels: offer
                    .labels
                    .clone()
                    .into_iter()
                    .chain(workload.node_labels(&name, need.len()))
                    .collect(),
                taints: self.taints(Some(workload)),
                instance_type: offer.instance_type.clone(),
                replicas,
                name,
            };
            // Machines that are going do not come back, so every added replica is a new one.
            growth += u64::from(replicas.saturating_sub(existing.map_or(0, |it| it.spec.replicas)));
            kept.extend(existing);
            match existing {
                Some(pool) if pool.spec == spec => {}
                Some(_) => updates.push(Change::Update(spec)),
                None => creations.push(Change::Create(spec)),
            }
        }
        let unwanted = own.into_iter().filter(|pool| !kept.contains(pool));
        // Creations come last, so that a set of pools never looks whole before all are right.
        let changes = unwanted.cloned().map(Change::Delete);
        Grant {
            changes: changes.chain(updates).chain(creations).collect(),
            growth,
            kept,
        }
    }

    /// The same name on every attempt, so that a creation whose answer was lost is not doubled.
    fn unused_name(&self, index: usize, offer: &Offer) -> String {
        let (input, workload) = (self.input, &self.input.workloads[index]);
        (0..=input.pools.len())
            .map(|taken| {
                let identity = [
                    input.scope.as_str(),
                    &workload.id,
                    &offer.to_string(),
                    &taken.to_string(),
                ];
                pool_name(&workload.key.name, &identity, input.max_name_length)
            })
            .find(|name| input.pools.iter().all(|pool| pool.spec.name != *name))
            .unwrap_or_default()
    }

    /// Deletes warm pools, if that is all that keeps the first workload waiting. Those that it
    /// would take go last, and free only the nodes that it does not need.
    fn make_room(&mut self, lacking: u64, taken: &[&Pool], need: &Need) {
        let going = self.input.pools.iter().filter(|pool| pool.deleting);
        let mut lacking = lacking.saturating_sub(going.map(|pool| self.size(pool)).sum());
        let frees = |pool: &Pool| {
            let place = Offer::of(&pool.spec, &self.input.terms).place();
            let needed = need
                .iter()
                .find(|it| it.0.place() == place && taken.contains(&pool))
                .map(|it| it.1);
            self.size(pool) - u64::from(needed.map_or(0, |count| pool.spec.replicas.min(*count)))
        };
        let mut warm = Vec::from_iter(self.warm.iter().map(|pool| (*pool, frees(pool))));
        warm.sort_by_key(|(pool, _)| taken.contains(pool));
        if warm.iter().map(|(_, freed)| freed).sum::<u64>() < lacking {
            return;
        }
        for (pool, freed) in warm {
            if lacking > 0 && freed > 0 {
                lacking = lacking.saturating_sub(freed);
                self.sweep(pool, "a waiting workload needs its room");
            }
        }
    }
}
