//! The controllers of one Machine: its status and deletion, and its host.

use hostel_api::capi::{CLONED_FROM_ANNOTATION, Machine, MachineSet};
use hostel_api::infra::{LocalMachine, LocalMachineTemplate};
use hostel_machines::simulation::{
    self as planner, HostReport, NodeObservation, NodeRemoval, Observed, SUPERSEDED_ANNOTATION,
    Task, belongs_to, controller_name, expected_name,
};
use hostel_machines::{InstanceState, Removal};
use hostel_reconcile::{Plan, Write};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;

use crate::api::Api;
use crate::jobs::Role;
use crate::store::{Failure, Result};

fn report(api: &Api, name: &str) -> Option<HostReport> {
    api.world().processes[api.process]
        .reports
        .get(name)
        .cloned()
}

pub async fn machine(api: &Api, name: &str) -> Result {
    let Some(machine) = api.find::<Machine>(name) else {
        return Ok(());
    };
    let host = report(api, name);
    if let Some(plan) = planner::prepare_machine(&machine, host.as_ref()) {
        return api.apply(plan).await;
    }
    let node = expected_name(&machine).and_then(|name| api.find::<Node>(name));
    let node = node.filter(|node| belongs_to(node, &machine));
    let set =
        controller_name::<MachineSet>(&*machine).and_then(|name| api.find::<MachineSet>(name));
    let observed = Observed {
        machine: &machine,
        host: host.as_ref(),
        node: node
            .as_deref()
            .map_or(NodeObservation::Absent, NodeObservation::Present),
        cause: None,
        superseded: set.is_some_and(|set| set.annotations().contains_key(SUPERSEDED_ANNOTATION)),
        cluster_is_going: false,
    };
    api.apply(planner::plan_machine(&machine, &observed, api, || api.now()).await)
        .await
}

/// Nodes run nothing that has to be evicted, so a drain is over as soon as it begins.
impl NodeRemoval for Api {
    async fn drain(&self, _: &Observed<'_>) -> std::result::Result<(), String> {
        Ok(())
    }

    async fn detach_volumes(&self, _: &Observed<'_>) -> std::result::Result<(), String> {
        Ok(())
    }

    async fn delete_node(&self, observed: &Observed<'_>) -> std::result::Result<(), String> {
        let machine = observed.machine;
        let deleted = async {
            let node = self.get::<Node>(&machine.name_any()).await?;
            let node = node.filter(|node| belongs_to(node, machine));
            self.apply(Plan::only(node.and_then(Write::delete))).await
        };
        deleted.await.map_err(|failure| {
            self.world().wake(Role::Machine, &machine.name_any());
            format!("{failure:?}")
        })
    }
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
    let spec = match api.get::<LocalMachine>(name).await? {
        Some(object) => object.spec.clone(),
        None => {
            let template = &machine.annotations()[CLONED_FROM_ANNOTATION];
            let template = api.get::<LocalMachineTemplate>(template).await?;
            let spec = &template.ok_or(Failure::NotFound)?.spec.template.spec;
            let copy = Write::create(LocalMachine::new(name, spec.clone()));
            api.apply(Plan::only(Some(copy))).await?;
            spec.clone()
        }
    };
    let user_data = machine.spec.bootstrap.data_secret_name.as_ref().unwrap();
    if !had_host && api.get::<Secret>(user_data).await?.is_none() {
        return Ok(HostReport::NoUserData(format!("{user_data} is missing")));
    }
    let instance_type = spec.instance_type;
    let instance = api.call(name, |world| world.ensure_host(machine, instance_type));
    instance.await.map(HostReport::Found)
}

async fn remove(api: &Api, name: &str) -> Result<HostReport> {
    if api.call(name, |world| world.delete_host(name)).await? == Removal::InProgress {
        return Ok(HostReport::Removing);
    }
    let object = api.get::<LocalMachine>(name).await?;
    api.apply(Plan::only(object.and_then(Write::delete)))
        .await?;
    Ok(HostReport::Gone)
}
