//! The MachineSet controller.

pub mod orphans;
pub mod plan;

use hostel_api::capi::{Machine, MachineSet, SET_NAME_LABEL};
use hostel_reconcile::{Filter, Next, ObjectKey, Queue, Result};

use crate::objects::{is_deleting, is_staying, label_value};
use crate::summary::note_refusal;
use crate::world::{
    FEW_WORKERS, World, children, exists, held, queue_changes, queue_parents, tenancy,
};

pub const FINALIZER: &str = "cluster.x-k8s.io/machineset";

pub async fn run(world: &World) {
    let queue = Queue::new("machineset");
    queue_changes(&world.sets, &queue);
    queue_parents::<MachineSet, _>(&world.machines, &queue);
    let (tenancy, pass) = (tenancy(&world.sets), |key| reconcile(world, key));
    world.shard().run(&queue, FEW_WORKERS, tenancy, pass).await;
}

async fn reconcile(world: &World, key: ObjectKey) -> Result<Next> {
    world.management.catch_up(&key.namespace).await?;
    let Some(set) = held(world, world.sets.find(&key), FINALIZER).await? else {
        return Ok(Next::Idle);
    };
    let machines = world.machines.in_namespace(&key.namespace);
    let adopted = orphans::plan(&set, &machines);
    if !adopted.is_empty() {
        let stored = world.management.get(&key.namespace, &key.name).await?;
        if is_staying(&set, stored.as_ref()) {
            for (old, new) in &adopted {
                world.update(*old, new).await?;
            }
        }
        // Either the Machines or the set have changed, which brings the next pass.
        return Ok(Next::Idle);
    }
    let machines = children(&set, &machines);
    if is_deleting(&set) && machines.is_empty() {
        world.management.remove_finalizer(&set, FINALIZER).await?;
        return Ok(Next::Idle);
    }

    let taken = |name: &str| exists(&world.machines, &key.namespace, name);
    let mut plan = plan::plan(&set, &machines, taken, jiff::Timestamp::now());
    if plan.chooses {
        let own = Filter::labels(format!("{SET_NAME_LABEL}={}", label_value(&key.name)));
        let stored: Vec<Machine> = world
            .management
            .list(own.in_namespace(&key.namespace))
            .await?;
        if plan::misses_a_mark(&machines, &stored) {
            // The change brings the next pass.
            return Ok(Next::Idle);
        }
    }
    match carry_out(world, &set, &plan).await {
        Ok(stored) => world
            .management
            .patch_status(&stored, &plan.status)
            .await
            .map(|_| Next::Idle),
        Err(error) if error.is_conflict() || error.is_not_found() => Err(error),
        Err(error) => {
            note_refusal(&mut plan.status.conditions, &error);
            world
                .management
                .patch_status(&set, &plan.status)
                .await
                .and(Err(error))
        }
    }
}

/// Returns the set as it now is.
async fn carry_out(world: &World, set: &MachineSet, plan: &plan::Plan<'_>) -> Result<MachineSet> {
    for machine in &plan.create {
        world.management.create(machine).await?;
    }
    let stored = world.update(set, plan.set.as_ref().unwrap_or(set)).await?;
    for machine in &plan.delete {
        world.management.delete(*machine).await?;
    }
    for (old, new) in &plan.update {
        world.update(*old, new).await?;
    }
    Ok(stored)
}
