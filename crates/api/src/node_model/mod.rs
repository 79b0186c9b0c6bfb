//! What a node will have, before there is one to look at. The scaler, tuning and simulated nodes
//! all read it from here, and `scaling` in the end-to-end tests holds it to real kubelets.

mod declared;
mod host;
mod kubelet;
mod pod;
mod resources;
mod zones;

use std::{collections::BTreeMap, sync::LazyLock};

use k8s_openapi::api::core::v1::Taint;
use kube::ResourceExt;
use serde_json::json;

pub use self::{
    declared::Declared,
    kubelet::{NodeSettings, default_reserve},
    pod::{Pinned, needs},
    resources::{
        BadQuantity, CPU, GPU, HUGE_PAGES, MEMORY, PODS, Resources, STORAGE, amount_of, written,
    },
    zones::Zones,
};
use crate::{
    keys,
    node_pool::NodePool,
    platform::Hardware,
    shapes::{self, Shape},
};

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const REGION: &str = "topology.kubernetes.io/region";
const DEFAULT_DISK: u64 = 120 << 30;
/// Firmware and kernel keep part of a virtual machine's memory. This errs on the safe side.
const VISIBLE_MEMORY_PER_MILLE: u64 = 925;

/// An empty node, as its kubelet would register it but for its name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeModel {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Its memory includes any huge pages.
    pub capacity: Resources,
    pub allocatable: Resources,
    /// `None` where the kubelet aligns nothing.
    pub zones: Option<Zones>,
}

/// The instance type of the pool's nodes, if it is a known one.
pub fn shape_of(pool: &NodePool) -> Option<Shape> {
    match pool.hardware() {
        Hardware::LocalVm(vm) => Some(Shape {
            cpus: vm.cpus.unsigned_abs(),
            memory_mib: vm.memory_mib(),
            gpus: 0,
            arch: own_arch(),
        }),
        hardware => shapes::for_pool(pool, hardware.instance_type()?),
    }
}

impl NodeModel {
    /// A node of `pool`, or of a copy of it with another instance type, whose hardware may be given
    /// as `shape`. `None` if the hardware is unknown.
    pub fn of_pool(
        pool: &NodePool,
        other_type: Option<&str>,
        shape: Option<Shape>,
        settings: &NodeSettings,
    ) -> Option<Self> {
        let declared = &Declared::on(pool);
        let mut node = match pool.hardware() {
            Hardware::ManagementHost => Self::on_this_machine(declared, settings)?,
            Hardware::Simulated { instance_type } => {
                let name = other_type.unwrap_or(instance_type);
                // Only the built-in types can be simulated, and they report the built-in figures.
                Self::simulated(name, shapes::lookup(name)?, declared, settings)
            }
            Hardware::VirtualMachine {
                instance_type,
                disk_gib,
            } => {
                let name = other_type.unwrap_or(instance_type);
                let shape = shape.or_else(|| shapes::for_pool(pool, name))?;
                Self::virtual_machine(
                    name,
                    shape,
                    disk_gib,
                    declared,
                    &settings.with_default_reserve(),
                )
            }
            Hardware::LocalVm(vm) => {
                let (disk_gib, settings) =
                    (Some(vm.disk_mib() >> 10), settings.with_default_reserve());
                let declared = Declared {
                    numa_nodes: Some(vm.numa_nodes),
                    ..declared.clone()
                };
                let mut node =
                    Self::virtual_machine("", shape_of(pool)?, disk_gib, &declared, &settings);
                node.labels.remove(INSTANCE_TYPE);
                node
            }
            Hardware::Unknown => return None,
        };
        node.labels.extend(shapes::Described::on(pool).labels);
        for (key, value) in &pool.spec.node_labels {
            (node.labels.entry(key.clone())).or_insert_with(|| value.clone());
        }
        node.label(keys::NODE_POOL, &pool.name_any());
        node.taints.extend(pool.spec.taints.iter().map(Taint::from));
        Some(node)
    }

