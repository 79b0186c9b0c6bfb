//! Adds nodes for the pods that neither today's nodes nor those on their way can take.

use std::iter::repeat_n;

use super::{
    plan::{Memory, Plan, Resize, World},
    pods::{self, Waiting},
    survey::{PoolState, Survey},
};
use crate::packing::{NodeShape, PodGroup, fill};

/// The most nodes of one pool that may be on their way at once.
const MAX_UPCOMING: u32 = 1000;
/// How many pools a refusal explains.
const POOLS_EXPLAINED: usize = 8;

/// A pool, and the nodes that this reconcile adds to it.
struct Growth<'a> {
    state: &'a PoolState<'a>,
    added: u32,
}

/// Returns the room of today's nodes once the waiting pods that fit there have taken theirs.
pub(super) fn for_waiting_pods(
    world: &World,
    survey: &Survey,
    memory: &Memory,
    plan: &mut Plan,
) -> Vec<NodeShape> {
    let mut room = survey.room.clone();
    let mut waiting = pods::waiting(&world.pods, &world.settings);
    for Waiting { group, .. } in &mut waiting {
        group.count -= fill(&mut room, group);
    }
    waiting.retain(|it| it.group.count > 0);
    if waiting.is_empty() || survey.pools.is_empty() {
        return room;
    }

    let mut pools = Vec::from_iter(survey.pools.iter().map(|state| Growth { state, added: 0 }));
    let most = world.settings.max_nodes_total.unwrap_or(u32::MAX);
    let mut allowance = most.saturating_sub(survey.total_nodes);
    // Each round starts as the next reconcile would, so that reconcile finds nothing more to add.
    let unserved = loop {
        let left = after_upcoming(&waiting, &pools);
        let offers = pools.iter_mut().filter_map(|pool| {
            let headroom = pool.headroom(allowance, memory).ok()?;
            let (nodes, usage) = estimate(pool.state.template.as_ref()?, &left, headroom)?;
            Some((pool, nodes, usage))
        });
        let Some((pool, nodes, _)) = offers.min_by(|a, b| b.2.total_cmp(&a.2)) else {
            break left;
        };
        pool.added += nodes;
        allowance -= nodes;
    };

    let count = waiting.iter().map(|it| it.group.count).sum::<u32>();
    for Growth { state, added } in pools.iter().filter(|pool| pool.added > 0) {
        let resize = Resize {
            replicas: state.pool.replicas + added,
            why: format!("pods without room: {count}"),
        };
        plan.resize.insert(state.pool.name.clone(), resize);
    }
    for (waiting, left) in waiting.iter().zip(unserved).filter(|it| it.1.count > 0) {
        let reasons = pools.iter().take(POOLS_EXPLAINED).map(|pool| {
            let template = pool.state.template.as_ref();
            let reason = match template.map(|node| node.check(&left.pod)) {
                None => "has no node to learn its instance type from".to_owned(),
                Some(Err(misfit)) => format!("would get a node that {misfit}"),
                Some(Ok(())) => (pool.headroom(allowance, memory).err())
                    .unwrap_or_default()
                    .to_owned(),
            };
            format!("pool {} {reason}", pool.state.pool.name)
        });
        let message = Vec::from_iter(reasons).join("; ");
        plan.refusals.push((waiting.first.clone(), message));
    }
    room
}

impl Growth<'_> {
    fn upcoming(&self) -> u32 {
        (self.state.upcoming().saturating_add(self.added)).min(MAX_UPCOMING)
    }

    /// How many more nodes it may get, or why none.
    fn headroom(&self, allowance: u32, memory: &Memory) -> Result<u32, &'static str> {
        let pool = self.state.pool;
        let below_max = pool.max.saturating_sub(pool.replicas + self.added);
        let may_start = MAX_UPCOMING - self.upcoming();
        let obstacles = [
            (pool.is_paused, "is paused"),
            (below_max == 0, "is at its maximum"),
            (allowance == 0, "is held by the cluster's maxNodesTotal"),
            (
                memory.resting.contains_key(&pool.name),
                "is resting because a machine did not start",
            ),
            // One more replica would then keep a Machine instead of making one.
            (
                self.state.live > pool.replicas,
                "has yet to give up a machine",
            ),
            (may_start == 0, "has too many machines starting"),
        ];
        match obstacles.into_iter().find(|(applies, _)| *applies) {
            Some((_, reason)) => Err(reason),
            None => Ok(below_max.min(allowance).min(may_start)),
        }
    }
}

/// What is left of each group once the nodes on their way are full.
fn after_upcoming(waiting: &[Waiting], pools: &[Growth]) -> Vec<PodGroup> {
    let upcoming = pools.iter().filter_map(|pool| {
        let template = pool.state.template.clone()?;
        Some(repeat_n(template, pool.upcoming() as usize))
    });
    let mut nodes = Vec::from_iter(upcoming.flatten());
    let left = |Waiting { group, .. }: &Waiting| PodGroup {
        pod: group.pod.clone(),
        count: group.count - fill(&mut nodes, group),
    };
    waiting.iter().map(left).collect()
}

/// How many such nodes, up to `most`, the pods would take, and what share of them they would use.
fn estimate(template: &NodeShape, groups: &[PodGroup], most: u32) -> Option<(u32, f64)> {
    let mut nodes = Vec::new();
    let mut used = 0.0;
    for group in groups.iter().filter(|it| template.room_for(&it.pod) > 0) {
        let mut left = group.clone();
        left.count -= fill(&mut nodes, &left);
        while left.count > 0 && nodes.len() < most as usize {
            let mut new = [template.clone()];
            left.count -= fill(&mut new, &left);
            nodes.extend(new);
        }
        used += f64::from(group.count - left.count)
            * (crate::packing::worth(&group.pod.requests) + 1.0);
    }
    let count = nodes.len() as u32;
    (count > 0).then(|| {
        (
            count,
            used / (f64::from(count) * crate::packing::worth(&template.capacity)),
        )
    })
}
