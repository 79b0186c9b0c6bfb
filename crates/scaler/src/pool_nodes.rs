//! What a NodePool's next node will offer, before there is one to look at.

use std::{fs, io::Read, sync::LazyLock};

use flate2::read::GzDecoder;
use hostel_api::{
    keys,
    node_pool::{NodePool, PlatformType},
    shapes::{self, Shape},
};
use hostel_reconcile::{Cache, Changes, Connection, Filter, ObjectKey, OfCluster, plane_of};
use k8s_openapi::api::core::v1::{Secret, Taint};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::packing::{CPU, MEMORY, NodeSettings, NodeShape, Resources};

/// What a simulated pool has if it names no type.
const DEFAULT_SIMULATED_TYPE: &str = "m5.xlarge";
/// The name of a real local node's shape, which is the host's.
pub(crate) const HOST_TYPE: &str = "local";
const MAX_CONFIG_BYTES: u64 = 64 << 20;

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

/// The type that the pool's own nodes have, if they have one.
pub fn instance_type(pool: &NodePool) -> Option<&str> {
    let platform = &pool.spec.platform;
    match platform.type_ {
        PlatformType::Aws => Some(&platform.aws.as_ref()?.instance_type),
        PlatformType::Local => {
            let local = platform.local.as_ref().filter(|local| local.simulated)?;
            Some((local.instance_type.as_deref()).unwrap_or(DEFAULT_SIMULATED_TYPE))
        }
        _ => None,
    }
}

pub(crate) fn predict(
    pool: &NodePool,
    other_type: Option<&str>,
    shape: Option<Shape>,
    settings: &NodeSettings,
) -> Option<NodeShape> {
    let platform = &pool.spec.platform;
    let mut node = match (platform.type_, instance_type(pool)) {
        (PlatformType::Local, None) => local(other_type.unwrap_or(HOST_TYPE), settings)?,
        (PlatformType::Local, Some(own)) => {
            let name = other_type.unwrap_or(own);
            // Only the built-in types can be simulated, and they report the built-in figures.
            NodeShape::simulated(name, shapes::lookup(name)?)
        }
        (_, own) => {
            let name = other_type.or(own)?;
            let volume = platform.aws.as_ref()?.root_volume.as_ref();
            let disk = volume.and_then(|volume| u64::try_from(volume.size).ok());
            let shape = shape.or_else(|| shapes::for_pool(pool, name))?;
            NodeShape::virtual_machine(name, shape, disk, settings)
        }
    };
    for (key, value) in &pool.spec.node_labels {
        (node.labels.entry(key.clone())).or_insert_with(|| value.clone());
    }
    (node.labels).insert(keys::NODE_POOL.to_owned(), pool.name_any());
    node.taints.extend(pool.spec.taints.iter().map(Taint::from));
    Some(node)
}

/// A real local node reports all of the host, and shares its kernel: boot arguments have no effect.
fn local(name: &str, settings: &NodeSettings) -> Option<NodeShape> {
    static HOST: LazyLock<Option<Resources>> = LazyLock::new(this_machine);
    let mut settings = settings.clone();
    let eviction = settings.kubelet.entry("evictionHard").or_insert(json!({}));
    if let Some(thresholds) = eviction.as_object_mut() {
        (thresholds.entry("memory.available")).or_insert(json!("100Mi"));
    }
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    Some(NodeShape::new(name, arch, HOST.clone()?, &settings))
}

/// From the files that the kubelet reads. Limits on this process do not matter to it.
fn this_machine() -> Option<Resources> {
    let processors = fs::read_to_string("/proc/cpuinfo").ok()?;
    let cpus = processors.lines().filter(|it| it.starts_with("processor"));
    let memory = fs::read_to_string("/proc/meminfo").ok()?;
    let total = memory.lines().find_map(|it| it.strip_prefix("MemTotal:"))?;
    let kib = |text: &str| Some(text.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10);
    let mut hardware = Resources::from_iter([
        (CPU, cpus.count() as u64 * 1000),
        (MEMORY, kib(total)?),
        // The nodes' disk is the home's, which is not known here. Assume that it is enough.
        ("ephemeral-storage", u64::MAX),
    ]);
    let sizes = fs::read_dir("/sys/kernel/mm/hugepages");
    for size in sizes.into_iter().flatten().flatten() {
        let name = size.file_name();
        let bytes = (name.to_str()).and_then(|name| kib(name.strip_prefix("hugepages-")?));
        let count = fs::read_to_string(size.path().join("nr_hugepages")).unwrap_or_default();
        if let (Some(bytes), Ok(count)) = (bytes, count.trim().parse::<u64>()) {
            hardware.set(&NodeSettings::huge_page_resource(bytes), bytes * count);
        }
    }
    Some(hardware)
}

pub(crate) fn stored_settings(secret: &Secret) -> Option<NodeSettings> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Config {
        kubelet: Map<String, Value>,
        system: System,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct System {
        kernel_arguments: Vec<String>,
    }

    let data = secret.data.as_ref()?;
    data.get("format-version").filter(|it| it.0 == b"1")?;
    let mut bytes = Vec::new();
    let gzip = GzDecoder::new(data.get("config")?.0.as_slice());
    gzip.take(MAX_CONFIG_BYTES).read_to_end(&mut bytes).ok()?;
    let config: Config = serde_json::from_slice(&bytes).ok()?;
    Some(NodeSettings {
        kubelet: config.kubelet,
        kernel_arguments: config.system.kernel_arguments,
    })
}
