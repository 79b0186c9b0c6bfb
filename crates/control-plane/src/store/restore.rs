//! The state of a restore. It is kept with the cluster's keys, because it belongs to the data and
//! not to a manifest, and because the command and the controller both change those atomically.

use jiff::Timestamp;

use super::archive::Backup;
use crate::{Keys, StoredData};

const FIRST_REVISION: &str = "restore-first-revision";
const API_ADDRESS: &str = "restore-api-address";
const LOADING: &str = "restore-loading";
const UNFINISHED: &str = "restore-unfinished";
/// More writes than a cluster takes between a backup and its restore.
const LEAST_JUMP: i64 = 1_000_000_000;

/// All is empty for a cluster that was never restored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restore {
    /// Where etcd's revisions begin. Every member without data must be [seeded](super::seed) with it.
    pub first_revision: Option<i64>,
    /// etcd is being filled, so nothing else may run.
    pub loading: bool,
    /// The checksum of the backup whose restore has not run to its end.
    pub unfinished: Option<String>,
    /// The `host:port` at which nodes expect the API server.
    pub api_address: Option<String>,
}

impl Keys {
    pub fn restore(&self) -> Restore {
        let entry = |name| self.entries.get(name).cloned();
        Restore {
            first_revision: entry(FIRST_REVISION).and_then(|text| text.parse().ok()),
            loading: entry(LOADING).is_some(),
            unfinished: entry(UNFINISHED),
            api_address: entry(API_ADDRESS),
        }
    }

    fn note(&mut self, name: &str, value: Option<impl ToString>) {
        (self.entries).extend(value.map(|value| (name.to_owned(), value.to_string())));
    }

    /// Puts back the keys that are missing. etcd keeps `data`, unless [`Self::begin_loading`] follows.
    pub fn begin_restore(&mut self, backed_up: &Self, backup: &Backup, data: Option<&StoredData>) {
        self.put_back(backed_up);
        // The backup does not know of a restore that came after it.
        let first = data.and_then(|data| data.first_revision);
        self.note(FIRST_REVISION, self.restore().first_revision.max(first));
        self.note(API_ADDRESS, backup.manifest.api_address.as_ref());
        self.note(UNFINISHED, Some(&backup.checksum));
    }

    /// Asks the controller for an empty etcd. Returns the revision at which that will begin.
    pub fn begin_loading(&mut self, backup: &Backup, now: Timestamp) -> i64 {
        let earlier = self.restore().first_revision.unwrap_or(0);
        // The clock keeps this ahead of an earlier restore that nothing remembers.
        let first = (backup.manifest.revision.max(earlier))
            .saturating_add(LEAST_JUMP)
            .max(now.as_microsecond());
        self.note(FIRST_REVISION, Some(first));
        self.note(LOADING, Some(true));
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
