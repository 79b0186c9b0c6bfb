//! One hosted cluster's part of the kinds that users make, which a whole fleet may keep in one namespace.

use std::sync::Arc;

use hostel_api::{
    capacity_policy::CapacityPolicy, hosted_cluster::HostedCluster, names, node_pool::NodePool,
};
use kube::ResourceExt;

use super::{Cache, Changes, Index};
use crate::{Object, ObjectKey, Tenancy};

/// An object that names a HostedCluster of its namespace.
pub trait OfCluster: Object {
    fn cluster(&self) -> ObjectKey;
}

impl OfCluster for HostedCluster {
    fn cluster(&self) -> ObjectKey {
        ObjectKey::of(self)
    }
}

impl OfCluster for NodePool {
    fn cluster(&self) -> ObjectKey {
        ObjectKey::new(
            self.namespace().unwrap_or_default(),
            &self.spec.cluster_name,
        )
    }
}

impl OfCluster for CapacityPolicy {
    fn cluster(&self) -> ObjectKey {
        ObjectKey::new(
            self.namespace().unwrap_or_default(),
            &self.spec.cluster_name,
        )
    }
}

/// The control plane namespace of a HostedCluster. Two clusters' names can map to one.
pub fn plane_of(cluster: &ObjectKey) -> String {
    names::control_plane_namespace(&cluster.namespace, &cluster.name)
}

impl<K: OfCluster> Cache<K> {
    /// Tells [`Controller::sharded`](crate::Controller::sharded) which cluster each object is for.
    pub fn tenancy(&self) -> impl Fn(&ObjectKey) -> Option<Tenancy> {
        |key| Some(Tenancy::Cluster(self.find(key)?.cluster()))
    }

    /// By control plane namespace and the object's name.
    pub fn by_place(&self) -> Index<K> {
        self.index("place", |it| {
            vec![ObjectKey::new(plane_of(&it.cluster()), it.name_any())]
        })
    }

    /// Those of every cluster that maps to this control plane namespace, sorted by name.
    pub fn of_plane(&self, plane: &str) -> Vec<Arc<K>> {
        let keys = self.by_place().keys_of_groups_in(plane);
        let found = keys.iter().filter_map(|key| self.find(key));
        // An object may have been replaced since its key was read.
        found
            .filter(|it| plane_of(&it.cluster()) == plane)
            .collect()
    }

    /// Sorted by name.
    pub fn of_cluster(&self, cluster: &ObjectKey) -> Vec<Arc<K>> {
        let mut objects = self.of_plane(&plane_of(cluster));
        objects.retain(|it| it.cluster() == *cluster);
        objects
    }

    /// [`Cache::changes_in`], for one cluster's objects.
    pub fn changes_of(&self, cluster: &ObjectKey) -> Changes {
        self.by_place().changes_of_groups_in(&plane_of(cluster))
    }
}

impl Cache<HostedCluster> {
    /// The cluster that a control plane namespace belongs to. Several names can map to one
    /// namespace, so a name proves nothing. The proof is the status of the very object, which has
    /// an endpoint or a kubeconfig only once its controller has found the namespace to be its own.
    pub fn owner_of_plane(&self, plane: &str) -> Option<Arc<HostedCluster>> {
        self.of_plane(plane).into_iter().find(|cluster| {
            (cluster.status.as_ref())
                .is_some_and(|it| it.control_plane_endpoint.is_some() || it.kubeconfig.is_some())
        })
    }

    /// Whether the namespace that the name `cluster` maps to is known to be another cluster's.
    pub fn is_shut_out(&self, cluster: &ObjectKey) -> bool {
        self.owner_of_plane(&plane_of(cluster))
            .is_some_and(|owner| ObjectKey::of(&*owner) != *cluster)
    }

    /// By the Secret with the admin kubeconfig that a cluster has published.
    pub fn by_kubeconfig(&self) -> Index<HostedCluster> {
        self.index("kubeconfig", |cluster| {
            let secret = (cluster.status.as_ref()).and_then(|status| status.kubeconfig.as_ref());
            let namespace = cluster.namespace().unwrap_or_default();
            let own = ObjectKey::new(
                plane_of(&ObjectKey::of(cluster)),
                hostel_api::keys::OPERATOR_KUBECONFIG_SECRET,
            );
            let admin = secret.map(|secret| ObjectKey::new(namespace, &secret.name));
            admin.map_or_else(Vec::new, |admin| vec![admin, own])
        })
    }
}
