//! What is known of pods: from the API server, and from the container runtime.

use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1 as core;
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};

/// The few fields that policies depend on. Each node holds every pod of its cluster.
#[derive(Clone, Debug, Default, Resource, Serialize, Deserialize)]
#[resource(inherit = core::Pod)]
pub struct Pod {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub(crate) spec: Spec,
    #[serde(default)]
    pub(crate) status: Status,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub node_name: String,
    pub host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Container {
    ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    name: String,
    protocol: Protocol,
    container_port: u16,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    address: String,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    #[serde(alias = "TCP")]
    Tcp,
    #[serde(alias = "UDP")]
    Udp,
    #[serde(alias = "SCTP")]
    Sctp,
}

impl std::fmt::Display for Protocol {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

impl Pod {
    /// A pod that has ended keeps an address in its status which another may have by now.
    pub(crate) fn address(&self) -> Option<Ipv4Addr> {
        let is_on_the_network =
            !self.spec.host_network && !matches!(&*self.status.phase, "Succeeded" | "Failed");
        self.status
            .address
            .parse()
            .ok()
            .filter(|_| is_on_the_network)
    }

    pub(crate) fn named_ports(&self) -> impl Iterator<Item = (&str, Protocol, u16)> {
        let containers = self
            .spec
            .containers
            .iter()
            .chain(&self.spec.init_containers);
        let ports = containers
            .flat_map(|it| &it.ports)
            .filter(|it| !it.name.is_empty());
        ports.map(|it| (it.name.as_str(), it.protocol, it.container_port))
    }
}

/// A pod that the runtime has given an address on this node. Its status says so only after its
/// containers have started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub container_id: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub address: Ipv4Addr,
    pub host_ports: Vec<HostPort>,
}

impl Attachment {
    /// A static pod runs under another UID than that of the Pod which stands for it.
    pub fn is_of(&self, pod: &Pod) -> bool {
        let mirrored =
            (pod.metadata.annotations.as_ref()).and_then(|it| it.get(hostel_api::keys::MIRROR_POD));
        mirrored.or(pod.metadata.uid.as_ref()) == Some(&self.uid)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostPort {
    pub protocol: Protocol,
    /// `None` for all of the node's.
    pub address: Option<Ipv4Addr>,
    pub host_port: u16,
    pub container_port: u16,
}
