//! Where an API server may connect. A tenant's webhook can have any `url`, so without this policy
//! the tenant could send requests into the management cluster's networks.

use std::{collections::BTreeSet, net::Ipv4Addr, sync::Arc};

use ipnet::Ipv4Net;
use k8s_openapi::{
    api::{
        core::v1::Node,
        networking::v1::{
            IPBlock, NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPeer, NetworkPolicyPort,
            NetworkPolicySpec,
        },
    },
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::{metadata, workloads::selector};
use crate::{Address, Plane};

/// Label on the pods that the policy holds for.
pub(super) const CONFINED: &str = "hostel.dev/confined";

const fn range(a: u8, b: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, 0, 0), prefix)
}

const LINK_LOCAL: Ipv4Net = range(169, 254, 16);
/// Some network plug-ins give pods addresses that no Node tells of. Those lie in these.
const PRIVATE: [Ipv4Net; 4] = [
    range(10, 0, 8),
    range(100, 64, 10),
    range(172, 16, 12),
    range(192, 168, 16),
];

pub(super) fn policy(plane: &Plane, nodes: &[Arc<Node>]) -> NetworkPolicy {
    let mut management: Vec<_> = nodes.iter().flat_map(|node| ranges_of(node)).collect();
    management.push(LINK_LOCAL);
    let resolvers = NetworkPolicyPeer {
        pod_selector: Some(selector("k8s-app", "kube-dns")),
        ..namespace("kube-system")
    };
    let mut rules = vec![
        rule(Some(namespace(&plane.name)), None),
        rule(Some(all_but(&[&management[..], &PRIVATE].concat())), None),
        // A resolver can be anywhere, and no webhook can be made to speak UDP.
        rule(None, Some(("UDP", 53))),
        rule(Some(resolvers), Some(("TCP", 53))),
    ];
    for Address { host, port } in &plane.endpoints {
        let labels = Vec::from_iter(host.split('.'));
        rules.push(match (host.parse::<Ipv4Addr>(), &labels[..]) {
            (Ok(address), _) if LINK_LOCAL.contains(&address) => continue,
            (Ok(address), _) => rule(
                Some(block(address.into(), Vec::new())),
                Some(("TCP", *port)),
            ),
            // Policies see the pod's port, which need not be the Service's.
            (_, [.., name, "svc"] | [.., name, "svc", "cluster", "local"]) => {
                rule(Some(namespace(name)), None)
            }
            _ => rule(Some(all_but(&management)), Some(("TCP", *port))),
        });
    }
    NetworkPolicy {
        metadata: metadata(plane, "egress"),
        spec: Some(NetworkPolicySpec {
            pod_selector: Some(selector(CONFINED, true)),
            policy_types: Some(vec!["Egress".to_owned()]),
            egress: Some(rules),
            ingress: None,
        }),
    }
}

fn ranges_of(node: &Node) -> BTreeSet<Ipv4Net> {
    let pods = node
        .spec
        .iter()
        .flat_map(|it| it.pod_cidrs.iter().flatten());
    let addresses = node
        .status
        .iter()
        .flat_map(|it| it.addresses.iter().flatten());
    let own = addresses
        .filter_map(|it| it.address.parse::<Ipv4Addr>().ok())
        .map(Ipv4Net::from);
    own.chain(pods.filter_map(|it| it.parse().ok())).collect()
}

fn rule(peer: Option<NetworkPolicyPeer>, port: Option<(&str, u16)>) -> NetworkPolicyEgressRule {
    let port = port.map(|(protocol, port)| NetworkPolicyPort {
        protocol: Some(protocol.to_owned()),
        port: Some(IntOrString::Int(port.into())),
        end_port: None,
    });
    NetworkPolicyEgressRule {
        to: peer.map(|it| vec![it]),
        ports: port.map(|it| vec![it]),
    }
}

fn namespace(name: &str) -> NetworkPolicyPeer {
    NetworkPolicyPeer {
        namespace_selector: Some(selector("kubernetes.io/metadata.name", name)),
        ..Default::default()
    }
}

fn all_but(ranges: &[Ipv4Net]) -> NetworkPolicyPeer {
    block(Ipv4Net::default(), Ipv4Net::aggregate(&ranges.to_vec()))
}

fn block(range: Ipv4Net, except: Vec<Ipv4Net>) -> NetworkPolicyPeer {
    let except = Some(except.iter().map(Ipv4Net::to_string).collect());
    NetworkPolicyPeer {
        ip_block: Some(IPBlock {
            cidr: range.to_string(),
            except,
        }),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_rule_for_tcp_leads_to_a_node_a_pod_or_a_link_local_address() {
        let node = json!({"spec": {"podCIDRs": ["198.18.0.0/24"]}, "status": {"addresses": [
            {"type": "InternalIP", "address": "10.0.0.5"}, {"type": "ExternalIP", "address": "203.0.113.5"},
        ]}});
        let urls = [
            "https://id.example",
            "https://10.9.9.9:8443",
            "http://169.254.169.254",
        ];
        let plane = Plane {
            endpoints: urls.map(|it| Address::of_url(it).unwrap()).into(),
            ..Plane::named("clusters-a")
        };
        let rules = policy(&plane, &[Arc::new(serde_json::from_value(node).unwrap())])
            .spec
            .unwrap()
            .egress
            .unwrap();
        let allows = |address: &str, port: i32| {
            let has = |range: &String| {
                range
                    .parse::<Ipv4Net>()
                    .unwrap()
                    .contains(&address.parse::<Ipv4Addr>().unwrap())
            };
            let covers =
                |block: &IPBlock| has(&block.cidr) && !block.except.iter().flatten().any(has);
            let is_port = |it: &NetworkPolicyPort| {
                it.protocol.as_deref() == Some("TCP") && it.port == Some(IntOrString::Int(port))
            };
            rules.iter().any(|rule| {
                rule.ports
                    .as_ref()
                    .is_none_or(|ports| ports.iter().any(is_port))
                    && rule.to.as_ref().is_none_or(|peers| {
                        peers
                            .iter()
                            .any(|it| it.ip_block.as_ref().is_some_and(covers))
                    })
            })
        };
        for address in ["169.254.169.254", "10.0.0.5", "203.0.113.5", "198.18.0.7"] {
            assert_eq!(
                [53, 80, 443, 8443].map(|port| allows(address, port)),
                [false; 4],
                "{address}"
            );
        }
        assert!(allows("203.0.113.6", 9443) && allows("10.9.9.9", 8443) && allows("10.1.1.1", 443));
        assert!(!allows("10.1.1.1", 8443));
    }
}
