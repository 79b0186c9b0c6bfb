//! The part of Cluster API's AWS provider (`infrastructure.cluster.x-k8s.io/v1beta2`) that hostel uses.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::capi::OtherFields;
use crate::infra::HostStatus;

/// Annotation on a pool that names no `ami`, with the image that was looked up for it.
pub const DEFAULT_AMI: &str = "hostel.dev/default-ami";
/// Annotation on a NodePool: a later default image, which its next refresh takes.
pub const NEWEST_AMI: &str = "hostel.dev/newest-ami";

/// Condition on a Node whose Spot instance has been given notice.
pub const TERMINATING: &str = "Terminating";

/// What the EC2 instances of a MachineSet are launched from.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(group = "infrastructure.cluster.x-k8s.io", version = "v1beta2")]
#[kube(kind = "AWSMachineTemplate", namespaced, shortname = "awsmt")]
#[kube(status = "AWSMachineTemplateStatus", category = "cluster-api")]
#[kube(derive = "Default", derive = "PartialEq")]
pub struct AWSMachineTemplateSpec {
    pub template: AWSMachineResource,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AWSMachineResource {
    pub spec: AWSMachineSpec,
    #[serde(flatten)]
    pub other: OtherFields,
}

/// One EC2 instance.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(group = "infrastructure.cluster.x-k8s.io", version = "v1beta2")]
#[kube(kind = "AWSMachine", namespaced, shortname = "awsm")]
#[kube(status = "HostStatus", category = "cluster-api")]
#[kube(derive = "Default", derive = "PartialEq")]
#[kube(printcolumn = r#"{"name": "Type", "type": "string", "jsonPath": ".spec.instanceType"}"#)]
#[kube(printcolumn = r#"{"name": "Instance", "type": "string", "jsonPath": ".spec.providerID"}"#)]
pub struct AWSMachineSpec {
    /// `aws:///<zone>/<instance ID>`. Set by the machine controller.
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    pub instance_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ami: Option<Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iam_instance_profile: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet: Option<Reference>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub additional_security_groups: Vec<Reference>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub additional_tags: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_volume: Option<Volume>,
    #[serde(rename = "publicIP", skip_serializing_if = "Option::is_none")]
    pub public_ip: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_metadata_options: Option<MetadataOptions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenancy: Option<String>,
    /// OnDemand, Spot or CapacityBlock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub market_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spot_market_options: Option<SpotOptions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_reservation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_reservation_preference: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncompressed_user_data: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_init: Option<CloudInit>,
    #[serde(flatten)]
    pub other: OtherFields,
}

/// What an instance's kubelet registers with, and its Machine looks for.
pub fn provider_id(zone: &str, instance_id: &str) -> String {
    format!("aws:///{zone}/{instance_id}")
}

/// An AWS resource, by its ID or by filters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reference {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<Filter>,
}

#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Filter {
    pub name: String,
    pub values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// GiB.
    pub size: i64,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iops: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption_key: Option<String>,
}

/// How an instance reaches the instance metadata service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MetadataOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_protocol_ipv6: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_put_response_hop_limit: Option<i64>,
    /// `required` allows only IMDSv2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_tokens: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_metadata_tags: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpotOptions {
    /// US dollars an hour. Absent means the on-demand price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_price: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CloudInit {
    /// Hands the user data to the instance as it is, which Ignition needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub insecure_skip_secrets_manager: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secure_secrets_backend: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AWSMachineTemplateStatus {
    /// What one node offers, for autoscalers that scale from zero.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, Quantity>,
    #[serde(flatten)]
    pub other: OtherFields,
}

/// The definitions to install where Cluster API's AWS provider is absent.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![AWSMachine::crd(), AWSMachineTemplate::crd()]
}
