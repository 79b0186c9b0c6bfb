//! hostel's annotations that replace a cluster's credentials and switch its add-ons.

use std::fmt;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::HostedCluster;

/// Annotation with how long tokens of the last signing key are still accepted.
pub const SIGNING_KEY_OVERLAP: &str = "hostel.dev/signing-key-overlap";
/// Condition that says what a rotation waits for. It is absent while there is none.
pub const ROTATING: &str = "Rotating";
/// Its reason while only [`SIGNING_KEY_OVERLAP`] is left to pass.
pub const OVERLAP: &str = "Overlap";

/// A credential that can be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rotated {
    Kubeconfigs,
    Authorities,
    SigningKey,
    EncryptionKey,
}

impl Rotated {
    pub const ALL: [Self; 4] = [
        Self::Kubeconfigs,
        Self::Authorities,
        Self::SigningKey,
        Self::EncryptionKey,
    ];

    /// A new value of it asks for a rotation.
    pub fn annotation(self) -> String {
        format!("hostel.dev/rotate-{self}")
    }
}

impl fmt::Display for Rotated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kubeconfigs => "kubeconfigs",
            Self::Authorities => "authorities",
            Self::SigningKey => "signing-key",
            Self::EncryptionKey => "encryption-key",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddOn {
    Dns,
    MetricsServer,
    Storage,
    LoadBalancer,
}

const ADD_ON_PREFIX: &str = "add-on.hostel.dev/";

impl AddOn {
    const ALL: [Self; 4] = [
        Self::Dns,
        Self::MetricsServer,
        Self::Storage,
        Self::LoadBalancer,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Dns => "dns",
            Self::MetricsServer => "metrics-server",
            Self::Storage => "storage",
            Self::LoadBalancer => "load-balancer",
        }
    }
}

impl HostedCluster {
    /// The field that holds a key of the user's, which hostel cannot replace for them.
    pub fn own_key_field(&self, credential: Rotated) -> Option<&'static str> {
        let spec = &self.spec;
        match credential {
            Rotated::SigningKey => {
                crate::common::referenced_name(&spec.service_account_signing_key)
                    .map(|_| "spec.serviceAccountSigningKey")
            }
            Rotated::EncryptionKey => (spec.secret_encryption.as_ref()?.aescbc.as_ref())
                .map(|_| "spec.secretEncryption.aescbc.activeKey"),
            Rotated::Kubeconfigs | Rotated::Authorities => None,
        }
    }

    /// `None` leaves it to the default.
    pub fn wants(&self, add_on: AddOn) -> Option<bool> {
        let annotation = format!("{ADD_ON_PREFIX}{}", add_on.name());
        self.annotations().get(&annotation)?.parse().ok()
    }

    /// Whether hostel itself gives the cluster [`AddOn::Storage`] or [`AddOn::LoadBalancer`].
    pub fn has_local(&self, add_on: AddOn) -> bool {
        self.spec.platform.type_.describe().needs_local_runtime && self.wants(add_on) != Some(false)
    }

    pub fn check_add_ons(&self) -> Result<(), String> {
        let names = AddOn::ALL.map(AddOn::name);
        for (key, value) in self.annotations() {
            match key.strip_prefix(ADD_ON_PREFIX) {
                Some(name) if !names.contains(&name) => {
                    return Err(format!(
                        "annotation {key}: the add-ons are {}",
                        names.join(", ")
                    ));
                }
                Some(_) if value.parse::<bool>().is_err() => {
                    return Err(format!(
                        "annotation {key}: write \"true\" or \"false\", not {value:?}"
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
