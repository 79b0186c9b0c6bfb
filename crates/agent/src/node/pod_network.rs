//! The pod network: a bridge on each node, and a route to every other node's pods.
//!
//! Routes live in the node and lead to a node's own address, so clusters that share a link and
//! a pod CIDR never receive each other's packets.

use std::{
    collections::BTreeSet, convert::Infallible, fs, net::Ipv4Addr, path::PathBuf, time::Duration,
};

use hostel_api::keys;
use hostel_linux::{
    Attempt, Result,
    netlink::{Hop, Netlink, Route},
    program,
};
use hostel_reconcile::Connection;
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Node, NodeError, files};

pub(super) const BRIDGE_FILTERING: &str = "/proc/sys/net/bridge/bridge-nf-call-iptables";
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
const TABLE: &str = "hostel-pods";
/// Routes that somebody removed come back after this, with no change to a Node.
const RESYNC: Duration = Duration::from_secs(30);

pub(super) fn config_directory() -> PathBuf {
    files::generated("cni")
}

pub(super) struct PodNetwork<'a> {
    node: &'a Node,
    netlink: Netlink,
    plan: Plan,
}

/// The cluster's networks as this node sees them.
struct Plan {
    own_name: String,
    pods: Ipv4Net,
    /// Without a default route, a Service's address has no route until it has been translated.
    services: Option<(Ipv4Net, Hop)>,
}

impl<'a> PodNetwork<'a> {
    /// Sets up what needs no API server. `None` where the user brings a network plug-in.
    pub async fn prepare(node: &'a Node) -> std::result::Result<Option<Self>, NodeError> {
        for setting in [FORWARDING]
            .into_iter()
            .chain(node.host.filters_bridges.then_some(BRIDGE_FILTERING))
        {
            fs::write(setting, "1").on("write", setting)?;
        }
        let netlink = Netlink::open()?;
        let routes = netlink.routes().await?;
        let services = match (
            node.spec.service_cidr.parse::<Ipv4Net>(),
            link_without_default_route(&routes, node),
        ) {
            (Ok(services), Some(link)) => Some((services.trunc(), link)),
            _ => None,
        };
        if let Some((destination, hop)) = services
            .filter(|(destination, _)| routes.iter().all(|route| route.destination != *destination))
        {
            netlink.add_route(destination, hop).await?;
        }
        if !node.spec.manage_pod_network {
            return Ok(None);
        }

        let pods: Ipv4Net = node.spec.pod_cidr.parse().map_err(|_| NodeError::Network {
            field: "pod network",
            value: node.spec.pod_cidr.clone(),
        })?;
        // containerd watches the directory only if it finds it.
        fs::create_dir_all(config_directory()).on("make", config_directory())?;
        let mut nft = node.command(&node.programs.nft)?;
        nft.args(["-f", "-"]);
        program::run(nft, &egress_table(pods.trunc()))
            .await
            .to("set up address translation for pods")?;
        Ok(Some(Self {
            node,
            netlink,
            plan: Plan {
                own_name: node.identity.node_name.clone(),
                pods: pods.trunc(),
                services,
            },
        }))
    }

    /// Keeps the CNI configuration and the routes true to the cluster's Nodes.
    pub async fn follow(&self, connection: &Connection) -> Infallible {
        let nodes = connection.cache::<core::Node>();
        let mut changes = nodes.changes();
        nodes.ready().await;
        let mut reported = Vec::new();
        loop {
            let all = nodes.all();
            let problems = self.sync(all.iter().map(AsRef::as_ref).collect()).await;
            for problem in problems
                .iter()
                .filter(|problem| !reported.contains(*problem))
            {
                tracing::warn!("{problem}");
            }
            reported = problems;
            tokio::time::timeout(RESYNC, changes.next()).await.ok();
        }
    }

    /// Goes on past a failure, and returns them all.
    async fn sync(&self, nodes: Vec<&core::Node>) -> Vec<String> {
        let mut results = Vec::new();
        match self.netlink.routes().await {
            Err(error) => results.push(Err(error)),
            Ok(routes) => {
                let present: BTreeSet<_> = routes
                    .iter()
                    .filter(|route| route.is_ours)
                    .map(|route| (route.destination, route.hop))
                    .collect();
                let wanted = self.plan.routes(&nodes);
                for (destination, hop) in present
                    .difference(&wanted)
                    .filter(|(destination, _)| self.plan.pods.contains(destination))
                {
                    results.push(self.netlink.delete_route(*destination, *hop).await);
                }
                for (destination, hop) in wanted.difference(&present) {
                    results.push(self.netlink.add_route(*destination, *hop).await);
                }
            }
        }
        let own = nodes
            .iter()
            .find(|node| node.name_any() == self.node.identity.node_name);
        results.extend(own.and_then(|own| pod_cidr(own)).map(write_cni_config));
        results
            .into_iter()
            .filter_map(Result::err)
            .map(|error| error.to_string())
            .collect()
    }
}

