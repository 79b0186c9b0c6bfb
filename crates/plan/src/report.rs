//! The result of planning, which is also the JSON that scripts read.

use serde::{Serialize, Serializer};

/// What happens to a pool, from the lightest to the heaviest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    #[default]
    None,
    /// Something changes, and no node is disturbed.
    Update,
    Scale,
    Create,
    InPlace,
    Replace,
    Delete,
    /// The API server or the operator would refuse the change.
    Invalid,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Update => "update",
            Self::Scale => "scale",
            Self::Create => "create",
            Self::InPlace => "in-place",
            Self::Replace => "replace",
            Self::Delete => "delete",
            Self::Invalid => "invalid",
        }
    }
}

impl Serialize for Action {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// One difference, and the action that it calls for by itself. In JSON, only the text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Reason {
    #[serde(skip)]
    pub action: Action,
    pub text: String,
}

impl Action {
    pub(crate) fn because(self, text: impl ToString) -> Reason {
        Reason {
            action: self,
            text: text.to_string(),
        }
    }

    pub(crate) fn heaviest(reasons: &[Reason]) -> Self {
        let actions = reasons.iter().map(|reason| reason.action);
        actions.max().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PoolPlan {
    pub namespace: String,
    pub name: String,
    pub action: Action,
    /// How many nodes the action concerns.
    pub nodes: u32,
    /// In how many steps a rollout goes through them.
    pub waves: u32,
    /// By how many nodes the pool grows, and shrinks.
    pub added: u32,
    pub removed: u32,
    /// Whether pods are evicted: by a rollout, with a node that goes, or by a taint.
    pub disruptive: bool,
    /// The heaviest first.
    pub reasons: Vec<Reason>,
    /// What was assumed, and what the action waits for.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ClusterPlan {
    pub namespace: String,
    pub name: String,
    pub action: Action,
    pub reasons: Vec<Reason>,
    /// In the order in which it happens.
    pub restarts: Vec<Restart>,
    pub notes: Vec<String>,
}

/// Clusters that upgrade together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Wave {
    pub namespace: String,
    pub policy: String,
    pub number: u32,
    pub clusters: Vec<String>,
    /// `None` if it begins at once.
    pub waits_for: Option<String>,
}

/// A component of a control plane that would restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Restart {
    pub component: String,
    /// Each would restart it by itself.
    pub fields: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Plan {
    /// Every pool that the input names or that uses something in it, by namespace and name.
    pub pools: Vec<PoolPlan>,
    /// The control planes that the input names, or whose keys it does.
    pub clusters: Vec<ClusterPlan>,
    /// The upgrades that ClusterPolicies admit in turn, those under way included.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waves: Vec<Wave>,
    /// Why the ClusterPolicies could not be read, if there is an upgrade.
    #[serde(rename = "wavesUnknown", skip_serializing_if = "Option::is_none")]
    pub waves_unknown: Option<String>,
    /// Objects of the input whose kinds have no bearing on pools.
    pub skipped: Vec<String>,
    /// Offline and without pruning, the objects that only the old files have.
    pub unlisted: Vec<String>,
    pub pruned: Vec<String>,
}

impl Plan {
    pub fn is_disruptive(&self) -> bool {
        self.pools.iter().any(|pool| pool.disruptive)
    }

    pub fn heaviest(&self) -> Action {
        let pools = self.pools.iter().map(|pool| pool.action);
        let clusters = self.clusters.iter().map(|cluster| cluster.action);
        pools.chain(clusters).max().unwrap_or_default()
    }
}
