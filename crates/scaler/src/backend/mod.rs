//! Where pools come from.
//!
//! A back end stores pools and decides nothing. All that the scaler must remember about a pool is
//! in its node labels (see [`crate::Claim`]), the one thing that every back end can keep.

pub mod machine_set;
pub mod ocm;
mod openshift;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use hostel_api::{node_pool::Taint, shapes::Shape};

use crate::{Claim, packing::NodeShape};

/// What the scaler wants a pool to be.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolSpec {
    /// From [`crate::pool_name`].
    pub name: String,
    /// Never changes.
    pub instance_type: String,
    pub replicas: u32,
    /// Labels of every Node. A zone among them never changes. The scaler finds the pool's Nodes, and its own state, by them.
    pub labels: BTreeMap<String, String>,
    /// Taints of every Node.
    pub taints: Vec<Taint>,
}

/// A pool as its back end has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    /// As last written. It may hold further labels and taints.
    pub spec: PoolSpec,
    /// Deletion has begun, and machines may remain.
    pub deleting: bool,
    /// Machines that it has or will have, with those that are still going. 0 if the back end cannot tell.
    pub machines: u32,
    /// Why its nodes are not all there, if the back end can tell.
    pub problem: Option<String>,
    /// Its provider has no such machines to give, so another type or zone is worth trying.
    pub is_refused: bool,
}

impl Pool {
    pub fn claim(&self) -> Option<Claim> {
        Claim::from_labels(&self.spec.labels)
    }
}

/// Classed by what the scaler does next. The text is shown on the workload, so it holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// Nothing was done, and asking again would not help: the workload fails.
    #[error("{0}")]
    Refused(String),
    /// It may or may not have been done: the scaler lists the pools and tries again.
    #[error("{0}")]
    Unavailable(String),
}

impl From<hostel_reconcile::Error> for BackendError {
    fn from(error: hostel_reconcile::Error) -> Self {
        match error.code {
            Some(400 | 403 | 413 | 422) => Self::Refused(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

/// The pools of one cluster. Every call may be repeated, or dropped at any point.
#[async_trait]
pub trait Backend: Send + Sync {
    /// The longest name that a pool may have; at least 15.
    fn max_name_length(&self) -> usize;

    /// Every pool that has the label [`crate::claim::POOL`], or an error: never a part of them.
    /// It shows all writes that have returned, and a deleted pool until its machines are gone.
    async fn list(&self) -> Result<Vec<Pool>, BackendError>;

    /// Succeeds if an earlier call made the pool. Another's pool of that name is a refusal.
    async fn create(&self, pool: &PoolSpec) -> Result<(), BackendError>;

    /// Replaces the replicas, labels and taints. It never makes a pool that is not there.
    async fn update(&self, pool: &PoolSpec) -> Result<(), BackendError>;

    /// Begins deletion, and is repeated while the pool is listed without `deleting`.
    /// A pool that is gone is no error.
    async fn delete(&self, pool: &Pool) -> Result<(), BackendError>;

    /// The instance types that the provider can describe, beyond the built-in table.
    async fn shapes(&self) -> Result<BTreeMap<String, Shape>, BackendError> {
        Ok(BTreeMap::new())
    }

    /// What an empty node of this type would offer. `hardware` is the type's, if that is known.
    /// `None` also for a type that cannot be booted.
    fn node_shape(&self, instance_type: &str, hardware: Option<Shape>) -> Option<NodeShape> {
        Some(NodeShape::cloud(instance_type, hardware?))
    }

    /// Calls `notify` when a pool changes, if the back end can watch.
    fn on_change(&self, _notify: Arc<dyn Fn() + Send + Sync>) {}

    /// How often to list while pools come or go.
    fn poll_interval(&self) -> Duration {
        Duration::from_secs(10)
    }
}
pub mod node_pool;
