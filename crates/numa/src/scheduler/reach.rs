//! The nodes that the scheduler may use. No I/O.
//!
//! The plug-in reads the reports once, as it starts, and lets any pod onto a node whose report it
//! has not seen. So the scheduler is told which nodes had one, and is restarted to learn of more,
//! or of another topology manager policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hostel_api::keys::SIMULATED;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Node};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::singleton::label;

pub(super) const HOSTNAME: &str = "kubernetes.io/hostname";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Reach {
    /// The label keys and values of the pools that have exporters.
    pools: BTreeMap<String, BTreeSet<String>>,
    /// The host names of the nodes that have a report, each with that report's alignment.
    reported: BTreeMap<String, String>,
}

impl Reach {
    pub fn new<'a>(
        exporters: &[Arc<DaemonSet>],
        reported: impl Iterator<Item = (&'a Node, String)>,
    ) -> Self {
        let mut reach = Self::default();
        let selectors = exporters.iter().filter_map(|it| {
            it.spec
                .as_ref()?
                .template
                .spec
                .as_ref()?
                .node_selector
                .as_ref()
        });
        for (key, value) in selectors.filter_map(BTreeMap::first_key_value) {
            (reach.pools.entry(key.clone()).or_default()).insert(value.clone());
        }
        let named = |(node, alignment)| Some((label(node, HOSTNAME)?.to_owned(), alignment));
        reach.reported = reported.filter_map(named).collect();
        reach
    }

    /// Keeps what the scheduler was started with, unless a restart is called for. Nodes that leave
    /// need none, and those that join wait for the last restart to end, or a rollout would never let it run.
    pub fn or_running(self, running: Option<Self>, is_settled: bool) -> Self {
        let suffices = |running: &Self| {
            let is_known = |(name, alignment)| running.reported.get(name) == Some(alignment);
            running.pools == self.pools && (!is_settled || self.reported.iter().all(is_known))
        };
        running.filter(suffices).unwrap_or(self)
    }

    pub fn is_outside(&self, node: &Node) -> bool {
        let has = |(key, values): (&String, &BTreeSet<String>)| {
            label(node, key).is_some_and(|value| values.contains(value))
        };
        !self.pools.iter().any(has)
    }

    /// Requirements that together select the nodes outside the pools.
    pub fn outside(&self) -> Vec<Value> {
        let other = |(key, values)| json!({"key": key, "operator": "NotIn", "values": values});
        self.pools.iter().map(other).collect()
    }

    /// What the scheduler adds to every pod's node affinity. Simulated nodes never report.
    pub fn affinity(&self) -> Option<Value> {
        let reported = json!({"key": HOSTNAME, "operator": "In", "values": Vec::from_iter(self.reported.keys())});
        let mut terms = vec![
            self.outside(),
            vec![json!({"key": SIMULATED, "operator": "Exists"})],
        ];
        terms.extend((!self.reported.is_empty()).then(|| vec![reported]));
        let terms = Vec::from_iter(terms.iter().map(|all| json!({"matchExpressions": all})));
        (!self.pools.is_empty()).then(|| {
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}})
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reach(pool: &str, reported: &str) -> Reach {
        Reach {
            pools: [("pool".to_owned(), [pool.to_owned()].into())].into(),
            reported: (reported
                .split(' ')
                .map(|it| (it[..1].to_owned(), it[1..].to_owned())))
            .collect(),
        }
    }

    #[test]
    fn only_a_new_report_alignment_or_pool_restarts_the_scheduler() {
        let running = reach("fast", "a b");
        for (now, is_settled, restarts) in [
            (reach("fast", "a"), true, false),
            (reach("fast", "a c"), true, true),
            (reach("fast", "a b/pod"), true, true),
            (reach("fast", "a c"), false, false),
            (reach("other", "a b"), false, true),
        ] {
            let next = now.clone().or_running(Some(running.clone()), is_settled);
            assert_eq!(&next, if restarts { &now } else { &running });
        }
    }
}
