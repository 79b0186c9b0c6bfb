//! The part of Cluster API (`cluster.x-k8s.io/v1beta2`) that hostel uses.
//!
//! Each struct keeps the fields that hostel does not act on in `other`, so objects written for
//! Cluster API itself survive a round trip.

// Clippy takes the repeated keys of `#[kube(printcolumn(..))]` for repeated attributes.
#![allow(clippy::duplicated_attributes)]

mod cluster;
mod deployment;
mod health_check;
mod machine;
mod set;

pub use cluster::*;
pub use deployment::*;
pub use health_check::*;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use machine::*;
pub use set::*;

pub use crate::common::OtherFields;

/// Label on every object of one cluster; the value is `spec.clusterName`.
pub const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";
/// Label that names the MachineDeployment of a MachineSet or Machine.
pub const DEPLOYMENT_NAME_LABEL: &str = "cluster.x-k8s.io/deployment-name";
/// Label that names the MachineSet of a Machine.
pub const SET_NAME_LABEL: &str = "cluster.x-k8s.io/set-name";
/// Label that tells the MachineSets of one MachineDeployment apart.
pub const TEMPLATE_HASH_LABEL: &str = "machine-template-hash";
/// Annotation that names the template from which the Machine's infrastructure object is made.
pub const CLONED_FROM_ANNOTATION: &str = "cluster.x-k8s.io/cloned-from-name";
/// Annotation that stops the controllers from changing an object, whatever its value.
pub const PAUSED_ANNOTATION: &str = "cluster.x-k8s.io/paused";
/// Annotation on a Machine that goes first when its set shrinks.
pub const DELETE_MACHINE_ANNOTATION: &str = "cluster.x-k8s.io/delete-machine";
/// Annotation on a Machine that health checks leave alone.
pub const SKIP_REMEDIATION_ANNOTATION: &str = "cluster.x-k8s.io/skip-remediation";
/// Annotation on a Machine that is deleted without a drain.
pub const SKIP_DRAIN_ANNOTATION: &str = "machine.cluster.x-k8s.io/exclude-node-draining";

/// Condition types. MachineDeployments and MachineSets sum up those of their Machines.
pub mod condition {
    pub const AVAILABLE: &str = "Available";
    pub const BOOTSTRAP_CONFIG_READY: &str = "BootstrapConfigReady";
    pub const DELETING: &str = "Deleting";
    pub const INFRASTRUCTURE_READY: &str = "InfrastructureReady";
    /// Three reasons of [`INFRASTRUCTURE_READY`].
    pub const NO_CAPACITY: &str = "InsufficientCapacity";
    pub const NO_QUOTA: &str = "QuotaExceeded";
    pub const INVALID_HOST: &str = "InvalidConfiguration";
    /// A reason of [`NODE_HEALTHY`].
    pub const NODE_DELETED: &str = "NodeDeleted";
    pub const MACHINES_READY: &str = "MachinesReady";
    pub const MACHINES_UP_TO_DATE: &str = "MachinesUpToDate";
    pub const NODE_HEALTHY: &str = "NodeHealthy";
    pub const NODE_READY: &str = "NodeReady";
    pub const PAUSED: &str = "Paused";
    pub const READY: &str = "Ready";
    pub const REMEDIATION_ALLOWED: &str = "RemediationAllowed";
    pub const ROLLING_OUT: &str = "RollingOut";
    pub const SCALING_DOWN: &str = "ScalingDown";
    pub const SCALING_UP: &str = "ScalingUp";
    pub const UP_TO_DATE: &str = "UpToDate";
}

/// The definitions to install where Cluster API itself is absent.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        MachineDeployment::crd(),
        MachineSet::crd(),
        Machine::crd(),
        MachineHealthCheck::crd(),
    ]
}
