//! Decides how a cluster's autoscaled pools change. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hostel_api::capi::Machine;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    core::v1::{Node, Pod, Taint},
    policy::v1::PodDisruptionBudget,
};

use super::{
    grow,
    lessons::Lessons,
    settings::Settings,
    shrink,
    survey::{Stage, Survey},
};
use crate::packing::{Context, NodeShape, PodShape};

/// How many pods one reconcile writes events for.
pub(super) const MAX_NOTES: usize = 20;

/// One hosted cluster at one moment.
pub(super) struct World {
    pub now: Timestamp,
    pub settings: Settings,
    /// The autoscaled ones.
    pub pools: Vec<Pool>,
    /// Of all pools.
    pub machines: Vec<Arc<Machine>>,
    pub nodes: Vec<Arc<Node>>,
    pub pods: Vec<Arc<Pod>>,
    pub daemons: Vec<Arc<PodShape>>,
    pub context: Context,
    pub budgets: Vec<Arc<PodDisruptionBudget>>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pool {
    pub name: String,
    pub min: u32,
    pub max: u32,
    pub replicas: u32,
    pub is_paused: bool,
    pub is_rolling_out: bool,
    /// The machine controllers have seen `replicas`.
    pub is_observed: bool,
    pub predicted: Option<NodeShape>,
    pub taints: Vec<Taint>,
    pub machines: Vec<Arc<Machine>>,
}

/// What one reconcile tells the next. Losing it starts the waits again, and harms nothing.
#[derive(Default)]
pub(super) struct Memory {
    /// By node, since when it could have gone.
    pub unneeded: BTreeMap<String, Timestamp>,
    /// By node, when it was first seen closed.
    pub closed: BTreeMap<String, Timestamp>,
    pub last_removal: Option<Timestamp>,
    pub last_called_off: Option<Timestamp>,
    /// By pool, until when it is not grown because a machine of it did not start.
    pub resting: BTreeMap<String, Timestamp>,
    /// By pool with fewer Machines than replicas: how many it has, and since when.
    pub unmade: BTreeMap<String, (u32, Timestamp)>,
    pub lessons: Lessons,
}

/// Carried out in the order of the fields, so that a set never shrinks before the right Machine
/// is marked.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Plan {
    /// Machines.
    pub unmark: BTreeSet<String>,
    /// Nodes.
    pub reopen: BTreeSet<String>,
    /// Nodes.
    pub close: BTreeSet<String>,
    /// Machines.
    pub mark: BTreeSet<String>,
    /// By pool.
    pub resize: BTreeMap<String, Resize>,
    pub notes: Vec<Note>,
    pub wake: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Resize {
    pub replicas: u32,
    pub why: String,
}

/// An event for one pod of each kind that gets no node, or keeps one.
#[derive(Debug, PartialEq)]
pub(super) struct Note {
    pub pod: Arc<Pod>,
    pub reason: &'static str,
    pub message: String,
}

impl Plan {
    pub fn note(&mut self, pod: &Pod, reason: &'static str, message: String) {
        self.notes.push(Note {
            pod: Arc::new(Pod {
                metadata: pod.metadata.clone(),
                ..Pod::default()
            }),
            reason,
            message,
        });
    }

    /// Whether `time` has come. If not, there will be a reconcile when it does.
    pub fn has_come(&mut self, time: Timestamp, now: Timestamp) -> bool {
        if time > now {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= now
    }
}

pub(super) fn plan(world: &World, memory: &mut Memory) -> Plan {
    let mut plan = Plan::default();
    let exists = |name: &String| world.pools.iter().any(|pool| pool.name == *name);
    memory.unmade.retain(|name, _| exists(name));
    memory.lessons.follow(world, &mut plan);
    (memory.resting).retain(|name, until| exists(name) && !plan.has_come(*until, world.now));

    let survey = Survey::new(world, memory, &mut plan);
    for member in survey.pools.iter().flat_map(|pool| &pool.members) {
        if let Stage::Starting(deadline) = member.stage {
            plan.has_come(deadline, world.now);
        }
    }
    shrink::give_up_on_overdue(world, &survey, memory, &mut plan);
    let room = grow::for_waiting_pods(world, &survey, memory, &mut plan);
    shrink::remove_unneeded(world, &survey, room, memory, &mut plan);
    plan
}

pub(super) fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}
