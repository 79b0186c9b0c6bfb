//! What the scheduler sees of a node.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hostel_api::{
    keys::NODE_POOL,
    node_model::{CPU, Declared, MEMORY, NodeModel, STORAGE, Zones, written},
    reported::{node_is_ready, pod_has_ended},
    shapes::Shape,
};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::ResourceExt;
use serde_json::{Map, json};

use super::{Context, Labels, NodeSettings, PodShape, Resources, constraints::NODE_NAME};

pub(super) const HOSTNAME: &str = "kubernetes.io/hostname";
/// The name of a node that has yet to be made. No selector can hold it as a value.
const UNNAMED: &str = "(new)";

/// One node, live or foreseen, with the room that it has left.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeShape {
    /// What [`Packing`](super::Packing) counts it under: an instance type, or a live node's name.
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// All that it has, by which its waste is judged.
    pub capacity: Resources,
    pub free: Resources,
    /// Only where a pod that fits none of them is refused.
    pub zones: Option<Zones>,
    /// It takes no pods, but it and its pods count for those of other nodes.
    pub is_closed: bool,
    /// How many more volumes it can have, for the CSI drivers that have a limit.
    pub(super) attachable: BTreeMap<String, u64>,
    /// With how many there are of each.
    pub(super) pods: Vec<(Arc<PodShape>, u32)>,
    /// Whether one of `pods` has an anti-affinity. Most nodes can then be passed over.
    pub(super) repels: bool,
}

/// Why a pod cannot go on a node.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("lacks the label {0}")]
    Label(String),
    #[error("does not match the required node affinity")]
    Affinity,
    #[error("has the taint {0}, which is not tolerated")]
    Taint(String),
    #[error("has {} of {resource} left, not {}", written(resource, *free), written(resource, *needed))]
    Short {
        resource: String,
        free: u64,
        needed: u64,
    },
    #[error("has a pod that holds host port {0}")]
    Port(String),
    #[error("cannot reach the pod's volumes")]
    Volume,
    #[error("can attach no more volumes of {0}")]
    Attachments(String),
    #[error("has no NUMA zone with room for the pod")]
    Zones,
    #[error("is of a pool whose nodes the scheduler has lately denied such pods")]
    Denied,
    #[error("breaks the pod's affinity on {0}")]
    Together(String),
    #[error("breaks an anti-affinity on {0}")]
    Apart(String),
    #[error("breaks the pod's topology spread on {0}")]
    Spread(String),
}

impl NodeShape {
    /// A node that has yet to be made.
    pub fn foreseen(name: &str, model: NodeModel) -> Self {
        let node = Self {
            labels: model.labels,
            taints: model.taints,
            capacity: model.capacity,
            free: model.allocatable,
            zones: model.zones.filter(Zones::are_strict),
            ..Self::default()
        };
        node.renamed(name)
    }

    pub fn simulated(instance_type: &str, shape: Shape) -> Self {
        Self::foreseen(
            instance_type,
            NodeModel::simulated(
                instance_type,
                shape,
                &Declared::default(),
                &NodeSettings::default(),
            ),
        )
    }

    /// A worker of an OpenShift cluster, with that product's default reservations.
    pub fn cloud(instance_type: &str, shape: Shape) -> Self {
        let reserved = json!({CPU: "500m", MEMORY: "1Gi", STORAGE: "1Gi"});
        let kubelet = [("systemReserved", reserved), ("maxPods", json!(250))];
        let settings = NodeSettings {
            kubelet: Map::from_iter(kubelet.map(|(name, value)| (name.to_owned(), value))),
            kernel_arguments: Vec::new(),
        };
        let model =
            NodeModel::virtual_machine(instance_type, shape, None, &Declared::default(), &settings);
        let mut node = Self::foreseen(instance_type, model);
        node.label("node-role.kubernetes.io/worker", "");
        node
    }

