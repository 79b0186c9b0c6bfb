//! Which way leads to the pods of each other node.

use std::{collections::BTreeSet, net::Ipv4Addr};

use hostel_api::keys;
use hostel_linux::netlink::{Hop, Route};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;

/// Label `true` on a Node whose network drops packets from or to addresses that it did not assign.
const ENCAPSULATE: &str = "hostel.dev/encapsulate";
/// Provider IDs of the platforms that are known to do so.
const FILTERING_PLATFORMS: [&str; 1] = ["aws://"];

/// The cluster's networks as this node sees them.
pub(super) struct Plan {
    pub own_name: String,
    pub pods: Ipv4Net,
    /// Without a default route, a Service's address has no route until it has been translated.
    pub services: Option<(Ipv4Net, Hop)>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Wanted {
    pub routes: BTreeSet<(Ipv4Net, Hop)>,
    /// Pods that are reached through VXLAN, with their node's address.
    pub remote: BTreeSet<(Ipv4Net, Ipv4Addr)>,
}

impl Plan {
    pub fn own<'a>(&self, nodes: &[&'a core::Node]) -> Option<&'a core::Node> {
        nodes
            .iter()
            .copied()
            .find(|node| node.name_any() == self.own_name)
    }

    pub fn manages(&self, destination: Ipv4Net) -> bool {
        self.pods.contains(&destination)
            || self
                .services
                .is_some_and(|(services, _)| services == destination)
    }

    /// Two nodes come to the same choice for each other, as reverse path filters demand.
    pub fn wanted(&self, nodes: &[&core::Node], routes: &[Route]) -> Wanted {
        let subnets: Vec<_> = routes
            .iter()
            .filter(|route| matches!(route.hop, Hop::Link(_)) && !route.is_ours)
            .map(|route| route.destination)
            .filter(|subnet| subnet.prefix_len() > 0)
            .collect();
        let is_filtered = self.own(nodes).is_some_and(needs_encapsulation);
        let mut wanted = Wanted::default();
        for node in nodes {
            let (Some(pods), Some(address)) = (pod_cidr(node), internal_address(node)) else {
                continue;
            };
            let is_peer =
                node.name_any() != self.own_name && !node.labels().contains_key(keys::SIMULATED);
            // A Node must not be able to draw other traffic to itself.
            if !is_peer || !self.pods.contains(&pods) || pods == self.pods {
                continue;
            }
            let is_neighbour = subnets.iter().any(|subnet| subnet.contains(&address));
            if is_neighbour && !is_filtered && !needs_encapsulation(node) {
                wanted.routes.insert((pods, Hop::Gateway(address)));
            } else {
                wanted.remote.insert((pods, address));
            }
        }
        // Packets for a pod that is on no node stay off the default route.
        wanted.routes.insert((self.pods, Hop::Unreachable));
        wanted.routes.extend(self.services);
        wanted
    }
}

fn needs_encapsulation(node: &core::Node) -> bool {
    let provider_id = node
        .spec
        .as_ref()
        .and_then(|spec| spec.provider_id.as_deref());
    node.labels()
        .get(ENCAPSULATE)
        .is_some_and(|value| value == "true")
        || provider_id.is_some_and(|id| {
            FILTERING_PLATFORMS
                .iter()
                .any(|scheme| id.starts_with(scheme))
        })
}

pub(super) fn pod_cidr(node: &core::Node) -> Option<Ipv4Net> {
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(name: &str, cidr: Option<&str>, address: &str) -> core::Node {
        let addresses = json!([{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}]);
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": {"podCIDR": cidr}, "status": {"addresses": addresses}})).unwrap()
    }

    fn labelled(mut node: core::Node, label: &str) -> core::Node {
        node.labels_mut()
            .insert(label.to_owned(), "true".to_owned());
        node
    }

    /// As seen from the first node, which is on 192.0.2.0/24.
    fn wanted(pods: &str, nodes: &[&core::Node]) -> Wanted {
        let plan = Plan {
            own_name: nodes[0].name_any(),
            pods: pods.parse().unwrap(),
            services: None,
        };
        let routes = ["0.0.0.0/0", "192.0.2.0/24"].map(|destination| Route {
            destination: destination.parse().unwrap(),
            hop: Hop::Link(2),
            is_ours: false,
        });
        plan.wanted(nodes, &routes)
    }

    #[test]
    fn only_other_real_nodes_with_pods_in_the_cluster_network_get_a_route() {
        let nodes = [
            node("own", Some("10.132.0.0/24"), "192.0.2.2"),
            node("peer", Some("10.132.1.0/24"), "192.0.2.3"),
            labelled(
                node("simulated", Some("10.132.2.0/24"), "192.0.2.4"),
                keys::SIMULATED,
            ),
            node("new", None, "192.0.2.5"),
            node("greedy", Some("0.0.0.0/0"), "192.0.2.6"),
            node("garbled", Some("10.132.3.0/24"), "here"),
            node("routed", Some("10.132.4.0/24"), "198.51.100.2"),
        ];
        let net = |text: &str| text.parse::<Ipv4Net>().unwrap();
        let expected = Wanted {
            routes: [
                (net("10.132.0.0/14"), Hop::Unreachable),
                (net("10.132.1.0/24"), Hop::Gateway([192, 0, 2, 3].into())),
            ]
            .into(),
            remote: [(net("10.132.4.0/24"), [198, 51, 100, 2].into())].into(),
        };
        assert_eq!(wanted("10.132.0.0/14", &nodes.each_ref()), expected);
    }

    #[test]
    fn neighbours_both_encapsulate_if_one_must() {
        let plain = node("plain", Some("10.132.0.0/24"), "192.0.2.2");
        let other = node("other", Some("10.132.1.0/24"), "192.0.2.3");
        let mut on_aws = other.clone();
        on_aws.spec.as_mut().unwrap().provider_id = Some("aws:///us-east-1a/i-0".to_owned());
        for other in [labelled(other, ENCAPSULATE), on_aws] {
            for nodes in [[&plain, &other], [&other, &plain]] {
                let wanted = wanted("10.132.0.0/14", &nodes);
                assert_eq!((wanted.routes.len(), wanted.remote.len()), (1, 1));
            }
        }
    }

    #[test]
    fn a_node_that_has_the_whole_network_routes_to_no_peer() {
        let own = node("own", Some("10.132.0.0/24"), "192.0.2.2");
        let routes = [("10.132.0.0/24".parse().unwrap(), Hop::Unreachable)].into();
        assert_eq!(
            wanted("10.132.0.0/24", &[&own]),
            Wanted {
                routes,
                ..Wanted::default()
            }
        );
    }
}
