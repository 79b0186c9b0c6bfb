//! A cluster's address ranges, and how its endpoints are published.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::HostedClusterSpec;
use crate::schema::{Rules, rules};

pub const DEFAULT_CLUSTER_NETWORK: &str = "10.132.0.0/14";
pub const DEFAULT_SERVICE_NETWORK: &str = "172.31.0.0/16";
pub const DEFAULT_NETWORK_TYPE: &str = "OVNKubernetes";

impl HostedClusterSpec {
    /// The primary CIDR of pods, with its default.
    pub fn cluster_network(&self) -> &str {
        let first = (self.networking.as_ref()).and_then(|n| n.cluster_network.first());
        first.map_or(DEFAULT_CLUSTER_NETWORK, |entry| &entry.cidr)
    }

    /// The prefix length of each node's share of [`Self::cluster_network`], if the user chose one.
    pub fn host_prefix(&self) -> Option<i32> {
        let first = self.networking.as_ref()?.cluster_network.first()?;
        first.host_prefix.filter(|prefix| *prefix != 0)
    }

    /// The primary CIDR of Services, with its default.
    pub fn service_network(&self) -> &str {
        let first = (self.networking.as_ref()).and_then(|n| n.service_network.first());
        first.map_or(DEFAULT_SERVICE_NETWORK, |entry| &entry.cidr)
    }

    pub fn api_server_networking(&self) -> Option<&ApiServerNetworking> {
        self.networking.as_ref()?.api_server.as_ref()
    }
}

/// The address ranges of a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = networking_rules())]
pub struct Networking {
    /// The addresses of pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = ranges().default_to(json!([{"cidr": DEFAULT_CLUSTER_NETWORK}])))]
    pub cluster_network: Vec<ClusterNetworkEntry>,
    /// The addresses of Services.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = ranges().default_to(json!([{"cidr": DEFAULT_SERVICE_NETWORK}])))]
    pub service_network: Vec<NetworkEntry>,
    /// The addresses of machines.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = ranges())]
    pub machine_network: Vec<NetworkEntry>,
    /// The pod network's implementation.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules()
        .default_to(DEFAULT_NETWORK_TYPE)
        .one_of(&["OVNKubernetes", "OpenShiftSDN", "Calico", "Other"])
    )]
    pub network_type: Option<String>,
    /// Whether the controller manager gives each node a range of pod addresses.
    #[serde(rename = "allocateNodeCIDRs", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Enabled", "Disabled"]).immutable())]
    pub allocate_node_cidrs: Option<String>,
    /// How the API server is reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_server: Option<ApiServerNetworking>,
}

fn networking_rules() -> Rules {
    rules()
        .rule(
            "!self.clusterNetwork.exists(a, self.serviceNetwork.exists(b, a.cidr == b.cidr))",
            "clusterNetwork and serviceNetwork must differ",
        )
        .rule(
            "!has(self.machineNetwork) || !self.machineNetwork.exists(a, self.clusterNetwork.exists(b, a.cidr == b.cidr) || self.serviceNetwork.exists(b, a.cidr == b.cidr))",
            "machineNetwork must differ from clusterNetwork and serviceNetwork",
        )
        .rule(
            "self.networkType == 'Other' || !(has(self.allocateNodeCIDRs) && self.allocateNodeCIDRs == 'Enabled')",
            "allocateNodeCIDRs Enabled needs networkType Other",
        )
}

fn ranges() -> Rules {
    rules().set("minItems", 1).max_items(2).immutable()
}

/// Only the shape: a controller names a range that does not parse or overlaps another.
fn cidr() -> Rules {
    rules().max_length(43).pattern(
        "^([0-9]{1,3}([.][0-9]{1,3}){3}/[0-9]{1,2}|[0-9A-Fa-f]{0,4}(:[0-9A-Fa-f]{0,4}){2,7}/[0-9]{1,3})$",
    )
}

/// A range of pod addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterNetworkEntry {
    /// The range, such as 10.132.0.0/14.
    #[schemars(transform = cidr())]
    pub cidr: String,
    /// The prefix length of each node's share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_prefix: Option<i32>,
}

/// A range of addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NetworkEntry {
    /// The range, such as 172.31.0.0/16.
    #[schemars(transform = cidr())]
    pub cidr: String,
}

/// How the API server is reached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiServerNetworking {
    /// The address at which pods reach it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(255).immutable())]
    pub advertise_address: Option<String>,
    /// The port at which pods reach it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().immutable())]
    pub port: Option<i32>,
    /// The only ranges that may connect. Without a load balancer it blocks the cluster.
    #[serde(
        rename = "allowedCIDRBlocks",
        default,
        skip_serializing_if = "Vec::is_empty"
    )]
    #[schemars(transform = rules().max_items(500).unique().each(cidr()))]
    pub allowed_cidr_blocks: Vec<String>,
}

/// How one endpoint of the control plane is published.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PublishedService {
    /// The endpoint.
    #[schemars(transform = rules().one_of(
        &["APIServer", "Ignition", "Konnectivity", "OAuthServer", "OIDC", "OVNSbDb"]
    ))]
    pub service: String,
    /// How it is published.
    pub service_publishing_strategy: PublishingStrategy,
}

/// A way to publish an endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules()
    .rule("has(self.nodePort) == (self.type == 'NodePort')", "give nodePort for type NodePort, and for no other")
    .rule("self.type == 'LoadBalancer' || !has(self.loadBalancer)", "loadBalancer needs type LoadBalancer")
    .rule("self.type == 'Route' || !has(self.route)", "route needs type Route")
)]
pub struct PublishingStrategy {
    /// What carries the traffic.
    #[serde(rename = "type")]
    #[schemars(transform = rules().one_of(&["LoadBalancer", "NodePort", "Route", "S3", "None"]))]
    pub type_: String,
    /// Options of type LoadBalancer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<PublishedHostname>,
    /// Options of type NodePort.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_port: Option<PublishedNodePort>,
    /// Options of type Route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<PublishedHostname>,
}

/// The name under which an endpoint is published.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PublishedHostname {
    /// A fully qualified DNS name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().length(1, 253).pattern("^([-A-Za-z0-9]+[.])+[A-Za-z]{2,}$"))]
    pub hostname: Option<String>,
}

/// A port on the management cluster's nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PublishedNodePort {
    /// The DNS name or IP address of those nodes.
    #[schemars(transform = rules().length(1, 253).rule(
        "isIP(self) || self.matches('^(localhost|([A-Za-z0-9][-A-Za-z0-9]*[.])+[A-Za-z]{2,})$')",
        "must be an IP address or a fully qualified DNS name",
    ))]
    pub address: String,
    /// The port. Without it, a free one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<i32>,
}
