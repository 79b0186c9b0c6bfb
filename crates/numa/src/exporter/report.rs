//! From what the machine has and what the kubelet gave out, to zones and attributes. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::numa::{Attribute, Cost, Topology, Zone, ZoneResource};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{
    Config, FINGERPRINT_ATTRIBUTE, Fingerprinting, POLICY_ATTRIBUTE, SCOPE_ATTRIBUTE, fingerprint,
    kubelet::{Allocatable, Devices, Memory, Place, Pod},
    machine::{Machine, NumaNode},
};

const CPU: &str = "cpu";
pub(super) const METHOD_ATTRIBUTE: &str = "nodeTopologyPodsFingerprintMethod";

/// What some containers hold, or what the kubelet may give out.
#[derive(Default)]
struct Holdings<'a> {
    // Sets, since the kubelet may pass what an init container had on to the next container.
    cpus: BTreeSet<i64>,
    devices: BTreeMap<(i64, &'a str), BTreeSet<&'a str>>,
    memory: BTreeMap<(i64, &'a str), u64>,
}

impl<'a> Holdings<'a> {
    fn of(pods: &[&'a Pod]) -> Self {
        let mut held = Self::default();
        for container in pods.iter().copied().flat_map(|pod| &pod.containers) {
            held.add(&container.cpus, &container.memory, &container.devices);
        }
        held
    }

    /// What spans several nodes counts in full on each, since the kubelet does not say how it is split.
    fn add(&mut self, cpus: &[i64], memory: &'a [Memory], devices: &'a [Devices]) {
        self.cpus.extend(cpus);
        for block in memory.iter().filter(|block| block.bytes > 0) {
            for node in nodes(block.place.as_ref()) {
                let sum = self.memory.entry((node, &block.resource)).or_default();
                *sum = sum.saturating_add(block.bytes);
            }
        }
        for group in devices.iter().filter(|group| !group.ids.is_empty()) {
            for node in nodes(group.place.as_ref()) {
                let ids = self.devices.entry((node, &group.resource)).or_default();
                ids.extend(group.ids.iter().map(String::as_str));
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.cpus.is_empty() && self.devices.is_empty() && self.memory.is_empty()
    }

    /// Always has `cpu`.
    fn amounts(&self, id: i64, node: &NumaNode) -> BTreeMap<&'a str, u64> {
        let cpus = self.cpus.intersection(&node.cpus).count() as u64;
        let devices = self
            .devices
            .iter()
            .map(|(key, ids)| (*key, ids.len() as u64));
        let memory = self.memory.iter().map(|(key, bytes)| (*key, *bytes));
        (devices.chain(memory))
            .filter(|((on, _), _)| *on == id)
            .map(|((_, resource), amount)| (resource, amount))
            .chain([(CPU, cpus)])
            .collect()
    }
}

fn nodes(place: Option<&Place>) -> impl Iterator<Item = i64> {
    let nodes = place.into_iter().flat_map(|place| &place.nodes);
    nodes.map(|node| node.id).filter(|id| *id >= 0)
}

/// The same for the same facts, in whatever order the kubelet lists them.
pub(super) fn report(
    machine: &Machine,
    allocatable: &Allocatable,
    pods: &[Pod],
    config: &Config,
    fingerprinting: Fingerprinting,
) -> Topology {
    let counted = |pod: &&Pod| !config.excludes(&pod.namespace, &pod.name);
    let pods: Vec<&Pod> = pods.iter().filter(counted).collect();
    let mut offered = Holdings::default();
    offered.add(&allocatable.cpus, &allocatable.memory, &allocatable.devices);
    let held = Holdings::of(&pods);
    let unaligned = match config.kubelet.policy.as_str() {
        "single-numa-node" => unaligned(machine, allocatable),
        _ => BTreeMap::new(),
    };
    // The scheduler counts each Guaranteed pod as holding memory. Without the memory manager the
    // kubelet does not say which those are, so only a fingerprint of all pods can match.
    let fingerprinting = match fingerprinting {
        Fingerprinting::Exclusive if allocatable.memory.is_empty() => Fingerprinting::All,
        chosen => chosen,
    };
    let offered_in = |id, node| {
        let mut amounts = offered.amounts(id, node);
        amounts.extend(&unaligned);
        amounts
    };
    let zone = |(&id, node)| Zone {
        name: zone_name(id),
        type_: "Node".to_owned(),
        costs: costs(machine, node),
        resources: resources(node, &offered_in(id, node), &held.amounts(id, node)),
        ..Zone::default()
    };
    Topology {
        zones: machine.iter().map(zone).collect(),
        attributes: attributes(&pods, config, fingerprinting),
        ..Topology::default()
    }
}

/// The machine's whole amount of what the kubelet does not hand out by zone. The scheduler refuses
/// a pod that asks for something that no zone has, and any zone can draw on all of these.
fn unaligned<'a>(machine: &'a Machine, allocatable: &Allocatable) -> BTreeMap<&'a str, u64> {
    let mut totals = BTreeMap::<&str, u64>::new();
    for node in machine.values() {
        let cpus = (allocatable.cpus.is_empty()).then_some((CPU, node.cpus.len() as u64));
        let memory = node.memory.iter().filter(|_| allocatable.memory.is_empty());
        for (name, amount) in memory
            .map(|(name, bytes)| (name.as_str(), *bytes))
            .chain(cpus)
        {
            let total = totals.entry(name).or_default();
            *total = total.saturating_add(amount);
        }
    }
    totals.retain(|_, total| *total > 0);
    totals
}

fn costs(machine: &Machine, node: &NumaNode) -> Vec<Cost> {
    let cost = |(&other, &value)| Cost {
        name: zone_name(other),
        value,
    };
    machine.keys().zip(&node.distances).map(cost).collect()
}

fn zone_name(id: i64) -> String {
    format!("node-{id}")
}

fn resources(
    node: &NumaNode,
    offered: &BTreeMap<&str, u64>,
    held: &BTreeMap<&str, u64>,
) -> Vec<ZoneResource> {
    let quantity = |amount: u64| IntOrString::String(amount.to_string());
    let resource = |(&name, &allocatable): (&&str, &u64)| {
        let installed = match name {
            CPU => node.cpus.len() as u64,
            _ => node.memory.get(name).copied().unwrap_or_default(),
        };
        let used = held.get(name).copied().unwrap_or_default();
        ZoneResource {
            name: name.to_owned(),
            capacity: quantity(installed.max(allocatable)),
            allocatable: quantity(allocatable),
            available: quantity(allocatable.saturating_sub(used)),
        }
    };
    offered.iter().map(resource).collect()
}

fn attributes(pods: &[&Pod], config: &Config, fingerprinting: Fingerprinting) -> Vec<Attribute> {
    let attribute = |name: &str, value: &str| Attribute {
        name: name.to_owned(),
        value: value.to_owned(),
    };
    let mut attributes = Vec::new();
    if fingerprinting != Fingerprinting::Off {
        let names = (pods.iter().copied())
            .filter(|pod| {
                fingerprinting == Fingerprinting::All || !Holdings::of(&[*pod]).is_empty()
            })
            .map(|pod| (pod.namespace.as_str(), pod.name.as_str()));
        attributes.push(attribute(FINGERPRINT_ATTRIBUTE, &fingerprint(names)));
        attributes.push(attribute(METHOD_ATTRIBUTE, fingerprinting.name()));
    }
    attributes.push(attribute(SCOPE_ATTRIBUTE, &config.kubelet.scope));
    attributes.push(attribute(POLICY_ATTRIBUTE, &config.kubelet.policy));
    attributes
}
