//! The labels and taints that a pool wants on its Nodes.

use std::collections::BTreeMap;

use hostel_api::keys::{self, INITIALIZING_TAINT};
use hostel_api::name_syntax::{is_label_value, is_qualified_name};
use hostel_api::{names, node_pool::NodePool, node_spec::Registration};
use k8s_openapi::api::core::v1::Taint;
use kube::ResourceExt;

/// A Node registers with one receipt label for each mark that its payload gave it. They tell
/// which marks are the pool's even if the pool was edited while the machine booted.
pub(super) const RECEIPT_PREFIX: &str = "registered.hostel.dev/";

/// The kubelet puts these back when they change, so a pool that set them would never settle.
const KUBELETS_OWN: &[&str] = &[
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
];

/// Under Kubernetes' domains, a kubelet may set these and the two prefixes in `kubelet_may_set`.
const OPEN_TO_KUBELETS: &[&str] = &[
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

/// The node controller adds and removes these by itself.
const CONDITION_TAINTS: &[&str] = &[
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/pid-pressure",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/unschedulable",
];

const VALUE_RULE: &str =
    "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end";

/// A pool's labels and taints, as far as a Node can take them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// What was left out, and why. One invalid label would keep a kubelet from starting.
    pub problems: Vec<String>,
}

impl Marks {
    pub fn of(pool: &NodePool) -> Self {
        let mut marks = Self::default();
        for (key, value) in &pool.spec.node_labels {
            marks.add_label(key, value);
        }
        for taint in &pool.spec.taints {
            marks.add_taint(
                &taint.key,
                taint.value.as_deref().unwrap_or_default(),
                taint.effect.as_str(),
            );
        }
        marks
            .labels
            .insert(keys::NODE_POOL.to_owned(), pool.name_any());
        marks
    }

    fn add_label(&mut self, key: &str, value: &str) {
        let problem = if !is_qualified_name(key) {
            "not a valid label key".to_owned()
        } else if !is_label_value(value) {
            format!("the value must be {VALUE_RULE}")
        } else if KUBELETS_OWN.contains(&key) {
            "the kubelet sets it".to_owned()
        } else if [keys::NODE_POOL, keys::SIMULATED].contains(&key)
            || key.starts_with(RECEIPT_PREFIX)
        {
            "hostel sets it".to_owned()
        } else {
            self.labels.insert(key.to_owned(), value.to_owned());
            return;
        };
        self.problems
            .push(format!("spec.nodeLabels[{:?}] ({problem})", abridged(key)));
    }

    fn add_taint(&mut self, key: &str, value: &str, effect: &str) {
        let mut taint = new_taint(key, effect);
        let problem = if !is_qualified_name(key) {
            "not a valid taint key".to_owned()
        } else if CONDITION_TAINTS.contains(&key) {
            "Kubernetes sets it".to_owned()
        } else if [INITIALIZING_TAINT, hostel_api::tuning_status::STARTUP_TAINT].contains(&key) {
            "hostel sets it".to_owned()
        } else if self
            .taints
            .iter()
            .any(|held| taint_id(held) == taint_id(&taint))
        {
            format!("listed twice with effect {effect}; the first counts")
        } else if !is_label_value(value) {
            // Leaving the taint out would let in the pods that it is meant to keep away.
            self.taints.push(taint);
            format!("applied without its value, which must be {VALUE_RULE}")
        } else {
            taint.value = (!value.is_empty()).then(|| value.to_owned());
            self.taints.push(taint);
            return;
        };
        self.problems
            .push(format!("spec.taints[{:?}] ({problem})", abridged(key)));
    }