    /// A node whose kubelet has `settings`.
    fn new(
        arch: &str,
        mut capacity: Resources,
        declared: &Declared,
        settings: &NodeSettings,
    ) -> Self {
        for (name, count) in &declared.devices {
            capacity.set(name, count.unsigned_abs());
        }
        let zones = declared
            .numa_nodes
            .map_or(1, |count| count.unsigned_abs().max(1));
        let mut node = Self {
            allocatable: settings.allocatable(&capacity),
            zones: Zones::foreseen(zones.into(), &capacity, settings),
            capacity,
            ..Self::default()
        };
        for prefix in ["", "beta."] {
            node.label(&format!("{prefix}kubernetes.io/os"), "linux");
            node.label(&format!("{prefix}kubernetes.io/arch"), arch);
        }
        node
    }

    /// It has no system of its own, so it keeps from pods only what `settings` ask for.
    pub fn simulated(
        instance_type: &str,
        shape: Shape,
        declared: &Declared,
        settings: &NodeSettings,
    ) -> Self {
        let mut settings = settings.clone();
        settings.kubelet.entry("evictionHard").or_insert(json!({}));
        let mut capacity = nominal(shape);
        capacity.add(&settings.huge_pages());
        let mut node = Self::typed(instance_type, shape, capacity, declared, &settings);
        node.capacity.set(PODS, node.allocatable.get(PODS));
        node.label(keys::SIMULATED, "true");
        node
    }

    /// It boots with `settings`, from a disk of `disk_gib` if that is known.
    pub fn virtual_machine(
        instance_type: &str,
        shape: Shape,
        disk_gib: Option<u64>,
        declared: &Declared,
        settings: &NodeSettings,
    ) -> Self {
        let mut capacity = nominal(shape);
        let visible_mib = shape.memory_mib.saturating_mul(VISIBLE_MEMORY_PER_MILLE) / 1000;
        capacity.set(MEMORY, visible_mib.saturating_mul(1 << 20));
        if let Some(gib) = disk_gib {
            capacity.set(STORAGE, gib.saturating_mul(1 << 30));
        }
        capacity.add(&settings.huge_pages());
        Self::typed(instance_type, shape, capacity, declared, settings)
    }

    /// A real local node reports all of the host, and shares its kernel: boot arguments have no effect.
    fn on_this_machine(declared: &Declared, settings: &NodeSettings) -> Option<Self> {
        static HOST: LazyLock<Option<Resources>> = LazyLock::new(host::this_machine);
        let mut settings = settings.clone();
        let eviction = settings.kubelet.entry("evictionHard").or_insert(json!({}));
        if let Some(thresholds) = eviction.as_object_mut() {
            (thresholds.entry("memory.available")).or_insert(json!("100Mi"));
        }
        Some(Self::new(own_arch(), HOST.clone()?, declared, &settings))
    }

    fn typed(
        name: &str,
        shape: Shape,
        capacity: Resources,
        declared: &Declared,
        settings: &NodeSettings,
    ) -> Self {
        let known = Declared {
            numa_nodes: shapes::numa_nodes(name),
            ..Declared::default()
        };
        let mut node = Self::new(
            shape.arch,
            capacity,
            &known.overridden_by(declared),
            settings,
        );
        node.label(INSTANCE_TYPE, name);
        node
    }

    fn label(&mut self, key: &str, value: &str) {
        self.labels.insert(key.to_owned(), value.to_owned());
    }
}

/// The architecture of this process, as `kubernetes.io/arch` writes it.
pub fn own_arch() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn nominal(shape: Shape) -> Resources {
    Resources::from_iter([
        (CPU, u64::from(shape.cpus) * 1000),
        (MEMORY, shape.memory_mib.saturating_mul(1 << 20)),
        (GPU, shape.gpus.into()),
        (STORAGE, DEFAULT_DISK),
    ])
}
