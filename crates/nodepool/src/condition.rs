//! The condition types of a NodePool. Those of tuning are in [`hostel_api::tuning_status`].

pub const ALL_MACHINES_READY: &str = "AllMachinesReady";
pub const ALL_NODES_HEALTHY: &str = "AllNodesHealthy";
pub const AUTOREPAIR_ENABLED: &str = "AutorepairEnabled";
pub const AUTOSCALING_ENABLED: &str = "AutoscalingEnabled";
pub const AWS_RESOURCE_TAG_CONFLICT: &str = "AWSResourceTagConflict";
pub const AWS_SECURITY_GROUP_AVAILABLE: &str = "AWSSecurityGroupAvailable";
pub const CLUSTER_NETWORK_CIDR_CONFLICT: &str = "ClusterNetworkCIDRConflict";
pub const IGNITION_ENDPOINT_AVAILABLE: &str = "IgnitionEndpointAvailable";
pub const REACHED_IGNITION_ENDPOINT: &str = "ReachedIgnitionEndpoint";
pub const READY: &str = "Ready";
pub const RECONCILIATION_ACTIVE: &str = "ReconciliationActive";
pub const RECONCILIATION_SUCCEEDED: &str = "ReconciliationSucceeded";
pub const REFRESH_AVAILABLE: &str = "RefreshAvailable";
pub const ROLLOUT_BLOCKED: &str = "RolloutBlocked";
pub const SIZE_SPECIFIED: &str = "SizeSpecified";
pub const SUPPORTED_VERSION_SKEW: &str = "SupportedVersionSkew";
pub const UNSUPPORTED_FIELDS: &str = "UnsupportedFields";
pub const UPDATE_MANAGEMENT_ENABLED: &str = "UpdateManagementEnabled";
pub const UPDATING_CONFIG: &str = "UpdatingConfig";
pub const UPDATING_TEMPLATE: &str = "UpdatingPlatformMachineTemplate";
pub const UPDATING_VERSION: &str = "UpdatingVersion";
pub const VALID_ARCH_PLATFORM: &str = "ValidArchPlatform";
pub const VALID_GENERATED_PAYLOAD: &str = "ValidGeneratedPayload";
pub const VALID_MACHINE_CONFIG: &str = "ValidMachineConfig";
pub const VALID_PLATFORM_CONFIG: &str = "ValidPlatformConfig";
pub const VALID_PLATFORM_IMAGE: &str = "ValidPlatformImage";
pub const VALID_RELEASE_IMAGE: &str = "ValidReleaseImage";

pub const PROGRAMS_UNAVAILABLE: &str = "ProgramsUnavailable";
pub const VALIDATION_FAILED: &str = "ValidationFailed";

/// Conditions that exist only while they have something to say.
pub(crate) const OCCASIONAL: [&str; 7] = [
    AUTOREPAIR_ENABLED,
    CLUSTER_NETWORK_CIDR_CONFLICT,
    IGNITION_ENDPOINT_AVAILABLE,
    RECONCILIATION_SUCCEEDED,
    REFRESH_AVAILABLE,
    ROLLOUT_BLOCKED,
    SIZE_SPECIFIED,
];

/// Whether this status of this condition means that something is wrong.
pub(crate) fn is_failure(kind: &str, status: &str) -> bool {
    match kind {
        AUTOREPAIR_ENABLED | AUTOSCALING_ENABLED | RECONCILIATION_ACTIVE => false,
        UPDATING_CONFIG | UPDATING_TEMPLATE | UPDATING_VERSION => false,
        AWS_RESOURCE_TAG_CONFLICT | CLUSTER_NETWORK_CIDR_CONFLICT => status == "True",
        ROLLOUT_BLOCKED | UNSUPPORTED_FIELDS => status == "True",
        _ if kind.ends_with("/Progressing") => false,
        _ if kind.ends_with("/Degraded") => status == "True",
        _ => status == "False",
    }
}
