//! The annotations that hostel's admission policies read when an object is deleted.

use kube::{Resource, ResourceExt};

/// Annotation on a HostedCluster or NodePool whose deletion is refused.
pub const PROTECTED: &str = "hostel.dev/protected";
/// Annotation `true` without which a control plane namespace, a pool's MachineDeployment or
/// MachineSet, and hostel's CRDs cannot be deleted.
pub const ALLOWED: &str = "hostel.dev/allow-deletion";

/// Any value but `false` protects, so that `True` or `yes` is no way to lose a cluster. A deletion
/// that has already been accepted cannot be taken back.
pub fn is_protected(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_none()
        && (object.annotations().get(PROTECTED)).is_some_and(|value| value != "false")
}

/// Whether the object is being deleted with `--cascade=orphan`.
pub fn leaves_orphans(object: &impl Resource) -> bool {
    object.finalizers().iter().any(|held| held == "orphan")
}
