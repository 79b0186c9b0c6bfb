//! What a cluster has stored in etcd: keeping it small, copying it out, and putting it back.
//!
//! A backup holds etcd's keys and values rather than its database file, so it needs no etcd tool,
//! and fits any version of etcd and any number of members. To restore one, the command
//! [asks](crate::Keys::begin_restore) the controller for an empty etcd without an API server, fills
//! it, and lets the rest start.

pub mod archive;
mod etcd;
mod metrics;
mod restore;
mod seed;
#[cfg(test)]
mod tests;
mod upkeep;

pub use self::{
    etcd::{Dump, Etcd, EtcdError, Loader, replace_member},
    restore::Restore,
    seed::{began_at, holds_data, is_seeded, seed},
    upkeep::Upkeep,
};
pub use crate::objects::{KEYS_SECRET, belongs_to, keys_secret, namespace, stored_keys};

/// Why a cluster is not available while its etcd is filled.
pub const LOADING: &str =
    "a backup is being restored; if `hostel restore` was interrupted, run it again";
/// The remedy for lost data.
pub const RESTORE_DATA: &str = "bring the cluster back with `hostel restore -f BACKUP --replace`";

/// Why a new cluster does not start where an earlier one of its name has left data.
pub fn unknown_data(cluster: &hostel_reconcile::ObjectKey) -> String {
    let (namespace, name) = (&cluster.namespace, &cluster.name);
    format!(
        "an earlier cluster {cluster} has left its data, which is kept; take it over with \
         `hostel restore -f BACKUP`, or discard it with `hostel destroy cluster -n {namespace} --name {name}`"
    )
}
