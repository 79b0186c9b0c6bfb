//! OCM's two kinds of pool, and how they differ.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    backend::{Pool, PoolSpec},
    claim,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// Of a cluster with a hosted control plane.
    NodePool,
    MachinePool,
}

impl PoolKind {
    pub(super) fn collection(self) -> &'static str {
        match self {
            Self::NodePool => "node_pools",
            Self::MachinePool => "machine_pools",
        }
    }

    pub(super) fn max_name_length(self) -> usize {
        match self {
            Self::NodePool => 15,
            Self::MachinePool => 30,
        }
    }

    /// The fields that can change.
    pub(super) fn update(self, pool: &PoolSpec) -> Value {
        let kind = match self {
            Self::NodePool => "NodePool",
            Self::MachinePool => "MachinePool",
        };
        json!({"kind": kind, "id": pool.name, "replicas": pool.replicas, "labels": pool.labels, "taints": pool.taints})
    }

    /// The pool goes into one of `neighbour`'s zones. Spread over three, its size would have to be
    /// a multiple of three, and a job's pods would talk across zones.
    pub(super) fn creation(self, pool: &PoolSpec, neighbour: Option<&OcmPool>) -> Value {
        let mut body = self.update(pool);
        match self {
            Self::NodePool => {
                body["aws_node_pool"] =
                    json!({"kind": "AWSNodePool", "instance_type": pool.instance_type});
                if let Some(subnet) = neighbour.and_then(|pool| pool.subnet.as_ref()) {
                    body["subnet"] = json!(subnet);
                }
            }
            Self::MachinePool => {
                body["instance_type"] = json!(pool.instance_type);
                match neighbour.map(|pool| (&pool.subnets[..], &pool.availability_zones[..])) {
                    Some(([subnet, ..], [_, _, ..])) => body["subnets"] = json!([subnet]),
                    Some(([], [zone, _, ..])) => body["availability_zones"] = json!([zone]),
                    _ => {}
                }
            }
        }
        body
    }
}

/// Either kind.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct OcmPool {
    pub id: String,
    replicas: u32,
    labels: BTreeMap<String, String>,
    taints: Vec<Value>,
    instance_type: Option<String>,
    aws_node_pool: Value,
    subnet: Option<String>,
    subnets: Vec<String>,
    availability_zones: Vec<String>,
    status: Value,
}

impl OcmPool {
    /// A copy that someone made under another ID is theirs.
    pub fn is_ours(&self) -> bool {
        self.labels.get(claim::POOL) == Some(&self.id)
    }

    pub fn into_pool(self) -> Pool {
        let instance_type = (self.aws_node_pool["instance_type"].as_str())
            .or(self.instance_type.as_deref())
            .unwrap_or_default();
        let taints = self.taints.into_iter().map(serde_json::from_value);
        let state = self.status["state"]["value"].as_str();
        let message = self.status["message"].as_str();
        Pool {
            is_refused: false,
            spec: PoolSpec {
                name: self.id,
                instance_type: instance_type.to_owned(),
                replicas: self.replicas,
                labels: self.labels,
                taints: taints.flatten().collect(),
            },
            deleting: matches!(state, Some("deleting" | "uninstalling")),
            machines: 0,
            problem: (message.filter(|message| !message.is_empty()))
                .map(|message| message.chars().take(400).collect()),
        }
    }
}

/// A string in OCM's search language, which quotes as SQL does.
pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
