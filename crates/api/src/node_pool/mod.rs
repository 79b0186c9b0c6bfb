//! NodePool: a group of alike nodes of one hosted cluster.

mod aws;
mod management;
mod vm;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{aws::*, management::*, vm::LocalVm};
pub use crate::common::{
    AwsFilter, AwsResourceRef, LocalRef, OtherFields, PlatformType, ReleaseRef,
};
use crate::{
    common::{OtherPlatforms, conditions, paused_until},
    schema::{DNS_LABEL, LABEL_KEY, LABEL_VALUE, Rules, rules},
};

/// What the pool should be.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "hypershift.openshift.io",
    version = "v1beta1",
    kind = "NodePool",
    doc = "A group of alike nodes of one hosted cluster.",
    namespaced,
    status = "NodePoolStatus",
    derive = "Default",
    derive = "PartialEq",
    shortname = "np",
    shortname = "nps",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = spec_rules())]
pub struct NodePoolSpec {
    /// The HostedCluster, in the same namespace, that the nodes join.
    #[schemars(transform = rules().length(1, 63).pattern(DNS_LABEL).immutable())]
    pub cluster_name: String,
    /// The Kubernetes release of the nodes.
    pub release: ReleaseRef,
    /// Where the machines come from.
    pub platform: NodePoolPlatform,
    /// How many nodes to keep. Without this and autoScaling, as many as there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().at_least(0))]
    pub replicas: Option<i32>,
    /// Bounds within which an autoscaler chooses the number of nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_scaling: Option<AutoScaling>,
    /// How nodes are updated and repaired.
    pub management: Management,
    /// The processor architecture of the nodes.
    #[serde(default)]
    #[schemars(transform = rules().immutable())]
    pub arch: Arch,
    /// ConfigMaps whose key "config" holds MachineConfig, KubeletConfig, ContainerRuntimeConfig or image mirror documents.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(10))]
    pub config: Vec<LocalRef>,
    /// ConfigMaps whose key "tuning" holds a Tuned or a PerformanceProfile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(10))]
    pub tuning_config: Vec<LocalRef>,
    /// How long to try to drain a node that is being removed, such as 10m. Without it, or at 0s, for ever.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = timeout())]
    pub node_drain_timeout: Option<String>,
    /// How long to wait for the volumes of a drained node to detach. Without it, or at 0s, for ever.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = timeout())]
    pub node_volume_detach_timeout: Option<String>,
    /// Labels of every node. Edits reach running nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = node_labels())]
    pub node_labels: BTreeMap<String, String>,
    /// Taints of every node. Edits reach running nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(50).rule(
        "self.all(a, self.exists_one(b, a.key == b.key && a.effect == b.effect))",
        "a node cannot have two taints with the same key and effect",
    ))]
    pub taints: Vec<Taint>,
    /// Holds back changes to the pool's machines: "true", or until an RFC 3339 time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = paused_until())]
    pub paused_until: Option<String>,
}

fn spec_rules() -> Rules {
    rules()
        .rule(
            "!(has(self.replicas) && has(self.autoScaling))",
            "set replicas or autoScaling, not both",
        )
        .rule(
            "!(has(self.autoScaling) && self.autoScaling.min == 0 && self.platform.type == 'None')",
            "autoScaling.min must be at least 1 on platform None",
        )
        .rule(
            "!(self.arch == 'arm64' && self.platform.type == 'AWS' && !has(self.platform.aws))",
            "arch arm64 on AWS needs platform.aws",
        )
        .rule(
            "self.arch != 's390x'",
            "arch s390x is not available on the platforms Local, None and AWS",
        )
        .rule(
            "!(has(self.platform.aws) && has(self.platform.aws.imageType) && self.platform.aws.imageType == 'Windows' && self.arch != 'amd64')",
            "platform.aws.imageType Windows needs arch amd64",
        )
}

fn timeout() -> Rules {
    // Six digits of hours is about what a Machine's 32-bit count of seconds holds.
    rules().max_length(40).rule(
        "self.matches('^(0|(([0-9]{1,12}([.][0-9]*)?|[.][0-9]+)(ns|us|µs|ms|s|m|h))+)$') && (self == '0' || duration(self) <= duration('500000h'))",
        "must be a duration such as 90s, 10m or 1h30m, of at most 500000h",
    )
}

