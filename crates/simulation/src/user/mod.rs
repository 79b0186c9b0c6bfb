//! What happens to a cluster from outside.

mod accidents;
mod cluster;
mod pods;
mod pools;
mod workloads;

use std::sync::Arc;

use hostel_api::node_pool::NodePool;
use hostel_machines::simulation::is_deleting;
use hostel_scaler::simulation::AppWrapper;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::Value;

pub use self::accidents::{Accidents, mend as mend_accidents};
use crate::checks::is_the_scalers;
use crate::jobs::Role;
use crate::kinds::Kind;
use crate::store::patched;
use crate::world::World;

/// A name, a weight, and a function that returns the name of the object that it changed, or `None`
/// if there is none that it applies to.
pub type Action = (&'static str, usize, fn(&mut World) -> Option<String>);

/// Who sizes a history's pools.
#[derive(Clone, Copy, PartialEq)]
pub enum Scenario {
    /// Their user, who edits them in every way.
    Pools,
    /// The scaler, for AppWrappers.
    Workloads,
    /// The autoscaler, for pods.
    Pods,
    /// Their user, to whom accidents happen.
    Accidents,
    /// Their user, who waits for each edit to take its course.
    OneAtATime,
    /// There are none; the control plane is what is edited.
    ControlPlane,
}

impl Scenario {
    pub const IN_TURN: [Self; 8] = [
        Self::Pools,
        Self::Workloads,
        Self::Pools,
        Self::Pods,
        Self::Accidents,
        Self::Accidents,
        Self::OneAtATime,
        Self::ControlPlane,
    ];

    pub fn of(seed: u64) -> Self {
        Self::IN_TURN[seed as usize % Self::IN_TURN.len()]
    }

    pub fn actions(self) -> &'static [Action] {
        match self {
            Self::Pools => pools::ACTIONS,
            Self::Workloads => workloads::ACTIONS,
            Self::Pods => pods::ACTIONS,
            Self::Accidents => accidents::ACTIONS,
            Self::OneAtATime => pools::EDITS,
            Self::ControlPlane => cluster::ACTIONS,
        }
    }

    pub fn has_work_for(self, role: Role) -> bool {
        match role {
            Role::Scaler => self == Self::Workloads,
            Role::Autoscaler | Role::Scheduler => self == Self::Pods,
            Role::Collector => self == Self::Accidents,
            Role::Cluster => self == Self::ControlPlane,
            _ => self != Self::ControlPlane,
        }
    }
}

const TIME_PASSES: Action = ("fault: time passes", 1, |world| {
    wait(world, 10);
    Some("10 minutes".to_owned())
});

pub fn begin(world: &mut World) {
    match world.scenario {
        Scenario::Pools | Scenario::Accidents | Scenario::OneAtATime => {
            drop(pools::create_pool(world))
        }
        Scenario::ControlPlane => cluster::begin(world),
        Scenario::Workloads => drop(workloads::submit(world)),
        Scenario::Pods => pods::begin(world),
    }
}

/// Does one of the scenario's actions.
pub fn act(world: &mut World) {
    let actions = world.scenario.actions();
    let weighted = actions.iter().flat_map(|it| std::iter::repeat_n(it, it.1));
    let weighted = Vec::from_iter(weighted);
    loop {
        let (what, _, action) = world.random.pick(&weighted);
        if let Some(name) = action(world) {
            return world.note(what, name);
        }
    }
}

/// Lets time pass in which nothing else happens.
pub fn wait(world: &mut World, minutes: i64) {
    world.store.now += SignedDuration::from_mins(minutes);
    world.excuse_the_unready();
    (0..world.processes.len()).for_each(|process| world.wake_all(process));
}

/// Takes back whatever keeps a pool from settling: pauses, and what cannot be read.
pub fn mend(world: &mut World) {
    for pool in world.store.objects.select::<NodePool>(|it| it.malformed) {
        world.store.set_malformed(&*pool, false);
    }
    pools::mend(world);
    cluster::mend(world);
}

/// The scaler's pools are left for it to delete.
pub fn delete_everything(world: &mut World) {
    for pool in world.store.objects.all::<NodePool>() {
        if !is_the_scalers(&pool) {
            delete(world, &*pool);
        }
    }
    if let Some(cluster) = world.cluster() {
        delete(world, &*cluster);
    }
    for pod in world.store.objects.all::<Pod>() {
        delete(world, &*pod);
    }
    for wrapper in world.store.objects.all::<AppWrapper>() {
        delete(world, &*wrapper);
    }
}

fn any<K: Kind>(world: &mut World, wanted: impl Fn(&K) -> bool) -> Option<Arc<K>> {
    let mut objects = world.store.objects.all::<K>();
    objects.retain(|it| !is_deleting(&**it) && wanted(it));
    world.random.any(&objects)
}

fn patch<K: Kind>(world: &mut World, object: &K, patch: Value) -> String {
    let name = object.name_any();
    let edited = patched(object, &patch);
    world.plan_edit(Some(object), &edited);
    world.store.replace(edited).unwrap();
    name
}

fn create<K: Kind>(world: &mut World, object: K) {
    world.plan_edit(None, &object);
    world.store.create(object).unwrap();
}

pub fn delete<K: Kind>(world: &mut World, object: &K) -> String {
    if let Some(pool) = NodePool::within(&object.clone().into_object()) {
        world.plan_deletion(pool);
    }
    world.store.delete(object).unwrap();
    object.name_any()
}
