//! The pod network: a routed link for each pod, and a route to every other node's pods.
//!
//! Routes live in the node and lead to a node's own address, so clusters that share a link and
//! a pod CIDR never receive each other's packets. Where a router lies between two nodes, the
//! route goes through VXLAN.

mod cni;
mod plan;
mod policy;

use std::{
    collections::BTreeSet, convert::Infallible, fs, net::IpAddr, ops::RangeInclusive,
    path::PathBuf, time::Duration,
};

use hostel_linux::{
    Attempt, Result,
    netlink::{Hop, Netlink, Route},
    program,
};
use hostel_reconcile::Connection;
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1 as core;

use serde_json::{Value, json};

pub use self::cni::run_as_cni_plugin;
use self::plan::{Plan, Wanted, pod_cidr};
use super::{Node, NodeError, files};

const BRIDGE_FILTERING: &str = "/proc/sys/net/bridge/bridge-nf-call-iptables";
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
pub(super) const TABLE: &str = "hostel-pods";
pub(super) const OVERLAY: &str = "hostel-vxlan";
const VXLAN_OVERHEAD: u32 = 50;
const ETHERNET_MTU: u32 = 1500;
/// Outside these, the address is on a link that packets do not leave by, such as loopback.
const USUAL_MTUS: RangeInclusive<u32> = 576..=16_000;
/// Routes that somebody removed come back after this, with no change to a Node.
const RESYNC: Duration = Duration::from_secs(30);

pub(super) fn config_directory() -> PathBuf {
    files::generated("cni")
}

pub(super) fn plugin_directory() -> PathBuf {
    files::generated("cni-plugins")
}

/// Whether the packet filter can see what a bridge switches.
pub(super) fn filters_bridges() -> bool {
    fs::exists(BRIDGE_FILTERING).unwrap_or_default()
}

pub(super) struct PodNetwork<'a> {
    node: &'a Node,
    netlink: Netlink,
    plan: Plan,
    mtu: u32,
}

