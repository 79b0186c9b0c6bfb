//! `tuned.openshift.io/v1`: the tuning that a user asks for, and the tuning that one node has.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, CustomResourceExt};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// The namespace of a hosted cluster that holds its Tuneds and Profiles.
pub const NAMESPACE: &str = "openshift-cluster-node-tuning-operator";

/// The definitions that a hosted cluster needs for tuning.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![Tuned::crd(), Profile::crd()]
}

/// TuneD profiles, and the rules that give them to nodes.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tuned.openshift.io",
    version = "v1",
    kind = "Tuned",
    plural = "tuneds",
    namespaced,
    status = "TunedStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Valid","type":"string","jsonPath":".status.conditions[?(@.type==\"Valid\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TunedSpec {
    /// Kept for compatibility. hostel always manages tuning.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^(Managed|Unmanaged|Force|Removed)$"))]
    pub management_state: Option<String>,
    /// Profiles that this object defines.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<ProfileText>,
    /// Rules that choose a profile for a node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recommend: Vec<Recommend>,
}

/// One profile in the TuneD language.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProfileText {
    /// The name by which rules and includes refer to it.
    #[schemars(length(min = 1))]
    pub name: String,
    /// What would be in its `tuned.conf`.
    pub data: String,
}

/// Gives a profile to the nodes that fit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Recommend {
    /// The profile to give.
    #[schemars(length(min = 1))]
    pub profile: String,
    /// Of the rules that fit a node, the one with the lowest number wins.
    #[schemars(range(min = 0))]
    pub priority: i64,
    /// A node fits if it meets any entry. With no entries the whole pool fits.
    #[serde(default, rename = "match", skip_serializing_if = "Vec::is_empty")]
    pub matches: Vec<LabelMatch>,
    /// Has no meaning in a hosted cluster, where a rule reaches only its own pool.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub machine_config_labels: BTreeMap<String, String>,
    /// Options for the program that applies the profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operand: Option<Operand>,
}

/// A label that a node, or a pod on it, must carry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelMatch {
    /// The label's key.
    pub label: String,
    /// The label's value. Left out, any value will do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// Whose label it is. The default is the node's.
    #[serde(default, rename = "type", skip_serializing_if = "Option::is_none")]
    pub subject: Option<LabelSubject>,
    /// Further entries, one of which must be met too.
    #[serde(default, rename = "match", skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "nested_matches")]
    pub matches: Vec<LabelMatch>,
}

// A structural schema cannot be recursive.
fn nested_matches(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}})
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LabelSubject {
    Node,
    Pod,
}

/// Options for the program that applies a profile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Operand {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub debug: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verbosity: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tuned_config: Option<DaemonConfig>,
}

/// Settings of TuneD's main configuration file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DaemonConfig {
    /// Whether the node's own sysctl files win over the profile. The default is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reapply_sysctl: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TunedStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// The tuning of the node of the same name. The operator writes the spec and the node the status.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tuned.openshift.io",
    version = "v1",
    kind = "Profile",
    namespaced,
    status = "ProfileStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Tuned","type":"string","jsonPath":".spec.config.tunedProfile"}"#,
    printcolumn = r#"{"name":"Applied","type":"string","jsonPath":".status.conditions[?(@.type==\"Applied\")].status"}"#,
    printcolumn = r#"{"name":"Degraded","type":"string","jsonPath":".status.conditions[?(@.type==\"Degraded\")].status"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Applied\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct ProfileSpec {
    pub config: ProfileConfig,
    /// Every profile that the node's pool defines.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<ProfileText>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProfileConfig {
    /// The profile that the node should apply.
    pub tuned_profile: String,
    /// The scheme of the node's provider ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub debug: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verbosity: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tuned_config: Option<DaemonConfig>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProfileStatus {
    /// The profile that is active.
    pub tuned_profile: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// What became of each setting of the profile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub settings: Vec<SettingReport>,
}

/// What became of one setting on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SettingReport {
    /// The TuneD plug-in that the setting belongs to, such as `sysctl`.
    #[schemars(length(max = 512))]
    pub plugin: String,
    #[schemars(length(max = 512))]
    pub name: String,
    /// The value that the profile asks for.
    #[schemars(length(max = 512))]
    pub value: String,
    pub state: SettingState,
    /// Why the setting is in this state, where that needs saying.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SettingState {
    Applied,
    AwaitingReboot,
    Refused,
}
