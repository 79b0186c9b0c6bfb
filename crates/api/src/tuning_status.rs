//! What the tuning controller tells the node pool controller, and how the latter waits for it.
//!
//! The two meet only in ConfigMaps of the control plane namespace. The verdict is written last
//! and names both the inputs that it judged and the ConfigMaps generated from them, so a reader
//! can tell a finished answer from one that is half written. That is what makes a tuning change
//! one rollout, however many ConfigMaps it touches.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// HostedCluster condition: a tuning controller serves this cluster, so pools may wait for it.
pub const TUNING_SERVED: &str = "TuningServed";
/// Keeps workloads off a new node until it has reported on every setting of its profile.
pub const STARTUP_TAINT: &str = "hostel.dev/tuning";

/// Marks the ConfigMaps that hostel's tuning controller writes, with one of the values below.
pub const ROLE_LABEL: &str = "hostel.dev/tuning";
/// Role: holds the pool's [`Verdict`] under [`VERDICT_KEY`].
pub const ROLE_VERDICT: &str = "verdict";
/// Role: holds node configuration under the key `config`.
pub const ROLE_GENERATED: &str = "generated";
pub const VERDICT_KEY: &str = "verdict";
pub const VERDICT_VERSION: u32 = 1;

/// NodePool condition: the tuning can be understood.
pub const VALID_TUNING_CONFIG: &str = "ValidTuningConfig";
/// NodePool condition: all nodes can boot with the same kernel arguments.
pub const TUNING_CONSISTENT: &str = "TuningConsistent";
/// NodePool condition: every node has applied its profile.
pub const TUNING_APPLIED: &str = "TuningApplied";
/// Begins the NodePool conditions that describe its PerformanceProfile.
pub const PERFORMANCE_PREFIX: &str = "performance.operator.openshift.io/";

/// Whether only a verdict sets this NodePool condition, so that it goes when the verdict does.
pub fn comes_from_verdict(condition_type: &str) -> bool {
    [TUNING_CONSISTENT, TUNING_APPLIED].contains(&condition_type)
        || condition_type.starts_with(PERFORMANCE_PREFIX)
}

/// The tuning controller's answer for one pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    pub version: u32,
    /// The [`input_hash`] that was judged.
    pub inputs: String,
    /// Name to [`config_hash`] of each generated ConfigMap.
    #[serde(default)]
    pub generated: BTreeMap<String, String>,
    /// False while the tuning has never been valid: a first node would only have to be replaced.
    pub bootable: bool,
    /// To be shown on the NodePool.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

impl Verdict {
    /// The verdict in a ConfigMap, if it holds one in a version that this program knows.
    pub fn read(config_map: &ConfigMap) -> Option<Self> {
        let text = config_map.data.as_ref()?.get(VERDICT_KEY)?;
        let verdict: Self = serde_json::from_str(text).ok()?;
        (verdict.version == VERDICT_VERSION).then_some(verdict)
    }
}

/// Identifies what a verdict depends on: the `tuning` texts of the pool's mirrored ConfigMaps,
/// in any order, and its [`tuning_basis`](crate::node_pool::NodePool::tuning_basis).
pub fn input_hash<'a>(texts: impl IntoIterator<Item = &'a str>, basis: Option<&'a str>) -> String {
    let mut parts: Vec<&str> = texts.into_iter().collect();
    parts.sort_unstable();
    parts.push(basis.unwrap_or_default());
    digest(parts)
}

/// Identifies the `config` text of a generated ConfigMap.
pub fn config_hash(text: &str) -> String {
    digest([text])
}

/// A short hash of a sequence of texts that no other division of the same bytes shares.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hex::encode(&hasher.finalize()[..16])
}

/// Whether a pool's generated configuration may be acted on.
#[derive(Clone, Debug, PartialEq)]
pub enum Gate {
    /// The pool has no tuning, and nothing is left of an earlier one.
    Untuned,
    /// The tuning controller has not finished. Make no first Machine and start no rollout.
    /// The conditions of an earlier verdict, if there is one, still stand.
    Waiting(Option<Verdict>),
    /// The generated ConfigMaps are complete and belong to the current inputs.
    Judged(Verdict),
}

impl Gate {
    /// `inputs` is the pool's [`input_hash`], or `None` without tuning. `config_maps` are those
    /// of the control plane namespace that carry the pool's label; unrelated ones are skipped.
    pub fn of<'a>(
        inputs: Option<&str>,
        config_maps: impl IntoIterator<Item = &'a ConfigMap>,
    ) -> Self {
        let mut verdict = None;
        let mut generated = BTreeMap::new();
        for config_map in config_maps {
            match config_map.labels().get(ROLE_LABEL).map(String::as_str) {
                Some(ROLE_VERDICT) => verdict = Verdict::read(config_map),
                Some(ROLE_GENERATED) => {
                    let text = config_map.data.as_ref().and_then(|data| data.get("config"));
                    let hash = config_hash(text.map_or("", String::as_str));
                    generated.insert(config_map.name_any(), hash);
                }
                _ => {}
            }
        }
        match (inputs, verdict) {
            (None, None) if generated.is_empty() => Self::Untuned,
            (Some(inputs), Some(verdict))
                if verdict.inputs == inputs && verdict.generated == generated =>
            {
                Self::Judged(verdict)
            }
            (_, earlier) => Self::Waiting(earlier),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config_map(name: &str, role: &str, key: &str, text: &str) -> ConfigMap {
        serde_json::from_value(serde_json::json!({
            "metadata": {"name": name, "labels": {ROLE_LABEL: role}},
            "data": {key: text},
        }))
        .unwrap()
    }

    #[test]
    fn the_gate_opens_only_on_a_complete_answer_to_the_current_inputs() {
        let verdict = Verdict {
            version: VERDICT_VERSION,
            inputs: "now".into(),
            generated: [("mc".into(), config_hash("a"))].into(),
            ..Verdict::default()
        };
        let text = serde_json::to_string(&verdict).unwrap();
        let judged = config_map("v", ROLE_VERDICT, VERDICT_KEY, &text);
        let generated = config_map("mc", ROLE_GENERATED, "config", "a");
        let edited = config_map("mc", ROLE_GENERATED, "config", "b");
        let waiting = Gate::Waiting(Some(verdict.clone()));

        assert_eq!(Gate::of(None, []), Gate::Untuned);
        assert_eq!(
            Gate::of(Some("now"), [&judged, &generated]),
            Gate::Judged(verdict)
        );
        assert_eq!(Gate::of(Some("now"), []), Gate::Waiting(None));
        assert_eq!(Gate::of(None, [&generated]), Gate::Waiting(None));
        assert_eq!(Gate::of(Some("now"), [&judged]), waiting);
        assert_eq!(Gate::of(Some("now"), [&judged, &edited]), waiting);
        assert_eq!(Gate::of(Some("later"), [&judged, &generated]), waiting);
        assert_eq!(Gate::of(None, [&judged, &generated]), waiting);
    }

    #[test]
    fn the_input_hash_ignores_order_but_not_boundaries() {
        assert_eq!(input_hash(["a", "b"], None), input_hash(["b", "a"], None));
        assert_ne!(input_hash(["a", "b"], None), input_hash(["ab"], None));
        assert_ne!(input_hash(["a"], None), input_hash(["a"], Some("m5.large")));
    }
}
