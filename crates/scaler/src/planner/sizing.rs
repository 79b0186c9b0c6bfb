//! How many nodes of which types a workload needs.

use std::collections::BTreeMap;

use crate::{
    Terms,
    demand::PodSet,
    packing::{NodeShape, PodGroup, PodShape, pack, pack_within},
};

/// Nodes by instance type.
pub(super) type Need = BTreeMap<String, u32>;
type Labels = BTreeMap<String, String>;

/// The nodes that could be made.
#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog {
    /// By instance type, before DaemonSets.
    pub shapes: BTreeMap<String, NodeShape>,
    /// The types for pods that name none.
    pub choices: Vec<String>,
    pub daemons: Vec<PodShape>,
}

impl Catalog {
    fn shape(&self, instance_type: &str, labels: &Labels) -> Option<NodeShape> {
        let mut shape = self.shapes.get(instance_type)?.clone();
        shape.name = instance_type.to_owned();
        shape.labels.extend(labels.clone());
        Some(shape.with_daemons(&self.daemons))
    }

    /// The error says why the workload can never be met under `terms`.
    pub(super) fn size(
        &self,
        sets: &[PodSet],
        labels: &Labels,
        terms: &Terms,
    ) -> Result<Need, String> {
        let mut by_type = BTreeMap::<Option<&str>, Vec<PodGroup>>::new();
        for set in sets {
            let groups = by_type.entry(set.instance_type.as_deref()).or_default();
            groups.push(set.pods.clone());
        }
        let mut need = Need::new();
        // Named types first: the free choice then knows how much of the cap is left.
        for (instance_type, groups) in by_type.into_iter().rev() {
            let left = terms.max_nodes.saturating_sub(need.values().sum());
            let nodes = match instance_type {
                Some(name) => {
                    Need::from([(name.to_owned(), self.count(name, &groups, labels, terms)?)])
                }
                None => self.choose(&groups, labels, left)?,
            };
            for (name, count) in nodes {
                *need.entry(name).or_default() += count;
            }
        }
        match need.values().sum::<u32>() {
            total if total > terms.max_nodes => Err(format!(
                "it needs {total} nodes, and the limit is {}",
                terms.max_nodes
            )),
            _ => Ok(need),
        }
    }

    /// The nodes that hold the whole workload, if it can run on this type alone.
    pub(super) fn size_on(
        &self,
        name: &str,
        sets: &[PodSet],
        labels: &Labels,
        terms: &Terms,
    ) -> Option<u32> {
        let may_use = |set: &PodSet| match &set.instance_type {
            Some(named) => named == name,
            None => self.shapes.contains_key(name),
        };
        let groups = sets
            .iter()
            .map(|set| may_use(set).then(|| set.pods.clone()));
        let groups: Vec<_> = groups.collect::<Option<_>>()?;
        self.count(name, &groups, labels, terms).ok()
    }

    fn count(
        &self,
        name: &str,
        groups: &[PodGroup],
        labels: &Labels,
        terms: &Terms,
    ) -> Result<u32, String> {
        if let Some(allowed) = &terms.instance_types
            && !allowed.iter().any(|allowed| allowed == name)
        {
            return Err(format!(
                "the instance type {name} is not allowed; use one of {}",
                allowed.join(", ")
            ));
        }
        match self.shape(name, labels) {
            Some(shape) => pack(groups, &[shape])
                .map(|packing| packing.nodes.values().sum())
                .map_err(|unfit| unfit.to_string()),
            // With the hardware unknown, only a node for each pod is sure to be enough.
            None => Ok(groups.iter().map(|group| group.count).sum()),
        }
    }

    fn choose(&self, groups: &[PodGroup], labels: &Labels, max_nodes: u32) -> Result<Need, String> {
        let shapes = self.choices.iter().filter_map(|it| self.shape(it, labels));
        let shapes: Vec<_> = shapes.collect();
        if shapes.is_empty() {
            return Err("the hardware of the allowed instance types is unknown; describe it in the CapacityPolicy's spec.shapes".to_owned());
        }
        pack_within(groups, &shapes, max_nodes)
            .map(|packing| packing.nodes)
            .map_err(|unfit| unfit.to_string())
    }
}
