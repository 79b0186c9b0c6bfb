//! What a machine is told: by its payload, and by whatever started it.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use k8s_openapi::api::core::v1::Taint;
use serde::{Deserialize, Deserializer, Serialize};

use crate::version::KubeVersion;

pub const NODE_SPEC_PATH: &str = "/etc/hostel/node.json";
pub const REGISTRATION_PATH: &str = "/etc/hostel/registration.json";
pub const IDENTITY_PATH: &str = "/etc/hostel/machine.json";
/// Where a node looks for the operating system's programs.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The position of a cluster's DNS Service in its service network.
pub const DNS_OFFSET: u32 = 10;

/// The `version` of a stored format, which refuses to be read from a later release's file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct V1;

impl Serialize for V1 {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(1)
    }
}

impl<'de> Deserialize<'de> for V1 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            1 => Ok(Self),
            other => Err(serde::de::Error::custom(format!(
                "format version {other} is from a later release of hostel; upgrade hostel to read it"
            ))),
        }
    }
}

/// What all nodes of one revision of a pool share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeSpec {
    pub version: V1,
    /// `namespace/name`.
    pub pool: String,
    pub revision: String,
    pub kubernetes_version: KubeVersion,
    /// The API server's URL.
    pub api_server: String,
    /// PEM.
    pub cluster_ca: String,
    pub cluster_dns: IpAddr,
    pub cluster_domain: String,
    pub pod_cidr: String,
    pub service_cidr: String,
    /// False where the user installs a network plug-in (`networkType: Other`).
    pub manage_pod_network: bool,
    #[serde(default)]
    pub kernel_arguments: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub real_time_kernel: bool,
    /// A digest of the disks, file systems and groups that only a first boot makes, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_boot: Option<String>,
    /// KubeletConfiguration fields to merge over the agent's defaults.
    #[serde(default)]
    pub kubelet: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    pub container_runtime: RuntimeOptions,
    /// Proxy variables for the container runtime and the kubelet.
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
}

/// The settings of a ContainerRuntimeConfig that belong to the runtime, not to the kubelet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RuntimeOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_level: Option<String>,
}

/// What a node needs once, to join. It is outside the revision, so editing it rolls nothing.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registration {
    pub version: V1,
    pub bootstrap_token: String,
    /// Only those that a kubelet may set on itself.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub taints: Vec<Taint>,
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("labels", &self.labels)
            .field("taints", &self.taints)
            .finish_non_exhaustive()
    }
}

/// What the platform tells one machine about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineIdentity {
    pub version: V1,
    pub node_name: String,
    pub address: IpAddr,
    pub provider_id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
    /// The kernel is another machine's, so settings that are not namespaced must be left alone.
    #[serde(default)]
    pub shares_kernel: bool,
    /// Where the machine is, such as its zone, for the kubelet to register with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}