impl<'a> PodNetwork<'a> {
    /// Sets up what needs no API server. `None` where the user brings a network plug-in.
    pub async fn prepare(node: &'a Node) -> std::result::Result<Option<Self>, NodeError> {
        for setting in [FORWARDING]
            .into_iter()
            .chain(filters_bridges().then_some(BRIDGE_FILTERING))
        {
            fs::write(setting, "1").on("write", setting)?;
        }
        let netlink = Netlink::open()?;
        let routes = netlink.routes().await?;
        let uplink = uplink(&routes, node);
        let has_default = routes
            .iter()
            .any(|route| route.destination.prefix_len() == 0);
        let services = match (node.spec.service_cidr.parse::<Ipv4Net>(), uplink) {
            (Ok(services), Some(link)) if !has_default => Some((services.trunc(), link)),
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
        cni::link_plugins(&node.programs.cni_dir)?;
        nft(
            node,
            &egress_table(pods.trunc()),
            "set up address translation for pods",
        )
        .await?;
        Ok(Some(Self {
            node,
            mtu: pod_mtu(&netlink, uplink).await?,
            netlink,
            plan: Plan {
                own_name: node.identity.node_name.clone(),
                pods: pods.trunc(),
                services,
            },
        }))
    }

    pub async fn follow(&self, connection: &Connection) -> Infallible {
        tokio::select! {
            never = self.follow_nodes(connection) => never,
            never = policy::enforce(self.node, connection) => never,
        }
    }

    /// Keeps the CNI configuration and the routes true to the cluster's Nodes.
    async fn follow_nodes(&self, connection: &Connection) -> Infallible {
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
        let own = self.plan.own(&nodes).and_then(pod_cidr);
        let mut results = match self.netlink.routes().await {
            Ok(routes) => self.sync_routes(&nodes, own, &routes).await,
            Err(error) => vec![Err(error)],
        };
        results.extend(own.map(|own| write_cni_config(own, self.mtu)));
        results
            .into_iter()
            .filter_map(Result::err)
            .map(|error| error.to_string())
            .collect()
    }

    async fn sync_routes(
        &self,
        nodes: &[&core::Node],
        own: Option<Ipv4Net>,
        routes: &[Route],
    ) -> Vec<Result<()>> {
        let mut results = Vec::new();
        let Wanted {
            routes: mut wanted,
            remote,
        } = self.plan.wanted(nodes, routes);
        let present: BTreeSet<_> = routes
            .iter()
            .filter(|route| route.is_ours && self.plan.manages(route.destination))
            .map(|route| (route.destination, route.hop))
            .collect();
        // Made only when it is needed, since it opens a port and not every kernel has it.
        if let Some(own) = own.filter(|_| !remote.is_empty()) {
            let link = self.overlay(own, routes).await;
            results.push(link.map(|link| {
                let hop = |gateway| Hop::Remote { link, gateway };
                wanted.extend(remote.iter().map(|(pods, peer)| (*pods, hop(*peer))));
            }));
        }
        for &(destination, hop) in present.difference(&wanted) {
            results.push(self.netlink.delete_route(destination, hop).await);
            if let Hop::Remote { link, gateway } = hop
                && remote.iter().all(|(_, peer)| *peer != gateway)
            {
                results.push(self.netlink.delete_vxlan_peer(link, gateway).await);
            }
        }
        for &(destination, hop) in wanted.difference(&present) {
            let added = async {
                if let Hop::Remote { link, gateway } = hop {
                    self.netlink.add_vxlan_peer(link, gateway).await?;
                }
                self.netlink.add_route(destination, hop).await
            };
            results.push(added.await);
        }
        results
    }

    /// The VXLAN link. Its address is the one of `own` that no pod gets, so that answers to what
    /// the node itself sends come back the same way.
    async fn overlay(&self, own: Ipv4Net, routes: &[Route]) -> Result<u32> {
        if self.netlink.link(OVERLAY).await?.is_none()
            && let IpAddr::V4(address) = self.node.identity.address
        {
            self.netlink.add_vxlan(OVERLAY, address, self.mtu).await?;
        }
        let link = self.netlink.set_up(OVERLAY).await?;
        let address = Ipv4Net::from(own.network());
        let is_taken = |route: &Route| route.destination == address && route.hop == Hop::Link(link);
        if !routes.iter().any(is_taken) {
            self.netlink.set_address(link, address).await?;
        }
        Ok(link)
    }
}

/// What fits the node's link after encapsulation, which a node that joins later may call for.
async fn pod_mtu(netlink: &Netlink, uplink: Option<Hop>) -> Result<u32> {
    let links = netlink.links().await?;
    let uplink = links
        .iter()
        .find(|link| Some(Hop::Link(link.index)) == uplink);
    let mtu = uplink
        .map(|link| link.mtu)
        .filter(|mtu| USUAL_MTUS.contains(mtu));
    Ok(mtu.unwrap_or(ETHERNET_MTU) - VXLAN_OVERHEAD)
}

/// The link that has the node's address.
fn uplink(routes: &[Route], node: &Node) -> Option<Hop> {
    let is_own = |route: &&Route| {
        route.destination.prefix_len() == 32 && route.destination.addr() == node.identity.address
    };
    routes.iter().find(is_own).map(|route| route.hop)
}

fn write_cni_config(own: Ipv4Net, mtu: u32) -> Result<()> {
    let path = config_directory().join("10-hostel.conflist");
    let config = json!({
        "cniVersion": "1.0.0",
        "name": "hostel",
        "plugins": [
            // Not a bridge, which would switch a node's own pods past their policies.
            {
                "type": "ptp", "mtu": mtu,
                // Leases are kept where a reboot forgets them, as it does the pods.
                "ipam": {
                    "type": "host-local", "dataDir": files::generated("leases"),
                    "ranges": [[{"subnet": own}]], "routes": [{"dst": "0.0.0.0/0"}],
                },
            },
            {"type": cni::PLUGIN, "capabilities": {"portMappings": true}},
        ],
    });
    if files::read_json::<Value>(&path).is_ok_and(|present| present == config) {
        return Ok(());
    }
    files::write_json(&path, &config)
}

async fn nft(node: &Node, script: &str, purpose: &str) -> Result<()> {
    let mut nft = node.command(super::NFT.as_ref())?;
    nft.args(["-f", "-"]);
    program::run(nft, script).await.map(drop).to(purpose)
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
