//! What one control plane is to be, checked and free of references.

use std::net::Ipv4Addr;

use hostel_api::version::KubeVersion;
use ipnet::Ipv4Net;

/// No `Debug`: it can hold the user's keys.
#[derive(Clone)]
pub struct Settings {
    pub version: KubeVersion,
    pub service_network: Ipv4Net,
    pub issuer_url: String,
    /// `None` for a management plane, which has no nodes and runs no pods.
    pub pods: Option<PodNetwork>,
    /// The user's key for service account tokens, as PEM.
    pub signing_key: Option<String>,
    /// The user's AES keys for Secrets. The first one encrypts.
    pub encryption_keys: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodNetwork {
    pub network: Ipv4Net,
    /// The prefix length of each node's share.
    pub host_prefix: u8,
}

impl Settings {
    /// A plane that only stores objects and collects their garbage.
    pub fn management(version: KubeVersion) -> Self {
        Self {
            version,
            // Never routed: the API server insists on having a range.
            service_network: Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 24),
            issuer_url: hostel_api::hosted_cluster::DEFAULT_ISSUER_URL.to_owned(),
            pods: None,
            signing_key: None,
            encryption_keys: Vec::new(),
        }
    }

    pub(crate) fn service_address(&self, index: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(
            self.service_network
                .network()
                .to_bits()
                .saturating_add(index),
        )
    }
}
