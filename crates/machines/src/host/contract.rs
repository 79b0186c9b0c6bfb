//! The infrastructure provider's side of Cluster API's contract: Cluster API makes and deletes a
//! Machine's infrastructure object, and the host follows that object.

use hostel_api::capi::{Machine, condition};
use hostel_reconcile::Connection;
use kube::api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::infrastructure::Infrastructure;
use super::{Hosts, Problem, Task, stop};
use crate::machine::status::{HostReport, is_provisioned};
use crate::objects::{is_deleting, is_paused};
use crate::provider::{InstanceState, Removal};
use crate::world::{World, has_finalizer};

/// Keeps an infrastructure object, and with it its Machine, until the host is gone.
const FINALIZER: &str = "hostel.dev/host";

/// Only a cue to look at the infrastructure object.
pub(super) fn task(machine: &Machine) -> Option<Task> {
    let stage = machine.condition(condition::DELETING);
    if stage.is_some_and(|stage| stage.reason == "WaitingForInfrastructureDeletion") {
        return Some(Task::Remove);
    }
    // The condition is also True while the Machine's Cluster is paused.
    let held_back = is_deleting(machine) || is_paused(machine) || machine.is(condition::PAUSED);
    (is_provisioned(machine) || !held_back).then_some(Task::Ensure)
}

impl Hosts<'_> {
    /// Answers [`HostReport::Gone`] for a Machine that is another provider's.
    pub(super) async fn follow_contract(&self, machine: &Machine) -> Result<HostReport, Problem> {
        let management = &self.world.management;
        let hosted = self
            .world
            .is_hosted(&machine.namespace().unwrap_or_default());
        let provider = self.provider_of(machine).ok();
        let Some(registered) = provider.filter(|_| hosted || is_deleting(machine)) else {
            return Ok(HostReport::Gone);
        };
        let kind = &registered.machine;
        let infrastructure = Infrastructure::of(machine, kind, management);
        let Some(mut object) = infrastructure.find().await? else {
            if is_deleting(machine) {
                return Ok(HostReport::Gone);
            }
            let name = &machine.spec.infrastructure_ref.name;
            let message = format!("{} {name} does not exist", kind.kind);
            return Err(Problem::new("DoesNotExist", message));
        };
        let held = has_finalizer(&object, FINALIZER);
        if !held && (!hosted || is_deleting(&object)) {
            return Ok(HostReport::Gone);
        }
        // An object that was deleted by itself waits for its Machine, whose node is drained first.
        let namespace = machine.namespace().unwrap_or_default();
        let is_due = task(machine) == Some(Task::Remove)
            || (is_deleting(machine)
                && (!is_provisioned(machine) || self.world.cluster_is_going(&namespace)));
        if is_deleting(&object) && is_due {
            if stop(machine, registered).await? == Removal::InProgress {
                return Ok(HostReport::Removing);
            }
            set_finalizer(management, kind, &object, false).await?;
            return Ok(HostReport::Gone);
        }
        if is_deleting(machine) && !is_provisioned(machine) {
            return Ok(HostReport::Removing);
        }
        if !held {
            object = set_finalizer(management, kind, &object, true).await?;
        }

        let outcome = self.start(machine, registered, &object).await;
        let verdict = match &outcome {
            Ok(HostReport::Found(instance)) => {
                infrastructure.record(&object, instance).await?;
                match &instance.state {
                    InstanceState::Running => (true, "Ready", ""),
                    InstanceState::Starting(why) => (false, "Provisioning", why.as_str()),
                    InstanceState::Failed(why) => (false, "HostFailed", why.as_str()),
                }
            }
            Ok(HostReport::NoUserData(why)) => (false, "WaitingForBootstrapData", why.as_str()),
            Err(problem) if !is_provisioned(machine) => {
                (false, problem.reason, problem.message.as_str())
            }
            // A provider that cannot answer says nothing against a host that was running.
            _ => return outcome,
        };
        infrastructure.report(&object, verdict).await?;
        outcome
    }
}

/// Lets go of objects whose Machine has gone without them. Their hosts have just been swept.
pub(super) async fn release_orphans(world: &World, kind: &ApiResource) -> Result<(), Problem> {
    let api = Api::<DynamicObject>::all_with(world.management.client().clone(), kind);
    let all = ListParams::default();
    for object in world.management.in_turn("", api.list(&all)).await? {
        let is_its_machine = |machine: &std::sync::Arc<Machine>| {
            let reference = &machine.spec.infrastructure_ref;
            reference.kind == kind.kind && Some(&reference.name) == object.metadata.name.as_ref()
        };
        let namespace = object.namespace().unwrap_or_default();
        let machines = world.machines.in_namespace(&namespace);
        if world.sweeps(&namespace)
            && has_finalizer(&object, FINALIZER)
            && !machines.iter().any(is_its_machine)
        {
            set_finalizer(&world.management, kind, &object, false).await?;
        }
    }
    Ok(())
}

async fn set_finalizer(
    management: &Connection,
    kind: &ApiResource,
    object: &DynamicObject,
    present: bool,
) -> Result<DynamicObject, Problem> {
    let others = object.finalizers().iter().map(String::as_str);
    let finalizers: Vec<_> = others
        .filter(|finalizer| *finalizer != FINALIZER)
        .chain(present.then_some(FINALIZER))
        .collect();
    let version = object.resource_version();
    let patch = json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}});
    let namespace = object.namespace().unwrap_or_default();
    let api = Api::namespaced_with(management.client().clone(), &namespace, kind);
    let (name, params) = (object.name_any(), PatchParams::default());
    let patch = Patch::Merge(patch);
    let request = api.patch(&name, &params, &patch);
    Ok(management.in_turn(&namespace, request).await?)
}