    /// What a kubelet registers its Node with.
    pub(crate) fn registration(&self, bootstrap_token: &str) -> Registration {
        let mut labels = self.labels.clone();
        labels.retain(|key, _| kubelet_may_set(key));
        let incomplete = labels.len() < self.labels.len();

        let ids = labels.keys().filter(|key| *key != keys::NODE_POOL).cloned();
        let receipts: Vec<_> = ids
            .chain(self.taints.iter().map(taint_id))
            .map(|id| receipt(&id))
            .collect();
        labels.extend(receipts.into_iter().map(|key| (key, String::new())));

        let mut taints = self.taints.clone();
        taints.extend(incomplete.then(|| new_taint(INITIALIZING_TAINT, "NoSchedule")));
        Registration {
            bootstrap_token: bootstrap_token.to_owned(),
            labels,
            taints,
            ..Registration::default()
        }
    }
}

fn abridged(key: &str) -> &str {
    &key[..key.floor_char_boundary(80)]
}

pub(crate) fn new_taint(key: &str, effect: &str) -> Taint {
    Taint {
        key: key.to_owned(),
        effect: effect.to_owned(),
        ..Taint::default()
    }
}

/// What makes a taint unique on a Node. No label key has a colon, so the two never clash.
pub(super) fn taint_id(taint: &Taint) -> String {
    format!("{}:{}", taint.key, taint.effect)
}

/// The receipt for a label key or a taint's ID.
pub(super) fn receipt(id: &str) -> String {
    format!("{RECEIPT_PREFIX}{}", names::digest(id.as_bytes(), 16))
}

/// The rule of both the kubelet's `--node-labels` and the NodeRestriction admission plug-in.
fn kubelet_may_set(key: &str) -> bool {
    let Some((prefix, _)) = key.split_once('/') else {
        return true;
    };
    let under = |domain: &str| {
        prefix
            .strip_suffix(domain)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    !(under("kubernetes.io") || under("k8s.io"))
        || under("kubelet.kubernetes.io")
        || under("node.kubernetes.io")
        || OPEN_TO_KUBELETS.contains(&key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_node_would_refuse_is_left_out_and_named() {
        let mut marks = Marks::default();
        marks.add_label("example.com/ok", "");
        for key in [
            "",
            "a b",
            "a/b/c",
            "Example.com/a",
            "a..b/c",
            "a,b=c",
            "kubernetes.io/arch",
            keys::NODE_POOL,
        ] {
            marks.add_label(key, "x");
        }
        marks.add_label("long", &"v".repeat(64));
        marks.add_label("comma", "a,b=c");
        assert_eq!(marks.labels.keys().collect::<Vec<_>>(), ["example.com/ok"]);
        assert_eq!(marks.problems.len(), 10);
        assert_eq!(
            marks.problems[6],
            r#"spec.nodeLabels["kubernetes.io/arch"] (the kubelet sets it)"#
        );
    }

    #[test]
    fn a_taint_with_an_impossible_value_still_keeps_pods_away() {
        let mut marks = Marks::default();
        marks.add_taint("gpu", &"v".repeat(253), "NoSchedule");
        marks.add_taint("gpu", "again", "NoSchedule");
        marks.add_taint("node.kubernetes.io/not-ready", "", "NoSchedule");
        assert_eq!(marks.taints, [new_taint("gpu", "NoSchedule")]);
        assert_eq!(marks.problems.len(), 3);
    }

    #[test]
    fn restricted_labels_wait_behind_a_taint() {
        let open = [
            "team",
            "notkubernetes.io/a",
            "a.node.kubernetes.io/b",
            "topology.kubernetes.io/zone",
        ];
        let restricted = [
            "node-role.kubernetes.io/gpu",
            "node-restriction.kubernetes.io/a",
            "k8s.io/a",
        ];
        for key in open.into_iter().chain(restricted) {
            let mut marks = Marks::default();
            marks.add_label(key, "x");
            let registration = marks.registration("token");
            assert_eq!(
                registration.labels.contains_key(key),
                open.contains(&key),
                "{key}"
            );
            assert_eq!(registration.taints.is_empty(), open.contains(&key), "{key}");
        }
    }
}
