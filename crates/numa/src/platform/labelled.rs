//! Plain Kubernetes, where a pool is the nodes that share the value of a label.

use std::collections::BTreeSet;

use async_trait::async_trait;
use hostel_api::{name_syntax::is_label_value, numa::NodeGroup};
use hostel_reconcile::{Cache, Connection};
use k8s_openapi::api::core::v1::Node;

use super::{Platform, Pool, by_label, choices, invalid};
use crate::{
    progress::Fault,
    singleton::{Wake, follow_nodes, label},
};

/// Annotation `true` on a group whose pool has yet to get its first node.
pub(crate) const MAY_BE_EMPTY: &str = "hostel.dev/may-be-empty";

pub(super) struct Labelled {
    label: String,
    nodes: Cache<Node>,
}

impl Labelled {
    pub fn new(cluster: &Connection, label: String) -> Self {
        Self {
            label,
            nodes: cluster.cache(),
        }
    }
}

#[async_trait]
impl Platform for Labelled {
    async fn follow(&self, wake: &Wake) {
        follow_nodes(&self.nodes, wake).await;
    }

    /// Nothing here stands for a pool without nodes, so its exporter is the evidence that it had some.
    fn resolve(&self, groups: &[NodeGroup], served: &BTreeSet<String>) -> Result<Vec<Pool>, Fault> {
        let nodes = self.nodes.all();
        let values = nodes.iter().filter_map(|node| label(&**node, &self.label));
        let present: BTreeSet<String> = values.map(str::to_owned).collect();
        let pools = by_label(&self.label, groups)?;
        for (pool, group) in pools.iter().zip(groups) {
            let name = &pool.name;
            if !is_label_value(name) {
                let problem = format!(
                    "names pool {name:?}, which cannot be the value of a label; correct poolName"
                );
                return Err(invalid(pool.group, problem));
            }
            let may_be_empty = group
                .annotations
                .get(MAY_BE_EMPTY)
                .is_some_and(|it| it == "true");
            if !(present.contains(name) || served.contains(name) || may_be_empty) {
                let problem = format!(
                    "names pool {name:?}, but no node has the label {}={name}; correct poolName ({}), \
                     or give the group the annotation {MAY_BE_EMPTY}: \"true\"",
                    self.label,
                    choices(&present)
                );
                return Err(invalid(pool.group, problem));
            }
        }
        Ok(pools)
    }
}
