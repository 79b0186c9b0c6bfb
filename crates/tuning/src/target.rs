//! What tuning needs to know of a NodePool.

use hostel_api::node_pool::{Arch, NodePool};
use hostel_api::{common::PlatformType, shapes};
use hostel_tuned::Hardware;
use kube::ResourceExt;

#[derive(Clone, Debug, Default)]
pub(crate) struct Target {
    pub pool: String,
    pub arch: Arch,
    pub instance_type: Option<String>,
    pub hardware: Hardware,
}

impl Target {
    pub fn of(pool: &NodePool) -> Self {
        let platform = &pool.spec.platform;
        let (instance_type, decides_hardware) =
            match (platform.type_, &platform.aws, &platform.local) {
                (PlatformType::Aws, Some(aws), _) => (Some(aws.instance_type.clone()), true),
                // A real local node has its host's CPUs, whatever it is called.
                (PlatformType::Local, _, Some(local)) => {
                    (local.instance_type.clone(), local.simulated)
                }
                _ => (None, false),
            };
        let shape = instance_type
            .as_deref()
            .filter(|_| decides_hardware)
            .and_then(|name| shapes::for_pool(pool, name));
        let hardware = Hardware {
            cpus: shape.map(|shape| shape.cpus),
            is_virtual: shape.map(|_| true),
            provider: (platform.type_ == PlatformType::Aws).then(|| "aws".to_owned()),
        };
        Self {
            pool: pool.name_any(),
            arch: pool.spec.arch,
            instance_type,
            hardware,
        }
    }
}
