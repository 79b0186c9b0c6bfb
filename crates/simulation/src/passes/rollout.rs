//! The controllers that decide which Machines exist: deployments, sets and health checks.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_machines::simulation::{
    self as planner, Candidate, DEPLOYMENT_FINALIZER, Owned, Recovery, SET_FINALIZER, children,
    controller_name, controls, is_deleting, is_staying,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::lifecycle::{node_of, set_of};
use super::{held, release};
use crate::api::Api;
use crate::fixtures::HOME;
use crate::kinds::Kind;
use crate::store::{Failure, Result};

pub async fn deployment(api: &Api, name: &str) -> Result {
    api.catch_up(HOME).await?;
    let Some(deployment) = held::<MachineDeployment>(api, name, DEPLOYMENT_FINALIZER).await? else {
        return Ok(());
    };
    let (sets, machines) = api.cached(|objects| (objects.all::<MachineSet>(), objects.all()));
    let with_machines = |set| Owned {
        set,
        machines: children(set, &machines),
    };
    let owned = Vec::from_iter(children(&*deployment, &sets).into_iter().map(with_machines));
    if is_deleting(&*deployment) && owned.is_empty() {
        return release(api, &deployment, DEPLOYMENT_FINALIZER).await;
    }
    let taken = |name: &str| api.find::<MachineSet>(name).is_some();
    let plan = planner::plan_deployment(&deployment, &owned, taken, api.now());
    match planner::plan_recovery(&deployment, &sets, &machines, taken) {
        Some(Recovery::Adopt(sets)) if stays(api, &*deployment).await? => {
            for (_, set) in &sets {
                api.replace(set).await?;
            }
        }
        Some(Recovery::Create(set)) if stays(api, &*deployment).await? => {
            api.create(&*set).await?;
        }
        Some(_) => {}
        None => {
            for (_, set) in &plan.update {
                api.replace(set).await?;
            }
            if let Some(set) = &plan.create {
                api.create(set).await?;
            }
            for set in plan.delete {
                let stored = api.get::<MachineSet>(&set.name_any()).await?;
                if stored.is_some_and(|it| it.uid() == set.uid() && controls(&*deployment, &*it)) {
                    api.delete(set).await?;
                }
            }
        }
    }
    api.update(&deployment, |it| it.status = Some(plan.status))
        .await
        .map(drop)
}

async fn stays<K: Kind>(api: &Api, object: &K) -> Result<bool> {
    let stored = api.get::<K>(&object.name_any()).await?;
    Ok(is_staying(object, stored.as_deref()))
}

pub async fn set(api: &Api, name: &str) -> Result {
    api.catch_up(HOME).await?;
    let Some(mut set) = held::<MachineSet>(api, name, SET_FINALIZER).await? else {
        return Ok(());
    };
    let machines = api.cached(|objects| objects.all::<Machine>());
    let adopted = planner::plan_adoptions(&set, &machines);
    if !adopted.is_empty() {
        if stays(api, &*set).await? {
            for (_, machine) in &adopted {
                api.replace(machine).await?;
            }
        }
        return Ok(());
    }
    let machines = children(&*set, &machines);
    if is_deleting(&*set) && machines.is_empty() {
        return release(api, &set, SET_FINALIZER).await;
    }
    let taken = |name: &str| api.find::<Machine>(name).is_some();
    let plan = planner::plan_set(&set, &machines, taken, api.now());
    if plan.chooses {
        let stored = api.read(|store| store.objects.all::<Machine>()).await?;
        if planner::misses_a_mark(&machines, stored.iter().map(Arc::as_ref)) {
            return Ok(());
        }
    }
    for machine in &plan.create {
        api.create(machine).await?;
    }
    if let Some(advanced) = &plan.set {
        set = api.replace(advanced).await?;
    }
    for machine in plan.delete {
        api.delete(machine).await?;
    }
    for (_, machine) in &plan.update {
        api.replace(machine).await?;
    }
    api.update(&set, |it| it.status = Some(plan.status))
        .await
        .map(drop)
}

pub async fn health(api: &Api, name: &str) -> Result {
    let Some(check) = api.find::<MachineHealthCheck>(name) else {
        return Ok(());
    };
    let machines = api.cached(|objects| objects.all::<Machine>());
    let nodes = Vec::from_iter(machines.iter().map(|machine| node_of(api, machine)));
    let candidates = Vec::from_iter(
        machines
            .iter()
            .zip(&nodes)
            .map(|(machine, node)| Candidate {
                machine,
                node: node.as_deref(),
                replaceable: set_of(api, machine).is_some_and(|set| {
                    let deployment =
                        controller_name::<MachineDeployment>(&*set).and_then(|it| api.find(it));
                    planner::is_replaced_by(&set, deployment.as_deref())
                }),
            }),
    );
    // The control plane is taken to report a loss of data only where the planner cannot tell it from
    // the deletion of one Node, so that in all other histories the planner's own guard is tested.
    let joined = machines.iter().filter(|it| it.node_name().is_some());
    let is_recovering = api.world().accidents.lost_nodes.is_some() && joined.count() < 2;
    let reachable_since = (!is_recovering).then_some(Timestamp::UNIX_EPOCH);
    let plan = planner::plan_health(&check, &candidates, reachable_since, api.now());
    api.update(&check, |it| it.status = Some(plan.status))
        .await?;
    for (machine, _) in plan.replace {
        let name = machine.name_any();
        let judged = nodes.iter().flatten().find(|node| node.name_any() == name);
        let stored = api.get::<Node>(&name).await?;
        let version = |node: &Arc<Node>| node.resource_version();
        if stored.as_ref().map(version) != judged.map(version) {
            return Err(Failure::Conflict);
        }
        api.delete(machine).await?;
    }
    Ok(())
}
