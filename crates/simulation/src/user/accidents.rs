//! Slips, forced deletions and lost state, between ordinary edits. The ledger allows nothing for
//! them, so the checks fail if one costs a node.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::capi::{Machine, MachineDeployment, MachineSet};
use hostel_api::node_pool::NodePool;
use hostel_machines::simulation::is_deleting;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;
use serde_json::json;

use super::pools::{RELEASE, REPLICAS};
use super::{Action, TIME_PASSES, any, delete, patch};
use crate::fixtures;
use crate::kinds::{Kind, pool_of};
use crate::world::World;

/// What has gone wrong and has yet to be put right.
#[derive(Default)]
pub struct Accidents {
    /// The pools that were forced out, as they were.
    pub forced_pools: BTreeMap<String, NodePool>,
    /// The UIDs of the sets that were deleted with their Machines.
    pub forfeited_sets: BTreeSet<String>,
    /// The Machines that went without their finalizer.
    pub stripped_machines: BTreeSet<String>,
    /// The hosted cluster's Nodes as its backup has them, while its data is lost.
    pub lost_nodes: Option<Vec<Node>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Force {
    /// `kubectl delete --cascade=orphan`.
    Orphan,
    /// The finalizers are taken off, and the object is deleted.
    Strip,
}

pub const ACTIONS: &[Action] = &[
    ("accident: key misspelt", 1, |world| {
        set_config(world, "confg", fixtures::machine_config(0))
    }),
    ("accident: configuration emptied", 1, |world| {
        set_config(world, "config", String::new())
    }),
    ("accident: field misspelt", 1, |world| {
        let text = fixtures::machine_config(0).replace("storage", "storge");
        set_config(world, "config", text)
    }),
    ("accident: size removed", 2, |world| {
        let pool = any::<NodePool>(world, |it| it.spec.replicas.is_some())?;
        Some(patch(world, &*pool, json!({"spec": {"replicas": null}})))
    }),
    ("accident: pool orphaned", 1, |world| {
        force_pool(world, Force::Orphan)
    }),
    ("accident: pool stripped", 1, |world| {
        force_pool(world, Force::Strip)
    }),
    ("accident: MachineDeployment orphaned", 2, |world| {
        let deployment = any::<MachineDeployment>(world, |_| true)?;
        Some(force(world, &*deployment, Force::Orphan))
    }),
    ("accident: MachineDeployment stripped", 2, |world| {
        let deployment = any::<MachineDeployment>(world, |_| true)?;
        Some(force(world, &*deployment, Force::Strip))
    }),
    ("accident: MachineSet orphaned", 2, |world| {
        let set = any::<MachineSet>(world, |_| true)?;
        Some(force(world, &*set, Force::Orphan))
    }),
    // Kubernetes deletes the Machines of such a set, unless its successor adopts them first.
    ("accident: MachineSet stripped", 1, |world| {
        let set = any::<MachineSet>(world, |_| true)?;
        world.accidents.forfeited_sets.extend(set.uid());
        Some(force(world, &*set, Force::Strip))
    }),
    ("accident: Machine orphaned", 1, |world| {
        let machine = any::<Machine>(world, |it| it.node_name().is_some())?;
        Some(force(world, &*machine, Force::Orphan))
    }),
    ("accident: Machine stripped", 1, |world| {
        let machine = any::<Machine>(world, |it| it.node_name().is_some())?;
        (world.accidents.stripped_machines).insert(machine.name_any());
        Some(force(world, &*machine, Force::Strip))
    }),
    ("accident: all Nodes lost", 2, lose_nodes),
    ("edit: create pool again", 6, create_pool_again),
    (REPLICAS.0, 2, REPLICAS.2),
    (RELEASE.0, 2, RELEASE.2),
    TIME_PASSES,
];

fn set_config(world: &mut World, key: &str, text: String) -> Option<String> {
    let name = any::<ConfigMap>(world, |_| true)?.name_any();
    let data = Some([(key.to_owned(), text)].into());
    let old = world.store.objects.get::<ConfigMap>(&name).unwrap();
    let new = ConfigMap {
        data,
        ..ConfigMap::clone(&old)
    };
    world.plan_edit(Some(&*old), &new);
    world.store.replace(new).unwrap();
    Some(name)
}

fn force<K: Kind>(world: &mut World, object: &K, how: Force) -> String {
    world
        .store
        .edit(&object.name_any(), |it: &mut K| match how {
            Force::Orphan => it.finalizers_mut().push("orphan".to_owned()),
            Force::Strip => it.finalizers_mut().clear(),
        });
    delete(world, object)
}

fn force_pool(world: &mut World, how: Force) -> Option<String> {
    let pool = any::<NodePool>(world, |_| true)?;
    let mut manifest = NodePool::new(&pool.name_any(), pool.spec.clone());
    manifest.metadata.namespace = pool.namespace();
    (world.accidents.forced_pools).insert(pool.name_any(), manifest);
    Some(force(world, &*pool, how))
}

fn create_pool_again(world: &mut World) -> Option<String> {
    let mut names = world.accidents.forced_pools.keys();
    let name = names.find(|it| world.store.objects.get::<NodePool>(it).is_none());
    let name = name?.clone();
    let pool = world.accidents.forced_pools.remove(&name)?;
    super::create(world, pool);
    Some(name)
}

/// An emptied etcd sends no events: each watch lists again, and finds every Node gone at once.
fn lose_nodes(world: &mut World) -> Option<String> {
    let nodes = world.store.objects.all::<Node>();
    if nodes.is_empty() {
        return None;
    }
    for node in &nodes {
        let pool = pool_of(&node.metadata).unwrap();
        world.ledger.lose(pool, &node.name_any());
        delete(world, &**node);
    }
    for process in 0..world.processes.len() {
        while world.processes[process].view.lag(&world.store, Node::INDEX) > 0 {
            let view = &mut world.processes[process].view;
            let news = view.deliver(&world.store, Node::INDEX);
            world.announce(process, news);
        }
    }
    world.accidents.lost_nodes = Some(nodes.iter().map(|it| Node::clone(it)).collect());
    Some(format!("{} Nodes", nodes.len()))
}

/// Follows the remedy of each accident.
pub fn mend(world: &mut World) {
    while create_pool_again(world).is_some() {}
    let good = Some([("config".to_owned(), fixtures::machine_config(0))].into());
    for map in world.store.objects.all::<ConfigMap>() {
        if map.data != good {
            let mended = ConfigMap {
                data: good.clone(),
                ..ConfigMap::clone(&map)
            };
            world.plan_edit(Some(&*map), &mended);
            world.store.replace(mended).unwrap();
        }
    }
    for pool in world.store.objects.all::<NodePool>() {
        if pool.spec.replicas.is_none() {
            let replicas = world.ledger.last_size(&pool.name_any());
            patch(world, &*pool, json!({"spec": {"replicas": replicas}}));
        }
    }
    for node in world.accidents.lost_nodes.take().into_iter().flatten() {
        let machine = world.store.objects.get::<Machine>(&node.name_any());
        if machine.is_some_and(|it| !is_deleting(&*it)) {
            world.store.create(node).unwrap();
        }
    }
    for host in Vec::from_iter(world.hosts.by_name.keys().cloned()) {
        world.wake(crate::jobs::Role::Node, &host);
    }
}
