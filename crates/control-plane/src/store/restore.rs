//! The state of a restore. It is kept with the cluster's keys, because it belongs to the data and
//! not to a manifest, and because the command and the controller both change those atomically.

use jiff::Timestamp;

use crate::{Keys, keys::CLUSTER_CA};

const FIRST_REVISION: &str = "restore-first-revision";
const API_ADDRESS: &str = "restore-api-address";
const LOADING: &str = "restore-loading";
const UNFINISHED: &str = "restore-unfinished";
/// More writes than a cluster takes between a backup and its restore.
const LEAST_JUMP: i64 = 1_000_000_000;

/// What the controller needs to know about a cluster that is, or once was, restored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restore {
    /// Where etcd's revisions begin. Every member without data must be [seeded](super::seed) with it.
    pub first_revision: i64,
    /// etcd is being filled, so nothing else may run.
    pub loading: bool,
    /// The `host:port` at which nodes expect the API server.
    pub api_address: Option<String>,
}

impl Keys {
    pub fn restore(&self) -> Option<Restore> {
        Some(Restore {
            first_revision: self.entries.get(FIRST_REVISION)?.parse().ok()?,
            loading: self.entries.contains_key(LOADING),
            api_address: self.entries.get(API_ADDRESS).cloned(),
        })
    }

    /// The checksum of the backup whose restore has not run to its end.
    pub fn unfinished_restore(&self) -> Option<&str> {
        self.entries.get(UNFINISHED).map(String::as_str)
    }

    pub fn are_of_same_cluster(&self, other: &Self) -> bool {
        self.credential(CLUSTER_CA) == other.credential(CLUSTER_CA)
    }

    /// Adds what only `backed_up` has, and asks the controller for an empty etcd. Returns the
    /// revision at which that will begin.
    pub fn begin_restore(
        &mut self,
        backed_up: &Self,
        backup: &super::archive::Backup,
        now: Timestamp,
    ) -> i64 {
        for (name, text) in &backed_up.entries {
            (self.entries.entry(name.clone())).or_insert_with(|| text.clone());
        }
        let earlier = self.restore().map_or(0, |restore| restore.first_revision);
        // The clock keeps this ahead of an earlier restore that nothing remembers.
        let first = (backup.manifest.revision.max(earlier))
            .saturating_add(LEAST_JUMP)
            .max(now.as_microsecond());
        let entries = [
            (FIRST_REVISION, Some(first.to_string())),
            (API_ADDRESS, backup.manifest.api_address.clone()),
            (LOADING, Some("true".to_owned())),
            (UNFINISHED, Some(backup.checksum.clone())),
        ];
        for (name, text) in entries {
            self.entries
                .extend(text.map(|text| (name.to_owned(), text)));
        }
        first
    }

    /// Lets the API server start.
    pub fn finish_loading(&mut self) {
        self.entries.remove(LOADING);
    }

    pub fn finish_restore(&mut self) {
        self.entries.remove(UNFINISHED);
    }
}
