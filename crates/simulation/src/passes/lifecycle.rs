//! The controllers of one Machine: its status and deletion, and its host.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineSet};
use hostel_api::infra::{LocalMachine, LocalMachineTemplate};
use hostel_machines::simulation::{
    self as planner, HostReport, MACHINE_FINALIZER, Observed, SUPERSEDED_ANNOTATION, Sighting,
    Stage, Task, belongs_to, controller_name, expected_name, is_deleting,
};
use hostel_machines::{CLONED_FROM_ANNOTATION, InstanceState, Removal};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;

use super::{held, release};
use crate::api::Api;
use crate::jobs::Role;
use crate::store::{Failure, Result};

pub fn node_of(api: &Api, machine: &Machine) -> Option<Arc<Node>> {
    let node = api.find::<Node>(expected_name(machine)?);
    node.filter(|node| belongs_to(node, machine))
}

pub fn set_of(api: &Api, machine: &Machine) -> Option<Arc<MachineSet>> {
    api.find(controller_name::<MachineSet>(machine)?)
}

fn report(api: &Api, name: &str) -> Option<HostReport> {
    api.world().processes[api.process]
        .reports
        .get(name)
        .cloned()
}

pub async fn machine(api: &Api, name: &str) -> Result {
    let Some(mut machine) = held::<Machine>(api, name, MACHINE_FINALIZER).await? else {
        return Ok(());
    };
    let host = report(api, name);
    if let (Some(HostReport::Found(instance)), None) = (&host, &machine.spec.provider_id) {
        let id = Some(instance.provider_id.clone());
        machine = api.update(&machine, |it| it.spec.provider_id = id).await?;
    }
    let node = node_of(api, &machine);
    let observed = Observed {
        machine: &machine,
        host: host.as_ref(),
        node: node.as_deref().map_or(Sighting::Absent, Sighting::Present),
        cause: None,
        superseded: set_of(api, &machine)
            .is_some_and(|set| set.annotations().contains_key(SUPERSEDED_ANNOTATION)),
        cluster_is_going: false,
    };
    // There are no pods, so a drain is over as soon as it begins.
    let from = Stage::reached(&machine).unwrap_or(Stage::DetachVolumes);
    let stage = is_deleting(&*machine).then(|| Stage::pending(from, &observed, api.now()));
    if stage == Some(Stage::DeleteNode) {
        if let Some(name) = expected_name(&machine)
            && let Some(node) = api.get::<Node>(name).await?
            && belongs_to(&node, &machine)
        {
            api.delete(&*node).await?;
        }
        return release(api, &machine, MACHINE_FINALIZER).await;
    }
    let (status, _) = planner::machine_status(&observed, stage.map(|it| (it, "")), api.now());
    api.update(&machine, |it| it.status = Some(status))
        .await
        .map(drop)
}

pub async fn host(api: &Api, name: &str) -> Result {
    let Some(machine) = api.find::<Machine>(name) else {
        return Ok(());
    };
    let outcome = match planner::built_in_task(&machine) {
        None => return Ok(()),
        Some(Task::Ensure) => ensure(api, &machine, name).await,
        Some(Task::Remove) => remove(api, name).await,
    };
    let report = outcome.unwrap_or_else(|failure| HostReport::Problem {
        reason: "ProviderError",
        message: format!("{failure:?}"),
    });
    let mut world = api.world();
    let is_steady = match &report {
        HostReport::Found(instance) => !matches!(instance.state, InstanceState::Starting(_)),
        // Only the pool's return ends that wait, and the next rest looks again.
        HostReport::NoUserData(_) => true,
        other => *other == HostReport::Gone,
    };
    if !is_steady {
        world.wake(Role::Host, name);
    }
    let reports = &mut world.processes[api.process].reports;
    if reports.insert(name.to_owned(), report.clone()) != Some(report) {
        world.wake(Role::Machine, name);
    }
    Ok(())
}

async fn ensure(api: &Api, machine: &Machine, name: &str) -> Result<HostReport> {
    let had_host =
        planner::is_provisioned(machine) || matches!(report(api, name), Some(HostReport::Found(_)));
    let object = match api.get::<LocalMachine>(name).await? {
        Some(object) => object,
        None => {
            let template = &machine.annotations()[CLONED_FROM_ANNOTATION];
            let template = api.get::<LocalMachineTemplate>(template).await?;
            let spec = &template.ok_or(Failure::NotFound)?.spec.template.spec;
            api.create(&LocalMachine::new(name, spec.clone())).await?
        }
    };
    let user_data = machine.spec.bootstrap.data_secret_name.as_ref().unwrap();
    if !had_host && api.get::<Secret>(user_data).await?.is_none() {
        return Ok(HostReport::NoUserData(format!("{user_data} is missing")));
    }
    let instance_type = object.spec.instance_type.clone();
    let instance = api.call(name, |world| world.ensure_host(machine, instance_type));
    instance.await.map(HostReport::Found)
}

async fn remove(api: &Api, name: &str) -> Result<HostReport> {
    if api.call(name, |world| world.delete_host(name)).await? == Removal::InProgress {
        return Ok(HostReport::Removing);
    }
    if let Some(object) = api.get::<LocalMachine>(name).await? {
        api.delete(&*object).await?;
    }
    Ok(HostReport::Gone)
}