    /// A live node, as if it ran nothing.
    pub fn of_node(node: &Node, context: &Context) -> Self {
        let name = node.name_any();
        let drivers = context
            .drivers
            .get(&name)
            .into_iter()
            .flat_map(|it| &it.spec.drivers);
        let status = node.status.as_ref();
        let read = |amounts: Option<_>| {
            (amounts.and_then(|amounts| Resources::parse(amounts).ok())).unwrap_or_default()
        };
        let mut shape = Self {
            name: name.clone(),
            labels: node.labels().clone(),
            taints: (node.spec.as_ref().and_then(|it| it.taints.clone())).unwrap_or_default(),
            capacity: read(status.and_then(|it| it.capacity.as_ref())),
            free: read(status.and_then(|it| it.allocatable.as_ref())),
            zones: reported_zones(&name, context, true),
            attachable: drivers
                .filter_map(|it| {
                    Some((
                        it.name.clone(),
                        it.allocatable.as_ref()?.count?.try_into().ok()?,
                    ))
                })
                .collect(),
            ..Self::default()
        };
        shape.label(NODE_NAME, &name);
        shape
    }

    /// Another node like this one, which has yet to be made.
    pub fn renamed(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self.label(HOSTNAME, UNNAMED);
        self.label(NODE_NAME, UNNAMED);
        self
    }

    /// The node once it runs the daemons that accept its labels and taints.
    pub fn with_daemons(mut self, daemons: &[Arc<PodShape>]) -> Self {
        for daemon in daemons {
            if self.room_for(daemon, 1) > 0 {
                self.place(daemon, 1);
            }
        }
        self
    }

    /// Takes over what an empty node of this type has shown. Devices that it lacks may only be late.
    pub(crate) fn correct_by(&mut self, sample: &Self) {
        let devices = self.free.devices();
        self.free.clone_from(&sample.free);
        self.free.raise_to(&devices);
        self.zones = sample.zones.clone().or(self.zones.take());
        self.attachable.clone_from(&sample.attachable);
    }

    /// Gives a node that reports no zones those that it should have, less what its pods would take.
    pub(crate) fn assume_zones(&mut self, empty: &Zones) {
        let mut zones = empty.clone();
        for (pod, _) in &self.pods {
            zones.admit(&pod.pinned);
        }
        self.zones.get_or_insert(zones);
    }

    /// The name of its NodePool, or else its own.
    pub fn pool(&self) -> &String {
        self.labels.get(NODE_POOL).unwrap_or(&self.name)
    }

    /// Whether the pod accepts the node's labels and taints.
    pub fn admits(&self, pod: &PodShape) -> bool {
        pod.constraints.hold(&self.labels, &self.taints)
    }

    /// How many such pods fit, up to `most`, whatever runs on other nodes.
    pub fn room_for(&self, pod: &PodShape, most: u32) -> u32 {
        let by_amount = (pod.requests.iter()).map(|(name, each)| self.free.get(name) / each);
        let by_volumes = (pod.attachments.iter())
            .filter_map(|(driver, each)| Some(self.attachable.get(driver)? / each));
        let most = if pod.ports.is_empty() {
            most
        } else {
            most.min(1)
        };
        let room = by_amount.chain(by_volumes).fold(most.into(), u64::min) as u32;
        if room == 0
            || self.is_closed
            || !self.admits(pod)
            || self.is_avoided_by(pod)
            || self.taken_port(pod).is_some()
        {
            return 0;
        }
        match self
            .zones
            .as_ref()
            .filter(|_| !pod.pinned.is_empty())
            .cloned()
        {
            Some(mut zones) => (0..room)
                .take_while(|_| zones.admit(&pod.pinned).is_some())
                .count() as u32,
            None => room,
        }
    }

    /// Why [`Self::room_for`] is 0 on a node that is open.
    pub fn check(&self, pod: &PodShape) -> Result<(), Misfit> {
        let short = pod.requests.iter().find_map(|(name, needed)| {
            let free = self.free.get(name);
            (free < needed).then(|| Misfit::Short {
                resource: name.to_owned(),
                free,
                needed,
            })
        });
        let full = (pod.attachments.iter())
            .find(|(driver, each)| self.attachable.get(*driver).is_some_and(|left| left < each));
        (pod.constraints.misfit(&self.labels, &self.taints))
            .or(short)
            .or(self.taken_port(pod).cloned().map(Misfit::Port))
            .or(full.map(|it| Misfit::Attachments(it.0.to_owned())))
            .or(self.is_avoided_by(pod).then_some(Misfit::Denied))
            .or((self.room_for(pod, 1) == 0).then_some(Misfit::Zones))
            .map_or(Ok(()), Err)
    }

