//! What the scheduler sees of a pod.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{Hash, Hasher},
};

use hostel_api::node_model::{BadQuantity, PODS, Resources};
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Pod, PodAffinityTerm, PodSpec, PodTemplateSpec, ResourceRequirements},
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};

use super::{
    constraints::{Constraints, selects},
    node::HOSTNAME,
};

/// Pods with equal shapes can stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodShape {
    /// Includes one of the resource `pods`.
    pub requests: Resources,
    /// It also depends on other pods' places or on volumes, in ways that packing does not follow.
    pub has_other_needs: bool,
    pub(super) constraints: Constraints,
    /// What only one pod of a node can have: a host port, or an anti-affinity to its own kind.
    pub(super) claims: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodGroup {
    pub pod: PodShape,
    pub count: u32,
}

impl PodShape {
    /// The node that a pod is bound to is left out: the shape is that of its replacement.
    pub fn of_pod(pod: &Pod) -> Result<Self, BadQuantity> {
        let empty = PodSpec::default();
        Self::of(&pod.metadata, pod.spec.as_ref().unwrap_or(&empty))
    }

    pub fn of_template(template: &PodTemplateSpec) -> Result<Self, BadQuantity> {
        let empty = (ObjectMeta::default(), PodSpec::default());
        let spec = template.spec.as_ref().unwrap_or(&empty.1);
        let mut shape = Self::of(template.metadata.as_ref().unwrap_or(&empty.0), spec)?;
        if let Some(node) = spec.node_name.as_deref().filter(|name| !name.is_empty()) {
            shape.constraints.pin_to(node);
        }
        Ok(shape)
    }

    /// A pod that accepts any node without taints.
    pub fn from_requests(
        requests: &BTreeMap<String, Quantity>,
        limits: &BTreeMap<String, Quantity>,
    ) -> Result<Self, BadQuantity> {
        Ok(Self::needing(defaulted(Some(requests), Some(limits))?))
    }

    pub fn needing(mut requests: Resources) -> Self {
        requests.set(PODS, 1);
        Self {
            requests,
            has_other_needs: false,
            constraints: Constraints::default(),
            claims: BTreeSet::new(),
        }
    }

    /// About how many bytes its names and values take.
    pub(crate) fn size(&self) -> u64 {
        struct Tally(u64);
        impl Hasher for Tally {
            fn write(&mut self, bytes: &[u8]) {
                self.0 += bytes.len() as u64;
            }

            fn finish(&self) -> u64 {
                self.0
            }
        }
        let mut tally = Tally(0);
        self.hash(&mut tally);
        tally.finish()
    }

    /// The same pod, were it indifferent to the node label `key`.
    pub fn without_label(mut self, key: &str) -> Self {
        self.constraints.forget(key);
        self
    }

    fn of(meta: &ObjectMeta, spec: &PodSpec) -> Result<Self, BadQuantity> {
        let mut shape = Self::needing(requests(spec)?);
        shape.constraints = Constraints::of(spec);
        shape.claims.extend(host_ports(spec));

        let affinity = spec.affinity.as_ref();
        let apart = affinity
            .and_then(|it| it.pod_anti_affinity.as_ref())
            .and_then(|it| {
                it.required_during_scheduling_ignored_during_execution
                    .as_ref()
            });
        for term in apart.into_iter().flatten() {
            match one_per_node(meta, term) {
                Some(claim) => shape.claims.extend([claim]),
                None => shape.has_other_needs = true,
            }
        }
        let together = affinity
            .and_then(|it| it.pod_affinity.as_ref())
            .and_then(|it| {
                it.required_during_scheduling_ignored_during_execution
                    .as_ref()
            });
        let mut spreads = spec.topology_spread_constraints.iter().flatten();
        let mut volumes = spec.volumes.iter().flatten();
        shape.has_other_needs |= together.is_some_and(|terms| !terms.is_empty())
            || spreads.any(|spread| spread.when_unsatisfiable == "DoNotSchedule")
            || volumes.any(|volume| volume.persistent_volume_claim.is_some())
            || spec.resource_claims.iter().flatten().next().is_some();
        Ok(shape)
    }
}

/// The pods that these DaemonSets would put on a new node.
pub fn daemons<'a>(sets: impl IntoIterator<Item = &'a DaemonSet>) -> Vec<PodShape> {
    sets.into_iter()
        .filter(|set| set.metadata.deletion_timestamp.is_none())
        .filter_map(|set| PodShape::of_template(&set.spec.as_ref()?.template).ok())
        .collect()
}

/// The most that the pod needs at any time of its life.
fn requests(spec: &PodSpec) -> Result<Resources, BadQuantity> {
    let of = |resources: &Option<ResourceRequirements>| match resources {
        Some(it) => defaulted(it.requests.as_ref(), it.limits.as_ref()),
        None => Ok(Resources::default()),
    };
    let (mut running, mut peak) = (Resources::default(), Resources::default());
    for container in spec.init_containers.iter().flatten() {
        let mut now = of(&container.resources)?;
        now.add(&running);
        peak.raise_to(&now);
        if container.restart_policy.as_deref() == Some("Always") {
            running = now;
        }
    }
    for container in &spec.containers {
        running.add(&of(&container.resources)?);
    }
    peak.raise_to(&running);

    // A request of the whole pod replaces its containers'. A limit only stands in where they have none.
    let asked = spec.resources.as_ref().and_then(|it| it.requests.as_ref());
    for (name, amount) in of(&spec.resources)?.iter() {
        if asked.is_some_and(|asked| asked.contains_key(name)) || peak.get(name) == 0 {
            peak.set(name, amount);
        }
    }
    peak.add(&defaulted(spec.overhead.as_ref(), None)?);
    Ok(peak)
}

/// A limit without a request is a request too. The API server fills that in for pods, but not
/// for templates.
fn defaulted(
    requests: Option<&BTreeMap<String, Quantity>>,
    limits: Option<&BTreeMap<String, Quantity>>,
) -> Result<Resources, BadQuantity> {
    let mut amounts = limits.cloned().unwrap_or_default();
    amounts.extend(requests.cloned().unwrap_or_default());
    Resources::parse(&amounts)
}

fn host_ports(spec: &PodSpec) -> impl Iterator<Item = String> {
    let sidecars = (spec.init_containers.iter().flatten())
        .filter(|container| container.restart_policy.as_deref() == Some("Always"));
    let ports = (spec.containers.iter().chain(sidecars)).flat_map(|it| it.ports.iter().flatten());
    ports.filter_map(|port| {
        let number = match spec.host_network {
            Some(true) => port.container_port,
            _ => port.host_port.filter(|number| *number > 0)?,
        };
        let protocol = port.protocol.as_deref().unwrap_or("TCP");
        Some(format!("host port {number}/{protocol}"))
    })
}

fn one_per_node(meta: &ObjectMeta, term: &PodAffinityTerm) -> Option<String> {
    let selector = term.label_selector.as_ref();
    let is_plain = term.topology_key == HOSTNAME
        && term.namespace_selector.is_none()
        && term.namespaces.as_ref().is_none_or(Vec::is_empty);
    if !is_plain || !selects(selector, meta.labels.as_ref().unwrap_or(&BTreeMap::new())) {
        return None;
    }
    let namespace = meta.namespace.as_deref().unwrap_or_default();
    let selector = serde_json::to_string(&selector).ok()?;
    Some(format!("the one place for {selector} of {namespace:?}"))
}
