//! The backup file: a gzipped tar that `tar` and `sha256sum` can check as well.
//!
//! Its members are, in this order: `manifest.json`, `objects.json`, any number of `etcd/NNNNNN`
//! with [`Record`]s in the order of their keys, and `SHA256SUMS` over all those.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::io;

use hostel_api::manifest::count_json_values;
use jiff::Timestamp;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub use self::{read::read, write::Writer};

const FORMAT: u64 = 1;
const MANIFEST: &str = "manifest.json";
const OBJECTS: &str = "objects.json";
const SUMS: &str = "SHA256SUMS";

/// Of all members together. It is the largest database that etcd supports.
pub const MAX_SIZE: u64 = 8 << 30;
const MAX_MANIFEST: u64 = 64 << 10;
const MAX_OBJECTS: u64 = 128 << 20;
/// Keys and values in the objects. Two bytes of JSON take at least 32 of memory.
const MAX_VALUES: usize = 4_000_000;
const MAX_PAGE: u64 = 16 << 20;
/// A page is closed once it has this much, so [`MAX_SIZE`] takes half of [`MAX_PAGES`].
const FULL_PAGE: usize = 4 << 20;
const MAX_PAGES: usize = 4096;
/// In a page. No record takes under five bytes.
const MAX_RECORDS: usize = FULL_PAGE / 5 + 1;
/// Far beyond any clock, and far from overflowing.
const MAX_REVISION: i64 = 1 << 60;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not a backup made by `hostel backup`")]
    NotABackup,
    #[error("it has format {0}, and this release reads up to {FORMAT}; upgrade hostel")]
    Newer(u64),
    #[error("it is damaged or incomplete: {0}")]
    Damaged(String),
    #[error("{what} is larger than the {} KiB that a backup allows", limit >> 10)]
    TooLarge { what: String, limit: u64 },
    #[error("{OBJECTS} has more than the {MAX_VALUES} keys and values that a backup allows")]
    TooManyValues,
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    /// Of the HostedCluster.
    pub namespace: String,
    pub name: String,
    pub created: Timestamp,
    /// Of the API server that wrote the records.
    pub kubernetes_version: String,
    /// The etcd revision at which all records were read.
    pub revision: i64,
    /// `host:port`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_address: Option<String>,
}

/// The version is read first, since it says how to read the rest.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u64,
    #[serde(flatten)]
    rest: T,
}

/// One key of etcd.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Record {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: bytes::Bytes,
    /// 0 for a key that does not expire.
    #[prost(uint32, tag = "3")]
    pub seconds_left: u32,
}

#[derive(Message)]
struct Page {
    #[prost(message, repeated, tag = "1")]
    records: Vec<Record>,
}

/// A backup that has been checked from end to end. No `Debug`: the objects hold keys.
pub struct Backup {
    pub manifest: Manifest,
    /// Objects of the management cluster.
    pub objects: Vec<Value>,
    pub records: u64,
    /// The SHA-256 of `SHA256SUMS`, which identifies the backup.
    pub checksum: String,
}

fn check_values(objects: &[u8]) -> Result<(), Error> {
    match count_json_values(objects) {
        ..=MAX_VALUES => Ok(()),
        _ => Err(Error::TooManyValues),
    }
}

fn page_name(index: usize) -> String {
    format!("etcd/{index:06}")
}

/// The checksums and the size of the members so far.
#[derive(Default)]
struct Tally {
    sums: String,
    size: u64,
}

impl Tally {
    /// Comes before the member is read or written.
    fn admit(&mut self, name: &str, size: u64) -> Result<(), Error> {
        let limit = match name {
            MANIFEST => MAX_MANIFEST,
            OBJECTS => MAX_OBJECTS,
            _ => MAX_PAGE,
        };
        self.size = self.size.saturating_add(size);
        for (what, size, limit) in [(name, size, limit), ("the data", self.size, MAX_SIZE)] {
            if size > limit {
                let what = what.to_owned();
                return Err(Error::TooLarge { what, limit });
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, contents: &[u8]) {
        self.sums += &format!("{}  {name}\n", sha256(contents));
    }
}

fn sha256(contents: &[u8]) -> String {
    hex::encode(Sha256::digest(contents))
}
