//! Removes nodes whose pods fit elsewhere, and machines that never started.
//!
//! A node is first closed with a taint. If it is still unneeded a moment later, its Machine is
//! marked and its set shrunk, and the machine controller drains it. Otherwise it is reopened.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use hostel_api::node_model::PODS;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    lessons::Lessons,
    plan::{Memory, Plan, Resize, World, later},
    pods,
    survey::{Member, PoolState, Stage, Survey, is_closed, is_marked, taints_for},
};
use crate::packing::{CPU, GPU, MEMORY, NodeShape, PodGroup, PodShape, can_move, fill, worth};

const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// For pods that the scheduler placed before it saw the taint to show up.
const SETTLING: SignedDuration = SignedDuration::from_secs(2);
const REST: SignedDuration = SignedDuration::from_mins(5);
/// Bounds the work of one pass: the least used nodes with pods that are tried.
const MAX_SIMULATED: usize = 50;

struct Candidate<'a> {
    name: String,
    state: &'a PoolState<'a>,
    member: &'a Member<'a>,
    is_closed: bool,
    utilization: f64,
    /// Whether it has pods to evict, even if they need no other place.
    needs_drain: bool,
    /// A disruption budget makes one eviction wait until the pod before it runs again.
    has_budget: bool,
    /// The largest first.
    to_move: Vec<Arc<PodShape>>,
}

pub(super) fn give_up_on_overdue(
    world: &World,
    survey: &Survey,
    memory: &mut Memory,
    plan: &mut Plan,
) {
    for state in survey.pools.iter().filter(|state| state.can_shrink()) {
        let spare = state.pool.replicas.saturating_sub(state.pool.min);
        let overdue = (state.members.iter()).filter(|member| {
            let name = member.machine.node_name().unwrap_or_default();
            let mut pods = survey.occupants.get(name).into_iter().flatten();
            member.stage == Stage::Overdue && pods.all(|pod| pods::goes_with_its_node(pod))
        });
        for member in overdue.take(spare as usize) {
            let why = member
                .machine
                .refusal()
                .unwrap_or("a machine did not start within maxNodeProvisionTime");
            remove(state, member, why, plan);
            (memory.resting).insert(state.pool.name.clone(), later(world.now, REST));
        }
    }
}

/// `room` is the survey's, less what waiting pods will take.
pub(super) fn remove_unneeded(
    world: &World,
    survey: &Survey,
    room: Vec<NodeShape>,
    memory: &mut Memory,
    plan: &mut Plan,
) {
    let (now, settings) = (world.now, &world.settings);
    let unneeded = unneeded(world, survey, room, &memory.lessons, plan);
    let since = |times: &BTreeMap<String, Timestamp>, node: &Candidate| {
        (node.name.clone(), *times.get(&node.name).unwrap_or(&now))
    };
    let closed = unneeded.iter().filter(|node| node.is_closed);
    memory.closed = closed.map(|it| since(&memory.closed, it)).collect();
    memory.unneeded = (unneeded.iter().map(|it| since(&memory.unneeded, it))).collect();
    call_off_others(world, survey, &unneeded, memory, plan);

    let members = || survey.pools.iter().flat_map(|pool| &pool.members);
    // A Machine that never gets a Node is no reason for other pools to keep theirs.
    let joined = members().filter(|it| it.node.is_some());
    let last_add = joined
        .filter_map(|it| it.machine.creation_timestamp())
        .max();
    let quiet_from = [
        (last_add.map(|time| time.0), settings.delay_after_add),
        (memory.last_removal, settings.delay_after_delete),
        (memory.last_called_off, settings.delay_after_failure),
    ];
    let quiet_from = (quiet_from.into_iter())
        .filter_map(|(time, delay)| Some(later(time?, delay)))
        .fold(Timestamp::MIN, Timestamp::max);
    // Where evicted pods really land is known only afterwards, so one node is drained at a time.
    let mut is_draining = survey.has_node_in(Stage::Leaving)
        || survey.has_node_in(Stage::Stuck)
        || unneeded.iter().any(|it| it.is_closed && it.needs_drain);

    let resized = HashSet::<String>::from_iter(plan.resize.keys().cloned());
    for node in &unneeded {
        if !node.state.can_shrink() || resized.contains(&node.state.pool.name) {
            continue;
        }
        if let Some(closed) = memory.closed.get(&node.name) {
            if plan.has_come(later(*closed, SETTLING), now) {
                remove(node.state, node.member, "nodes are not needed", plan);
                memory.last_removal = Some(now);
            }
            continue;
        }
        let due = later(since(&memory.unneeded, node).1, settings.unneeded_time);
        if plan.has_come(due.max(quiet_from), now) && !(node.needs_drain && is_draining) {
            is_draining |= node.needs_drain;
            plan.close.insert(node.name.clone());
            memory.closed.insert(node.name.clone(), now);
        }
    }
}

