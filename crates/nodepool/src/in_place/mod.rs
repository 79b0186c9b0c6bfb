//! The operator's half of in-place updates: which nodes may update, and how far a pool has come.
//!
//! The pool's controller names a target revision on the pool's MachineSet. This tells nodes to
//! take it, as many as the budget allows, and reports back there. The node's agent does the work.

pub(crate) mod notes;
mod offer;
pub(crate) mod plan;
#[cfg(test)]
mod tests;
mod updater;

use hostel_api::{
    capi::{Machine, MachineSet},
    keys,
    node_update::NodeUpdate,
};
use hostel_reconcile::{Cache, Connection, Controller, Filter, Guest, Guests, Queue};
use k8s_openapi::{
    api::core::v1::{Node, Secret},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

use self::updater::Updater;
pub use self::{
    notes::{observe, writes},
    plan::plan,
};
use crate::{
    capi::handshake,
    owner::{PoolRef, annotation},
    queues::Queues,
    tokens,
};

/// For each hosted cluster.
const WORKERS: usize = 4;

/// The management cluster's side.
#[derive(Clone)]
struct Sources {
    management: Connection,
    sets: Cache<MachineSet>,
    machines: Cache<Machine>,
    secrets: Cache<Secret>,
}

/// Serves every hosted cluster, until dropped.
pub async fn run(management: Connection, guests: Guests) {
    let sources = Sources {
        sets: management.cache(),
        machines: management.cache(),
        secrets: management.cache_where(Filter::labels(tokens::SELECTOR)),
        management,
    };
    let queues = Queues::<String>::new("in-place");
    let push_owner = {
        let queues = queues.clone();
        move |object: &ObjectMeta, kind| {
            if let Some(pool) = PoolRef::owner_of(object) {
                queues.push(object.namespace.as_deref(), pool.name, kind);
            }
        }
    };
    let (on_set, on_machine) = (push_owner.clone(), push_owner.clone());
    sources
        .sets
        .on_touch(move |set| on_set(&set.metadata, "MachineSet"));
    sources
        .machines
        .on_touch(move |machine| on_machine(&machine.metadata, "Machine"));
    sources
        .secrets
        .on_touch(move |secret| push_owner(&secret.metadata, "Secret"));
    sources.sets.ready().await;
    sources.machines.ready().await;
    sources.secrets.ready().await;
    let serve = |guest: Guest| {
        let (sources, queue) = (sources.clone(), queues.open(&guest.control_plane_namespace));
        async move { serve(sources, guest, &queue).await }
    };
    guests.for_each_intact(serve).await;
}

async fn serve(sources: Sources, guest: Guest, queue: &Queue<String>) {
    let ours = Filter::labels(format!("{}={}", keys::MANAGED_BY, offer::MANAGER));
    let offers = guest
        .connection
        .cache_where(ours.in_namespace(keys::SYSTEM_NAMESPACE));
    let (sets, namespace) = (sources.sets.clone(), guest.control_plane_namespace.clone());
    let pools = move || {
        let mut sets = sets.in_namespace(&namespace);
        sets.retain(|set| annotation(&set.metadata, handshake::TARGET).is_some());
        Vec::from_iter(sets.iter().map(|set| set.name_any()))
    };
    pools()
        .into_iter()
        .for_each(|pool| queue.push(pool, "start"));
    let updater = Updater {
        nodes: guest.connection.cache::<Node>(),
        sources,
        guest,
        offers,
    };
    Controller::on(queue.clone())
        .watches(&updater.offers, |secret| {
            offer::pool_of(secret).map(str::to_owned)
        })
        .watches_changes(&updater.nodes, move |old, new| {
            let matters = old.map(NodeUpdate::of) != new.map(NodeUpdate::of);
            matters.then(&pools).unwrap_or_default()
        })
        .rate_limited()
        .workers(WORKERS)
        .run(|pool| updater.reconcile(pool))
        .await;
}
