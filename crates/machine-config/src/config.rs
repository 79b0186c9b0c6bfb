//! The one configuration that all of a pool's inputs merge into.

use hostel_api::node_spec::V1;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    error::{Error, Result},
    fields::canonical_json,
    mirrors::Registries,
    paths::is_the_hosts,
    proxy::Proxy,
    system::{System, is_default},
};

/// What a pool's nodes are configured with. Inputs that mean the same give equal values.
///
/// Its encoding is hashed into pool revisions and pinned by golden values. A new field must be
/// left out while it has its default, or upgrading hostel would roll every pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeConfig {
    pub(crate) version: V1,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) system: System,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) kubelet: Map<String, Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) runtime_log_level: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) registries: Registries,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) proxy: Proxy,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) pull_secret_name: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) trust_bundle_name: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) real_time_kernel: bool,
    /// The pool's `hostel.dev/refresh`. It means nothing but that the revision is another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refresh: Option<String>,
}

impl NodeConfig {
    /// The canonical encoding: compact JSON with sorted keys and no defaults.
    pub fn encode(&self) -> Vec<u8> {
        canonical_json(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|error| Error::at("stored configuration", error))
    }

    /// Whether the two have the same disks, file systems and groups, which only a first boot makes.
    pub fn has_first_boot_of(&self, other: &Self) -> bool {
        self.system.first_boot == other.system.first_boot
    }

    pub fn kernel_arguments(&self) -> &[String] {
        &self.system.kernel_arguments
    }

    /// What the model of a node needs of it.
    pub fn node_settings(self) -> hostel_api::node_model::NodeSettings {
        hostel_api::node_model::NodeSettings {
            kubelet: self.kubelet,
            kernel_arguments: self.system.kernel_arguments,
        }
    }

    pub fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    /// The Secret whose contents [`render`](crate::render) wants as the pull secret.
    pub fn pull_secret_name(&self) -> Option<&str> {
        self.pull_secret_name.as_deref()
    }

    /// The ConfigMap whose contents [`render`](crate::render) wants as the trust bundle.
    pub fn trust_bundle_name(&self) -> Option<&str> {
        self.trust_bundle_name.as_deref()
    }

    /// What has no effect on a local node, which has no systemd, no logins and its host's `/usr`.
    pub fn not_applied_locally(&self) -> Vec<String> {
        let units = self.system.units.keys();
        let units =
            units.map(|name| format!("unit {name} (written, but local nodes run no systemd)"));
        let users = self.system.users.keys();
        let users = users.map(|name| format!("user {name} (local nodes have no logins)"));
        let paths = self.system.entries.keys().filter(|path| is_the_hosts(path));
        let paths = paths.map(|path| format!("path {path} (on local nodes it is the host's)"));
        units.chain(users).chain(paths).collect()
    }

    /// This without what the first release reported as having no effect.
    pub fn without_disks_and_kernel(&self) -> Self {
        let mut config = self.clone();
        (config.system.first_boot, config.real_time_kernel) = Default::default();
        config
    }
}
