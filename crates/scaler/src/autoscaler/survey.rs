//! Sorts a cluster's machines and nodes by what can be expected of them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hostel_api::capi::{DELETE_MACHINE_ANNOTATION, Machine, condition};
use hostel_api::{keys::INITIALIZING_TAINT, tuning_status::STARTUP_TAINT};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::ResourceExt;

use super::plan::{Memory, Plan, Pool, World, later};
use crate::packing::{NOT_READY_TAINT, NodeShape, is_ready, live_nodes, occupants};

/// The value of our taints and of our marks on Machines, which tells them from others'.
pub(super) const OURS: &str = "hostel";
/// Closes a node to new pods. Load balancer controllers know the key too.
pub(super) const CLOSING_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// A pool that makes no Machine for so long is held up by something, and others are tried.
const MAKING_TIME: SignedDuration = SignedDuration::from_mins(1);
/// A drain that takes longer is stuck, so its node and its pods count as staying.
const DRAINING_TIME: SignedDuration = SignedDuration::from_mins(1);
/// Prefixes of the taints that a node loses as it starts.
const START_UP_TAINTS: [&str; 5] = [
    INITIALIZING_TAINT,
    STARTUP_TAINT,
    "node.cloudprovider.kubernetes.io/uninitialized",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It counts as room to come until that time.
    Starting(Timestamp),
    /// Its provider refuses it, or it has not started within the time allowed.
    Overdue,
    /// It has started, although it may have failed since.
    Started,
    Leaving,
    /// It is leaving, but its drain does not end.
    Stuck,
}

pub(super) struct Member<'a> {
    pub machine: &'a Machine,
    pub node: Option<&'a Node>,
    pub stage: Stage,
}

pub(super) struct PoolState<'a> {
    pub pool: &'a Pool,
    pub members: Vec<Member<'a>>,
    /// Machines that are not being deleted.
    pub live: u32,
    /// It has replicas for which no Machines come.
    pub is_stalled: bool,
    /// Its next node, with its daemons on it.
    pub template: Option<NodeShape>,
}

pub(super) struct Survey<'a> {
    pub pools: Vec<PoolState<'a>>,
    pub occupants: HashMap<&'a str, Vec<&'a Pod>>,
    /// The nodes that stay, with their pods. Those with our taint, which could still be kept, come last.
    pub room: Vec<NodeShape>,
    /// Nodes that exist or have been asked for.
    pub total_nodes: u32,
}

impl<'a> Survey<'a> {
    pub fn new(world: &'a World, memory: &mut Memory, plan: &mut Plan) -> Self {
        let pods = || world.pods.iter().map(Arc::as_ref);
        let occupants = occupants(pods());
        let nodes = HashMap::from_iter(world.nodes.iter().map(|it| (it.name_any(), &**it)));
        let pools = world.pools.iter();
        let pools = Vec::from_iter(
            pools.map(|it| PoolState::new(it, &nodes, &occupants, world, memory, plan)),
        );

        let members = || pools.iter().flat_map(|pool| &pool.members);
        let unusable: HashSet<&str> = members()
            .filter(|member| ![Stage::Started, Stage::Stuck].contains(&member.stage))
            .filter_map(|member| member.machine.node_name())
            .collect();
        let stuck = members().filter(|it| it.stage == Stage::Stuck);
        let stuck = HashSet::<&str>::from_iter(stuck.filter_map(|it| it.machine.node_name()));
        let usable = world.nodes.iter().map(Arc::as_ref);
        let usable = usable.filter(|node| !unusable.contains(node.name_any().as_str()));
        let mut room = live_nodes(usable, pods(), &world.context);
        room.sort_by_key(|node| node.taints.iter().any(is_closing));
        for node in &mut room {
            node.is_closed |= stuck.contains(node.name.as_str());
            node.taints.retain(|taint| !is_closing(taint));
            let pool = pools.iter().find(|it| it.pool.name == *node.pool());
            if let Some(zones) = pool.and_then(|it| it.template.as_ref()?.zones.as_ref()) {
                node.assume_zones(zones);
            }
        }

        let others = (nodes.len()).saturating_sub(members().filter(|it| it.node.is_some()).count());
        let sizes = pools.iter().map(|it| it.live.max(it.pool.replicas));
        Self {
            total_nodes: sizes.fold(others as u32, u32::saturating_add),
            occupants,
            room,
            pools,
        }
    }

    /// A Machine without a Node has no pods to move.
    pub fn has_node_in(&self, stage: Stage) -> bool {
        let mut members = self.pools.iter().flat_map(|pool| &pool.members);
        members.any(|it| it.stage == stage && it.node.is_some())
    }
}

