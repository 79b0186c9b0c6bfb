//! `performance.openshift.io/v2`. For a hosted cluster it lives in a ConfigMap, so it has no CRD.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::manifest::{self, Document};

pub const API_VERSION: &str = "performance.openshift.io/v2";
/// They lack some of the later fields, and have no others.
const OLDER_VERSIONS: [&str; 2] = [
    "performance.openshift.io/v1",
    "performance.openshift.io/v1alpha1",
];
pub const KIND: &str = "PerformanceProfile";

/// Splits a node's CPUs and memory between the system and latency-sensitive pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PerformanceProfile {
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectMeta,
    pub spec: PerformanceProfileSpec,
    /// Present in objects that were exported from a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<serde_json::Value>,
}

impl PerformanceProfile {
    pub fn is_version(api_version: &str) -> bool {
        api_version == API_VERSION || OLDER_VERSIONS.contains(&api_version)
    }

    /// Converts the older versions, which always kept interrupts off the isolated CPUs.
    pub fn read(document: &Document) -> Result<Self, manifest::Error> {
        let mut profile: Self = document.decode()?;
        if profile.api_version != API_VERSION {
            profile
                .spec
                .globally_disable_irq_load_balancing
                .get_or_insert(true);
        }
        Ok(profile)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PerformanceProfileSpec {
    pub cpu: Cpus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hugepages: Option<HugePages>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numa: Option<Numa>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub additional_kernel_args: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub real_time_kernel: Option<RealTimeKernel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel_page_size: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload_hints: Option<WorkloadHints>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub globally_disable_irq_load_balancing: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware_tuning: Option<HardwareTuning>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub net: Option<Net>,
    /// In a hosted cluster the pool decides which nodes are meant, not this or the next two.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub machine_config_label: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub machine_config_pool_selector: BTreeMap<String, String>,
}

/// CPU lists such as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Cpus {
    pub reserved: String,
    pub isolated: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offlined: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ovs_dpdk: Option<String>,
    /// False takes the isolated CPUs out of the scheduler's load balancing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub balance_isolated: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HugePages {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_hugepages_size: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pages: Vec<HugePage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HugePage {
    pub size: String,
    #[serde(default)]
    pub count: u32,
    /// The NUMA node to take the pages from. Left out, the kernel spreads them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Numa {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topology_policy: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RealTimeKernel {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WorkloadHints {
    /// The default is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub real_time: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high_power_consumption: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_pod_power_management: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mixed_cpus: Option<bool>,
}

/// Highest CPU frequencies, in kHz.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HardwareTuning {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub isolated_cpu_freq: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved_cpu_freq: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Net {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_level_networking: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<NetDevice>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetDevice {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface_name: Option<String>,
    #[serde(default, rename = "vendorID", skip_serializing_if = "Option::is_none")]
    pub vendor_id: Option<String>,
    #[serde(default, rename = "deviceID", skip_serializing_if = "Option::is_none")]
    pub device_id: Option<String>,
}
