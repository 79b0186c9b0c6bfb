//! What a node will have, before there is one to look at. The scaler, tuning and simulated nodes
//! all read it from here, and `scaling` in the end-to-end tests holds it to real kubelets.

mod host;
mod kubelet;
mod resources;

use std::{collections::BTreeMap, sync::LazyLock};

use k8s_openapi::api::core::v1::Taint;
use kube::ResourceExt;
use serde_json::json;

pub use self::{
    kubelet::{NodeSettings, default_reserve},
    resources::{
        BadQuantity, CPU, GPU, HUGE_PAGES, MEMORY, PODS, Resources, STORAGE, amount_of, written,
    },
};
use crate::{
    keys,
    node_pool::NodePool,
    platform::Hardware,
    shapes::{self, Shape},
};

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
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
        let mut node = match pool.hardware() {
            Hardware::ManagementHost => Self::on_this_machine(settings)?,
            Hardware::Simulated { instance_type } => {
                let name = other_type.unwrap_or(instance_type);
                // Only the built-in types can be simulated, and they report the built-in figures.
                Self::simulated(name, shapes::lookup(name)?)
            }
            Hardware::VirtualMachine {
                instance_type,
                disk_gib,
            } => {
                let name = other_type.unwrap_or(instance_type);
                let shape = shape.or_else(|| shapes::for_pool(pool, name))?;
                Self::virtual_machine(name, shape, disk_gib, &settings.with_default_reserve())
            }
            Hardware::LocalVm(vm) => {
                let (disk_gib, settings) =
                    (Some(vm.disk_mib() >> 10), settings.with_default_reserve());
                let mut node = Self::virtual_machine("", shape_of(pool)?, disk_gib, &settings);
                node.labels.remove(INSTANCE_TYPE);
                node
            }
            Hardware::Unknown => return None,
        };
        for (key, value) in &pool.spec.node_labels {
            (node.labels.entry(key.clone())).or_insert_with(|| value.clone());
        }
        node.label(keys::NODE_POOL, &pool.name_any());
        node.taints.extend(pool.spec.taints.iter().map(Taint::from));
        Some(node)
    }

    /// A node whose kubelet has `settings`.
    pub fn new(arch: &str, capacity: Resources, settings: &NodeSettings) -> Self {
        let mut node = Self {
            allocatable: settings.allocatable(&capacity),
            capacity,
            ..Self::default()
        };
        node.label("kubernetes.io/os", "linux");
        node.label("kubernetes.io/arch", arch);
        node
    }

    /// It follows no kubelet settings, so all of it is allocatable.
    pub fn simulated(instance_type: &str, shape: Shape) -> Self {
        let mut node = Self::typed(
            instance_type,
            shape,
            nominal(shape),
            &NodeSettings::default(),
        );
        node.capacity.set(PODS, kubelet::DEFAULT_MAX_PODS);
        node.allocatable = node.capacity.clone();
        node.label(keys::SIMULATED, "true");
        node
    }

    /// It boots with `settings`, from a disk of `disk_gib` if that is known.
    pub fn virtual_machine(
        instance_type: &str,
        shape: Shape,
        disk_gib: Option<u64>,
        settings: &NodeSettings,
    ) -> Self {
        let mut capacity = nominal(shape);
        let visible_mib = shape.memory_mib.saturating_mul(VISIBLE_MEMORY_PER_MILLE) / 1000;
        capacity.set(MEMORY, visible_mib.saturating_mul(1 << 20));
        if let Some(gib) = disk_gib {
            capacity.set(STORAGE, gib.saturating_mul(1 << 30));
        }
        capacity.add(&settings.huge_pages());
        Self::typed(instance_type, shape, capacity, settings)
    }

    /// A real local node reports all of the host, and shares its kernel: boot arguments have no effect.
    fn on_this_machine(settings: &NodeSettings) -> Option<Self> {
        static HOST: LazyLock<Option<Resources>> = LazyLock::new(host::this_machine);
        let mut settings = settings.clone();
        let eviction = settings.kubelet.entry("evictionHard").or_insert(json!({}));
        if let Some(thresholds) = eviction.as_object_mut() {
            (thresholds.entry("memory.available")).or_insert(json!("100Mi"));
        }
        Some(Self::new(own_arch(), HOST.clone()?, &settings))
    }

    fn typed(name: &str, shape: Shape, capacity: Resources, settings: &NodeSettings) -> Self {
        let mut node = Self::new(shape.arch, capacity, settings);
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