fn node_labels() -> Rules {
    rules()
        .set("maxProperties", 256)
        .each(rules().max_length(63).pattern(LABEL_VALUE))
        .rule(
            &format!("self.all(key, key.matches('{LABEL_KEY}') && key.indexOf('/') <= 253)"),
            "every key must be a label key such as tier or example.com/tier, with at most 63 characters after the slash",
        )
}

impl NodePoolSpec {
    /// The paths of the fields that are set but can have no effect on this pool's platform.
    pub fn unsupported_fields(&self) -> Vec<String> {
        let NodePoolPlatform {
            type_,
            local,
            aws,
            other,
        } = &self.platform;
        let foreign = [
            ("local", local.is_some(), PlatformType::Local),
            ("aws", aws.is_some(), PlatformType::Aws),
        ];
        foreign
            .into_iter()
            .filter(|(_, set, owner)| *set && owner != type_)
            .map(|(name, ..)| name)
            .chain(other.keys().map(String::as_str))
            .map(|name| format!("spec.platform.{name}"))
            .collect()
    }
}

/// A platform and its options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodePoolPlatform {
    /// Local runs nodes on the management machine, None waits for machines that you join, AWS uses EC2.
    #[serde(rename = "type")]
    #[schemars(transform = rules().immutable())]
    pub type_: PlatformType,
    /// Options of platform Local.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local: Option<LocalPlatform>,
    /// Options of platform AWS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aws: Option<AwsPlatform>,
    #[serde(flatten)]
    #[schemars(with = "OtherPlatforms")]
    pub other: OtherFields,
}

/// Nodes on the management machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules().rule(
    "!has(self.vm) || !has(self.simulated) || !self.simulated",
    "choose one of simulated and vm",
))]
pub struct LocalPlatform {
    /// Nodes that register and accept pods, but run no containers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simulated: bool,
    /// The EC2 instance type, such as g4dn.xlarge, whose capacity a simulated node reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().length(1, 63).pattern(LABEL_VALUE))]
    pub instance_type: Option<String>,
    /// Makes each node a virtual machine. Otherwise nodes share the management machine's kernel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vm: Option<LocalVm>,
}

/// Bounds on the number of nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = rules().rule("self.min <= self.max", "min must not exceed max"))]
pub struct AutoScaling {
    /// The fewest nodes.
    #[schemars(transform = rules().at_least(0))]
    pub min: i32,
    /// The most nodes.
    #[schemars(transform = rules().at_least(1))]
    pub max: i32,
}

/// A processor architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    #[default]
    Amd64,
    Arm64,
    Ppc64le,
    S390x,
}

impl Arch {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
            Self::Ppc64le => "ppc64le",
            Self::S390x => "s390x",
        }
    }
}

/// Keeps pods that do not tolerate it off a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Taint {
    /// The taint's key, written like a label key.
    #[schemars(transform = rules().length(1, 253).pattern(LABEL_KEY))]
    pub key: String,
    /// The taint's value, written like a label value.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(63).pattern(LABEL_VALUE))]
    pub value: Option<String>,
    /// What happens to pods that do not tolerate it.
    #[schemars(transform = rules().max_length(16))]
    pub effect: TaintEffect,
}

/// What a taint does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    #[default]
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl TaintEffect {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }
}

impl From<&Taint> for k8s_openapi::api::core::v1::Taint {
    fn from(taint: &Taint) -> Self {
        Self {
            key: taint.key.clone(),
            value: taint.value.clone().filter(|value| !value.is_empty()),
            effect: taint.effect.as_str().to_owned(),
            time_added: None,
        }
    }
}

/// What the pool is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePoolStatus {
    /// How many nodes are available.
    #[serde(default)]
    pub replicas: i32,
    /// The Kubernetes version of the last rollout that finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The versions that the nodes run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes_info: Option<NodesInfo>,
    /// What is in order, and what the pool waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = conditions())]
    pub conditions: Vec<Condition>,
}

/// Facts that the nodes report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodesInfo {
    /// One entry for each pair of release and kubelet version.
    #[schemars(transform = rules().max_items(100))]
    pub node_versions: Vec<NodeVersion>,
}

/// The nodes that run one version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeVersion {
    /// The version of the release that the nodes were made from.
    pub ocp_version: String,
    /// The version that their kubelets report.
    pub kubelet_version: String,
    /// How many of them are Ready.
    pub ready_node_count: i32,
    /// How many of them are not.
    pub unready_node_count: i32,
}