fn remove(state: &PoolState, member: &Member, why: &str, plan: &mut Plan) {
    plan.mark.insert(member.machine.name_any());
    let resize = plan.resize.entry(state.pool.name.clone());
    let resize = resize.or_insert_with(|| Resize {
        replicas: state.pool.replicas,
        why: why.to_owned(),
    });
    resize.replicas = resize.replicas.saturating_sub(1);
}

/// Takes our taints and marks off whatever is neither leaving nor about to.
fn call_off_others(
    world: &World,
    survey: &Survey,
    unneeded: &[Candidate],
    memory: &mut Memory,
    plan: &mut Plan,
) {
    let members = survey.pools.iter().flat_map(|pool| &pool.members);
    let leaving = members.filter(|member| member.stage == Stage::Leaving);
    let closed = unneeded.iter().filter(|it| it.is_closed);
    let mut going = HashSet::<String>::from_iter(plan.mark.iter().cloned());
    going.extend((leaving.chain(closed.map(|it| it.member))).map(|it| it.machine.name_any()));

    let mut staying = HashSet::new();
    for machine in &world.machines {
        if machine.metadata.deletion_timestamp.is_none() && !going.contains(&machine.name_any()) {
            staying.extend(machine.node_name());
            (plan.unmark).extend(is_marked(machine).then(|| machine.name_any()));
        }
    }
    for node in world.nodes.iter().filter(|node| is_closed(node)) {
        if staying.contains(node.name_any().as_str()) {
            plan.reopen.insert(node.name_any());
            memory.last_called_off = Some(world.now);
        }
    }
}

/// Nodes that could all go together.
fn unneeded<'a>(
    world: &World,
    survey: &'a Survey,
    mut room: Vec<NodeShape>,
    lessons: &Lessons,
    plan: &mut Plan,
) -> Vec<Candidate<'a>> {
    let mut needed: HashSet<String> = (room.iter().zip(&survey.room))
        .filter(|(after, before)| after.free != before.free)
        .map(|(node, _)| node.name.clone())
        .collect();
    let pools = survey.pools.iter().filter(|state| {
        world.settings.scales_down && !state.pool.is_paused && !state.pool.is_rolling_out
    });
    let members = pools.flat_map(|state| state.members.iter().map(move |member| (state, member)));
    let mut candidates = Vec::from_iter(
        members
            .filter_map(|(state, member)| candidate(world, survey, state, member, lessons, plan)),
    );
    let order = |it: &Candidate| (!it.is_closed, it.needs_drain);
    candidates
        .sort_by(|a, b| (order(a).cmp(&order(b))).then(a.utilization.total_cmp(&b.utilization)));
    // Pods move to the fullest nodes first, which leaves the others free to go.
    room.sort_by(|a, b| worth(&a.free).total_cmp(&worth(&b.free)));

    let mut chosen = Vec::<Candidate>::new();
    let mut taken = BTreeMap::<&str, u32>::new();
    let mut simulated = 0;
    for node in candidates {
        let state = node.state;
        let started = state.members.iter().filter(|it| it.stage == Stage::Started);
        let size = state.pool.replicas.min(started.count() as u32);
        let taken = taken.entry(&state.pool.name).or_default();
        if size - *taken <= state.pool.min || needed.contains(&node.name) {
            continue;
        }
        let at = room.iter().position(|it| it.name == node.name);
        let removed = at.map(|at| (at, room.remove(at)));
        if !node.to_move.is_empty() {
            simulated += 1;
            if simulated > MAX_SIMULATED
                || !can_move(&room, &node.to_move)
                || !can_drain(&node, &mut room, world)
            {
                removed
                    .into_iter()
                    .for_each(|(at, shape)| room.insert(at, shape));
                continue;
            }
            needed.extend(relocate(&node.to_move, &mut room));
        }
        *taken += 1;
        chosen.push(node);
    }
    chosen
}

