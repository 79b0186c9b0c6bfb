//! A cluster's platform and its options.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::other::OtherAws;
use crate::{
    common::{AwsResourceRef, OtherFields, OtherPlatforms, PlatformType, aws_tag_text},
    schema::{Rules, rules},
};

/// A platform and its options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterPlatform {
    /// Local runs nodes on the management machine, None waits for machines that you join, AWS uses EC2.
    #[serde(rename = "type")]
    #[schemars(transform = rules().immutable())]
    pub type_: PlatformType,
    /// Options of platform AWS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aws: Option<AwsCluster>,
    #[serde(flatten)]
    #[schemars(with = "OtherPlatforms")]
    pub other: OtherFields,
}

/// A cluster on AWS.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AwsCluster {
    /// The region of the machines.
    #[schemars(transform = rules().max_length(255))]
    pub region: String,
    /// The IAM roles of the cluster's components.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roles_ref: Option<AwsRoles>,
    /// The network of the machines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_provider_config: Option<AwsCloudProviderConfig>,
    /// Where the API server can be reached from. Anything but Public blocks the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().default_to("Public").one_of(&["Public", "PublicAndPrivate", "Private"]))]
    pub endpoint_access: Option<String>,
    /// Tags of everything that is made for the cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(25))]
    pub resource_tags: Vec<AwsClusterTag>,
    /// Replacements for the endpoints of AWS services.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(50))]
    pub service_endpoints: Vec<AwsServiceEndpoint>,
    #[serde(flatten)]
    #[schemars(with = "OtherAws")]
    pub other: OtherFields,
}

/// IAM roles.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AwsRoles {
    /// The role that launches and terminates instances.
    #[serde(
        rename = "nodePoolManagementARN",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(transform = arn())]
    pub node_pool_management: Option<String>,
    /// The role that manages the cluster's security group and endpoints.
    #[serde(
        rename = "controlPlaneOperatorARN",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(transform = arn())]
    pub control_plane_operator: Option<String>,
    /// The role of the cloud controller manager.
    #[serde(
        rename = "kubeCloudControllerARN",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(transform = arn())]
    pub kube_cloud_controller: Option<String>,
    /// The role of the storage driver.
    #[serde(rename = "storageARN", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = arn())]
    pub storage: Option<String>,
    /// Not acted on.
    #[serde(rename = "ingressARN", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = arn())]
    pub ingress: Option<String>,
    /// Not acted on.
    #[serde(rename = "imageRegistryARN", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = arn())]
    pub image_registry: Option<String>,
    /// Not acted on.
    #[serde(rename = "networkARN", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = arn())]
    pub network: Option<String>,
}

fn arn() -> Rules {
    rules().max_length(2048)
}

/// The network of a cluster's machines.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AwsCloudProviderConfig {
    /// The VPC's ID.
    #[schemars(transform = rules().max_length(255))]
    pub vpc: String,
    /// The subnet for resources of the control plane.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet: Option<AwsResourceRef>,
    /// The availability zone of that subnet.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(255))]
    pub zone: Option<String>,
}

/// An AWS tag of a whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AwsClusterTag {
    /// The tag's key.
    #[schemars(transform = aws_tag_text(128))]
    pub key: String,
    /// The tag's value.
    #[schemars(transform = aws_tag_text(256))]
    pub value: String,
    /// Allow lets a pool's tag of the same key win.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Allow", "Deny"]))]
    pub override_policy: Option<String>,
}

/// The endpoint of one AWS service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AwsServiceEndpoint {
    /// The service, such as ec2.
    #[schemars(transform = rules().max_length(255))]
    pub name: String,
    /// Its https URL.
    #[schemars(transform = rules().max_length(2048).pattern("^https://"))]
    pub url: String,
}
