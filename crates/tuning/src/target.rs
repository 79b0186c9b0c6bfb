//! What tuning needs to know of a NodePool.

use hostel_api::node_pool::{Arch, NodePool};
use hostel_api::{node_model, platform};
use hostel_tuned::Hardware;
use kube::ResourceExt;

#[derive(Clone, Debug, Default)]
pub(crate) struct Target {
    pub pool: String,
    pub arch: Arch,
    pub instance_type: Option<String>,
    /// See [`NodePool::tuning_basis`].
    pub basis: Option<String>,
    pub is_refreshed: bool,
    pub hardware: Hardware,
}

impl Target {
    pub fn of(pool: &NodePool) -> Self {
        // A stored verdict must not change for a simulated pool that leaves its type to the default.
        let instance_type = pool.named_instance_type().map(str::to_owned);
        let is_vm = matches!(pool.hardware(), platform::Hardware::LocalVm(_));
        let shape = node_model::shape_of(pool).filter(|_| is_vm || instance_type.is_some());
        let hardware = Hardware {
            cpus: shape.map(|shape| shape.cpus),
            arch: Some(pool.spec.arch),
            is_virtual: shape.map(|_| true),
            provider: pool.platform().cloud.map(str::to_owned),
        };
        Self {
            pool: pool.name_any(),
            arch: pool.spec.arch,
            instance_type,
            basis: pool.tuning_basis(),
            is_refreshed: pool.refresh().is_some(),
            hardware,
        }
    }
}
