//! The MachineDeployment controller.

pub mod orphans;
pub mod plan;
#[cfg(test)]
mod properties;
mod rollout;

use hostel_api::capi::{DEPLOYMENT_NAME_LABEL, MachineDeployment, MachineSet};
use hostel_reconcile::{Next, ObjectKey, Queue, Result, Severity};
use kube::ResourceExt;

use self::orphans::Recovery;
use crate::objects::{controller_name, controls, is_deleting, is_staying};
use crate::summary::note_refusal;
use crate::world::{
    FEW_WORKERS, World, children, exists, held, queue_changes, queue_parents, tenancy,
};

/// With it a deletion does not wait for the garbage collector, which learns of new kinds slowly.
pub const FINALIZER: &str = "cluster.x-k8s.io/machinedeployment";

pub async fn run(world: &World) {
    let queue = Queue::new("machinedeployment");
    queue_changes(&world.deployments, &queue);
    queue_parents::<MachineDeployment, _>(&world.sets, &queue);
    let (on_machine, sets) = (queue.clone(), world.sets.clone());
    world.machines.on_touch(move |machine| {
        let namespace = machine.namespace().unwrap_or_default();
        let set =
            controller_name::<MachineSet>(machine).and_then(|name| sets.get(&namespace, name));
        if let Some(name) = set
            .as_deref()
            .and_then(controller_name::<MachineDeployment>)
            .or(machine
                .labels()
                .get(DEPLOYMENT_NAME_LABEL)
                .map(String::as_str))
        {
            on_machine.push(ObjectKey::new(namespace, name));
        }
    });
    let (tenancy, pass) = (tenancy(&world.deployments), |key| reconcile(world, key));
    world.shard().run(&queue, FEW_WORKERS, tenancy, pass).await;
}

async fn reconcile(world: &World, key: ObjectKey) -> Result<Next> {
    world.management.catch_up(&key.namespace).await?;
    let Some(deployment) = held(world, world.deployments.find(&key), FINALIZER).await? else {
        return Ok(Next::Idle);
    };
    let (sets, machines) = (
        world.sets.in_namespace(&key.namespace),
        world.machines.in_namespace(&key.namespace),
    );
    let owned: Vec<_> = children(&deployment, &sets)
        .into_iter()
        .map(|set| plan::Owned {
            set,
            machines: children(set, &machines),
        })
        .collect();
    if is_deleting(&deployment) && owned.is_empty() {
        world
            .management
            .remove_finalizer(&deployment, FINALIZER)
            .await?;
        return Ok(Next::Idle);
    }

    let taken = |name: &str| exists(&world.sets, &key.namespace, name);
    let mut plan = plan::plan(&deployment, &owned, taken, jiff::Timestamp::now());
    let written = match orphans::plan(&deployment, &sets, &machines, taken) {
        Some(recovery) => recover(world, &deployment, recovery).await,
        None => carry_out(world, &deployment, &plan).await,
    };
    match &written {
        Err(error) if error.is_conflict() || error.is_not_found() => return Err(error.clone()),
        Err(error) => note_refusal(&mut plan.status.conditions, error),
        Ok(()) => {}
    }
    world
        .management
        .patch_status(&deployment, &plan.status)
        .await?;
    written.map(|()| Next::Idle)
}

async fn recover(
    world: &World,
    deployment: &MachineDeployment,
    recovery: Recovery<'_>,
) -> Result<()> {
    let key = ObjectKey::of(deployment);
    let stays = async || {
        let stored = world.management.get(&key.namespace, &key.name).await;
        stored.map(|stored| is_staying(deployment, stored.as_ref()))
    };
    match recovery {
        Recovery::Adopt(sets) if stays().await? => {
            for (old, new) in &sets {
                world.update(*old, new).await?;
            }
        }
        Recovery::Create(set) if stays().await? => drop(world.management.create(&*set).await?),
        _ => {}
    }
    Ok(())
}

async fn carry_out(
    world: &World,
    deployment: &MachineDeployment,
    plan: &plan::Plan<'_>,
) -> Result<()> {
    for (old, new) in &plan.update {
        world.update(*old, new).await?;
    }
    if let Some(set) = &plan.create {
        world.management.create(set).await?;
        let message = format!("created MachineSet {}", set.name_any());
        world
            .management
            .event(deployment, Severity::Normal, "SuccessfulCreate", message);
    }
    for set in &plan.delete {
        // The cache may not yet show that `--cascade=orphan` has taken the set from this deployment.
        let key = ObjectKey::of(*set);
        let stored: Option<MachineSet> = world.management.get(&key.namespace, &key.name).await?;
        if let Some(stored) = stored.filter(|it| it.uid() == set.uid() && controls(deployment, it))
        {
            world.management.delete_guarded(&stored).await?;
        }
    }
    Ok(())
}
