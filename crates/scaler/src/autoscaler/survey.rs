//! Sorts a cluster's machines and nodes by what can be expected of them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hostel_api::capi::{DELETE_MACHINE_ANNOTATION, Machine};
use hostel_api::{keys::INITIALIZING_TAINT, tuning_status::STARTUP_TAINT};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::ResourceExt;

use super::plan::{Memory, Pool, World, later};
use crate::packing::{GPU, NOT_READY_TAINT, NodeShape, free_room, is_ready, occupants};

/// The value of our taints and of our marks on Machines, which tells them from others'.
pub(super) const OURS: &str = "hostel";
/// Closes a node to new pods. Load balancer controllers know the key too.
pub(super) const CLOSING_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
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
    /// It has not started within the time allowed.
    Overdue,
    /// It has started, although it may have failed since.
    Started,
    Leaving,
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
    /// Its next node, with its daemons on it.
    pub template: Option<NodeShape>,
}

pub(super) struct Survey<'a> {
    pub pools: Vec<PoolState<'a>>,
    pub occupants: HashMap<&'a str, Vec<&'a Pod>>,
    /// Where pods can go now. Nodes that are closed but could still be kept come last.
    pub room: Vec<NodeShape>,
    /// Nodes that exist or have been asked for.
    pub total_nodes: u32,
}

impl<'a> Survey<'a> {
    pub fn new(world: &'a World, memory: &mut Memory) -> Self {
        let nodes = HashMap::from_iter(world.nodes.iter().map(|it| (it.name_any(), &**it)));
        let pools = world.pools.iter();
        let pools = Vec::from_iter(pools.map(|it| PoolState::new(it, &nodes, world, memory)));

        let members = || pools.iter().flat_map(|pool| &pool.members);
        let unusable: HashSet<&str> = members()
            .filter(|member| member.stage != Stage::Started)
            .filter_map(|member| member.machine.node_name())
            .collect();
        let usable = world.nodes.iter().map(Arc::as_ref);
        let usable = usable.filter(|node| !unusable.contains(node.name_any().as_str()));
        let pods = || world.pods.iter().map(Arc::as_ref);
        let mut room = free_room(usable, pods());
        room.sort_by_key(|node| node.taints.iter().any(is_closing));
        for node in &mut room {
            node.taints.retain(|taint| !is_closing(taint));
        }

        let others = (nodes.len()).saturating_sub(members().filter(|it| it.node.is_some()).count());
        let sizes = pools.iter().map(|it| it.live.max(it.pool.replicas));
        Self {
            total_nodes: sizes.fold(others as u32, u32::saturating_add),
            occupants: occupants(pods()),
            room,
            pools,
        }
    }
}

impl<'a> PoolState<'a> {
    fn new(
        pool: &'a Pool,
        nodes: &HashMap<String, &'a Node>,
        world: &World,
        memory: &mut Memory,
    ) -> Self {
        let is_deleting = |machine: &Machine| machine.metadata.deletion_timestamp.is_some();
        let live = pool.machines.iter().filter(|it| !is_deleting(it)).count() as u32;
        let expects_gpus = (pool.predicted.as_ref()).is_some_and(|it| it.free.get(GPU) > 0);
        let member = |machine: &'a Arc<Machine>| {
            let node = (machine.node_name()).and_then(|name| nodes.get(name).copied());
            let born = machine.creation_timestamp().map_or(world.now, |it| it.0);
            let deadline = later(born, world.settings.provision_time);
            let has_started = machine.node_name().is_some() && !node.is_some_and(is_starting);
            let is_usable = node.is_some_and(|node| {
                let shape = NodeShape::of_node(node);
                is_ready(node)
                    && !shape.taints.iter().any(|it| it.key == NOT_READY_TAINT)
                    // A device plug-in reports GPUs some time after the node is Ready.
                    && (!expects_gpus || shape.free.get(GPU) > 0)
            });
            let stage = if is_deleting(machine) || (is_marked(machine) && live > pool.replicas) {
                Stage::Leaving
            } else if world.now < deadline && !(has_started && is_usable) {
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
        Self {
            template: template(pool, &members, memory).map(|it| it.with_daemons(&world.daemons)),
            pool,
            members,
            live,
        }
    }

    /// Nodes that have been asked for and cannot take pods yet.
    pub fn upcoming(&self) -> u32 {
        let starting = (self.members.iter()).filter(|it| matches!(it.stage, Stage::Starting(_)));
        let unmade = self.pool.replicas.saturating_sub(self.live);
        (starting.count() as u32).saturating_add(if self.pool.is_paused { 0 } else { unmade })
    }

    /// Whether one replica fewer means exactly the marked Machine fewer.
    pub fn can_shrink(&self) -> bool {
        let pool = self.pool;
        !pool.is_paused && !pool.is_rolling_out && pool.is_observed && self.live == pool.replicas
    }
}

/// The prediction, corrected by what the pool's newest node has reported under the same prediction.
fn template(pool: &Pool, members: &[Member], memory: &mut Memory) -> Option<NodeShape> {
    let newest = (members.iter())
        .filter(|it| it.stage == Stage::Started && it.node.is_some_and(is_ready))
        .max_by_key(|member| member.machine.creation_timestamp())
        .and_then(|member| member.node);
    if pool.is_rolling_out {
        memory.samples.remove(&pool.name);
    } else if let Some(node) = newest {
        let sample = (pool.predicted.clone(), NodeShape::of_node(node));
        memory.samples.insert(pool.name.clone(), sample);
    }
    let sample = (memory.samples.get(&pool.name)).filter(|(then, _)| *then == pool.predicted);
    let Some((_, sample)) = sample else {
        return Some(pool.predicted.clone()?.renamed(&pool.name));
    };
    let mut node = sample.clone();
    node.taints.clone_from(&pool.taints);
    if let Some(predicted) = &pool.predicted {
        // Any other label may have been put on this one node by its user.
        node.labels.retain(|key, _| key.starts_with("topology."));
        node.labels.extend(predicted.labels.clone());
    }
    Some(node.renamed(&pool.name))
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
