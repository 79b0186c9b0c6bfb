//! From a cluster's policies and pods to one node's rules.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::Ipv4Addr,
    sync::Arc,
};

use hostel_api::names;
use ipnet::Ipv4Net;
use k8s_openapi::{
    api::{
        core::v1::Namespace,
        networking::v1::{
            IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
        },
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;

use crate::{
    Attachment, Pod, Protocol,
    rules::{Allow, Direction, Name, Policy, Port, Rules},
    select::Index,
};

/// A cluster as one node sees it.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub node: String,
    pub policies: Vec<Arc<NetworkPolicy>>,
    pub pods: Vec<Arc<Pod>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub attachments: Vec<Attachment>,
}

static EVERYTHING: LabelSelector = LabelSelector {
    match_expressions: None,
    match_labels: None,
};

/// A pod and one address of it.
type Endpoint<'a> = (Ipv4Addr, &'a Pod);
type Clause<'a> = (
    &'a Option<Vec<NetworkPolicyPeer>>,
    &'a Option<Vec<NetworkPolicyPort>>,
);

#[derive(Default)]
struct Planner<'a> {
    rules: Rules,
    namespaces: Index<'a, &'a str>,
    all: Index<'a, Endpoint<'a>>,
    by_namespace: HashMap<&'a str, Index<'a, Ipv4Addr>>,
    local: HashMap<&'a str, Index<'a, Ipv4Addr>>,
    by_port: HashMap<(&'a str, Protocol), Vec<(Ipv4Addr, u16)>>,
}

fn namespace_of(metadata: &ObjectMeta) -> &str {
    metadata.namespace.as_deref().unwrap_or_default()
}

fn name_of(kind: &str, contents: serde_json::Value) -> Name {
    format!(
        "{kind}-{}",
        names::digest(contents.to_string().as_bytes(), 24)
    )
}

pub fn plan(cluster: &Cluster) -> Rules {
    let mut planner = Planner::default();
    for attachment in &cluster.attachments {
        let ports = attachment
            .host_ports
            .iter()
            .map(|it| (attachment.address, it.clone()));
        planner.rules.host_ports.extend(ports);
    }
    if !cluster.policies.is_empty() {
        planner.add_pods(cluster);
        cluster
            .policies
            .iter()
            .for_each(|policy| planner.add_policy(policy));
    }
    planner.rules
}

impl<'a> Planner<'a> {
    fn add_pods(&mut self, cluster: &'a Cluster) {
        for namespace in &cluster.namespaces {
            self.namespaces.insert(
                namespace.labels(),
                namespace.metadata.name.as_deref().unwrap_or_default(),
            );
        }
        let attached = HashSet::<_>::from_iter(cluster.attachments.iter().map(|it| it.address));
        let mut local = HashMap::new();
        for pod in &cluster.pods {
            let is_local = pod.spec.node_name == cluster.node;
            if is_local {
                local.insert(
                    (
                        namespace_of(&pod.metadata),
                        pod.metadata.name.as_deref().unwrap_or_default(),
                    ),
                    &**pod,
                );
            }
            // The runtime knows best who has an address of this node.
            if let Some(address) = pod.address().filter(|it| !attached.contains(it)) {
                self.add_endpoint((address, pod), is_local);
            }
        }
        for attachment in &cluster.attachments {
            match local
                .get(&(&*attachment.namespace, &*attachment.name))
                .filter(|pod| attachment.is_of(pod))
            {
                Some(pod) => self.add_endpoint((attachment.address, pod), true),
                // Any policy might select a pod whose labels are not known.
                None => {
                    for direction in [Direction::Ingress, Direction::Egress] {
                        self.rules
                            .isolated
                            .insert((direction, attachment.address), Vec::new());
                    }
                }
            }
        }
    }

    fn add_endpoint(&mut self, (address, pod): Endpoint<'a>, is_local: bool) {
        let (namespace, labels) = (namespace_of(&pod.metadata), pod.labels());
        self.all.insert(labels, (address, pod));
        self.by_namespace
            .entry(namespace)
            .or_default()
            .insert(labels, address);
        if is_local {
            self.local
                .entry(namespace)
                .or_default()
                .insert(labels, address);
        }
        for (name, protocol, number) in pod.named_ports() {
            self.by_port
                .entry((name, protocol))
                .or_default()
                .push((address, number));
        }
    }

    fn add_policy(&mut self, policy: &'a NetworkPolicy) {
        let namespace = namespace_of(&policy.metadata);
        let (Some(spec), Some(local)) = (&policy.spec, self.local.get(namespace)) else {
            return;
        };
        let selected = local.select(spec.pod_selector.as_ref().unwrap_or(&EVERYTHING));
        if selected.is_empty() {
            return;
        }
        let origin = format!("{namespace}/{}", policy.name_any());
        for (direction, clauses) in directions(spec) {
            let name = name_of("policy", json!([origin, direction == Direction::Ingress]));
            let allowed = clauses
                .into_iter()
                .flat_map(|clause| self.allowed_by(namespace, clause))
                .collect();
            for address in &selected {
                self.rules
                    .isolated
                    .entry((direction, *address))
                    .or_default()
                    .push(name.clone());
            }
            self.rules.policies.insert(
                name,
                Policy {
                    direction,
                    origin: origin.clone(),
                    allowed,
                },
            );
        }
    }

