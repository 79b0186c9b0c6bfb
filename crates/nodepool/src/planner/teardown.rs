//! Deletes a pool's objects, and holds a pool off those that it cannot have. It needs nothing but
//! the pool: no cluster, release or configuration.

use hostel_reconcile::{ObjectKey, Write, Writes, named};
use std::sync::Arc;

use hostel_api::node_pool::{NodePool, UpgradeType};
use hostel_api::{capi, deletion, keys};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Plan, machines, not_ready, settling};
use crate::owned::{Owned, boots_from};
use crate::tokens::lifecycle;

/// Machines go first and Secrets last, since a provider may read user data to delete a machine.
pub fn plan(pool: &Arc<NodePool>, owned: &Owned, now: Timestamp) -> Plan {
    // Once the finalizer is off, the `orphan` finalizer may be off too while the pool is still there.
    if deletion::leaves_orphans(&**pool)
        || !pool.finalizers().iter().any(|it| it == keys::FINALIZER)
    {
        return released(pool);
    }
    let mut writes = Writes::default();
    // Also on the sets of a deployment, which Cluster API's own controller may be the one to delete.
    (writes.0).extend(owned.sets.iter().filter_map(Write::allow_deletion));
    (writes.0).extend(owned.deployments.iter().filter_map(Write::allow_deletion));
    writes.delete(&owned.deployments);
    // A deployment that has yet to learn of its own deletion would replace a set that it lost.
    writes.delete(
        (owned.sets.iter())
            .filter(|set| owned.deployments.is_empty() || set.owner_references().is_empty()),
    );
    writes.delete(&owned.health_checks);
    writes.delete(&owned.templates);
    writes.delete(&owned.config_maps);
    // Users' own machines have no set, and a forced deletion may have taken that of others.
    writes.delete(
        (owned.machines.iter())
            .filter(|it| owned.sets.is_empty() || it.owner_references().is_empty()),
    );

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

    let message = format!("waiting for these to go: {}", left.join("; "));
    let plan = match (left.is_empty(), writes.0.is_empty()) {
        (false, _) => not_ready(pool, now, "Deleting", &message),
        (true, false) => settling(
            pool,
            pool.metadata.clone(),
            pool.status.clone().unwrap_or_default(),
            now,
        ),
        (true, true) => released(pool),
    };
    Plan {
        independent: writes,
        ..plan
    }
}

/// The plan for a pool whose cluster maps to another cluster's control plane namespace. It takes
/// back the copies of its configuration that it has there, which would reach that cluster's nodes.
pub fn shut_out(pool: &Arc<NodePool>, owned: &Owned, now: Timestamp) -> Plan {
    let message = format!(
        "namespace {} belongs to another cluster than HostedCluster {}; create that cluster under another name",
        super::control_plane_namespace(pool),
        pool.spec.cluster_name
    );
    let mut plan = not_ready(pool, now, "ClusterRefused", &message);
    plan.independent.delete(&owned.config_maps);
    plan
}

/// Holds a pool that cannot take back the machines of an earlier pool of its name, and would add
/// its own to them. It gets no finalizer, so deleting it again leaves them alone.
pub fn mismatch(pool: &Arc<NodePool>, owned: &Owned, now: Timestamp) -> Option<Plan> {
    let name = pool.name_any();
    let (left, earlier) = match pool.spec.management.upgrade_type {
        UpgradeType::Replace => (named(&owned.sets, &name).is_some(), "InPlace"),
        UpgradeType::InPlace => (!owned.deployments.is_empty(), "Replace"),
    };
    left.then(|| {
        let message = format!(
            "an earlier pool of this name has left its machines; delete this pool, then create it with \
             spec.management.upgradeType {earlier} to keep them, or run `hostel destroy nodepool` to remove them"
        );
        let mut plan = not_ready(pool, now, "MachinesLeftBehind", &message);
        plan.reasons.refusals.push(message);
        plan
    })
}

/// Revokes the Secrets that a pool has left, as when it vanished without its finalizer. Machines are
/// left for a person to decide on, and are no longer repaired, since no replacement could boot.
pub fn leftovers(left: &Owned) -> Plan {
    let in_use = left.machines.iter().filter_map(|it| boots_from(&it.spec));
    let mut plan = Plan::default();
    lifecycle::revoke(&left.secrets, &in_use.collect(), &mut plan.independent);
    plan.independent.delete(&left.health_checks);
    plan
}

/// [`leftovers`], for a pool that the cache lacks. It may have been made again a moment ago.
pub fn vanished(pool: &ObjectKey, left: &Owned) -> Plan {
    let mut plan = leftovers(left);
    if !plan.independent.0.is_empty() {
        let is_gone = Write::confirm::<NodePool>(pool.clone(), |found| found.is_none());
        plan.first.push(is_gone);
    }
    plan
}

fn released(pool: &Arc<NodePool>) -> Plan {
    let mut plan = Plan::default();
    plan.first
        .push(Write::finalizer(pool, keys::FINALIZER, false));
    plan
}
