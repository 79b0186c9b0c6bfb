//! The caches that the controllers share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hostel_api::capi::{Machine, MachineDeployment, MachineSet};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::{
    Cache, Connection, Guests, Index, Object, ObjectKey, Plan, Shard, Tenancy, Write,
};
use k8s_openapi::api::core::v1::Node;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::machine::node::{belongs_to, expected_name};
use crate::objects::{controller_name, controls, is_deleting};

/// For queues whose reconciles wait on a provider or a hosted cluster: every key gets a worker, so
/// none that hangs delays another.
pub const A_WORKER_EACH: usize = usize::MAX;
/// For queues whose reconciles talk to the management cluster alone.
pub const FEW_WORKERS: usize = 8;
/// How long a cluster may be silent before any status says so. A restart then changes none.
const SILENCE_TOLERATED: Duration = Duration::from_secs(30);

pub struct World {
    pub management: Connection,
    pub guests: Guests,
    pub clusters: Cache<HostedCluster>,
    pub deployments: Cache<MachineDeployment>,
    pub sets: Cache<MachineSet>,
    pub machines: Cache<Machine>,
    /// By control plane namespace.
    silent_since: Mutex<HashMap<String, Instant>>,
}

impl World {
    /// Returns once an absence from the caches can be believed.
    pub async fn synced(management: Connection, guests: Guests) -> Self {
        let world = Self {
            clusters: management.cache(),
            deployments: management.cache(),
            sets: management.cache(),
            machines: management.cache(),
            management,
            guests,
            silent_since: Mutex::default(),
        };
        tokio::join!(
            world.clusters.ready(),
            world.deployments.ready(),
            world.sets.ready(),
            world.machines.ready()
        );
        world
    }

    pub fn shard(&self) -> &Shard {
        self.management.shard()
    }

    /// Whether what a vanished Machine has left in `namespace` is this shard's to remove.
    pub fn sweeps(&self, namespace: &str) -> bool {
        self.shard().serves(&Tenancy::Plane {
            namespace: namespace.to_owned(),
            ending: true,
        })
    }

    /// Gives the keys of a namespace's Machines.
    pub fn by_namespace(&self) -> impl Fn(&str) -> Vec<ObjectKey> + Clone + use<> {
        let machines = self.machines.clone();
        move |namespace| {
            Vec::from_iter(
                machines
                    .in_namespace(namespace)
                    .iter()
                    .map(|it| ObjectKey::of(&**it)),
            )
        }
    }

    /// The Machines by their namespace and the name of their Node, so that a Node's change costs no scan.
    pub fn by_node(&self) -> Index<Machine> {
        self.machines.index("node", |machine| {
            let place = machine.namespace().zip(expected_name(machine));
            Vec::from_iter(place.map(|(namespace, node)| ObjectKey::new(namespace, node)))
        })
    }

    pub fn set_of(&self, machine: &Machine) -> Option<Arc<MachineSet>> {
        let set = self.sets.get(
            &machine.namespace()?,
            controller_name::<MachineSet>(machine)?,
        )?;
        controls(&*set, machine).then_some(set)
    }

    /// The Nodes of the cluster whose Machines are in `namespace`, while they are up to date.
    pub fn live_nodes(&self, namespace: &str) -> Option<Cache<Node>> {
        let nodes =
            Some(self.guests.in_namespace(namespace)?.connection.cache()).filter(Cache::is_live)?;
        self.silent_since.lock().remove(namespace);
        Some(nodes)
    }

    /// How much longer a cluster without [`Self::live_nodes`] is given the benefit of the doubt.
    pub fn grace_period(&self, namespace: &str) -> Option<Duration> {
        let mut silent_since = self.silent_since.lock();
        if !silent_since.contains_key(namespace) {
            silent_since.retain(|namespace, _| !self.machines.in_namespace(namespace).is_empty());
        }
        let since = silent_since
            .entry(namespace.to_owned())
            .or_insert_with(Instant::now);
        SILENCE_TOLERATED.checked_sub(since.elapsed())
    }

    /// Whether `namespace` is the control plane namespace of a HostedCluster.
    pub fn is_hosted(&self, namespace: &str) -> bool {
        !self.clusters.of_plane(namespace).is_empty()
    }

    /// The clusters that may own `namespace`. One that was refused because another has it is left
    /// out, since it must have no say over that cluster's machines.
    pub fn clusters_of(&self, namespace: &str) -> Vec<Arc<HostedCluster>> {
        match self.clusters.owner_of_plane(namespace) {
            Some(owner) => vec![owner],
            None => self.clusters.of_plane(namespace),
        }
    }