    fn allowed_by(&mut self, namespace: &str, (peers, ports): Clause<'a>) -> Vec<Allow> {
        let ports = ports
            .as_ref()
            .filter(|it| !it.is_empty())
            .map(|ports| self.port_list(ports));
        let Some(peers) = peers.as_ref().filter(|it| !it.is_empty()) else {
            return vec![Allow { peers: None, ports }];
        };
        let allow = |peer: &'a NetworkPolicyPeer| {
            let peers = match &peer.ip_block {
                Some(block) => self.block(block)?,
                None => self.pod_set(namespace, peer)?,
            };
            Some(Allow {
                peers: Some(peers),
                ports: ports.clone(),
            })
        };
        peers.iter().filter_map(allow).collect()
    }

    /// `None` for a peer of a kind that this release does not know, which must not allow everyone.
    fn pod_set(&mut self, own: &str, peer: &'a NetworkPolicyPeer) -> Option<Name> {
        let (pods, namespaces) = (peer.pod_selector.as_ref(), peer.namespace_selector.as_ref());
        pods.or(namespaces)?;
        let name = name_of(
            "pods",
            json!([pods, namespaces, namespaces.is_none().then_some(own)]),
        );
        if self.rules.pod_sets.contains_key(&name) {
            return Some(name);
        }
        let pods = pods.unwrap_or(&EVERYTHING);
        let members = match namespaces {
            Some(all) if *all == EVERYTHING => {
                self.all.select(pods).into_iter().map(|it| it.0).collect()
            }
            _ => {
                let namespaces =
                    namespaces.map_or_else(|| vec![own], |it| self.namespaces.select(it));
                let indexes = namespaces
                    .into_iter()
                    .filter_map(|it| self.by_namespace.get(it));
                indexes.flat_map(|index| index.select(pods)).collect()
            }
        };
        self.rules.pod_sets.insert(name.clone(), members);
        Some(name)
    }

    /// `None` for IPv6, which pods do not have.
    fn block(&mut self, block: &IPBlock) -> Option<Name> {
        let bounds = |text: &String| {
            let range = text.parse::<Ipv4Net>().ok()?;
            Some((
                u64::from(range.network().to_bits()),
                u64::from(range.broadcast().to_bits()) + 1,
            ))
        };
        let (mut next, end) = bounds(&block.cidr)?;
        // An exception that cannot be read would otherwise be let through.
        let holes: BTreeSet<_> = block
            .except
            .iter()
            .flatten()
            .map(bounds)
            .collect::<Option<_>>()?;
        let mut ranges = Vec::new();
        for (from, to) in holes.into_iter().chain([(end, end)]) {
            let address =
                |number: u64| Ipv4Addr::from_bits(u32::try_from(number).unwrap_or(u32::MAX));
            if next < from.min(end) {
                ranges.push((address(next), address(from.min(end) - 1)));
            }
            next = next.max(to);
        }
        let name = name_of("block", json!(ranges));
        self.rules.blocks.insert(name.clone(), ranges);
        Some(name)
    }

    fn port_list(&mut self, ports: &'a [NetworkPolicyPort]) -> Name {
        let name = name_of("ports", json!(ports));
        if !self.rules.port_lists.contains_key(&name) {
            let list = ports.iter().filter_map(|port| self.port(port)).collect();
            self.rules.port_lists.insert(name.clone(), list);
        }
        name
    }

    fn port(&mut self, port: &'a NetworkPolicyPort) -> Option<Port> {
        let protocol =
            serde_json::from_value(port.protocol.as_deref().unwrap_or("TCP").into()).ok()?;
        Some(match &port.port {
            None => Port::Range(protocol, 0, u16::MAX),
            Some(IntOrString::Int(first)) => {
                let last = port.end_port.unwrap_or(*first).max(*first);
                Port::Range(protocol, (*first).try_into().ok()?, last.try_into().ok()?)
            }
            Some(IntOrString::String(text)) => {
                let name = name_of("named", json!([text, protocol]));
                let holders = || {
                    self.by_port
                        .get(&(text.as_str(), protocol))
                        .into_iter()
                        .flatten()
                        .copied()
                        .collect()
                };
                self.rules
                    .named_ports
                    .entry(name.clone())
                    .or_insert_with(holders);
                Port::Named(protocol, name)
            }
        })
    }
}

/// The API server fills in `policyTypes`.
fn directions(spec: &NetworkPolicySpec) -> impl Iterator<Item = (Direction, Vec<Clause<'_>>)> {
    let ingress = spec
        .ingress
        .iter()
        .flatten()
        .map(|it| (&it.from, &it.ports));
    let egress = spec.egress.iter().flatten().map(|it| (&it.to, &it.ports));
    let both = [
        ("Ingress", Direction::Ingress, ingress.collect()),
        ("Egress", Direction::Egress, egress.collect()),
    ];
    (both.into_iter())
        .filter(|(name, ..)| spec.policy_types.iter().flatten().any(|it| it == name))
        .map(|(_, direction, clauses)| (direction, clauses))
}
