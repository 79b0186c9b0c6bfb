//! Hands a template's tags on to the AWSMachines that were copied from it, since tags roll nothing.

use hostel_api::aws_machine::{AWSMachine, AWSMachineTemplate};
use hostel_api::capi::Machine;
use hostel_machines::CLONED_FROM_ANNOTATION;
use hostel_reconcile::{Connection, Next, Queue, Tenancy, merge_patch};
use kube::ResourceExt;
use serde_json::json;

const WORKERS: usize = 4;

pub(super) async fn run(management: &Connection) {
    let templates = &management.cache::<AWSMachineTemplate>();
    let (copies, machines) = (
        &management.cache::<AWSMachine>(),
        &management.cache::<Machine>(),
    );
    let queue = Queue::<String>::new("aws-tags");
    let on_template = queue.clone();
    templates.on_touch(move |template| on_template.push(template.namespace().unwrap_or_default()));
    let on_copy = queue.clone();
    copies.on_change(move |old, new| {
        if let (None, Some(copy)) = (old, new) {
            on_copy.push(copy.namespace().unwrap_or_default());
        }
    });
    machines.ready().await;
    let pass = |namespace: String| async move {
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
    management.shard().run(&queue, WORKERS, tenancy, pass).await;
}
