//! The stored form of a revision's token Secret, which the node pool controller writes and the scaler reads.

use std::io::{self, Read, Write};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::api::core::v1::Secret;

pub const FORMAT: &str = "1";
/// The most that a revision's configuration may take when unpacked.
const MAX_UNPACKED: u64 = 64 << 20;

/// Keys of the token Secret.
pub mod key {
    pub const FORMAT: &str = "format-version";
    pub const BEARER: &str = "token";
    pub const BOOTSTRAP: &str = "bootstrap-token";
    pub const OLD_BEARER: &str = "old_token";
    pub const OLD_BOOTSTRAP: &str = "old-bootstrap-token";
    pub const REVISION: &str = "revision";
    pub const CONFIG: &str = "config";
    pub const CONFIG_ID: &str = "config-hash";
    pub const VERSION: &str = "release-version";
}

/// What is stored under [`key::CONFIG`] for an encoded node configuration.
pub fn pack(config: &[u8]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    // Writing to memory cannot fail.
    (gzip.write_all(config).and_then(|()| gzip.finish())).unwrap_or_default()
}

pub fn unpack(packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut config = Vec::new();
    GzDecoder::new(packed)
        .take(MAX_UNPACKED)
        .read_to_end(&mut config)?;
    Ok(config)
}

/// The encoded node configuration. `None` if the Secret is damaged or of another format.
pub fn config_of(secret: &Secret) -> Option<Vec<u8>> {
    let data = secret.data.as_ref()?;
    data.get(key::FORMAT)
        .filter(|it| it.0 == FORMAT.as_bytes())?;
    unpack(&data.get(key::CONFIG)?.0).ok()
}

/// A bearer token that opens a payload only for one Machine, and only until that has joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MachineBearer<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

impl<'a> MachineBearer<'a> {
    /// The pool's token cannot be worked out from it. The digest is cut short, so it cannot be extended.
    pub fn derive(self, pool_bearer: &str) -> String {
        let machine = format!("{}/{}/{}", self.namespace, self.name, self.uid);
        format!(
            "{machine}/{}",
            crate::names::digest(format!("{pool_bearer}/{machine}").as_bytes(), 32)
        )
    }

    /// The Machine that `bearer` claims to be for. Only [`Self::derive`] shows that it is.
    pub fn claimed_by(bearer: &'a [u8]) -> Option<Self> {
        let mut parts = str::from_utf8(bearer).ok()?.split('/');
        Some(Self {
            namespace: parts.next()?,
            name: parts.next()?,
            uid: parts.next()?,
        })
    }
}
