//! Queues the pools that a change elsewhere concerns, and no others.

use hostel_api::hosted_cluster::{HostedCluster, HostedClusterSpec};
use hostel_api::names;
use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Cache, ObjectKey, Queue};
use kube::ResourceExt;

use super::index::Index;
use crate::planner::control_plane_namespace;

#[derive(Clone)]
pub(super) struct Waker {
    /// By control plane namespace and name.
    pools: Index<NodePool>,
    clusters: Cache<HostedCluster>,
    queue: Queue,
}

pub(super) fn config_map_names(pool: &NodePool) -> impl Iterator<Item = &str> {
    (pool.spec.config.iter().chain(&pool.spec.tuning_config)).map(|it| it.name.as_str())
}

pub(super) fn secret_names(cluster: &HostedClusterSpec) -> impl Iterator<Item = &str> {
    (cluster.ssh_key_name().into_iter()).chain(cluster.pull_secret_name())
}

impl Waker {
    pub async fn new(pools: Cache<NodePool>, clusters: Cache<HostedCluster>, queue: Queue) -> Self {
        let place = |pool: &NodePool| {
            let namespace = control_plane_namespace(pool);
            Some(ObjectKey::new(namespace, pool.name_any()))
        };
        Self {
            pools: Index::new(pools, place, |_| ()).await,
            clusters,
            queue,
        }
    }

    pub fn pool(&self, pool: &NodePool) {
        self.queue.push(ObjectKey::of(pool));
    }

    /// `place` is a control plane namespace and a pool's name.
    pub fn place(&self, place: &ObjectKey) {
        self.pools.get(place).iter().for_each(|it| self.pool(it));
    }

    pub fn control_plane(&self, namespace: &str) {
        let pools = self.pools.of_groups_in(namespace);
        pools.iter().for_each(|it| self.pool(it));
    }

    pub fn cluster(&self, cluster: &HostedCluster) {
        let ObjectKey { namespace, name } = ObjectKey::of(cluster);
        self.control_plane(&names::control_plane_namespace(&namespace, &name));
    }

    pub fn config_map(&self, key: &ObjectKey) {
        for pool in self.pools.cache.in_namespace(&key.namespace) {
            if config_map_names(&pool).any(|name| name == key.name) {
                self.pool(&pool);
            }
        }
        self.clusters_where(key, |spec| spec.trust_bundle_name() == Some(&key.name));
    }

    pub fn secret(&self, key: &ObjectKey) {
        self.control_plane(&key.namespace);
        self.clusters_where(key, |spec| secret_names(spec).any(|name| name == key.name));
    }

    fn clusters_where(&self, beside: &ObjectKey, concerned: impl Fn(&HostedClusterSpec) -> bool) {
        for cluster in self.clusters.in_namespace(&beside.namespace) {
            if concerned(&cluster.spec) {
                self.cluster(&cluster);
            }
        }
    }
}