impl Plan {
    fn routes(&self, nodes: &[&core::Node]) -> BTreeSet<(Ipv4Net, Hop)> {
        let peers = nodes
            .iter()
            .filter(|node| {
                node.name_any() != self.own_name && !node.labels().contains_key(keys::SIMULATED)
            })
            .filter_map(|node| Some((pod_cidr(node)?, Hop::Gateway(internal_address(node)?))))
            // A Node must not be able to draw other traffic to itself.
            .filter(|(cidr, _)| self.pods.contains(cidr) && *cidr != self.pods);
        // Packets for a pod that is on no node stay off the default route. Where one node has
        // the whole network, its bridge needs that destination.
        let is_divided = nodes.iter().all(|node| pod_cidr(node) != Some(self.pods));
        peers
            .chain(is_divided.then_some((self.pods, Hop::Unreachable)))
            .chain(self.services)
            .collect()
    }
}

fn link_without_default_route(routes: &[Route], node: &Node) -> Option<Hop> {
    if routes
        .iter()
        .any(|route| route.destination.prefix_len() == 0)
    {
        return None;
    }
    let is_own = |route: &&Route| {
        route.destination.prefix_len() == 32 && route.destination.addr() == node.identity.address
    };
    routes.iter().find(is_own).map(|route| route.hop)
}

fn pod_cidr(node: &core::Node) -> Option<Ipv4Net> {
    let spec = node.spec.as_ref()?;
    let cidrs = spec.pod_cidr.iter().chain(spec.pod_cidrs.iter().flatten());
    cidrs
        .filter_map(|cidr| cidr.parse().ok())
        .map(|cidr: Ipv4Net| cidr.trunc())
        .next()
}

fn internal_address(node: &core::Node) -> Option<Ipv4Addr> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    addresses
        .iter()
        .filter(|address| address.type_ == "InternalIP")
        .find_map(|address| address.address.parse().ok())
}

fn write_cni_config(own: Ipv4Net) -> Result<()> {
    let path = config_directory().join("10-hostel.conflist");
    let config = json!({
        "cniVersion": "1.0.0",
        "name": "hostel",
        "plugins": [
            {
                "type": "bridge",
                "bridge": "cni0",
                "isDefaultGateway": true,
                "hairpinMode": true,
                // Leases are kept where a reboot forgets them, as it does the pods.
                "ipam": {"type": "host-local", "dataDir": files::generated("leases"), "ranges": [[{"subnet": own}]]},
            },
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    });
    if files::read_json::<Value>(&path).is_ok_and(|present| present == config) {
        return Ok(());
    }
    files::write_json(&path, &config)
}

/// Nothing outside the cluster has a route to a pod, the API server included.
fn egress_table(pods: Ipv4Net) -> String {
    program::drop_nft_table(TABLE)
        + &format!(
            "table ip {TABLE} {{
    chain outbound {{
        type nat hook postrouting priority srcnat
        ip saddr {pods} ip daddr != {{ {pods}, 224.0.0.0/4 }} masquerade
    }}
}}
"
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, cidr: Option<&str>, address: &str) -> core::Node {
        let addresses = json!([{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}]);
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": {"podCIDR": cidr}, "status": {"addresses": addresses}})).unwrap()
    }

    #[test]
    fn only_other_real_nodes_with_pods_in_the_cluster_network_get_a_route() {
        let mut simulated = node("simulated", Some("10.132.2.0/24"), "192.0.2.4");
        simulated
            .labels_mut()
            .insert(keys::SIMULATED.to_owned(), "true".to_owned());
        let nodes = [
            node("own", Some("10.132.0.0/24"), "192.0.2.2"),
            node("peer", Some("10.132.1.0/24"), "192.0.2.3"),
            simulated,
            node("new", None, "192.0.2.5"),
            node("greedy", Some("0.0.0.0/0"), "192.0.2.6"),
            node("garbled", Some("10.132.3.0/24"), "here"),
        ];
        let plan = Plan {
            own_name: "own".to_owned(),
            pods: "10.132.0.0/14".parse().unwrap(),
            services: None,
        };
        let peer = (
            "10.132.1.0/24".parse().unwrap(),
            Hop::Gateway(Ipv4Addr::new(192, 0, 2, 3)),
        );
        assert_eq!(
            plan.routes(&nodes.each_ref()),
            BTreeSet::from([(plan.pods, Hop::Unreachable), peer])
        );
    }

    #[test]
    fn a_node_that_has_the_whole_network_needs_no_route() {
        let plan = Plan {
            own_name: "own".to_owned(),
            pods: "10.132.0.0/24".parse().unwrap(),
            services: None,
        };
        assert_eq!(
            plan.routes(&[&node("own", Some("10.132.0.0/24"), "192.0.2.2")]),
            BTreeSet::new()
        );
    }
}
