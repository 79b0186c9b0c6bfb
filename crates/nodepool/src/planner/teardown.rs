//! Deletes a pool's objects. It needs nothing but the pool: no cluster, release or configuration.

use hostel_api::node_pool::{NodePool, PlatformType};
use hostel_api::{capi, keys};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Plan, machines, status};
use crate::capi::fleet;
use crate::condition::READY;
use crate::owned::Owned;
use crate::write::Writes;

/// Machines go first and Secrets last, since a provider may read user data to delete a machine.
pub fn plan(pool: &NodePool, owned: &Owned, now: Timestamp) -> Plan {
    let mut writes = Writes::default();
    // A paused object's controller would never remove its finalizer.
    fleet::set_paused(owned, &pool.name_any(), false, &mut writes);
    writes.delete(&owned.deployments);
    // A deployment that has yet to learn of its own deletion would replace a set that it lost.
    writes.delete(
        (owned.sets.iter())
            .filter(|set| owned.deployments.is_empty() || set.owner_references().is_empty()),
    );
    writes.delete(&owned.health_checks);
    writes.delete(&owned.local_templates);
    writes.delete(&owned.aws_templates);
    writes.delete(&owned.config_maps);
    if pool.spec.platform.type_ == PlatformType::None {
        // No MachineSet owns these.
        writes.delete(&owned.machines);
    }

    let machines = machines::summary(&owned.machines, |machine| {
        let deleting = machine.condition(capi::condition::DELETING);
        Some(deleting.map_or_else(String::new, |it| it.message.clone()))
    });
    let keepers = (owned
        .deployments
        .iter()
        .map(|it| ("MachineDeployment", it.name_any())))
    .chain(owned.sets.iter().map(|it| ("MachineSet", it.name_any())))
    .map(|(kind, name)| format!("{kind} {name}"));
    let left: Vec<String> = machines.into_iter().chain(keepers).collect();
    if left.is_empty() {
        writes.delete(&owned.secrets);
    }

    let mut metadata = pool.metadata.clone();
    let mut status = pool.status.clone().unwrap_or_default();
    if !left.is_empty() {
        let message = format!("waiting for these to go: {}", left.join("; "));
        status = status::with(pool, now, READY, "Deleting", &message);
    } else if writes.0.is_empty()
        && let Some(finalizers) = &mut metadata.finalizers
    {
        finalizers.retain(|held| held != keys::FINALIZER);
    }
    Plan {
        metadata,
        ordered: Writes::default(),
        independent: writes,
        status,
        due: None,
    }
}
