//! Adds nodes for the pods that neither today's nodes nor those on their way can take.

use std::iter::repeat_n;

use super::{
    plan::{MAX_NOTES, Memory, Plan, Resize, World},
    pods,
    survey::{PoolState, Stage, Survey},
};
use crate::packing::{NodeShape, PodGroup, fill_all, fill_or_add, worth};

const NO_NODE: &str = "NotTriggerScaleUp";
/// The most nodes of one pool that may be on their way at once.
const MAX_UPCOMING: u32 = 1000;
/// How many pools a refusal explains, first those whose labels and taints the pod accepts.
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
    memory: &mut Memory,
    plan: &mut Plan,
) -> Vec<NodeShape> {
    let mut room = survey.room.clone();
    let mut waiting = pods::waiting(world, &room);
    waiting.retain(|(group, oldest)| {
        if let Some(why) = &group.pod.unfollowed {
            plan.note(oldest, NO_NODE, why.clone());
        }
        group.pod.unfollowed.is_none()
    });
    memory.lessons.apply(
        &mut waiting,
        &room,
        !survey.has_node_in(Stage::Leaving),
        world.now,
        plan,
    );
    let (mut groups, oldest): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
    fill_all(&mut room, &mut groups);
    let count = pods_in(&groups);
    if count == 0 || survey.pools.is_empty() {
        return room;
    }
    let mut pools = Vec::from_iter(survey.pools.iter().map(|state| Growth { state, added: 0 }));
    let most = world.settings.max_nodes_total.unwrap_or(u32::MAX);
    let mut allowance = most.saturating_sub(survey.total_nodes);
    // Each round starts as the next reconcile would, so that reconcile finds nothing more to add.
    let (nodes, unserved) = loop {
        let (nodes, left) = after_upcoming(&room, &groups, &pools);
        let offers = pools.iter_mut().filter_map(|pool| {
            let headroom = pool.headroom(allowance, memory).ok()?;
            let (count, usage) = estimate(&nodes, pool.state.template.as_ref()?, &left, headroom)?;
            Some((pool, count, usage))
        });
        let Some((pool, count, _)) = offers.min_by(|a, b| b.2.total_cmp(&a.2)) else {
            break (nodes, left);
        };
        pool.added += count;
        allowance -= count;
    };
    spare_the_needless(&room, &groups, &mut pools, pods_in(&unserved));
    for Growth { state, added } in pools.iter().filter(|pool| pool.added > 0) {
        let resize = Resize {
            replicas: state.pool.replicas + added,
            why: format!("pods without room: {count}"),
        };
        plan.resize.insert(state.pool.name.clone(), resize);
    }
    let refused = oldest.into_iter().zip(unserved).filter(|it| it.1.count > 0);
    for (oldest, left) in refused.take(MAX_NOTES) {
        let mut pools = Vec::from_iter(&pools);
        pools.sort_by_key(|it| {
            !it.state
                .template
                .as_ref()
                .is_some_and(|node| node.admits(&left.pod))
        });
        let reasons = pools.into_iter().take(POOLS_EXPLAINED).map(|pool| {
            let template = pool.state.template.as_ref();
            let reason = match template.map(|node| node.misfit_among(&nodes, &left.pod)) {
                None => "has no node to learn its instance type from".to_owned(),
                Some(Some(misfit)) => format!("would get a node that {misfit}"),
                Some(None) => (pool.headroom(allowance, memory).err())
                    .unwrap_or_default()
                    .to_owned(),
            };
            format!("pool {} {reason}", pool.state.pool.name)
        });
        let message = Vec::from_iter(reasons).join("; ");
        plan.note(oldest, NO_NODE, message);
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
            (
                self.state.is_stalled,
                "makes no machines; see its conditions",
            ),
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

fn pods_in(groups: &[PodGroup]) -> u32 {
    groups.iter().map(|it| it.count).sum()
}

/// All nodes, and what is left of each group, once the nodes on their way are full.
fn after_upcoming(
    room: &[NodeShape],
    groups: &[PodGroup],
    pools: &[Growth],
) -> (Vec<NodeShape>, Vec<PodGroup>) {
    let upcoming = pools.iter().filter_map(|pool| {
        Some(repeat_n(
            pool.state.template.as_ref()?,
            pool.upcoming() as usize,
        ))
    });
    let (mut nodes, mut left) = (
        Vec::from_iter(room.iter().chain(upcoming.flatten()).cloned()),
        groups.to_vec(),
    );
    fill_all(&mut nodes, &mut left);
    (nodes, left)
}

/// A pool that grew later may have room for the pods that an earlier one grew for.
fn spare_the_needless(
    room: &[NodeShape],
    groups: &[PodGroup],
    pools: &mut [Growth],
    unserved: u32,
) {
    for at in 0..pools.len() {
        // `enough` nodes serve as many pods. One fewer is tried first, since that mostly settles it.
        let (mut enough, mut step) = (pools[at].added, 1);
        while enough > 0 && step > 0 {
            pools[at].added = enough.saturating_sub(step);
            if pods_in(&after_upcoming(room, groups, pools).1) <= unserved {
                (enough, step) = (pools[at].added, step * 2);
            } else {
                step /= 2;
            }
        }
        pools[at].added = enough;
    }
}

/// How many such nodes, up to `most`, the pods would take, and what share of them they would use.
fn estimate(
    nodes: &[NodeShape],
    template: &NodeShape,
    groups: &[PodGroup],
    most: u32,
) -> Option<(u32, f64)> {
    let helped = |it: &&PodGroup| it.count > 0 && template.room_for(&it.pod, 1) > 0;
    groups.iter().find(helped)?;
    let mut grown = nodes.to_vec();
    let mut used = 0.0;
    for group in groups.iter().filter(helped) {
        let placed = fill_or_add(
            &mut grown,
            group,
            &[template],
            nodes.len() + most as usize,
            false,
        );
        used += f64::from(placed) * (worth(&group.pod.requests) + 1.0);
    }
    let count = (grown.len() - nodes.len()) as u32;
    (count > 0).then(|| (count, used / (f64::from(count) * worth(&template.capacity))))
}
