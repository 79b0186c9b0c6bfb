//! Infrastructure kinds for hostel's own platforms (`infrastructure.hostel.dev/v1alpha1`).

// Clippy takes the repeated keys of `#[kube(printcolumn(..))]` for repeated attributes.
#![allow(clippy::duplicated_attributes)]

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{capi::MachineAddress, conditions::Condition, node_pool::LocalVm};

pub const GROUP: &str = "infrastructure.hostel.dev";

/// A node on the machine that hostel runs on.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "infrastructure.hostel.dev",
    version = "v1alpha1",
    kind = "LocalMachine",
    namespaced
)]
#[kube(status = "HostStatus", category = "cluster-api")]
#[kube(derive = "Default", derive = "PartialEq")]
#[kube(printcolumn(name = "Simulated", type_ = "boolean", json_path = ".spec.simulated"))]
#[kube(printcolumn(name = "Type", type_ = "string", json_path = ".spec.instanceType"))]
#[kube(printcolumn(
    name = "Provisioned",
    type_ = "boolean",
    json_path = ".status.initialization.provisioned"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
pub struct LocalMachineSpec {
    /// Registers a Node that simulates its pods, instead of starting a kubelet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simulated: bool,
    /// The instance type whose capacity a simulated node reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
    /// What a simulated node has beyond its instance type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hardware: Option<crate::node_model::Declared>,
    /// Makes the node a virtual machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vm: Option<LocalVm>,
    /// Set by the machine controller.
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
}

/// What Cluster API's contract asks of an infrastructure machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Initialization>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<MachineAddress>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Initialization {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provisioned: Option<bool>,
}

/// What the LocalMachines of a MachineSet are copied from.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "infrastructure.hostel.dev",
    version = "v1alpha1",
    kind = "LocalMachineTemplate",
    namespaced
)]
#[kube(status = "LocalMachineTemplateStatus", category = "cluster-api")]
#[kube(derive = "Default", derive = "PartialEq")]
#[kube(printcolumn(
    name = "Simulated",
    type_ = "boolean",
    json_path = ".spec.template.spec.simulated"
))]
#[kube(printcolumn(
    name = "Type",
    type_ = "string",
    json_path = ".spec.template.spec.instanceType"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
pub struct LocalMachineTemplateSpec {
    pub template: LocalMachineResource,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalMachineResource {
    #[serde(default)]
    pub spec: LocalMachineSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalMachineTemplateStatus {
    /// What one node offers, for autoscalers that scale from zero.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, Quantity>,
}

/// A machine that a user brings, and starts and stops by hand.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "infrastructure.hostel.dev",
    version = "v1alpha1",
    kind = "UserMachine",
    namespaced
)]
#[kube(status = "HostStatus", category = "cluster-api")]
#[kube(derive = "Default", derive = "PartialEq")]
#[kube(printcolumn(name = "Node", type_ = "string", json_path = ".spec.nodeName"))]
#[kube(printcolumn(name = "Address", type_ = "string", json_path = ".spec.address"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
pub struct UserMachineSpec {
    /// The only name under which the machine may join.
    #[schemars(length(min = 1, max = 253))]
    pub node_name: String,
    /// The IP address that the kubelet's serving certificate may name.
    #[schemars(with = "Option<String>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// Set by hostel where Cluster API itself runs the Machine.
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
}

impl UserMachine {
    /// The provider ID that the kubelet of the UserMachine `namespace/name` must register with.
    pub fn provider_id(namespace: &str, name: &str) -> String {
        format!("user://{namespace}/{name}")
    }
}

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        LocalMachine::crd(),
        LocalMachineTemplate::crd(),
        UserMachine::crd(),
    ]
}
