use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ObjectRef;
use crate::hosted_cluster::ApiEndpoint;

/// The fields that hostel sets. Only Cluster API itself defines this kind.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Cluster")]
#[kube(namespaced, schema = "disabled")]
pub struct ClusterSpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_ref: Option<ObjectRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub infrastructure_ref: Option<ObjectRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_endpoint: Option<ApiEndpoint>,
}

/// A HostedCluster's control plane and infrastructure, as Cluster API sees them. hostel writes it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(group = "controlplane.hostel.dev", version = "v1alpha1")]
#[kube(kind = "HostelControlPlane", namespaced)]
#[kube(status = "HostelControlPlaneStatus", category = "cluster-api")]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".status.version"))]
pub struct HostelControlPlaneSpec {
    pub control_plane_endpoint: ApiEndpoint,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostelControlPlaneStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initialization: Option<ControlPlaneInitialization>,
    /// Always true: the control plane has no Machines. Without it Cluster API would drain no node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_managed_control_plane: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlaneInitialization {
    /// Whether the API server has ever been available.
    pub control_plane_initialized: bool,
    /// Always true: the object is made once the control plane has its endpoint.
    pub provisioned: bool,
}
