//! The resources of NUMA-aware scheduling, which live in hosted clusters.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::Toleration,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::{
        apis::meta::v1::{Condition, LabelSelector},
        util::intstr::IntOrString,
    },
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    crds::generate,
    schema::{Rules, rules},
};

/// The only name that a NUMAResourcesOperator may have.
pub const OPERATOR_NAME: &str = "numaresourcesoperator";
/// The only name that a NUMAResourcesScheduler may have.
pub const SCHEDULER_NAME: &str = "numaresourcesscheduler";

pub const POLICY_ATTRIBUTE: &str = "topologyManagerPolicy";
pub const SCOPE_ATTRIBUTE: &str = "topologyManagerScope";
/// Annotation on a simulated Node, which has no exporter: a [`SimulatedReport`] as JSON.
pub const SIMULATED_REPORT: &str = "hostel.dev/simulated-zones";

#[derive(Serialize, Deserialize)]
pub struct SimulatedReport {
    pub topology: Topology,
    /// The namespaces and names of the pods that it accounts for.
    pub pods: Vec<(String, String)>,
}

const QUANTITY: &str = "^[-+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?([0-9]+([.][0-9]*)?|[.][0-9]+))?$";

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        singleton::<NumaOperator>(OPERATOR_NAME),
        singleton::<NumaScheduler>(SCHEDULER_NAME),
        generate::<NodeResourceTopology>(Vec::new(), None),
    ]
}

fn singleton<K: kube::CustomResourceExt>(name: &str) -> CustomResourceDefinition {
    let rule = format!("self.metadata.name == '{name}'");
    let message = format!("a cluster has one of these, and its name must be {name}");
    let mut crd = generate::<K>(Vec::new(), Some((&rule, &message)));
    // Older manifests still say v1alpha1, whose fields v1 kept.
    let older = crd.spec.versions.first().cloned().map(|mut version| {
        version.name = "v1alpha1".to_owned();
        version.storage = false;
        version
    });
    crd.spec.versions.extend(older);
    crd
}

fn log_level() -> Rules {
    rules()
        .default_to("Normal")
        .one_of(&["", "Normal", "Debug", "Trace", "TraceAll"])
}

/// Which nodes report their NUMA topology.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "nodetopology.openshift.io",
    version = "v1",
    kind = "NUMAResourcesOperator",
    root = "NumaOperator",
    doc = "Asks for the NUMA topology of groups of nodes to be reported.",
    status = "NumaOperatorStatus",
    derive = "Default",
    derive = "PartialEq",
    shortname = "numaresop"
)]
#[serde(rename_all = "camelCase")]
pub struct NumaOperatorSpec {
    /// The groups of nodes that report.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_groups: Vec<NodeGroup>,
    /// The exporter's image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_spec: Option<String>,
    /// How much the exporter logs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = log_level())]
    pub log_level: Option<String>,
    /// Shell patterns of pods whose resources are not counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pod_excludes: Vec<NamespacedName>,
}

/// Nodes that report in the same way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeGroup {
    /// The name of the nodes' pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool_name: Option<String>,
    /// Selects MachineConfigPools, in clusters that have them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_config_pool_selector: Option<LabelSelector>,
    /// When and what the nodes report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<NodeGroupConfig>,
    /// Further options of the group.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// When and what nodes report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeGroupConfig {
    /// Which pods go into the fingerprint by which the scheduler knows that a report is current.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Disabled", "Enabled", "EnabledExclusiveResources"]))]
    pub pods_fingerprinting: Option<String>,
    /// What prompts a report.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Periodic", "Events", "PeriodicAndEvents"]))]
    pub info_refresh_mode: Option<String>,
    /// The time between periodic reports, such as 10s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub info_refresh_period: Option<String>,
    /// Enabled stops the reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Disabled", "Enabled"]))]
    pub info_refresh_pause: Option<String>,
    /// The tolerations of the exporter's pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
}

/// A name within a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NamespacedName {
    /// The namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
}

/// What reports NUMA topology.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NumaOperatorStatus {
    /// The exporters' DaemonSets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub daemonsets: Vec<NamespacedName>,
    /// The settings in force for each group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_groups: Vec<NodeGroupStatus>,
    /// On OpenShift, the settings in force for each MachineConfigPool.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub machineconfigpools: Vec<MachineConfigPoolStatus>,
    /// Where to look when something is wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub related_objects: Vec<RelatedObject>,
    /// What is in order, and what is awaited.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// The settings in force for a group of nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeGroupStatus {
    /// The name of the nodes' pool.
    pub selector: String,
    /// The group's DaemonSet.
    pub daemonsets: NamespacedName,
    /// The group's settings, with their defaults.
    pub config: NodeGroupConfig,
}

/// The settings in force for a MachineConfigPool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineConfigPoolStatus {
    /// The pool's name.
    pub name: String,
    /// Its settings, with their defaults.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<NodeGroupConfig>,
}

/// An object, or with no name all objects of a kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RelatedObject {
    /// The API group.
    pub group: String,
    /// The kind's plural.
    pub resource: String,
    /// The object's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The object's name.
    pub name: String,
}

