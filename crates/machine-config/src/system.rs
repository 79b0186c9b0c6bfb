//! What a node's operating system is given: files, units, users and kernel arguments.
//!
//! The serialised form of these types is hashed into pool revisions. A new field must be left out
//! while it has its default, or upgrading hostel would roll every pool.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

use crate::ignition::FirstBoot;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct System {
    /// By absolute, normalised path.
    #[serde(skip_serializing_if = "is_default")]
    pub entries: BTreeMap<String, Entry>,
    #[serde(skip_serializing_if = "is_default")]
    pub units: BTreeMap<String, Unit>,
    #[serde(skip_serializing_if = "is_default")]
    pub users: BTreeMap<String, User>,
    /// In order and with repeats: `hugepages` belongs to the `hugepagesz` before it.
    #[serde(skip_serializing_if = "is_default")]
    pub kernel_arguments: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub first_boot: FirstBoot,
}

/// Something in the file system.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub kind: EntryKind,
    /// Root, if absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<Account>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<Account>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum EntryKind {
    File { contents: Contents, mode: u32 },
    Directory { mode: u32 },
    Link { target: String },
}

impl Entry {
    pub fn file(contents: impl Into<Vec<u8>>, mode: u32) -> Self {
        let contents = Contents::from(contents.into());
        Self {
            kind: EntryKind::File { contents, mode },
            user: None,
            group: None,
        }
    }

    pub fn link(target: impl Into<String>) -> Self {
        Self {
            kind: EntryKind::Link {
                target: target.into(),
            },
            user: None,
            group: None,
        }
    }

    /// The bytes, if this is a file.
    pub fn contents(&self) -> Option<&[u8]> {
        match &self.kind {
            EntryKind::File { contents, .. } => Some(contents.as_ref()),
            _ => None,
        }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, EntryKind::Directory { .. })
    }
}

/// A user or group of the node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Account {
    Id(u32),
    Name(String),
}

/// Bytes that may be secret, so `Debug` shows only their number.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Contents(Arc<[u8]>);

impl Contents {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
    }
}

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for Contents {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl From<Contents> for String {
    fn from(contents: Contents) -> Self {
        STANDARD.encode(contents.0)
    }
}

impl TryFrom<String> for Contents {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        STANDARD.decode(text).map(Self::from)
    }
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Unit {
    #[serde(skip_serializing_if = "is_default")]
    pub contents: Option<Contents>,
    #[serde(skip_serializing_if = "is_default")]
    pub enabled: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub mask: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub dropins: BTreeMap<String, Contents>,
}

impl Unit {
    pub fn overlay(&mut self, later: Self) {
        self.contents = later.contents.or(self.contents.take());
        self.enabled = later.enabled.or(self.enabled);
        self.mask = later.mask.or(self.mask);
        self.dropins.extend(later.dropins);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct User {
    #[serde(skip_serializing_if = "is_default")]
    pub ssh_keys: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub groups: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub password_hash: Option<Contents>,
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub home: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub shell: Option<String>,
}

impl User {
    /// Adds the keys of an `authorized_keys` text.
    pub(crate) fn authorize(&mut self, text: &str) {
        let keys = text
            .lines()
            .map(str::trim)
            .filter(|l| !l.is_empty() && !l.starts_with('#'));
        self.ssh_keys.extend(keys.map(str::to_owned));
    }

    fn overlay(&mut self, later: Self) {
        self.ssh_keys.extend(later.ssh_keys);
        self.groups.extend(later.groups);
        self.password_hash = later.password_hash.or(self.password_hash.take());
        self.uid = later.uid.or(self.uid);
        self.home = later.home.or(self.home.take());
        self.shell = later.shell.or(self.shell.take());
    }
}

impl System {
    /// Lays `later` over this: entries are replaced whole, units and users field by field.
    pub fn overlay(&mut self, later: Self) {
        self.entries.extend(later.entries);
        for (name, unit) in later.units {
            self.units.entry(name).or_default().overlay(unit);
        }
        for (name, user) in later.users {
            self.users.entry(name).or_default().overlay(user);
        }
        self.kernel_arguments.extend(later.kernel_arguments);
        self.first_boot.overlay(later.first_boot);
    }
}
