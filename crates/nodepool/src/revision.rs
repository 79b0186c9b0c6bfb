//! What a pool's nodes run, and its identity.

use std::sync::Arc;

use hostel_api::{names, token_secret, version::KubeVersion};
use hostel_machine_config::NodeConfig;

/// Everything of the user's that ends up on a node. Nodes are disturbed only when this changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Revision {
    pub kubernetes_version: KubeVersion,
    pub config: NodeConfig,
}

#[derive(Debug, thiserror::Error)]
pub enum UnpackError {
    #[error("the stored configuration is not valid gzip data: {0}")]
    Gzip(#[from] std::io::Error),
    #[error("the stored configuration cannot be read: {0}")]
    Config(String),
}

impl Revision {
    /// Eight hex digits. A change to this encoding would replace every node of every pool.
    pub fn id(&self) -> String {
        let mut bytes = format!("hostel revision 1\n{}\n", self.kubernetes_version).into_bytes();
        bytes.extend(self.config.encode());
        names::digest(&bytes, 8)
    }

    /// The form that a token Secret stores.
    pub fn pack(&self) -> PackedRevision {
        let config = self.config.encode();
        PackedRevision {
            id: self.id(),
            config_id: names::digest(&config, 8),
            kubernetes_version: self.kubernetes_version,
            config: token_secret::pack(&config).into(),
        }
    }
}

/// A revision with its identities worked out and its configuration compressed.
#[derive(Clone, PartialEq, Eq)]
pub struct PackedRevision {
    pub id: String,
    /// Identifies the configuration alone, whatever the version.
    pub config_id: String,
    pub kubernetes_version: KubeVersion,
    pub config: Arc<[u8]>,
}

impl PackedRevision {
    pub fn unpack(&self) -> Result<Revision, UnpackError> {
        let bytes = token_secret::unpack(&self.config)?;
        let config =
            NodeConfig::decode(&bytes).map_err(|error| UnpackError::Config(error.to_string()))?;
        Ok(Revision {
            kubernetes_version: self.kubernetes_version,
            config,
        })
    }
}

impl std::fmt::Debug for PackedRevision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "revision {} of Kubernetes {}",
            self.id, self.kubernetes_version
        )
    }
}
