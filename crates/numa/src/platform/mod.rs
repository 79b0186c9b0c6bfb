//! What a pool is: a NodePool, a MachineConfigPool, or the nodes that have some label.

mod hosted;
mod labelled;
mod openshift;

use std::collections::BTreeSet;

use async_trait::async_trait;
use hostel_api::{keys::NODE_POOL, numa::NodeGroup};
use hostel_reconcile::{Connection, Filter};
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::LabelSelector};

use self::openshift::{Infrastructure, MachineConfigPool};
pub(crate) use self::{hosted::Fleet, labelled::MAY_BE_EMPTY};
use crate::{exporter::TopologyManager, progress::Fault, singleton::Wake};

#[async_trait]
pub trait Platform: Send + Sync {
    /// Calls `wake` whenever [`Platform::resolve`] may give another answer. Returns when it can give one.
    async fn follow(&self, wake: &Wake);

    /// The pools of `groups`, each of which has either a name or a selector. `served` has the pools
    /// that have an exporter already.
    fn resolve(&self, groups: &[NodeGroup], served: &BTreeSet<String>) -> Result<Vec<Pool>, Fault>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// Its group's index.
    pub(crate) group: usize,
    pub(crate) name: String,
    pub(crate) nodes: LabelSelector,
    pub(crate) topology_manager: TopologyManager,
    /// Whether it is paused, if it is a MachineConfigPool.
    pub(crate) paused: Option<bool>,
}

impl Pool {
    /// The nodes whose `label` has the pool's name.
    fn labelled(group: usize, label: &str, name: String) -> Self {
        Self {
            group,
            nodes: LabelSelector {
                match_labels: Some([(label.to_owned(), name.clone())].into()),
                match_expressions: None,
            },
            name,
            topology_manager: TopologyManager::default(),
            paused: None,
        }
    }
}

/// The platform of a cluster that the operator runs inside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    Hosted,
    OpenShift,
    Kubernetes { pool_label: String },
}

impl Choice {
    /// `None` for plain Kubernetes, where only the user knows which label tells pools apart.
    pub async fn detect(cluster: &Connection) -> hostel_reconcile::Result<Option<Self>> {
        let infrastructure = cluster.get::<Infrastructure>("", "cluster").await?;
        if infrastructure.is_some_and(|it| it.has_external_control_plane()) {
            return Ok(Some(Self::Hosted));
        }
        match cluster.list::<MachineConfigPool>(Filter::default()).await {
            Ok(_) => return Ok(Some(Self::OpenShift)),
            Err(error) if error.is_not_found() => {}
            Err(error) => return Err(error),
        }
        let pooled = cluster.list::<Node>(Filter::labels(NODE_POOL)).await?;
        Ok((!pooled.is_empty()).then_some(Self::Hosted))
    }

    pub fn connect(self, cluster: &Connection) -> Box<dyn Platform> {
        match self {
            Self::Hosted => Box::new(hosted::Inside::new(cluster)),
            Self::OpenShift => Box::new(openshift::OpenShift::new(cluster)),
            Self::Kubernetes { pool_label } => {
                Box::new(labelled::Labelled::new(cluster, pool_label))
            }
        }
    }
}

pub(crate) const INVALID_GROUP: &str = "ValidationErrorUnderNodeGroups";

/// `problem` goes on from the group's path, and ends with the remedy.
pub(crate) fn invalid(group: usize, problem: impl std::fmt::Display) -> Fault {
    Fault::new(
        INVALID_GROUP,
        format_args!("spec.nodeGroups[{group}] {problem}"),
    )
}

/// The groups' pools where a pool is the nodes whose `label` has its name.
fn by_label(label: &str, groups: &[NodeGroup]) -> Result<Vec<Pool>, Fault> {
    let pool = |(index, group): (usize, &NodeGroup)| {
        let problem = "has a machineConfigPoolSelector, but this cluster has no MachineConfigPools; use poolName";
        let name = group
            .pool_name
            .clone()
            .ok_or_else(|| invalid(index, problem))?;
        Ok(Pool::labelled(index, label, name))
    };
    groups.iter().enumerate().map(pool).collect()
}

/// For a message: the names to choose from.
fn choices(names: &BTreeSet<String>) -> String {
    const SHOWN: usize = 10;
    let shown: Vec<&str> = names.iter().take(SHOWN).map(String::as_str).collect();
    match names.len() {
        0 => "there is none".to_owned(),
        1..=SHOWN => format!("there are: {}", shown.join(", ")),
        _ => format!("there are: {}, ...", shown.join(", ")),
    }
}