impl<'a> PoolState<'a> {
    fn new(
        pool: &'a Pool,
        nodes: &HashMap<String, &'a Node>,
        occupants: &HashMap<&str, Vec<&Pod>>,
        world: &World,
        memory: &mut Memory,
        plan: &mut Plan,
    ) -> Self {
        let is_deleting = |machine: &Machine| machine.metadata.deletion_timestamp.is_some();
        let live = pool.machines.iter().filter(|it| !is_deleting(it)).count() as u32;
        let member = |machine: &'a Arc<Machine>| {
            let node = (machine.node_name()).and_then(|name| nodes.get(name).copied());
            let born = machine.creation_timestamp().map_or(world.now, |it| it.0);
            let deadline = later(born, world.settings.provision_time);
            let has_started = machine.node_name().is_some() && !node.is_some_and(is_starting);
            let is_usable = node.is_some_and(|node| {
                let shape = NodeShape::of_node(node, &world.context);
                is_ready(node)
                    && !shape.taints.iter().any(|it| it.key == NOT_READY_TAINT)
                    // A device plug-in reports its devices some time after the node is Ready.
                    && memory.lessons.devices(pool, born).is_none_or(|it| shape.free.covers(it))
            });
            let is_lost = node.is_none()
                && machine
                    .condition(condition::NODE_HEALTHY)
                    .is_some_and(|it| it.reason == condition::NODE_DELETED);
            let may_come = !is_lost && machine.refusal().is_none();
            let drained_by = machine
                .metadata
                .deletion_timestamp
                .as_ref()
                .map(|it| later(it.0, DRAINING_TIME));
            let stage = if node.is_some()
                && drained_by.is_some_and(|time| plan.has_come(time, world.now))
            {
                Stage::Stuck
            } else if is_deleting(machine) || (is_marked(machine) && live > pool.replicas) {
                Stage::Leaving
            } else if world.now < deadline && may_come && !(has_started && is_usable) {
                Stage::Starting(deadline)
            } else if has_started {
                Stage::Started
            } else {
                Stage::Overdue
            };
            Member {
                machine,
                node,
                stage,
            }
        };
        let members = Vec::from_iter(pool.machines.iter().map(member));
        let newest = (members.iter())
            .filter(|it| it.stage == Stage::Started && it.node.is_some_and(is_ready))
            .max_by_key(|member| member.machine.creation_timestamp());
        if let Some(node) = newest
            .and_then(|it| it.node)
            .filter(|_| !pool.is_rolling_out)
        {
            let pods = occupants
                .get(node.name_any().as_str())
                .map_or(&[][..], Vec::as_slice);
            let born = newest.and_then(|it| it.machine.creation_timestamp());
            memory
                .lessons
                .sample(pool, node, born.map_or(world.now, |it| it.0), pods, world);
        }
        let unmade = memory.unmade.remove(&pool.name).filter(|it| it.0 == live);
        let unmade = (live < pool.replicas).then(|| unmade.unwrap_or((live, world.now)));
        memory
            .unmade
            .extend(unmade.map(|it| (pool.name.clone(), it)));

        Self {
            template: memory.lessons.next_node(pool, world, plan),
            is_stalled: unmade
                .is_some_and(|(_, since)| plan.has_come(later(since, MAKING_TIME), world.now)),
            pool,
            members,
            live,
        }
    }

    /// Nodes that have been asked for and cannot take pods yet.
    pub fn upcoming(&self) -> u32 {
        let starting = (self.members.iter()).filter(|it| matches!(it.stage, Stage::Starting(_)));
        let unmade = self.pool.replicas.saturating_sub(self.live);
        (starting.count() as u32).saturating_add(if self.pool.is_paused || self.is_stalled {
            0
        } else {
            unmade
        })
    }

    /// Whether one replica fewer means exactly the marked Machine fewer.
    pub fn can_shrink(&self) -> bool {
        let pool = self.pool;
        !pool.is_paused && !pool.is_rolling_out && pool.is_observed && self.live == pool.replicas
    }
}

fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.iter().flat_map(|it| it.taints.iter().flatten())
}

fn is_starting(node: &Node) -> bool {
    taints(node).any(|taint| START_UP_TAINTS.iter().any(|it| taint.key.starts_with(it)))
}

pub(super) fn is_closing(taint: &Taint) -> bool {
    taint.key == CLOSING_TAINT && taint.value.as_deref() == Some(OURS)
}

/// The node's taints once it is closed, or open again.
pub(super) fn taints_for(node: &Node, closed: bool) -> Vec<Taint> {
    let mut taints = Vec::from_iter(taints(node).cloned());
    taints.retain(|taint| !(is_closing(taint) || closed && taint.key == CLOSING_TAINT));
    taints.extend(closed.then(|| Taint {
        key: CLOSING_TAINT.to_owned(),
        value: Some(OURS.to_owned()),
        effect: "NoSchedule".to_owned(),
        time_added: None,
    }));
    taints
}

pub(super) fn is_closed(node: &Node) -> bool {
    taints(node).any(is_closing)
}

pub(super) fn is_marked(machine: &Machine) -> bool {
    (machine.annotations().get(DELETE_MACHINE_ANNOTATION)).is_some_and(|value| value == OURS)
}