    fn is_avoided_by(&self, pod: &PodShape) -> bool {
        !pod.avoided.is_empty() && pod.avoided.contains(self.pool())
    }

    fn taken_port<'a>(&self, pod: &'a PodShape) -> Option<&'a String> {
        let held = || self.pods.iter().flat_map(|it| &it.0.ports);
        Some(
            &pod.ports
                .iter()
                .find(|port| held().any(|it| it.clashes_with(port)))?
                .name,
        )
    }

    /// Takes the room of `count` such pods, whether or not they fit.
    pub fn place(&mut self, pod: &Arc<PodShape>, count: u32) {
        for (name, each) in pod.requests.iter() {
            self.free.reduce(name, each.saturating_mul(count.into()));
        }
        for (driver, each) in pod.attachments.iter() {
            if let Some(left) = self.attachable.get_mut(driver) {
                *left = left.saturating_sub(each * u64::from(count));
            }
        }
        if let Some(zones) = self.zones.as_mut().filter(|_| !pod.pinned.is_empty()) {
            for _ in 0..count {
                zones.admit(&pod.pinned);
            }
        }
        self.repels |= !pod.terms.apart.is_empty();
        match self.pods.last_mut().filter(|it| Arc::ptr_eq(&it.0, pod)) {
            Some((_, held)) => *held += count,
            None => self.pods.push((pod.clone(), count)),
        }
    }

    fn label(&mut self, key: &str, value: &str) {
        self.labels.insert(key.to_owned(), value.to_owned());
    }
}

pub(crate) fn reported_zones(node: &str, context: &Context, is_empty: bool) -> Option<Zones> {
    Zones::reported(&context.reports.get(node)?.spec, is_empty).filter(Zones::are_strict)
}

/// The nodes with what runs on them. Those that are not Ready, or are cordoned, are closed.
pub fn live_nodes<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    pods: impl IntoIterator<Item = &'a Pod>,
    context: &Context,
) -> Vec<NodeShape> {
    let occupants = occupants(pods);
    let shape = |node: &Node| {
        let mut shape = NodeShape {
            zones: None,
            ..NodeShape::of_node(node, context)
        };
        let pods = occupants.get(shape.name.as_str()).into_iter().flatten();
        for pod in pods.filter_map(|pod| PodShape::of_pod(pod, context).ok()) {
            shape.place(&Arc::new(pod), 1);
        }
        // Only the report knows which zones the pods have.
        shape.zones = reported_zones(&shape.name, context, false);
        shape.is_closed =
            !is_ready(node) || node.spec.as_ref().and_then(|it| it.unschedulable) == Some(true);
        shape
    };
    nodes.into_iter().map(shape).collect()
}

/// The node controller lifts it a moment after a node is Ready.
pub(crate) const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";

pub(crate) fn is_ready(node: &Node) -> bool {
    node.metadata.deletion_timestamp.is_none() && node_is_ready(node)
}

/// The pods that hold room, by node name. The scheduler keeps room for a pod that it has nominated.
pub(crate) fn occupants<'a>(
    pods: impl IntoIterator<Item = &'a Pod>,
) -> HashMap<&'a str, Vec<&'a Pod>> {
    let mut by_node = HashMap::<_, Vec<_>>::new();
    for pod in pods {
        let nominated = || pod.status.as_ref()?.nominated_node_name.as_deref();
        if let Some(node) = pod
            .spec
            .as_ref()
            .and_then(|it| it.node_name.as_deref())
            .or_else(nominated)
            && !pod_has_ended(pod)
        {
            by_node.entry(node).or_default().push(pod);
        }
    }
    by_node
}
