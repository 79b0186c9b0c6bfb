//! What the scheduler sees of a node.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hostel_api::{
    node_model::{CPU, MEMORY, NodeModel, STORAGE, written},
    reported::{node_is_ready, pod_has_ended},
    shapes::Shape,
};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::ResourceExt;
use serde_json::{Map, json};

use super::{NodeSettings, PodGroup, PodShape, Resources, constraints::NODE_NAME};

pub(super) const HOSTNAME: &str = "kubernetes.io/hostname";
/// The name of a node that has yet to be made. No selector can hold it as a value.
const UNNAMED: &str = "(new)";

/// One node, live or foreseen, with the room that it has left.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeShape {
    /// What [`Packing`](super::Packing) counts it under: an instance type, or a live node's name.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// All that it has, by which its waste is judged.
    pub capacity: Resources,
    pub free: Resources,
    pub(super) claimed: BTreeSet<String>,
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
    #[error("has a pod that holds {0}")]
    Claimed(String),
}

impl NodeShape {
    /// A node that has yet to be made.
    pub fn foreseen(name: &str, model: NodeModel) -> Self {
        let node = Self {
            labels: model.labels,
            taints: model.taints,
            capacity: model.capacity,
            free: model.allocatable,
            ..Self::default()
        };
        node.renamed(name)
    }

    pub fn simulated(instance_type: &str, shape: Shape) -> Self {
        Self::foreseen(instance_type, NodeModel::simulated(instance_type, shape))
    }

    /// A worker of an OpenShift cluster, with that product's default reservations.
    pub fn cloud(instance_type: &str, shape: Shape) -> Self {
        let reserved = json!({CPU: "500m", MEMORY: "1Gi", STORAGE: "1Gi"});
        let kubelet = [("systemReserved", reserved), ("maxPods", json!(250))];
        let settings = NodeSettings {
            kubelet: Map::from_iter(kubelet.map(|(name, value)| (name.to_owned(), value))),
            kernel_arguments: Vec::new(),
        };
        let model = NodeModel::virtual_machine(instance_type, shape, None, &settings);
        let mut node = Self::foreseen(instance_type, model);
        node.label("node-role.kubernetes.io/worker", "");
        node
    }

    /// A live node, as if it ran nothing.
    pub fn of_node(node: &Node) -> Self {
        let status = node.status.as_ref();
        let read = |amounts: Option<_>| {
            (amounts.and_then(|amounts| Resources::parse(amounts).ok())).unwrap_or_default()
        };
        let mut shape = Self {
            name: node.name_any(),
            labels: node.labels().clone(),
            taints: (node.spec.as_ref().and_then(|it| it.taints.clone())).unwrap_or_default(),
            capacity: read(status.and_then(|it| it.capacity.as_ref())),
            free: read(status.and_then(|it| it.allocatable.as_ref())),
            claimed: BTreeSet::new(),
        };
        shape.label(NODE_NAME, &node.name_any());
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
    pub fn with_daemons(mut self, daemons: &[PodShape]) -> Self {
        for daemon in daemons {
            if self.room_for(daemon) > 0 {
                self.place(daemon);
            }
        }
        self
    }

    /// Whether the pod accepts the node's labels and taints.
    pub fn admits(&self, pod: &PodShape) -> bool {
        pod.constraints.hold(&self.labels, &self.taints)
    }

    /// How many such pods fit.
    pub fn room_for(&self, pod: &PodShape) -> u64 {
        let by_amount = (pod.requests.iter()).map(|(name, each)| self.free.get(name) / each);
        match by_amount.min().unwrap_or(u64::MAX) {
            0 => 0,
            _ if !self.admits(pod) || !pod.claims.is_disjoint(&self.claimed) => 0,
            _ if !pod.claims.is_empty() => 1,
            room => room,
        }
    }

    pub fn check(&self, pod: &PodShape) -> Result<(), Misfit> {
        let short = pod.requests.iter().find_map(|(name, needed)| {
            let free = self.free.get(name);
            (free < needed).then(|| Misfit::Short {
                resource: name.to_owned(),
                free,
                needed,
            })
        });
        let claimed = pod.claims.intersection(&self.claimed).next();
        (pod.constraints.misfit(&self.labels, &self.taints))
            .or(short)
            .or(claimed.cloned().map(Misfit::Claimed))
            .map_or(Ok(()), Err)
    }

    /// Takes the pod's room, whether or not it fits.
    pub fn place(&mut self, pod: &PodShape) {
        self.place_many(pod, 1);
    }

    fn place_many(&mut self, pod: &PodShape, count: u32) {
        for (name, each) in pod.requests.iter() {
            self.free.reduce(name, each.saturating_mul(count.into()));
        }
        self.claimed.extend(pod.claims.iter().cloned());
    }

    fn label(&mut self, key: &str, value: &str) {
        self.labels.insert(key.to_owned(), value.to_owned());
    }
}

/// Puts as many of the group's pods as fit on `nodes`, first node first, and says how many.
pub fn fill(nodes: &mut [NodeShape], group: &PodGroup) -> u32 {
    let mut left = group.count;
    for node in nodes {
        if left == 0 {
            break;
        }
        let count = left.min(node.room_for(&group.pod).try_into().unwrap_or(u32::MAX));
        if count > 0 {
            node.place_many(&group.pod, count);
            left -= count;
        }
    }
    group.count - left
}

/// The nodes that take pods now, less what runs on them.
pub fn free_room<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    pods: impl IntoIterator<Item = &'a Pod>,
) -> Vec<NodeShape> {
    let occupants = occupants(pods);
    let is_open = |node: &&Node| {
        is_ready(node) && node.spec.as_ref().and_then(|it| it.unschedulable) != Some(true)
    };
    let room = |node| {
        let mut shape = NodeShape::of_node(node);
        let pods = occupants.get(shape.name.as_str()).into_iter().flatten();
        for pod in pods.filter_map(|pod| PodShape::of_pod(pod).ok()) {
            shape.place(&pod);
        }
        shape
    };
    nodes.into_iter().filter(is_open).map(room).collect()
}

/// The node controller lifts it a moment after a node is Ready.
pub(crate) const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";

pub(crate) fn is_ready(node: &Node) -> bool {
    node.metadata.deletion_timestamp.is_none() && node_is_ready(node)
}

/// The pods that hold room, by node name.
pub(crate) fn occupants<'a>(
    pods: impl IntoIterator<Item = &'a Pod>,
) -> HashMap<&'a str, Vec<&'a Pod>> {
    let mut by_node = HashMap::<_, Vec<_>>::new();
    for pod in pods {
        if let Some(node) = pod.spec.as_ref().and_then(|it| it.node_name.as_deref())
            && !pod_has_ended(pod)
        {
            by_node.entry(node).or_default().push(pod);
        }
    }
    by_node
}
