//! Deleting a cluster: pools first, since their machines need the control plane to leave it.

use std::{sync::Arc, time::Duration};

use hostel_api::{
    capi::{Machine, MachineDeployment, MachineSet},
    deletion::{PROTECTED, is_protected, leaves_orphans},
    hosted_cluster::recovery::MOVED_TO,
    keys,
};
use hostel_reconcile::{Object, Plan, Write};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Observed, status};
use crate::objects;

const RECHECK: Duration = Duration::from_secs(5);

/// What else a deletion depends on.
#[derive(Default)]
pub struct Remains {
    /// The machines of pools that were forced out. They cannot wait for the namespace: a cloud's
    /// hosts are removed with credentials from the control plane. Listed only if [`lists_machines`].
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub machines: Vec<Arc<Machine>>,
    /// The namespace that the cluster's name maps to is known to be another cluster's.
    pub is_shut_out: bool,
    /// How the removal of the components and their data went, once it has been asked for.
    pub removal: Option<Result<(), String>>,
}

pub fn lists_machines(observed: &Observed) -> bool {
    let is_own = |namespace| objects::belongs_to(namespace, &observed.cluster);
    observed.pools.is_empty() && observed.namespace.as_deref().is_some_and(is_own)
}

/// `None` when the runtime is to remove the control plane and its data. Plan again with the outcome.
pub fn plan(observed: &Observed, remains: &Remains, now: Timestamp) -> Option<Plan> {
    let cluster = &observed.cluster;
    let is_held_by = |finalizer| cluster.finalizers().iter().any(|it| it == finalizer);
    let release = Write::finalizer(cluster, keys::FINALIZER, false);
    // All that it has then stays, as for any cluster whose object is lost.
    if release.is_none() || leaves_orphans(&**cluster) {
        return Some(Plan::only(release));
    }
    let mut plan = Plan::default();
    let writes = &mut plan.independent;
    // Two names can map to one namespace; then all that is in it is the other cluster's.
    let is_anothers = (observed.namespace.as_deref()).map_or(remains.is_shut_out, |namespace| {
        !objects::belongs_to(namespace, cluster)
    });

    let left = if cluster.has_moved() {
        vec![format!(
            "the annotation {MOVED_TO} to go, since its hosts are another management cluster's; until then nothing is removed"
        )]
    } else if let Some(pool) = observed.pools.iter().find(|pool| is_protected(&***pool)) {
        // Admission refuses this deletion, unless the pool was protected a moment too late for that.
        let name = pool.name_any();
        vec![format!(
            "protected NodePool {name} to lose its annotation {PROTECTED}; until then nothing is removed"
        )]
    } else if !observed.pools.is_empty() {
        writes.delete(&observed.pools);
        names(&observed.pools)
    } else if !remains.deployments.is_empty() || !remains.sets.is_empty() {
        (remains.deployments.iter()).for_each(|it| writes.delete_guarded(it));
        (remains.sets.iter()).for_each(|it| writes.delete_guarded(it));
        [names(&remains.deployments), names(&remains.sets)].concat()
    } else if !remains.machines.is_empty() {
        // Only now, since a set would replace a Machine that it lost.
        writes.delete(&remains.machines);
        names(&remains.machines)
    } else if is_held_by(keys::CLOUD_FINALIZER) {
        vec!["its resources on AWS".to_owned()]
    } else if is_anothers {
        Vec::new()
    } else {
        let failure = remains.removal.clone()?.err();
        let kubeconfig = observed
            .kubeconfig
            .iter()
            .chain(&observed.custom_kubeconfig);
        plan.ordered
            .delete(kubeconfig.filter(|it| objects::belongs_to(&***it, cluster)));
        (observed.namespace.iter()).for_each(|it| writes.delete_guarded(it));
        let namespace =
            (observed.namespace.iter()).map(|it| format!("namespace {}", it.name_any()));
        Vec::from_iter(
            failure
                .map(|why| format!("the control plane ({why})"))
                .into_iter()
                .chain(namespace),
        )
    };
    if left.is_empty() {
        plan.ordered.push(release);
        return Some(plan);
    }
    let (cluster, waits) = (cluster.clone(), format!("waiting for {}", left.join(", ")));
    plan.due = now.checked_add(RECHECK).ok();
    plan.status = status::write(&cluster, status::deleting(&cluster, &waits, now));
    plan.on_failure = Some(Box::new(move |error| {
        status::write(
            &cluster,
            status::deleting(&cluster, &format!("{waits} ({error})"), now),
        )
    }));
    Some(plan)
}

fn names<K: Object>(objects: &[Arc<K>]) -> Vec<String> {
    Vec::from_iter(
        objects
            .iter()
            .map(|it| format!("{} {}", K::kind(&()), it.name_any())),
    )
}
