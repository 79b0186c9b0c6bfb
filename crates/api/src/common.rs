//! Small types that NodePools and HostedClusters share.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::schema::{Rules, rules};

/// Fields that are validated and stored, but have no Rust type because hostel does not act on them.
pub type OtherFields = BTreeMap<String, Value>;

/// An object that is stored as it is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = rules().set("x-kubernetes-preserve-unknown-fields", true).set("type", "object"))]
pub struct Opaque(#[schemars(with = "Value")] pub OtherFields);

/// Names an object in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = rules().set("x-kubernetes-map-type", "atomic"))]
pub struct LocalRef {
    /// The object's name.
    #[serde(default)]
    pub name: String,
}

impl LocalRef {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into() }
    }
}

/// The name in an optional reference. Manifests often spell "none" as `{}` or `{name: ""}`.
pub fn referenced_name(reference: &Option<LocalRef>) -> Option<&str> {
    let name = reference.as_ref()?.name.as_str();
    (!name.is_empty()).then_some(name)
}

/// A release of Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReleaseRef {
    /// A Kubernetes version such as 1.34.3, or an image repository tagged with one.
    #[schemars(transform = rules().length(1, 253).pattern(r"^\w\S+$"))]
    pub image: String,
}

impl ReleaseRef {
    pub fn new(image: impl Into<String>) -> Self {
        Self {
            image: image.into(),
        }
    }
}

/// Where machines come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum PlatformType {
    #[default]
    Local,
    None,
    #[serde(rename = "AWS")]
    Aws,
}

impl PlatformType {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Local => "Local",
            Self::None => "None",
            Self::Aws => "AWS",
        }
    }
}

impl std::fmt::Display for PlatformType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The schema of the options of platforms that hostel does not have.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub(crate) struct OtherPlatforms {
    /// Not acted on.
    agent: Option<Opaque>,
    /// Not acted on.
    azure: Option<Opaque>,
    /// Not acted on.
    ibmcloud: Option<Opaque>,
    /// Not acted on.
    kubevirt: Option<Opaque>,
    /// Not acted on.
    powervs: Option<Opaque>,
}

/// Picks an AWS resource by ID or by filters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AwsResourceRef {
    /// The resource's ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(255))]
    pub id: Option<String>,
    /// EC2 filters, all of which must match.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(50))]
    pub filters: Vec<AwsFilter>,
}

/// A filter of an EC2 Describe call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AwsFilter {
    /// What to compare, such as tag:Name.
    #[schemars(transform = rules().max_length(255))]
    pub name: String,
    /// The values that match.
    #[schemars(transform = rules().max_items(50).each(rules().max_length(255)))]
    pub values: Vec<String>,
}

/// The key or the value of an AWS tag.
pub(crate) fn aws_tag_text(max_length: u32) -> Rules {
    rules()
        .length(1, max_length)
        .pattern("^[-A-Za-z0-9_.:/=+@]+$")
}

pub(crate) fn paused_until() -> Rules {
    rules()
        .length(1, 35)
        .pattern("^([Tt]rue|[Ff]alse|[0-9]{4}(-[0-9]{2}){2}T[0-9]{2}(:[0-9]{2}){2}.*)$")
}

pub(crate) fn conditions() -> Rules {
    rules().max_items(100).keyed_by("type")
}
