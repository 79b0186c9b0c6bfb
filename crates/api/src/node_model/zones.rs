//! A node's NUMA zones, and how its kubelet admits pods to them.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::Value;

use super::{
    CPU, GPU, HUGE_PAGES, MEMORY, NodeSettings, Pinned, Resources, amount_of, kubelet::cpu_ranges,
    written,
};
use crate::numa::{Attribute, POLICY_ATTRIBUTE, SCOPE_ATTRIBUTE, Topology, Zone, ZoneResource};

const ZONE_TYPE: &str = "Node";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Zones {
    /// The topology manager's.
    policy: String,
    scope: String,
    /// The resources that the kubelet hands out by zone.
    aligned: BTreeSet<String>,
    free: Vec<Resources>,
}

impl Zones {
    /// `count` zones that share `capacity` evenly, with the CPUs numbered zone by zone. `None`
    /// where the kubelet has no topology manager policy.
    pub(super) fn foreseen(
        count: u64,
        capacity: &Resources,
        settings: &NodeSettings,
    ) -> Option<Self> {
        let text = |name| {
            settings
                .kubelet
                .get(name)
                .and_then(Value::as_str)
                .filter(|it| !it.is_empty())
        };
        let policy = text("topologyManagerPolicy").filter(|it| *it != "none")?;
        let is_aligned = |name: &&str| match *name {
            CPU => text("cpuManagerPolicy") == Some("static"),
            _ if *name == MEMORY || name.starts_with(HUGE_PAGES) => {
                text("memoryManagerPolicy") == Some("Static")
            }
            // Other plug-ins may or may not tell the kubelet where their devices are.
            _ => *name == GPU,
        };
        let aligned = BTreeSet::from_iter(
            capacity
                .iter()
                .map(|it| it.0)
                .filter(is_aligned)
                .map(str::to_owned),
        );
        let share = |total: u64, zone: u64| total / count + u64::from(zone < total % count);
        let cpus = capacity.get(CPU) / 1000;
        let mut first_cpu = 0;
        let zone = |zone: u64| {
            let mut free = settings.huge_pages_of_zone(zone, count);
            let huge: u64 = free.iter().map(|it| it.1).fold(0, u64::saturating_add);
            let reserves = settings
                .kubelet
                .get("reservedMemory")
                .and_then(Value::as_array);
            free.set(MEMORY, (capacity.get(MEMORY) / count).saturating_sub(huge));
            for reserve in reserves
                .into_iter()
                .flatten()
                .filter(|it| it["numaNode"] == zone)
            {
                for (name, amount) in reserve["limits"].as_object().into_iter().flatten() {
                    free.reduce(
                        name,
                        amount
                            .as_str()
                            .and_then(|it| amount_of(name, it))
                            .unwrap_or_default(),
                    );
                }
            }
            let own = first_cpu..first_cpu + share(cpus, zone);
            first_cpu = own.end;
            // Without a list, the kubelet keeps the lowest CPUs.
            let lowest = std::iter::once(0..settings.reserved_cpu().div_ceil(1000));
            let reserved = text("reservedSystemCPUs").map_or(lowest.collect(), cpu_ranges);
            let overlaps = reserved
                .iter()
                .map(|it| it.end.min(own.end).saturating_sub(it.start.max(own.start)));
            free.set(
                CPU,
                (own.end - own.start).saturating_sub(overlaps.sum()) * 1000,
            );
            free.set(GPU, share(capacity.get(GPU), zone));
            free.retain(|name, _| aligned.contains(name));
            free
        };
        Some(Self {
            policy: policy.to_owned(),
            scope: text("topologyManagerScope")
                .unwrap_or("container")
                .to_owned(),
            free: (0..count).map(zone).collect(),
            aligned,
        })
    }

