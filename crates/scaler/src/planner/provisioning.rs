//! Waits for a workload's nodes, and changes the order when they do not come or are not as foreseen.

use super::{Planner, describe, sizing::Offer};
use crate::{
    backend::Pool,
    packing::fill_all,
    record::{Record, State},
};

impl Planner<'_> {
    /// Returns true if there is still time, and pools have to be made.
    pub(super) fn await_nodes(&mut self, index: usize, record: &Record, has_pools: bool) -> bool {
        let pools = self.pools(index);
        // While a pool shrinks, some of its ready nodes are about to go.
        let are_ready = pools.iter().all(|pool| {
            let nodes = self.nodes(pool);
            nodes.ready >= pool.spec.replicas && nodes.present <= pool.spec.replicas
        });
        let needs_others = has_pools && (self.was_misjudged(index) || self.moves_on(index, record));
        if has_pools && !needs_others && are_ready {
            let message = format!("ready: {}", describe(&self.held_offers(index)));
            self.tell(index, State::Provisioned, "CapacityIsProvisioned", &message);
            return false;
        }
        let timeout = self.input.terms.provision_timeout;
        let progress = self.progress(index, has_pools);
        if self.has_passed(record.since, timeout) {
            let timeout = jiff::SignedDuration::try_from(timeout).unwrap_or_default();
            let message = format!("all nodes are released after {timeout:#}: {progress}");
            self.tell(index, State::Failed, "ProvisionTimeout", &message);
            return false;
        }
        if has_pools && !needs_others && !self.expire(index) {
            self.tell(index, State::Provisioning, "Provisioning", &progress);
        }
        !has_pools || needs_others
    }

    /// Whether its pools will not hold its pods, now that their first nodes have shown what they offer.
    fn was_misjudged(&mut self, index: usize) -> bool {
        let (held, sizer) = (self.held_offers(index), self.sizer(index));
        let corrected = held
            .keys()
            .find(|it| self.input.catalog.corrected.contains(&it.instance_type));
        let (Some(corrected), Ok(sets)) = (corrected, &self.input.workloads[index].pod_sets) else {
            return false;
        };
        let nodes = held.iter().filter_map(|(offer, count)| {
            Some(std::iter::repeat_n(sizer.shape(offer)?, *count as usize))
        });
        let mut groups = Vec::from_iter(sets.iter().map(|it| it.pods.clone()));
        fill_all(&mut Vec::from_iter(nodes.flatten()), &mut groups);
        // Sizing finds arrangements that filling does not.
        let is_short =
            groups.iter().any(|it| it.count > 0) && sizer.size(sets).as_ref() != Ok(&held);
        if is_short {
            self.lessons.insert(
                index,
                format!(
                    "nodes of {} offer less than was foreseen",
                    corrected.instance_type
                ),
            );
        }
        is_short
    }

    /// Whether a pool's nodes do not come, and another type or zone would do.
    fn moves_on(&mut self, index: usize, record: &Record) -> bool {
        let Ok(sets) = &self.input.workloads[index].pod_sets else {
            return false;
        };
        let mut failing = self.pools(index);
        // Nothing tells a slow device plug-in from a missing one, so the first choice gets half of the time.
        let lack_devices = record.avoided.is_empty()
            && failing.iter().any(|it| self.nodes(it).without_devices > 0)
            && self.has_passed(record.since, self.input.terms.provision_timeout / 2);
        failing.retain(|it| it.is_refused || lack_devices && self.nodes(it).without_devices > 0);
        let mut sizer = self.sizer(index);
        (sizer.avoided).extend(
            failing
                .iter()
                .map(|it| Offer::of(&it.spec, &self.input.terms).place()),
        );
        let has_choice = !failing.is_empty() && sizer.size(sets).is_ok();
        if has_choice {
            self.lessons.insert(
                index,
                format!(
                    "another choice is tried, after {}",
                    self.progress(index, true)
                ),
            );
            self.avoided.insert(index, sizer.avoided);
        }
        has_choice
    }

    fn progress(&self, index: usize, has_pools: bool) -> String {
        if !has_pools {
            let error = self.input.errors.get(&self.input.workloads[index].id);
            return match error {
                Some(error) => format!("its pools could not be made: {error}"),
                None => "its pools could not be made".to_owned(),
            };
        }
        let pools = self.pools(index);
        let wanted: u32 = pools.iter().map(|pool| pool.spec.replicas).sum();
        let ready: u32 = pools.iter().map(|pool| self.nodes(pool).ready).sum();
        let problem = |pool: &&Pool| {
            let devices = (self.nodes(pool).without_devices > 0).then_some(
                "its nodes do not offer their devices; a device plug-in must tolerate their taint",
            );
            Some(format!(
                "; pool {}: {}",
                pool.spec.name,
                pool.problem.as_deref().or(devices)?
            ))
        };
        format!(
            "{ready} of {wanted} nodes are ready{}",
            String::from_iter(pools.iter().filter_map(problem))
        )
    }
}
