//! The hardware of a local node that is a virtual machine.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{quantity::Quantity, schema::rules};

const SIZE: &str = "^[1-9][0-9]{0,6}(Mi|Gi)$";

/// Nodes that are QEMU virtual machines, each with a kernel of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(transform = rules().rule(
    "self.numaNodes < 1 || self.cpus % self.numaNodes == 0",
    "cpus must be a multiple of numaNodes",
))]
pub struct LocalVm {
    /// The number of CPUs.
    #[schemars(transform = rules().between(1, 128))]
    pub cpus: i32,
    /// The memory, in Mi or Gi; at least 1Gi.
    #[schemars(transform = rules().pattern(SIZE))]
    pub memory: String,
    /// The number of sockets. Each is a NUMA node with an equal share of the CPUs and the memory.
    #[schemars(transform = rules().between(1, 8))]
    pub numa_nodes: i32,
    /// The size of the disk, in Mi or Gi; at least 4Gi. Only what is written takes room.
    #[schemars(transform = rules().pattern(SIZE))]
    pub disk: String,
    /// The absolute path, on the management machine, of a disk image that boots by BIOS and Ignition. By default, Debian.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(1024).pattern("^/"))]
    pub image: Option<String>,
}

impl Default for LocalVm {
    fn default() -> Self {
        Self {
            cpus: 2,
            memory: "2Gi".to_owned(),
            numa_nodes: 1,
            disk: "20Gi".to_owned(),
            image: None,
        }
    }
}

fn mebibytes(size: &str) -> u64 {
    size.parse::<Quantity>().map_or(0, |it| it.units() >> 20)
}

impl LocalVm {
    pub fn memory_mib(&self) -> u64 {
        mebibytes(&self.memory)
    }

    pub fn disk_mib(&self) -> u64 {
        mebibytes(&self.disk)
    }

    /// What the schema cannot say. The error begins with the field's name.
    pub fn check(&self) -> Result<(), &'static str> {
        if self.memory_mib() < 1 << 10 {
            Err("memory must be at least 1Gi")
        } else if self.disk_mib() < 4 << 10 {
            Err("disk must be at least 4Gi")
        } else {
            Ok(())
        }
    }
}
