//! Hands a template's tags on to the AWSMachines that were copied from it, since tags roll nothing.

use hostel_api::aws_machine::{AWSMachine, AWSMachineTemplate};
use hostel_api::capi::CLONED_FROM_ANNOTATION;
use hostel_api::capi::Machine;
use hostel_reconcile::{Connection, Controller, Next, Tenancy, merge_patch};
use kube::ResourceExt;
use serde_json::json;

const WORKERS: usize = 4;

pub(super) async fn run(management: &Connection) {
    let templates = &management.cache::<AWSMachineTemplate>();
    let (copies, machines) = (
        &management.cache::<AWSMachine>(),
        &management.cache::<Machine>(),
    );
    let reconcile = |namespace: String| async move {
        for copy in copies.in_namespace(&namespace) {
            // Cluster API notes the origin on the copy; the built-in controllers, on its Machine.
            let machine = machines.get(&namespace, &copy.name_any());
            let origin = (copy.annotations().get(CLONED_FROM_ANNOTATION))
                .or_else(|| machine.as_ref()?.annotations().get(CLONED_FROM_ANNOTATION));
            let Some(template) = origin.and_then(|name| templates.get(&namespace, name)) else {
                continue;
            };
            let wanted = &template.spec.template.spec.additional_tags;
            if let Some(tags) = merge_patch(&json!(copy.spec.additional_tags), &json!(wanted)) {
                management
                    .patch(&*copy, json!({"spec": {"additionalTags": tags}}))
                    .await?;
            }
        }
        Ok::<_, hostel_reconcile::Error>(Next::Idle)
    };
    let tenancy = |namespace: &String| {
        let in_use = !templates.in_namespace(namespace).is_empty();
        in_use.then(|| Tenancy::Plane {
            namespace: namespace.clone(),
            ending: false,
        })
    };
    Controller::new("aws-tags")
        .watches(templates, AWSMachineTemplate::namespace)
        .watches_changes(copies, |old, new| {
            new.filter(|_| old.is_none())
                .and_then(AWSMachine::namespace)
        })
        .reads(machines)
        .sharded(management.shard(), tenancy)
        .workers(WORKERS)
        .run(reconcile)
        .await;
}
