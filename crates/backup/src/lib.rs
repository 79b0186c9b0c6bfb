//! Backup and restore of a hosted cluster: its etcd, its keys, and its objects in the management cluster.

mod catalog;
mod contents;
mod controller;
mod encryption;
mod file;
#[doc(hidden)]
pub mod fuzzing;
mod plane;
mod restore;
mod save;
mod schedule;
mod store;

use std::fmt;

use hostel_control_plane::store::archive::{Backup, Manifest};
use hostel_reconcile::one_line;
use serde::Serialize;

pub use self::{
    catalog::TIME_FORMAT,
    controller::run,
    encryption::{Identities, recipient},
    restore::{Options, Restored, Stored, Verified},
    save::{Request, Target},
    schedule::check,
    store::Store,
};

/// What `backup` and `restore` say about a file.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    file: String,
    #[serde(flatten)]
    manifest: Manifest,
    etcd_keys: u64,
    management_objects: usize,
    checksum: String,
}

impl Summary {
    pub(crate) fn new(file: String, backup: &Backup) -> Self {
        Self {
            file,
            manifest: backup.manifest.clone(),
            etcd_keys: backup.records,
            management_objects: backup.objects.len(),
            checksum: backup.checksum.clone(),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Manifest {
            namespace,
            name,
            created,
            kubernetes_version,
            ..
        } = &self.manifest;
        f.write_str(&one_line(&format!(
            "{} holds cluster {namespace}/{name} as of {created}: Kubernetes {kubernetes_version}, \
             {} etcd keys, {} management objects.",
            self.file, self.etcd_keys, self.management_objects
        )))
    }
}