    /// See [`HostedCluster::is_recovering`]. The connection learns of its end later than the cache
    /// does, and until then has what it saw before.
    pub fn is_recovering(&self, namespace: &str) -> bool {
        (self.clusters_of(namespace).iter()).any(|it| it.is_recovering())
            || (self.guests.in_namespace(namespace)).is_some_and(|guest| guest.recovering)
    }

    /// Whether the HostedCluster that `namespace` belongs to is gone or being deleted.
    pub fn cluster_is_going(&self, namespace: &str) -> bool {
        // A HostedCluster that cannot be read is found only by its key.
        let unreadable = namespace.match_indices('-').any(|(dash, _)| {
            let key = ObjectKey::new(&namespace[..dash], &namespace[dash + 1..]);
            self.clusters
                .malformed(&key)
                .is_some_and(|cluster| cluster.metadata.deletion_timestamp.is_none())
        });
        !unreadable && (self.clusters_of(namespace).iter()).all(|it| is_deleting(&**it))
    }

    /// Calls `notify` with a control plane namespace and the name of a Node that changed there, or
    /// with `None` when the cluster became reachable or ceased to be.
    pub async fn follow_nodes(&self, notify: impl Fn(&str, Option<&str>) + Send + Sync + 'static) {
        let notify = Arc::new(notify);
        let follow = |guest: hostel_reconcile::Guest| {
            let notify = Arc::clone(&notify);
            async move {
                let nodes = guest.connection.cache::<Node>();
                let namespace = guest.control_plane_namespace;
                let (on_node, of_node) = (Arc::clone(&notify), namespace.clone());
                nodes.on_touch(move |node| on_node(&of_node, node.metadata.name.as_deref()));
                let mut changes = nodes.changes();
                loop {
                    let since = nodes.live_since();
                    notify(&namespace, None);
                    while nodes.live_since() == since {
                        changes.next().await;
                    }
                }
            }
        };
        self.guests.for_each(follow).await;
    }
}

pub fn node_of(machine: &Machine, nodes: &Cache<Node>) -> Option<Arc<Node>> {
    nodes
        .get("", expected_name(machine)?)
        .filter(|node| belongs_to(node, machine))
}

/// Those of `objects` that `parent` controls.
pub fn children<'a, K: Resource>(parent: &impl Resource, objects: &'a [Arc<K>]) -> Vec<&'a K> {
    objects
        .iter()
        .map(Arc::as_ref)
        .filter(|object| controls(parent, *object))
        .collect()
}

/// Whether an object of this name exists, readable or not.
pub fn exists<K: Object>(cache: &Cache<K>, namespace: &str, name: &str) -> bool {
    let key = ObjectKey::new(namespace, name);
    cache.find(&key).is_some() || cache.malformed(&key).is_some()
}

/// Tells which cluster each object of `cache` is for.
pub fn tenancy<K: Object>(cache: &Cache<K>) -> impl Fn(&ObjectKey) -> Option<Tenancy> {
    |key| Some(Tenancy::in_plane(&*cache.find(key)?))
}

/// The keys of the `Parent`s that control, or controlled, a changed object.
pub fn parents<Parent: Object, K: Object>(
    old: Option<&K>,
    new: Option<&K>,
) -> [Option<ObjectKey>; 2] {
    [old, new].map(|child| {
        Some(ObjectKey::new(
            child?.namespace()?,
            controller_name::<Parent>(child?)?,
        ))
    })
}

/// The plan for an object that `finalizer` does not hold: put it on, unless the object is going.
pub fn hold<K: Object>(object: &Arc<K>, finalizer: &str) -> Option<Plan> {
    (!has_finalizer(&**object, finalizer))
        .then(|| Plan::only(Write::finalizer(object, finalizer, !is_deleting(&**object))))
}

/// Goes on only if the server still has this very object, and it is not being deleted.
pub fn confirm_staying<K: Object>(object: &K) -> Write {
    let uid = object.uid();
    Write::confirm::<K>(ObjectKey::of(object), move |stored| {
        stored.is_some_and(|it| it.uid == uid && it.deletion_timestamp.is_none())
    })
}

/// For the planners that give each object as it is and as it should be.
pub fn update<K: Object>((old, new): (&K, K)) -> Write {
    Write::update(&Arc::new(old.clone()), new)
}

pub fn has_finalizer(object: &impl Resource, finalizer: &str) -> bool {
    object.finalizers().iter().any(|held| held == finalizer)
}
