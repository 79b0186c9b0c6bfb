//! What a hosted cluster is.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    policies::{BackupStatus, UpgradeStatus},
    sleep::SleepStatus,
};
use crate::{
    common::{LocalRef, conditions},
    schema::rules,
};

/// What the cluster is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostedClusterStatus {
    /// The Secret whose key "kubeconfig" holds the administrator's credentials.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubeconfig: Option<LocalRef>,
    /// The same for kubeAPIServerDNSName.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom_kubeconfig: Option<LocalRef>,
    /// Where the API server listens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_endpoint: Option<ApiEndpoint>,
    /// The host and port from which machines fetch their configuration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignition_endpoint: Option<String>,
    /// The release that the control plane runs, and those that it ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<VersionStatus>,
    /// The architectures that the release is built for, such as Multi or AMD64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_arch: Option<String>,
    /// What was made on the platform.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<PlatformStatus>,
    /// The hosts that have no Machine, and are kept until they are destroyed by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unknown_hosts: Vec<String>,
    /// For each credential, the value of its rotation annotation that was last carried out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rotated: BTreeMap<String, String>,
    /// Whether it sleeps. Absent if it was never asked to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep: Option<SleepStatus>,
    /// The backups that a ClusterPolicy asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupStatus>,
    /// Its place in the waves of a ClusterPolicy, while it has an upgrade.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<UpgradeStatus>,
    /// What is in order, and what the cluster waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = conditions())]
    pub conditions: Vec<Condition>,
}

/// A host and a port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ApiEndpoint {
    /// A DNS name or an IP address.
    pub host: String,
    /// The TCP port.
    pub port: i32,
}

/// The releases of a control plane.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VersionStatus {
    /// The release that is running or being installed.
    pub desired: ResolvedRelease,
    /// Every release that was installed, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<UpdateHistory>,
    /// The generation of the spec that this describes.
    #[serde(default)]
    pub observed_generation: i64,
    /// Empty: hostel asks no update service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_items(100))]
    pub available_updates: Option<Vec<ResolvedRelease>>,
}

impl VersionStatus {
    /// The newest version that was installed completely, or else the one being installed.
    pub fn current(&self) -> &str {
        let completed = (self.history.iter()).find(|entry| entry.state == UpdateState::Completed);
        completed.map_or(&self.desired.version, |entry| &entry.version)
    }
}

/// A release and its version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ResolvedRelease {
    /// The release as the spec names it.
    pub image: String,
    /// Its Kubernetes version.
    pub version: String,
}

/// One installation of a release.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpdateHistory {
    /// Completed once every component ran the release.
    pub state: UpdateState,
    /// When the installation began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_time: Option<Time>,
    /// When it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,
    /// The Kubernetes version.
    #[serde(default)]
    pub version: String,
    /// The release as the spec named it.
    pub image: String,
    /// Whether the release's signature was checked.
    #[serde(default)]
    pub verified: bool,
}

/// How far an installation got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpdateState {
    #[default]
    Partial,
    Completed,
}

/// What was made on a platform.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PlatformStatus {
    /// What was made on AWS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aws: Option<AwsClusterStatus>,
}

/// What was made on AWS.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AwsClusterStatus {
    /// The security group that every machine is in.
    #[serde(
        rename = "defaultWorkerSecurityGroupID",
        skip_serializing_if = "Option::is_none"
    )]
    pub default_worker_security_group_id: Option<String>,
    /// The subnet that the cloud controller manager is given, where the spec names none by its ID.
    #[serde(
        rename = "cloudControllerSubnetID",
        skip_serializing_if = "Option::is_none"
    )]
    pub cloud_controller_subnet_id: Option<String>,
    /// The signing keys that the operator has published in the issuer's documents.
    #[serde(
        rename = "issuerKeyIDs",
        default,
        skip_serializing_if = "Vec::is_empty"
    )]
    pub issuer_key_ids: Vec<String>,
}
