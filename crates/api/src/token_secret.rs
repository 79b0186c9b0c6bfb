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
