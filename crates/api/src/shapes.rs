//! What common EC2 instance types have, for simulated nodes and for tuning before the first boot.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::{capacity_policy::DeclaredShape, node_pool::NodePool, node_spec::V1};

/// Annotation on a pool: [`Described`] as JSON.
pub const DESCRIBED: &str = "hostel.dev/instance-shapes";

/// What a pool's cloud says of the instance types that are not built in: the pool's own, and those
/// of the CapacityPolicies whose template it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Described {
    pub version: V1,
    pub shapes: BTreeMap<String, DeclaredShape>,
    /// The region of the pool's nodes, and their zone if they all have the same.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl Described {
    pub fn on(pool: &NodePool) -> Self {
        let text = pool.annotations().get(DESCRIBED);
        (text.and_then(|text| serde_json::from_str(text).ok())).unwrap_or_default()
    }
}

/// An instance type's hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Logical CPUs.
    pub cpus: u32,
    pub memory_mib: u64,
    /// NVIDIA GPUs.
    pub gpus: u32,
    /// As `kubernetes.io/arch` writes it.
    pub arch: &'static str,
}

/// Sizes with their CPUs. A family has those up to its largest.
const SIZES: &[(&str, u32)] = &[
    ("large", 2),
    ("xlarge", 4),
    ("2xlarge", 8),
    ("4xlarge", 16),
    ("12xlarge", 48),
    ("24xlarge", 96),
];

/// Family, GiB for each CPU, CPUs of the largest size listed, architecture.
const FAMILIES: &[(&str, u64, u32, &str)] = &[
    ("m4", 4, 16, "amd64"),
    ("m5", 4, 96, "amd64"),
    ("m6i", 4, 96, "amd64"),
    ("m6g", 4, 48, "arm64"),
    ("c5", 2, 96, "amd64"),
    ("c6i", 2, 96, "amd64"),
    ("c6g", 2, 48, "arm64"),
    ("r5", 8, 96, "amd64"),
    ("r6i", 8, 96, "amd64"),
];

/// Name, CPUs, GiB, GPUs.
const GPU_TYPES: &[(&str, u32, u64, u32)] = &[
    ("g4dn.xlarge", 4, 16, 1),
    ("g4dn.2xlarge", 8, 32, 1),
    ("g4dn.4xlarge", 16, 64, 1),
    ("g4dn.12xlarge", 48, 192, 4),
    ("g5.xlarge", 4, 16, 1),
    ("g5.2xlarge", 8, 32, 1),
    ("g5.12xlarge", 48, 192, 4),
    ("p3.2xlarge", 8, 61, 1),
    ("p3.8xlarge", 32, 244, 4),
    ("p4d.24xlarge", 96, 1152, 8),
];

/// Every known instance type.
pub fn all() -> impl Iterator<Item = (String, Shape)> {
    let plain = FAMILIES.iter().flat_map(|&(family, gib, largest, arch)| {
        SIZES
            .iter()
            .filter(move |(_, cpus)| *cpus <= largest)
            .map(move |&(size, cpus)| {
                let memory_mib = u64::from(cpus) * gib * 1024;
                (
                    format!("{family}.{size}"),
                    Shape {
                        cpus,
                        memory_mib,
                        gpus: 0,
                        arch,
                    },
                )
            })
    });
    plain.chain(GPU_TYPES.iter().map(|&(name, cpus, gib, gpus)| {
        (
            name.to_owned(),
            Shape {
                cpus,
                memory_mib: gib * 1024,
                gpus,
                arch: "amd64",
            },
        )
    }))
}

pub fn lookup(instance_type: &str) -> Option<Shape> {
    all()
        .find(|(name, _)| name == instance_type)
        .map(|(_, shape)| shape)
}

/// Of the built-in types, those with 96 CPUs take both sockets of their host.
pub fn numa_nodes(instance_type: &str) -> Option<i32> {
    lookup(instance_type).map(|shape| if shape.cpus == 96 { 2 } else { 1 })
}

/// [`lookup`], or else what the cloud of `pool` has described.
pub fn for_pool(pool: &NodePool, instance_type: &str) -> Option<Shape> {
    let described = || Some(Described::on(pool).shapes.get(instance_type)?.into());
    lookup(instance_type).or_else(described)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sizes_that_exist_are_known() {
        assert_eq!(
            lookup("m5.4xlarge").map(|s| (s.cpus, s.memory_mib)),
            Some((16, 65536))
        );
        assert_eq!(lookup("g4dn.12xlarge").map(|s| s.gpus), Some(4));
        assert_eq!(lookup("m6g.24xlarge"), None);
    }
}