    /// From a node's report, as it is now or as if the node `is_empty`.
    pub fn reported(report: &Topology, is_empty: bool) -> Option<Self> {
        let attribute = |name| {
            Some(
                report
                    .attributes
                    .iter()
                    .find(|it| it.name == name)?
                    .value
                    .clone(),
            )
        };
        let zones = || report.zones.iter().filter(|zone| zone.type_ == ZONE_TYPE);
        let amount = |it: &ZoneResource| match if is_empty {
            &it.allocatable
        } else {
            &it.available
        } {
            IntOrString::Int(number) => amount_of(&it.name, &number.to_string()),
            IntOrString::String(text) => amount_of(&it.name, text),
        };
        let free = |zone: &Zone| {
            Resources::from_iter(
                zone.resources
                    .iter()
                    .filter_map(|it| Some((it.name.as_str(), amount(it)?))),
            )
        };
        Some(Self {
            policy: attribute(POLICY_ATTRIBUTE)?,
            scope: attribute(SCOPE_ATTRIBUTE).unwrap_or_default(),
            aligned: zones()
                .flat_map(|zone| &zone.resources)
                .map(|it| it.name.clone())
                .collect(),
            free: zones().map(free).collect(),
        })
    }

    /// The report of a node that had the zones `empty` and the resources `allocatable`. The
    /// scheduler refuses a pod that asks for what no zone lists, so each lists all that is not aligned.
    pub fn report(&self, empty: &Self, allocatable: &Resources) -> Topology {
        let attribute = |name: &str, value: &String| Attribute {
            name: name.to_owned(),
            value: value.clone(),
        };
        let names =
            BTreeSet::from_iter(self.aligned.iter().map(String::as_str).chain([CPU, MEMORY]));
        let zone = |(id, (free, all)): (usize, (&Resources, &Resources))| {
            let resource = |name: &&str| {
                let quantity = |of: &Resources| {
                    let of = if self.aligned.contains(*name) {
                        of
                    } else {
                        allocatable
                    };
                    IntOrString::String(written(name, of.get(name)))
                };
                ZoneResource {
                    name: (*name).to_owned(),
                    capacity: quantity(all),
                    allocatable: quantity(all),
                    available: quantity(free),
                }
            };
            Zone {
                name: format!("node-{id}"),
                type_: ZONE_TYPE.to_owned(),
                resources: names.iter().map(resource).collect(),
                ..Zone::default()
            }
        };
        Topology {
            zones: self
                .free
                .iter()
                .zip(&empty.free)
                .enumerate()
                .map(zone)
                .collect(),
            attributes: vec![
                attribute(SCOPE_ATTRIBUTE, &self.scope),
                attribute(POLICY_ATTRIBUTE, &self.policy),
            ],
            ..Topology::default()
        }
    }

    /// Whether a pod that fits no zone is refused.
    pub fn are_strict(&self) -> bool {
        ["single-numa-node", "restricted"].contains(&self.policy.as_str())
    }

    /// Gives the pod its share of the first zones that have it, and returns what each gave.
    /// `None` if it is refused, and then nothing is taken.
    pub fn admit(&mut self, pod: &Pinned) -> Option<Vec<Resources>> {
        let aligned = |needs: &Resources| {
            let mut needs = needs.clone();
            needs.retain(|name, _| self.aligned.contains(name));
            needs
        };
        let mut running = Vec::from_iter(pod.running.iter().map(aligned));
        let passing = Vec::from_iter(pod.passing.iter().map(aligned));
        if self.scope == "pod" {
            let mut whole = Resources::default();
            running.iter().for_each(|it| whole.add(it));
            passing.iter().for_each(|it| whole.raise_to(it));
            running = vec![whole];
        }
        let holding = |zones: &[Resources], needs: &Resources| {
            zones.iter().position(|zone| zone.covers(needs))
        };
        if self.are_strict() && passing.iter().any(|it| holding(&self.free, it).is_none()) {
            return None;
        }
        let (mut free, mut given) = (
            self.free.clone(),
            vec![Resources::default(); self.free.len()],
        );
        for mut needs in running {
            let first = holding(&free, &needs).or((!self.are_strict()).then_some(0))?;
            for (zone, given) in free.iter_mut().zip(&mut given).skip(first) {
                let part = Resources::from_iter(
                    needs
                        .iter()
                        .map(|(name, amount)| (name, amount.min(zone.get(name)))),
                );
                zone.subtract(&part);
                needs.subtract(&part);
                given.add(&part);
            }
        }
        self.free = free;
        Some(given)
    }

