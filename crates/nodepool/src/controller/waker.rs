//! Queues the pools that a change elsewhere concerns, and no others.

use std::collections::HashMap;
use std::sync::Arc;

use hostel_api::hosted_cluster::{HostedCluster, HostedClusterSpec};
use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Cache, Index, ObjectKey, Queue, plane_of};
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::planner::control_plane_namespace;

#[derive(Clone)]
pub(super) struct Waker {
    /// By control plane namespace and name.
    by_place: Index<NodePool>,
    by_config_map: Index<NodePool>,
    /// By the Secrets and the ConfigMap that they name. One with the same name as another wakes for both.
    clusters_by_input: Index<HostedCluster>,
    /// Clusters take turns in it.
    pub queue: Queue,
}

pub(super) fn config_map_names(pool: &NodePool) -> impl Iterator<Item = &str> {
    (pool.spec.config.iter().chain(&pool.spec.tuning_config)).map(|it| it.name.as_str())
}

pub(super) fn secret_names(cluster: &HostedClusterSpec) -> impl Iterator<Item = &str> {
    (cluster.ssh_key_name().into_iter()).chain(cluster.pull_secret_name())
}

fn fair_queue(pools: &Cache<NodePool>) -> Queue {
    let homes = Arc::<Mutex<HashMap<ObjectKey, String>>>::default();
    let known = Arc::clone(&homes);
    let queue = Queue::fair_by("nodepool", move |key| known.lock().get(key).cloned());
    let wake = queue.clone();
    pools.on_change(move |old, new| {
        let Some(key) = new.or(old).map(ObjectKey::of) else {
            return;
        };
        match new {
            Some(pool) => (homes.lock()).insert(key.clone(), control_plane_namespace(pool)),
            None => homes.lock().remove(&key),
        };
        wake.push(key, "NodePool");
    });
    queue
}

impl Waker {
    pub fn new(pools: Cache<NodePool>, clusters: Cache<HostedCluster>) -> Self {
        let config_maps = |pool: &NodePool| {
            let namespace = pool.namespace().unwrap_or_default();
            Vec::from_iter(config_map_names(pool).map(|name| ObjectKey::new(&namespace, name)))
        };
        let inputs = |cluster: &HostedCluster| {
            let (namespace, spec) = (cluster.namespace().unwrap_or_default(), &cluster.spec);
            let names = secret_names(spec).chain(spec.trust_bundle_name());
            Vec::from_iter(names.map(|name| ObjectKey::new(&namespace, name)))
        };
        Self {
            by_place: pools.by_place(),
            by_config_map: pools.index("config map", config_maps),
            clusters_by_input: clusters.index("input", inputs),
            // Last, so that a reconcile never runs before its pool can be woken again.
            queue: fair_queue(&pools),
        }
    }

    pub fn pools(&self, keys: impl IntoIterator<Item = ObjectKey>, cause: &'static str) {
        keys.into_iter().for_each(|key| self.queue.push(key, cause));
    }

    /// `place` is a control plane namespace and a pool's name.
    pub fn place(&self, place: &ObjectKey) {
        self.pools(self.by_place.keys(place), "ConfigMap");
    }

    pub fn control_plane(&self, namespace: &str, cause: &'static str) {
        self.pools(self.by_place.keys_of_groups_in(namespace), cause);
    }

    pub fn cluster(&self, cluster: &HostedCluster) {
        self.control_plane(&plane_of(&ObjectKey::of(cluster)), "HostedCluster");
    }

    pub fn namespace(&self, namespace: &str) {
        let pools = self.by_place.cache.in_namespace(namespace);
        self.pools(pools.iter().map(|it| ObjectKey::of(&**it)), "ClusterPolicy");
    }

    pub fn config_map(&self, key: &ObjectKey) {
        self.pools(self.by_config_map.keys(key), "ConfigMap");
        self.clusters_naming(key, "ConfigMap");
    }

    pub fn secret(&self, key: &ObjectKey) {
        self.control_plane(&key.namespace, "Secret");
        self.clusters_naming(key, "Secret");
    }

    fn clusters_naming(&self, input: &ObjectKey, cause: &'static str) {
        for cluster in self.clusters_by_input.keys(input) {
            self.control_plane(&plane_of(&cluster), cause);
        }
    }
}
