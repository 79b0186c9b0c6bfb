//! The marks of a cluster whose data is lost or is being restored.

use kube::ResourceExt;

use super::HostedCluster;
use crate::conditions;

/// Annotation with the checksum of the backup that `hostel restore` has not finished with.
pub const RESTORING: &str = "hostel.dev/restoring";
/// Annotation with the name of a host that has no Machine and is to be destroyed.
pub const DESTROY_HOST: &str = "hostel.dev/destroy-host";
/// Condition that names the hosts which have no Machine and are kept.
pub const UNKNOWN_HOSTS: &str = "UnknownHosts";
/// The reason of `EtcdAvailable=False` that only a restore can end.
pub const DATA_LOST: &str = "DataLost";
/// What the cluster and its pools say while [`RESTORING`] is set.
pub const WHILE_RESTORING: &str = "a restore is unfinished, so scaling, rollouts and repair wait; \
    if `hostel restore` was interrupted, run it again";

/// Annotation on a cluster that another management cluster has taken over, with that one's ID.
pub const MOVED_TO: &str = "hostel.dev/moved-to";
/// What the cluster and its pools say while [`MOVED_TO`] is set.
pub const AFTER_MOVING: &str = "another management cluster has taken this cluster over, so it is stopped here; \
    its data and hosts are left alone";

impl HostedCluster {
    pub fn has_moved(&self) -> bool {
        self.annotations().contains_key(MOVED_TO)
    }

    pub fn is_restoring(&self) -> bool {
        self.annotations().contains_key(RESTORING)
    }

    /// The message with the remedy, if etcd has lost the cluster's data.
    pub fn data_loss(&self) -> Option<&str> {
        let etcd = conditions::find(&self.status.as_ref()?.conditions, "EtcdAvailable")?;
        (etcd.reason == DATA_LOST).then_some(&etcd.message)
    }

    /// Whether an object that is missing from the hosted cluster may be missing by accident, so
    /// that nothing may be scaled, updated or repaired because of it.
    pub fn is_recovering(&self) -> bool {
        self.is_restoring() || self.has_moved() || self.data_loss().is_some()
    }
}
