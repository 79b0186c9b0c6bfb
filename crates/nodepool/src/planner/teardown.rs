//! Deletes a pool's objects, and holds a pool off those that it cannot have. It needs nothing but
//! the pool: no cluster, release or configuration.

use hostel_api::node_pool::{NodePool, UpgradeType};
use hostel_api::{capi, deletion, keys};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;

use super::{Plan, machines, status};
use crate::condition::READY;
use crate::owned::Owned;
use crate::owner::annotate;
use crate::write::{Change, Writes, named};

/// Machines go first and Secrets last, since a provider may read user data to delete a machine.
pub fn plan(pool: &NodePool, owned: &Owned, now: Timestamp) -> Plan {
    // Once the finalizer is off, the wish for orphans may be off too while the pool is still there.
    if deletion::leaves_orphans(pool) || !pool.finalizers().iter().any(|it| it == keys::FINALIZER) {
        let mut plan = unchanged(pool);
        release(&mut plan.metadata);
        return plan;
    }
    let mut writes = Writes::default();
    // Also on the sets of a deployment, which Cluster API's own controller may be the one to delete.
    let allow = |metadata: &mut ObjectMeta| {
        annotate(metadata, deletion::ALLOWED, "true".to_owned());
        // A paused object's controller would never remove its finalizer.
        annotate(metadata, capi::PAUSED_ANNOTATION, None);
    };
    for set in &owned.sets {
        writes.push(Change::edit(set, |it| allow(&mut it.metadata)));
    }
    for deployment in &owned.deployments {
        writes.push(Change::edit(deployment, |it| allow(&mut it.metadata)));
    }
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

    let mut metadata = pool.metadata.clone();
    let mut status = pool.status.clone().unwrap_or_default();
    if !left.is_empty() {
        let message = format!("waiting for these to go: {}", left.join("; "));
        status = status::with(pool, now, READY, "Deleting", &message);
    } else if writes.0.is_empty() {
        release(&mut metadata);
    }
    Plan {
        metadata,
        ordered: Writes::default(),
        independent: writes,
        status,
        due: None,
    }
}

/// The plan for a pool whose cluster maps to another cluster's control plane namespace. It takes
/// back the copies of its configuration that it has there, which would reach that cluster's nodes.
pub fn shut_out(pool: &NodePool, owned: &Owned, now: Timestamp) -> Plan {
    let message = format!(
        "namespace {} belongs to another cluster than HostedCluster {}; create that cluster under another name",
        super::control_plane_namespace(pool),
        pool.spec.cluster_name
    );
    let mut plan = unchanged(pool);
    plan.independent.delete(&owned.config_maps);
    plan.status = status::with(pool, now, READY, "ClusterRefused", &message);
    plan
}

/// Holds a pool that cannot take back the machines of an earlier pool of its name, and would add
/// its own to them. It gets no finalizer, so deleting it again leaves them alone.
pub fn mismatch(pool: &NodePool, owned: &Owned, now: Timestamp) -> Option<Plan> {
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
        Plan {
            status: status::with(pool, now, READY, "MachinesLeftBehind", &message),
            ..unchanged(pool)
        }
    })
}

fn unchanged(pool: &NodePool) -> Plan {
    Plan {
        metadata: pool.metadata.clone(),
        ordered: Writes::default(),
        independent: Writes::default(),
        status: pool.status.clone().unwrap_or_default(),
        due: None,
    }
}

fn release(pool: &mut ObjectMeta) {
    if let Some(finalizers) = &mut pool.finalizers {
        finalizers.retain(|held| held != keys::FINALIZER);
    }
}
