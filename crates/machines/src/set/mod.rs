//! The MachineSet controller.

pub mod orphans;
pub mod plan;

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineSet, SET_NAME_LABEL};
use hostel_reconcile::{Controller, Next, ObjectKey, Plan, Result, Write};
use jiff::Timestamp;

use crate::objects::{is_deleting, label_value};
use crate::summary::note_refusal;
use crate::world::{
    FEW_WORKERS, World, children, confirm_staying, exists, hold, parents, tenancy, update,
};

pub const FINALIZER: &str = "cluster.x-k8s.io/machineset";

pub async fn run(world: &World) {
    Controller::new("machineset")
        .reconciles(&world.sets)
        .watches_changes(&world.machines, |old, new| {
            parents::<MachineSet, _>(old, new).into_iter().flatten()
        })
        .sharded(world.shard(), tenancy(&world.sets))
        .debounced_by(|key| world.machines.in_namespace(&key.namespace).len())
        .workers(FEW_WORKERS)
        .run(|key| reconcile(world, key))
        .await;
}

async fn reconcile(world: &World, key: ObjectKey) -> Result<Next> {
    world.management.catch_up(&key.namespace).await?;
    let Some(set) = world.sets.find(&key) else {
        return Ok(Next::Idle);
    };
    let machines = world.machines.in_namespace(&key.namespace);
    let taken = |name: &str| exists(&world.machines, &key.namespace, name);
    plan(&set, &machines, taken, Timestamp::now())
        .apply(&world.management)
        .await
}

/// `machines` are all of the namespace, and `taken` knows the names of unreadable ones too.
pub fn plan(
    set: &Arc<MachineSet>,
    machines: &[Arc<Machine>],
    taken: impl Fn(&str) -> bool,
    now: Timestamp,
) -> Plan {
    if let Some(plan) = hold(set, FINALIZER) {
        return plan;
    }
    let adopted = orphans::plan(set, machines);
    if !adopted.is_empty() {
        let mut plan = Plan::only(Some(confirm_staying(&**set)));
        plan.ordered.0.extend(adopted.into_iter().map(update));
        return plan;
    }
    let own = children(&**set, machines);
    if is_deleting(&**set) && own.is_empty() {
        return Plan::only(Write::finalizer(set, FINALIZER, false));
    }

    let decided = plan::plan(set, &own, taken, now);
    let mut plan = Plan::only(decided.chooses.then(|| {
        let ObjectKey { namespace, name } = ObjectKey::of(&**set);
        let cached = Vec::from_iter(own.iter().map(|it| it.metadata.clone()));
        let labels = format!("{SET_NAME_LABEL}={}", label_value(&name));
        Write::confirm_all::<Machine>(&namespace, labels, move |stored| {
            !plan::misses_a_mark(&cached, stored)
        })
    }));
    let writes = &mut plan.ordered.0;
    writes.extend(decided.create.into_iter().map(Write::create));
    writes.extend(decided.set.map(|advanced| Write::update(set, advanced)));
    writes
        .extend((decided.delete.into_iter()).filter_map(|it| Write::delete(Arc::new(it.clone()))));
    writes.extend(decided.update.into_iter().map(update));
    let (set, mut status) = (set.clone(), decided.status);
    plan.status = Write::status(&set, status.clone());
    plan.on_failure = Some(Box::new(move |error| {
        note_refusal(&mut status.conditions, error)?;
        Write::status(&set, status)
    }));
    plan
}
