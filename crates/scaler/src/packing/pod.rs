//! What the scheduler sees of a pod.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{Hash, Hasher},
    sync::Arc,
};

use hostel_api::node_model::{BadQuantity, PODS, Pinned, Resources, needs};
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodTemplateSpec};
use kube::{ResourceExt, api::ObjectMeta};

use super::{
    Context, Labels, NodeShape,
    constraints::{Constraints, NODE_NAME},
    terms::{Term, Terms},
    worth,
};

/// Pods with equal shapes can stand in for each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodShape {
    /// Includes one of the resource `pods`.
    pub requests: Resources,
    /// Why it cannot be told where the pod would run.
    pub unfollowed: Option<String>,
    /// Values of [`NodeShape::pool`] whose nodes the scheduler has denied it, although they seemed to fit.
    pub avoided: BTreeSet<String>,
    pub(super) pinned: Pinned,
    pub(super) constraints: Constraints,
    pub(super) terms: Terms,
    pub(super) ports: Vec<HostPort>,
    /// Its volumes, counted by CSI driver.
    pub(super) attachments: Resources,
    pub(super) namespace: String,
    pub(super) labels: Labels,
    pub(super) is_terminating: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct HostPort {
    /// Such as `80/TCP`.
    pub name: String,
    /// `None` for all of the node's.
    address: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodGroup {
    pub pod: PodShape,
    pub count: u32,
}

impl PodShape {
    /// The node that a pod is bound to is left out: the shape is that of its replacement.
    /// A pod without a name stands for a template.
    pub fn of_pod(pod: &Pod, context: &Context) -> Result<Self, BadQuantity> {
        Self::of(
            &pod.namespace().unwrap_or_default(),
            &pod.metadata,
            pod.spec.as_ref(),
            context,
        )
    }

    /// As it is written, before admission.
    pub fn of_template(namespace: &str, template: &PodTemplateSpec) -> Result<Self, BadQuantity> {
        let labels = template.metadata.as_ref().and_then(|it| it.labels.clone());
        Self::of(
            namespace,
            &ObjectMeta {
                labels,
                ..ObjectMeta::default()
            },
            template.spec.as_ref(),
            &Context::default(),
        )
    }

    fn of(
        namespace: &str,
        meta: &ObjectMeta,
        spec: Option<&PodSpec>,
        context: &Context,
    ) -> Result<Self, BadQuantity> {
        let empty = PodSpec::default();
        let (spec, labels) = (
            spec.unwrap_or(&empty),
            meta.labels.clone().unwrap_or_default(),
        );
        let (mut requests, pinned) = needs(spec)?;
        requests.set(PODS, 1);
        let mut shape = Self {
            constraints: Constraints::of(spec),
            terms: Terms::of(namespace, &labels, spec, context),
            ports: host_ports(spec).collect(),
            labels,
            is_terminating: meta.deletion_timestamp.is_some(),
            requests,
            pinned,
            namespace: namespace.to_owned(),
            ..Self::default()
        };
        shape.unfollowed = shape
            .follow_volumes(meta.name.as_deref(), spec, context)
            .err();
        if let Some(claim) = spec.resource_claims.iter().flatten().next() {
            shape.unfollowed = Some(format!(
                "hostel cannot tell which node would meet its resource claim {}",
                claim.name
            ));
        }

        Ok(
            match spec
                .node_name
                .as_deref()
                .filter(|name| meta.name.is_none() && !name.is_empty())
            {
                Some(node) => shape.selecting(NODE_NAME, node),
                None => shape,
            },
        )
    }

    /// A pod that accepts any node without taints.
    pub fn needing(mut requests: Resources) -> Self {
        requests.set(PODS, 1);
        Self {
            requests,
            ..Self::default()
        }
    }

    pub(crate) fn selecting(mut self, key: &str, value: &str) -> Self {
        self.constraints
            .selector
            .insert(key.to_owned(), value.to_owned());
        self
    }

    /// All pods of `set` have to be on nodes with one value of the label `key`.
    pub(crate) fn together_in(mut self, key: &str, set: usize) -> Self {
        // No real label has such a key.
        let mark = ("pod set".to_owned(), set.to_string());
        self.terms
            .together
            .push(Term::on_label(key, &mark.0, &mark.1));
        self.labels.extend([mark]);
        self
    }

    /// Whether it may matter to the pod that a node with this label is on offer.
    pub(crate) fn could_use(&self, key: &str, value: &str) -> bool {
        self.constraints.ask_for(key, value) || self.terms.all().any(|it| it.key == key)
    }

    pub(crate) fn selects_on(&self, key: &str) -> bool {
        self.constraints.selector.contains_key(key)
    }

    /// The same pod without its labels, which differ within a set.
    pub(crate) fn unlabelled(&self) -> Self {
        Self {
            labels: Labels::new(),
            ..self.clone()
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
}

impl HostPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.name == other.name
            && self
                .address
                .as_ref()
                .zip(other.address.as_ref())
                .is_none_or(|(a, b)| a == b)
    }
}

/// Groups of `pods`, each with its last pod, the largest first. Pods that would begin more than `most` groups are left out.
pub(crate) fn alike<'a>(
    pods: &[&'a Arc<Pod>],
    nodes: &[NodeShape],
    context: &Context,
    most: usize,
) -> Vec<(PodGroup, &'a Arc<Pod>)> {
    let shapes = Vec::from_iter(
        pods.iter()
            .filter_map(|pod| Some((PodShape::of_pod(pod, context).ok()?, *pod))),
    );
    let residents = nodes
        .iter()
        .flat_map(|node| &node.pods)
        .flat_map(|it| &it.0.terms.apart);
    let terms = shapes
        .iter()
        .flat_map(|it| it.0.terms.all())
        .chain(residents);
    let selected = BTreeSet::from_iter(terms.flat_map(Term::label_keys).cloned());
    let mut groups = BTreeMap::<PodShape, (u32, &Arc<Pod>)>::new();
    for (mut shape, pod) in shapes {
        // The pods of a StatefulSet or an indexed Job differ in labels that nothing selects.
        shape.labels.retain(|key, _| selected.contains(key));
        if groups.len() < most || groups.contains_key(&shape) {
            let (count, last) = groups.entry(shape).or_insert((0, pod));
            (*count, *last) = (*count + 1, pod);
        }
    }
    let mut groups = Vec::from_iter(
        groups
            .into_iter()
            .map(|(pod, (count, last))| (PodGroup { pod, count }, last)),
    );
    groups.sort_by(|a, b| worth(&b.0.pod.requests).total_cmp(&worth(&a.0.pod.requests)));
    groups
}

fn host_ports(spec: &PodSpec) -> impl Iterator<Item = HostPort> {
    let sidecars = (spec.init_containers.iter().flatten())
        .filter(|container| container.restart_policy.as_deref() == Some("Always"));
    let ports = (spec.containers.iter().chain(sidecars)).flat_map(|it| it.ports.iter().flatten());
    ports.filter_map(|port| {
        let number = match spec.host_network {
            Some(true) => port.container_port,
            _ => port.host_port.filter(|number| *number > 0)?,
        };
        Some(HostPort {
            name: format!("{number}/{}", port.protocol.as_deref().unwrap_or("TCP")),
            address: port
                .host_ip
                .clone()
                .filter(|it| !["", "0.0.0.0"].contains(&it.as_str())),
        })
    })
}