impl RelatedObject {
    pub fn new(group: &str, resource: &str, namespace: Option<&str>, name: &str) -> Self {
        Self {
            group: group.to_owned(),
            resource: resource.to_owned(),
            namespace: namespace.map(str::to_owned),
            name: name.to_owned(),
        }
    }
}

/// How the NUMA-aware scheduler runs.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "nodetopology.openshift.io",
    version = "v1",
    kind = "NUMAResourcesScheduler",
    root = "NumaScheduler",
    doc = "Asks for a scheduler that fits pods into NUMA zones.",
    status = "NumaSchedulerStatus",
    derive = "Default",
    derive = "PartialEq",
    shortname = "numaressched"
)]
#[serde(rename_all = "camelCase")]
pub struct NumaSchedulerSpec {
    /// The scheduler's image.
    pub image_spec: String,
    /// The schedulerName by which pods choose it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler_name: Option<String>,
    /// How many copies run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// How much it logs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = log_level())]
    pub log_level: Option<String>,
    /// How often its reservations are compared with the nodes' reports, such as 5s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_resync_period: Option<String>,
    /// Whether to write out what was compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Disabled", "DumpJSONFile"]))]
    pub cache_resync_debug: Option<String>,
    /// Which pods of other schedulers make a node's report stale.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Relaxed", "Aggressive"]))]
    pub cache_resync_detection: Option<String>,
    /// Whether it watches pods separately for its reservations.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Shared", "Dedicated"]))]
    pub scheduler_informer: Option<String>,
    /// Whether it may evict pods of lower priority.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Disabled", "Enabled"]))]
    pub preemption_mode: Option<String>,
    /// How it ranks the nodes that fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scoring_strategy: Option<ScoringStrategy>,
}

/// How nodes are ranked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ScoringStrategy {
    /// Which nodes come first.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["LeastAllocated", "MostAllocated", "BalancedAllocation"]))]
    pub type_: Option<String>,
    /// How much each resource counts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<ResourceWeight>,
}

/// How much a resource counts in a node's rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceWeight {
    /// The resource, such as cpu.
    pub name: String,
    /// Its weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<i64>,
}

/// How the NUMA-aware scheduler is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NumaSchedulerStatus {
    /// The schedulerName in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler_name: Option<String>,
    /// The cacheResyncPeriod in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_resync_period: Option<String>,
    /// The scheduler's Deployment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<NamespacedName>,
    /// Where to look when something is wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub related_objects: Vec<RelatedObject>,
    /// What is in order, and what is awaited.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// The NUMA zones of one node. On the wire these fields are beside `metadata`, with no `spec`.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "topology.node.k8s.io",
    version = "v1alpha2",
    kind = "NodeResourceTopology",
    plural = "noderesourcetopologies",
    doc = "What is free in each NUMA zone of the node of the same name.",
    no_spec,
    derive = "Default",
    derive = "PartialEq",
    shortname = "node-res-topo",
    // The API server refuses a definition in a k8s.io group that lacks this annotation.
    annotation(
        "api-approved.kubernetes.io",
        "https://github.com/kubernetes/enhancements/pull/1870"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct Topology {
    /// The node's zones.
    pub zones: Vec<Zone>,
    /// Facts about the whole node, such as its topology manager's policy and scope.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<Attribute>,
    /// The older way to give the policy and scope.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topology_policies: Vec<String>,
}

/// A part of a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Zone {
    /// The zone's name, such as node-0.
    pub name: String,
    /// Its kind; Node for a NUMA node.
    #[serde(rename = "type")]
    pub type_: String,
    /// The zone that contains it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// Its distance to each zone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub costs: Vec<Cost>,
    /// Facts about it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<Attribute>,
    /// What it holds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<ZoneResource>,
}

/// A named fact.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Attribute {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: String,
}

/// The distance to a zone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// The zone.
    pub name: String,
    /// The distance.
    pub value: i64,
}

impl ZoneResource {
    /// Its capacity, what is allocatable and what is available, as counts or bytes.
    pub fn units(&self) -> [u64; 3] {
        [&self.capacity, &self.allocatable, &self.available].map(|amount| match amount {
            IntOrString::Int(number) => u64::try_from(*number).unwrap_or_default(),
            IntOrString::String(text) => text
                .parse()
                .map(crate::quantity::Quantity::units)
                .unwrap_or_default(),
        })
    }

    pub fn is_in_bytes(name: &str) -> bool {
        name == "memory" || name.starts_with("hugepages-")
    }
}

/// The quantities of one resource in a zone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ZoneResource {
    /// The resource, such as cpu.
    pub name: String,
    /// How much there is.
    #[schemars(transform = rules().pattern(QUANTITY))]
    pub capacity: IntOrString,
    /// How much of that is for pods.
    #[schemars(transform = rules().pattern(QUANTITY))]
    pub allocatable: IntOrString,
    /// How much of that no pod holds.
    #[schemars(transform = rules().pattern(QUANTITY))]
    pub available: IntOrString,
}