/// Until its last pod has gone, a drained node is one more domain to spread over, and the emptiest.
fn can_drain(node: &Candidate, room: &mut Vec<NodeShape>, world: &World) -> bool {
    let Some(leaving) = node.member.node.filter(|_| node.has_budget) else {
        return true;
    };
    let taints = taints_for(leaving, true);
    let mut leaving = NodeShape::of_node(leaving, &world.context);
    leaving.taints = taints;
    leaving.is_closed = true;
    room.push(leaving);
    let fits = can_move(room, &node.to_move);
    room.pop();
    fits
}

/// Returns the names of the nodes that take the pods.
fn relocate(pods: &[Arc<PodShape>], room: &mut [NodeShape]) -> Vec<String> {
    let before = Vec::from_iter(room.iter().map(|it| it.free.get(PODS)));
    for pod in pods {
        fill(
            room,
            &PodGroup {
                pod: PodShape::clone(pod),
                count: 1,
            },
        );
    }
    let hosts = room
        .iter()
        .zip(before)
        .filter(|(node, before)| node.free.get(PODS) != *before);
    hosts.map(|(node, _)| node.name.clone()).collect()
}

/// `None` if the node is well used, or it or one of its pods has to stay.
fn candidate<'a>(
    world: &World,
    survey: &Survey,
    state: &'a PoolState,
    member: &'a Member,
    lessons: &Lessons,
    plan: &mut Plan,
) -> Option<Candidate<'a>> {
    let node = member.node.filter(|_| member.stage == Stage::Started)?;
    if (node.annotations().get(SCALE_DOWN_DISABLED)).is_some_and(|value| value == "true") {
        return None;
    }
    let name = node.name_any();
    let occupants = survey.occupants.get(name.as_str()).into_iter().flatten();
    let to_evict: Vec<(&Pod, Arc<PodShape>)> = occupants
        .filter(|pod| !pods::goes_with_its_node(pod))
        .map(|pod| {
            let mut shape = PodShape::of_pod(pod, &world.context).ok()?;
            lessons.restrict(&mut shape);
            Some((*pod, Arc::new(shape)))
        })
        .collect::<Option<_>>()?;
    let mut to_move = Vec::from_iter(
        (to_evict.iter())
            .filter(|(pod, _)| !pods::is_expendable(pod, &world.settings))
            .map(|(_, shape)| shape.clone()),
    );
    to_move.sort_by(|a, b| {
        worth(&b.requests)
            .total_cmp(&worth(&a.requests))
            .then(a.cmp(b))
    });
    let utilization = utilization(&NodeShape::of_node(node, &world.context), &to_move);
    let may_go = utilization < world.settings.utilization_threshold
        && !(to_evict.iter()).any(|(pod, _)| pods::must_stay(pod, &world.budgets));
    let unfollowed = to_evict
        .iter()
        .find_map(|(pod, shape)| Some((pod, shape.unfollowed.as_ref()?)));
    if let Some((pod, why)) = unfollowed.filter(|_| may_go) {
        plan.note(
            pod,
            "NotTriggerScaleDown",
            format!("node {name} stays, because {why}"),
        );
        return None;
    }
    may_go.then(|| Candidate {
        name,
        state,
        member,
        is_closed: is_closed(node),
        utilization,
        needs_drain: !to_evict.is_empty(),
        has_budget: to_evict
            .iter()
            .any(|(pod, _)| pods::budgets_of(pod, &world.budgets).next().is_some()),
        to_move,
    })
}

/// The largest share of the node's CPU, memory or GPUs that the pods request.
fn utilization(empty: &NodeShape, pods: &[Arc<PodShape>]) -> f64 {
    let share = |name| {
        let requested: f64 = pods.iter().map(|pod| pod.requests.get(name) as f64).sum();
        requested / empty.free.get(name).max(1) as f64
    };
    [CPU, MEMORY, GPU]
        .map(share)
        .into_iter()
        .fold(0.0, f64::max)
}
