//! The MachineDeployment controller.

pub mod orphans;
pub mod plan;
#[cfg(test)]
mod properties;
mod rollout;

use std::sync::Arc;

use hostel_api::capi::{DEPLOYMENT_NAME_LABEL, Machine, MachineDeployment, MachineSet};
use hostel_reconcile::{Controller, Event, Next, ObjectKey, Plan, Result, Severity, Write};
use jiff::Timestamp;
use kube::ResourceExt;

use self::orphans::Recovery;
use crate::objects::{controller_name, is_deleting};
use crate::summary::note_refusal;
use crate::world::{
    FEW_WORKERS, World, children, confirm_staying, exists, hold, parents, tenancy, update,
};

/// With it a deletion does not wait for the garbage collector, which learns of new kinds slowly.
pub const FINALIZER: &str = "cluster.x-k8s.io/machinedeployment";

pub async fn run(world: &World) {
    let sets = world.sets.clone();
    let deployment_of = move |machine: &Machine| {
        let namespace = machine.namespace()?;
        let set =
            controller_name::<MachineSet>(machine).and_then(|name| sets.get(&namespace, name));
        let labelled = machine
            .labels()
            .get(DEPLOYMENT_NAME_LABEL)
            .map(String::as_str);
        let name = set
            .as_deref()
            .and_then(controller_name::<MachineDeployment>)
            .or(labelled)?;
        Some(ObjectKey::new(namespace, name))
    };
    Controller::new("machinedeployment")
        .reconciles(&world.deployments)
        .watches_changes(&world.sets, |old, new| {
            parents::<MachineDeployment, _>(old, new)
                .into_iter()
                .flatten()
        })
        .watches(&world.machines, deployment_of)
        .sharded(world.shard(), tenancy(&world.deployments))
        .debounced_by(|key| world.machines.in_namespace(&key.namespace).len())
        .workers(FEW_WORKERS)
        .run(|key| reconcile(world, key))
        .await;
}

async fn reconcile(world: &World, key: ObjectKey) -> Result<Next> {
    world.management.catch_up(&key.namespace).await?;
    let Some(deployment) = world.deployments.find(&key) else {
        return Ok(Next::Idle);
    };
    let sets = world.sets.in_namespace(&key.namespace);
    let machines = world.machines.in_namespace(&key.namespace);
    let taken = |name: &str| exists(&world.sets, &key.namespace, name);
    plan(&deployment, &sets, &machines, taken, Timestamp::now())
        .apply(&world.management)
        .await
}

/// `sets` and `machines` are all of the namespace, and `taken` knows the names of unreadable sets too.
pub fn plan(
    deployment: &Arc<MachineDeployment>,
    sets: &[Arc<MachineSet>],
    machines: &[Arc<Machine>],
    taken: impl Fn(&str) -> bool,
    now: Timestamp,
) -> Plan {
    if let Some(plan) = hold(deployment, FINALIZER) {
        return plan;
    }
    let with_machines = |set| plan::Owned {
        set,
        machines: children(set, machines),
    };
    let owned = Vec::from_iter(children(&**deployment, sets).into_iter().map(with_machines));
    if is_deleting(&**deployment) && owned.is_empty() {
        return Plan::only(Write::finalizer(deployment, FINALIZER, false));
    }

    let decided = plan::plan(deployment, &owned, &taken, now);
    let mut plan: Plan = Plan::default();
    let writes = &mut plan.ordered;
    match orphans::plan(deployment, sets, machines, &taken) {
        Some(Recovery::Wait) => {}
        Some(Recovery::Adopt(sets)) => {
            writes.push(confirm_staying(&**deployment));
            writes.0.extend(sets.into_iter().map(update));
        }
        Some(Recovery::Create(set)) => {
            writes.push(confirm_staying(&**deployment));
            writes.push(Write::create(*set));
        }
        None => {
            writes.0.extend(decided.update.into_iter().map(update));
            writes.push(decided.create.map(|set| {
                let message = format!("created MachineSet {}", set.name_any());
                let event =
                    Event::new(&**deployment, Severity::Normal, "SuccessfulCreate", message);
                Write::create(set).announcing([event])
            }));
            for set in decided.delete {
                writes.push(confirm_still_owned(set));
                writes.delete_guarded(&Arc::new(set.clone()));
            }
        }
    }
    let (deployment, mut status) = (deployment.clone(), decided.status);
    plan.status = Write::status(&deployment, status.clone());
    plan.on_failure = Some(Box::new(move |error| {
        note_refusal(&mut status.conditions, error)?;
        Write::status(&deployment, status)
    }));
    plan
}

/// The cache may not yet show that `--cascade=orphan` has taken the set from its deployment.
fn confirm_still_owned(set: &MachineSet) -> Write {
    let (uid, owners) = (set.uid(), set.metadata.owner_references.clone());
    Write::confirm::<MachineSet>(ObjectKey::of(set), move |stored| {
        stored.is_some_and(|it| it.uid == uid && it.owner_references == owners)
    })
}
