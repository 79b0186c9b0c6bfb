//! How a pool's nodes are updated and repaired.

pub use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::schema::{Rules, rules};

/// How nodes are updated and repaired.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules().rule(
    "self.upgradeType == 'InPlace' || !has(self.inPlace)",
    "inPlace needs upgradeType InPlace",
))]
pub struct Management {
    /// Replace makes new machines for a new release or configuration; InPlace updates the running ones.
    #[schemars(transform = rules().immutable())]
    pub upgrade_type: UpgradeType,
    /// How machines are replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().default_to(
        json!({"strategy": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}})
    ))]
    pub replace: Option<ReplaceUpgrade>,
    /// How nodes are updated in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_place: Option<InPlaceUpgrade>,
    /// Replace machines whose nodes stay unready or never join.
    #[serde(default)]
    pub auto_repair: bool,
}

impl Management {
    /// The strategy of a Replace pool, with its default.
    pub fn strategy(&self) -> UpgradeStrategy {
        let replace = self.replace.as_ref();
        replace.and_then(|r| r.strategy).unwrap_or_default()
    }

    /// How many extra machines a rolling update may make, with its default.
    pub fn max_surge(&self) -> IntOrString {
        let given = self.rolling_update().and_then(|r| r.max_surge.clone());
        given.unwrap_or(IntOrString::Int(1))
    }

    /// How many nodes an update of this pool's type may take away, with its default.
    pub fn max_unavailable(&self) -> IntOrString {
        let (given, default) = match self.upgrade_type {
            UpgradeType::Replace => (self.rolling_update().map(|r| &r.max_unavailable), 0),
            UpgradeType::InPlace => (self.in_place.as_ref().map(|i| &i.max_unavailable), 1),
        };
        let given = given.cloned().flatten();
        given.unwrap_or(IntOrString::Int(default))
    }

    fn rolling_update(&self) -> Option<&RollingUpdate> {
        self.replace.as_ref()?.rolling_update.as_ref()
    }
}

/// How a new revision reaches the nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpgradeType {
    #[default]
    Replace,
    InPlace,
}

/// When old machines are replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpgradeStrategy {
    #[default]
    RollingUpdate,
    OnDelete,
}

/// How machines are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules().rule(
    "!has(self.rollingUpdate) || (has(self.strategy) && self.strategy == 'RollingUpdate')",
    "rollingUpdate needs strategy RollingUpdate",
))]
pub struct ReplaceUpgrade {
    /// RollingUpdate replaces old machines by itself; OnDelete waits until you delete them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<UpgradeStrategy>,
    /// The budgets of a rolling update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rolling_update: Option<RollingUpdate>,
}

/// The budgets of a rolling update.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    /// How many machines may exist beyond the desired number: a count, or a percentage rounded up. 1 if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = budget())]
    pub max_surge: Option<IntOrString>,
    /// How many of the desired nodes may be unavailable: a count, or a percentage rounded down. 0 if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = budget())]
    pub max_unavailable: Option<IntOrString>,
}

/// The budget of an in-place update.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InPlaceUpgrade {
    /// How many nodes may update at once: a count, or a percentage rounded down. Never less than 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = budget())]
    pub max_unavailable: Option<IntOrString>,
}

/// The bounds apply when the value is a number, the pattern when it is a string.
fn budget() -> Rules {
    rules()
        .between(0, i32::MAX.into())
        .max_length(5)
        .pattern("^(0|[1-9][0-9]{0,3})%$")
}
