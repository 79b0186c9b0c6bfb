//! Which nodes a pod accepts, whatever room they have.

use k8s_openapi::{
    api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::core::{Selector, SelectorExt};

use super::{Labels, Misfit};

/// Stands among a node's labels for its name. No real label has such a key.
pub(super) const NODE_NAME: &str = "field:metadata.name";

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Constraints {
    pub selector: Labels,
    affinity: Option<Alternatives>,
    tolerations: Vec<Toleration>,
    /// Where each of its volumes can be reached.
    pub volumes: Vec<Alternatives>,
}

/// One of them must hold in full.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Alternatives(pub Vec<Vec<Requirement>>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Requirement {
    pub key: String,
    operator: String,
    values: Vec<String>,
}

/// An empty key or effect matches any, as does no value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Toleration {
    key: String,
    value: Option<String>,
    effect: String,
}

impl Constraints {
    pub fn of(spec: &PodSpec) -> Self {
        let required = (spec.affinity.as_ref())
            .and_then(|affinity| affinity.node_affinity.as_ref())
            .and_then(|node| (node.required_during_scheduling_ignored_during_execution).as_ref());
        let tolerations = spec.tolerations.iter().flatten().map(|it| Toleration {
            key: it.key.clone().unwrap_or_default(),
            value: (it.operator.as_deref() != Some("Exists"))
                .then(|| it.value.clone().unwrap_or_default()),
            effect: it.effect.clone().unwrap_or_default(),
        });
        Self {
            selector: spec.node_selector.clone().unwrap_or_default(),
            affinity: required.map(Alternatives::of),
            tolerations: tolerations.collect(),
            volumes: Vec::new(),
        }
    }

    /// Whether one of its conditions on the node label `key` is met by `value`.
    pub fn ask_for(&self, key: &str, value: &str) -> bool {
        let label = Labels::from([(key.to_owned(), value.to_owned())]);
        let mut all = self
            .affinity
            .iter()
            .chain(&self.volumes)
            .flat_map(|it| it.0.iter().flatten());
        self.selector
            .get(key)
            .is_some_and(|selected| selected == value)
            || all.any(|it| it.key == key && it.holds(&label))
    }

    pub fn hold(&self, labels: &Labels, taints: &[Taint]) -> bool {
        self.select(labels)
            && self.untolerated(taints).is_none()
            && self.volumes.iter().all(|it| it.hold(labels))
    }

    /// By its node selector and node affinity alone.
    pub fn select(&self, labels: &Labels) -> bool {
        self.missing_label(labels).is_none() && self.affinity.iter().all(|it| it.hold(labels))
    }

    pub fn misfit(&self, labels: &Labels, taints: &[Taint]) -> Option<Misfit> {
        if let Some((key, value)) = self.missing_label(labels) {
            return Some(Misfit::Label(format!("{key}={value}")));
        }
        if !self.select(labels) {
            return Some(Misfit::Affinity);
        }
        if !self.volumes.iter().all(|it| it.hold(labels)) {
            return Some(Misfit::Volume);
        }
        let taint = self.untolerated(taints)?;
        Some(Misfit::Taint(format!("{}:{}", taint.key, taint.effect)))
    }

    fn missing_label(&self, labels: &Labels) -> Option<(&String, &String)> {
        (self.selector.iter()).find(|(key, value)| labels.get(*key) != Some(value))
    }

    pub fn untolerated<'a>(&self, taints: &'a [Taint]) -> Option<&'a Taint> {
        taints.iter().find(|taint| {
            taint.effect != "PreferNoSchedule"
                && !self.tolerations.iter().any(|it| it.covers(taint))
        })
    }
}

impl Alternatives {
    pub fn of(selector: &NodeSelector) -> Self {
        let on = |key: &str, it: &NodeSelectorRequirement| {
            Requirement::new(key, &it.operator, it.values.clone().unwrap_or_default())
        };
        let requirements = |term: &NodeSelectorTerm| {
            let labels = (term.match_expressions.iter().flatten()).map(|it| on(&it.key, it));
            let fields = (term.match_fields.iter().flatten()).map(|it| on(NODE_NAME, it));
            Vec::from_iter(labels.chain(fields))
        };
        // A term that asks for nothing matches no node.
        Self(
            selector
                .node_selector_terms
                .iter()
                .map(requirements)
                .filter(|term| !term.is_empty())
                .collect(),
        )
    }

    fn hold(&self, labels: &Labels) -> bool {
        (self.0.iter()).any(|term| term.iter().all(|requirement| requirement.holds(labels)))
    }
}

impl Requirement {
    pub fn new(key: &str, operator: &str, values: Vec<String>) -> Self {
        Self {
            key: key.to_owned(),
            operator: operator.to_owned(),
            values,
        }
    }

    pub fn holds(&self, labels: &Labels) -> bool {
        let label = labels.get(&self.key);
        let listed = label.is_some_and(|value| self.values.contains(value));
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let numbers = || number(label).zip(number(self.values.first()));
        match self.operator.as_str() {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => label.is_some(),
            "DoesNotExist" => label.is_none(),
            "Gt" => numbers().is_some_and(|(value, limit)| value > limit),
            "Lt" => numbers().is_some_and(|(value, limit)| value < limit),
            _ => false,
        }
    }
}

impl Toleration {
    fn covers(&self, taint: &Taint) -> bool {
        let value = taint.value.as_deref().unwrap_or_default();
        (self.key.is_empty() || self.key == taint.key)
            && (self.effect.is_empty() || self.effect == taint.effect)
            && self.value.as_deref().is_none_or(|own| own == value)
    }
}

/// An absent or invalid selector selects nothing, and an empty one everything.
pub(crate) fn selects(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector
        .and_then(|selector| Selector::try_from(selector.clone()).ok())
        .is_some_and(|selector| selector.matches(labels))
}