    /// Undoes [`Self::admit`].
    pub fn give_back(&mut self, given: &[Resources]) {
        self.free
            .iter_mut()
            .zip(given)
            .for_each(|(zone, part)| zone.add(part));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node_model::{Declared, NodeModel, needs};

    /// Two zones of 8 CPUs and 32 GiB. The first has the reserves, and the second the huge pages.
    fn node(policy: &str, scope: &str) -> NodeModel {
        let kubelet = json!({
            "topologyManagerPolicy": policy, "topologyManagerScope": scope, "cpuManagerPolicy": "static", "memoryManagerPolicy": "Static",
            "reservedSystemCPUs": "0-1", "reservedMemory": [{"numaNode": 0, "limits": {"memory": "1Gi"}}],
        });
        let settings = NodeSettings {
            kubelet: serde_json::from_value(kubelet).unwrap(),
            kernel_arguments: vec!["hugepagesz=1G hugepages=1:4".to_owned()],
        };
        let declared = Declared {
            numa_nodes: Some(2),
            ..Declared::default()
        };
        NodeModel::simulated(
            "m5.4xlarge",
            crate::shapes::lookup("m5.4xlarge").unwrap(),
            &declared,
            &settings,
        )
    }

    fn pod(cpus: &[&str]) -> Pinned {
        let containers = Vec::from_iter(cpus.iter().map(
            |cpu| json!({"name": "c", "resources": {"limits": {"cpu": cpu, "memory": "1Gi"}}}),
        ));
        needs(&serde_json::from_value(json!({"containers": containers})).unwrap())
            .unwrap()
            .1
    }

    #[test]
    fn reserves_and_huge_pages_come_out_of_their_own_zones() {
        let zones = node("restricted", "").zones.unwrap();
        assert_eq!(
            Vec::from_iter(zones.free.iter().map(Resources::to_string)),
            [
                "cpu=6, memory=31Gi",
                "cpu=8, hugepages-1Gi=4Gi, memory=28Gi"
            ]
        );
        assert_eq!(node("none", "").zones, None);
    }

    #[test]
    fn the_policy_and_the_scope_decide_what_has_to_fit_one_zone() {
        for (policy, scope, cpus, admitted) in [
            ("single-numa-node", "container", &["8"][..], 1),
            ("single-numa-node", "container", &["9"], 0),
            ("single-numa-node", "container", &["4"], 3),
            ("single-numa-node", "container", &["9500m"], 9),
            ("single-numa-node", "container", &["5", "5"], 1),
            ("single-numa-node", "pod", &["5", "5"], 0),
            ("best-effort", "pod", &["5", "5"], 9),
        ] {
            let mut zones = node(policy, scope).zones.unwrap();
            let count = (0..9).filter(|_| zones.admit(&pod(cpus)).is_some()).count();
            assert_eq!(count, admitted, "{policy} {scope} {cpus:?}");
        }
    }

    #[test]
    fn a_report_reads_back_and_what_is_given_back_is_free_again() {
        let node = node("single-numa-node", "pod");
        let empty = node.zones.unwrap();
        let mut zones = empty.clone();
        let given = zones.admit(&pod(&["7"])).unwrap();
        let report = zones.report(&empty, &node.allocatable);
        assert_eq!(
            [false, true].map(|it| Zones::reported(&report, it).unwrap()),
            [zones.clone(), empty.clone()]
        );
        assert_ne!(zones, empty);
        zones.give_back(&given);
        assert_eq!(zones, empty);
    }
}
