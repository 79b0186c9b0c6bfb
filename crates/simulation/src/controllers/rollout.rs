//! The controllers that decide which Machines exist: deployments, sets and health checks.

use hostel_api::capi::{Machine, MachineSet};
use hostel_machines::simulation::{HealthObserved, plan_deployment, plan_health, plan_set};
use jiff::Timestamp;

use crate::api::Api;
use crate::fixtures::HOME;
use crate::store::Result;

pub async fn deployment(api: &Api, name: &str) -> Result {
    api.catch_up(HOME).await?;
    let Some(deployment) = api.find(name) else {
        return Ok(());
    };
    let (sets, machines) = api.cached(|objects| (objects.all(), objects.all()));
    let taken = |name: &str| api.find::<MachineSet>(name).is_some();
    api.apply(plan_deployment(
        &deployment,
        &sets,
        &machines,
        taken,
        api.now(),
    ))
    .await
}

pub async fn set(api: &Api, name: &str) -> Result {
    api.catch_up(HOME).await?;
    let Some(set) = api.find(name) else {
        return Ok(());
    };
    let machines = api.cached(|objects| objects.all());
    let taken = |name: &str| api.find::<Machine>(name).is_some();
    api.apply(plan_set(&set, &machines, taken, api.now())).await
}

pub async fn health(api: &Api, name: &str) -> Result {
    let Some(check) = api.find(name) else {
        return Ok(());
    };
    let (deployments, sets, machines) =
        api.cached(|objects| (objects.all(), objects.all(), objects.all::<Machine>()));
    // The control plane is taken to report a loss of data only where the planner cannot tell it from
    // the deletion of one Node, so that in all other histories the planner's own guard is tested.
    let joined = machines.iter().filter(|it| it.node_name().is_some());
    let is_recovering = api.world().accidents.lost_nodes.is_some() && joined.count() < 2;
    let observed = HealthObserved {
        deployments,
        sets,
        machines,
        node_named: &|name| api.find(name),
        reachable_since: (!is_recovering).then_some(Timestamp::UNIX_EPOCH),
    };
    api.apply(plan_health(&check, &observed, api.now())).await
}
