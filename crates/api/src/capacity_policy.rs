//! CapacityPolicy: the nodes that the workloads of one hosted cluster may ask for.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    common::conditions,
    node_model::Declared,
    node_pool::{Arch, TaintEffect},
    schema::{DNS_LABEL, LABEL_VALUE, duration_of_at_least, rules},
    shapes::Shape,
};

/// Label on the NodePools that the scaler makes, with the name of their policy.
pub const LABEL: &str = "hostel.dev/capacity-policy";

/// What the cluster's workloads may have.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "hostel.dev",
    version = "v1alpha1",
    kind = "CapacityPolicy",
    plural = "capacitypolicies",
    doc = "The nodes that the workloads of one hosted cluster may ask for.",
    namespaced,
    status = "CapacityPolicyStatus",
    derive = "Default",
    derive = "PartialEq"
)]
#[serde(rename_all = "camelCase")]
pub struct CapacityPolicySpec {
    /// The HostedCluster, in the same namespace, whose workloads this is for.
    #[schemars(transform = rules().length(1, 63).pattern(DNS_LABEL).immutable())]
    pub cluster_name: String,
    /// The NodePool whose release, platform, management, config and tuning new pools inherit.
    #[schemars(transform = rules().length(1, 63))]
    pub template: String,
    /// The instance types that may be used. Without any, the template's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(100).unique().each(rules().length(1, 63).pattern(LABEL_VALUE)))]
    pub instance_types: Vec<String>,
    /// The hardware of instance types that hostel does not know, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = rules().set("maxProperties", 100))]
    pub shapes: BTreeMap<String, DeclaredShape>,
    /// The NUMA zones and devices of instance types, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = rules().set("maxProperties", 100))]
    pub hardware: BTreeMap<String, Declared>,
    /// The zones that nodes may be made in, the preferred one first. Without any, the template's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(8).keyed_by("name"))]
    pub zones: Vec<OfferedZone>,
    /// Labels of the nodes. Each has the value that the pods select, or else its first.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = rules().set("maxProperties", 16))]
    pub node_labels: BTreeMap<String, Vec<String>>,
    /// The most nodes, over all pools made under this policy.
    #[schemars(transform = rules().between(0, 10_000))]
    pub max_nodes: i32,
    /// How long a workload's nodes may take to be ready before all are released.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = duration_of_at_least("1s").default_to("15m"))]
    pub provision_timeout: Option<String>,
    /// How long released nodes stay, for their pods' logs and for the next workload.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = duration_of_at_least("0s").default_to("2m"))]
    pub keep_warm: Option<String>,
    /// How nodes are kept for their workload: NoSchedule or PreferNoSchedule.
    #[serde(default)]
    #[schemars(transform = rules().one_of(&["NoSchedule", "PreferNoSchedule"]))]
    pub taint_effect: TaintEffect,
}

/// A zone that nodes may be made in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OfferedZone {
    /// The value of the nodes' label topology.kubernetes.io/zone.
    #[schemars(transform = rules().length(1, 63).pattern(LABEL_VALUE))]
    pub name: String,
    /// On AWS, the ID of the cluster's subnet in that zone.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(255).pattern("^subnet-"))]
    pub subnet: Option<String>,
}

/// An instance type's hardware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DeclaredShape {
    /// Logical CPUs.
    #[schemars(transform = rules().between(1, 100_000))]
    pub cpus: i32,
    /// Memory in MiB.
    #[serde(rename = "memoryMiB")]
    #[schemars(transform = rules().between(1, 1_000_000_000))]
    pub memory_mib: i64,
    /// NVIDIA GPUs.
    #[serde(default)]
    #[schemars(transform = rules().between(0, 1000))]
    pub gpus: i32,
    /// The processor architecture.
    #[serde(default)]
    pub arch: Arch,
}

impl From<&DeclaredShape> for Shape {
    fn from(shape: &DeclaredShape) -> Self {
        Self {
            cpus: shape.cpus.unsigned_abs(),
            memory_mib: shape.memory_mib.unsigned_abs(),
            gpus: shape.gpus.unsigned_abs(),
            arch: shape.arch.as_str(),
        }
    }
}

/// What has been made under the policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CapacityPolicyStatus {
    /// The size of the cluster's pools for workloads, those that are warm or being deleted included.
    #[serde(default)]
    pub nodes: i32,
    /// Whether the policy is in force.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = conditions())]
    pub conditions: Vec<Condition>,
}
