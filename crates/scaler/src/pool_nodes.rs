//! What a NodePool's next node will offer, before there is one to look at.

use hostel_api::{
    keys,
    node_model::{NodeModel, NodeSettings},
    node_pool::NodePool,
    shapes::Shape,
    token_secret,
};
use hostel_machine_config::NodeConfig;
use hostel_reconcile::{Cache, Changes, Connection, Filter, ObjectKey, OfCluster, plane_of};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use crate::packing::NodeShape;

/// The name of a real local node's shape, which is the host's.
pub(crate) const HOST_TYPE: &str = "local";

/// Reads each pool's merged configuration and tuning from the token Secret of its revision.
#[derive(Clone)]
pub struct PoolNodes {
    secrets: Cache<Secret>,
}

impl PoolNodes {
    pub fn new(management: &Connection) -> Self {
        Self {
            // The node pool controller's selector, so that one watch serves both.
            secrets: management.cache_where(Filter::labels(keys::POOL_SECRET)),
        }
    }

    pub async fn ready(&self) {
        self.secrets.ready().await;
    }

    /// Wakes when a prediction for the pools of a control plane namespace may have changed.
    pub(crate) fn changes_in(&self, plane: &str) -> Changes {
        self.secrets.changes_in(plane)
    }

    /// An empty node of `pool`, or of a copy of it with another instance type, whose hardware may
    /// be given as `shape`. `None` if the hardware is unknown.
    pub fn predict(
        &self,
        pool: &NodePool,
        instance_type: Option<&str>,
        shape: Option<Shape>,
    ) -> Option<NodeShape> {
        predict(pool, instance_type, shape, &self.settings(pool))
    }

    /// Without a Secret of hostel's, as beside HyperShift's own controller, the kubelet's defaults.
    fn settings(&self, pool: &NodePool) -> NodeSettings {
        let key = ObjectKey::of(pool);
        let secrets = self.secrets.in_namespace(&plane_of(&pool.cluster()));
        let current = secrets.iter().filter(|secret| {
            ObjectKey::annotated(&***secret, keys::NODE_POOL).as_ref() == Some(&key)
                && !secret.annotations().contains_key(keys::SUPERSEDED)
        });
        (current.filter_map(|secret| stored_settings(secret)).next()).unwrap_or_default()
    }
}

pub(crate) fn predict(
    pool: &NodePool,
    other_type: Option<&str>,
    shape: Option<Shape>,
    settings: &NodeSettings,
) -> Option<NodeShape> {
    let name = other_type
        .or(pool.hardware().instance_type())
        .unwrap_or(HOST_TYPE);
    let model = NodeModel::of_pool(pool, other_type, shape, settings)?;
    Some(NodeShape::foreseen(name, model))
}

pub(crate) fn stored_settings(secret: &Secret) -> Option<NodeSettings> {
    let config = NodeConfig::decode(&token_secret::config_of(secret)?).ok()?;
    Some(config.node_settings())
}
