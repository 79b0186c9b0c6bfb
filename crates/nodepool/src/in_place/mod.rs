//! The operator's half of in-place updates: which nodes may update, and how far a pool has come.
//!
//! The pool's controller names a target revision on the pool's MachineSet. This tells nodes to
//! take it, as many as the budget allows, and reports back there. The node's agent does the work.

pub(crate) mod notes;
mod offer;
mod pass;
pub(crate) mod plan;
#[cfg(test)]
mod tests;

use hostel_api::{
    capi::{Machine, MachineSet},
    keys,
    node_update::NodeUpdate,
};
use hostel_reconcile::{Cache, Connection, Filter, Guest, Guests, Pace, Queue};
use k8s_openapi::{
    api::core::v1::{Node, Secret},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

use self::pass::Updater;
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
        move |object: &ObjectMeta| {
            if let Some(pool) = PoolRef::owner_of(object) {
                queues.push(object.namespace.as_deref(), pool.name);
            }
        }
    };
    let (on_set, on_machine) = (push_owner.clone(), push_owner.clone());
    sources.sets.on_touch(move |set| on_set(&set.metadata));
    sources
        .machines
        .on_touch(move |machine| on_machine(&machine.metadata));
    sources
        .secrets
        .on_touch(move |secret| push_owner(&secret.metadata));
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
    let on_offer = queue.clone();
    offers.on_touch(move |secret| {
        if let Some(pool) = offer::pool_of(secret) {
            on_offer.offer(pool.to_owned());
        }
    });

    let push_pools = {
        let (sets, queue) = (sources.sets.clone(), queue.clone());
        let namespace = guest.control_plane_namespace.clone();
        move || {
            let in_place =
                |set: &MachineSet| annotation(&set.metadata, handshake::TARGET).is_some();
            let sets = sets.in_namespace(&namespace);
            sets.iter()
                .filter(|set| in_place(set))
                .for_each(|set| queue.push(set.name_any()));
        }
    };
    push_pools();
    let nodes = guest.connection.cache::<Node>();
    nodes.on_change(move |old, new| {
        if old.map(NodeUpdate::of) != new.map(NodeUpdate::of) {
            push_pools();
        }
    });

    nodes.ready().await;
    offers.ready().await;
    let updater = Updater {
        sources,
        guest,
        nodes,
        offers,
    };
    let pace = Pace::default();
    let pass = |pool| pace.pass(pool, |pool| updater.reconcile(pool));
    queue.run(WORKERS, pass).await;
}
