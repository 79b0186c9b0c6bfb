//! Which nodes a pod accepts, whatever room they have.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::core::{Selector, SelectorExt};

use super::Misfit;

/// Stands among a node's labels for its name. No real label has such a key.
pub(super) const NODE_NAME: &str = "field:metadata.name";

type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Constraints {
    selector: Labels,
    /// Alternatives, of which one must hold in full.
    affinity: Option<Vec<Vec<Requirement>>>,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Requirement {
    key: String,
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
        let affinity = required.map(|required| {
            let terms = required.node_selector_terms.iter().map(requirements);
            // A term that asks for nothing matches no node.
            terms.filter(|term| !term.is_empty()).collect()
        });
        let tolerations = spec.tolerations.iter().flatten().map(|it| Toleration {
            key: it.key.clone().unwrap_or_default(),
            value: (it.operator.as_deref() != Some("Exists"))
                .then(|| it.value.clone().unwrap_or_default()),
            effect: it.effect.clone().unwrap_or_default(),
        });
        Self {
            selector: spec.node_selector.clone().unwrap_or_default(),
            affinity,
            tolerations: tolerations.collect(),
        }
    }

    pub fn pin_to(&mut self, node: &str) {
        self.selector.insert(NODE_NAME.to_owned(), node.to_owned());
    }

    pub fn forget(&mut self, key: &str) {
        self.selector.remove(key);
        for term in self.affinity.iter_mut().flatten() {
            term.retain(|requirement| requirement.key != key);
        }
    }

    pub fn hold(&self, labels: &Labels, taints: &[Taint]) -> bool {
        self.missing_label(labels).is_none()
            && self.affinity_holds(labels)
            && self.untolerated(taints).is_none()
    }

    pub fn misfit(&self, labels: &Labels, taints: &[Taint]) -> Option<Misfit> {
        if let Some((key, value)) = self.missing_label(labels) {
            return Some(Misfit::Label(format!("{key}={value}")));
        }
        if !self.affinity_holds(labels) {
            return Some(Misfit::Affinity);
        }
        let taint = self.untolerated(taints)?;
        Some(Misfit::Taint(format!("{}:{}", taint.key, taint.effect)))
    }

    fn missing_label(&self, labels: &Labels) -> Option<(&String, &String)> {
        (self.selector.iter()).find(|(key, value)| labels.get(*key) != Some(value))
    }

    fn affinity_holds(&self, labels: &Labels) -> bool {
        self.affinity.as_ref().is_none_or(|terms| {
            (terms.iter()).any(|term| term.iter().all(|requirement| requirement.holds(labels)))
        })
    }

    fn untolerated<'a>(&self, taints: &'a [Taint]) -> Option<&'a Taint> {
        taints.iter().find(|taint| {
            taint.effect != "PreferNoSchedule"
                && !self.tolerations.iter().any(|it| it.covers(taint))
        })
    }
}

fn requirements(term: &NodeSelectorTerm) -> Vec<Requirement> {
    let on = |key: &str, source: &NodeSelectorRequirement| Requirement {
        key: key.to_owned(),
        operator: source.operator.clone(),
        values: source.values.clone().unwrap_or_default(),
    };
    let labels = (term.match_expressions.iter().flatten()).map(|it| on(&it.key, it));
    let fields = (term.match_fields.iter().flatten()).map(|it| on(NODE_NAME, it));
    labels.chain(fields).collect()
}

impl Requirement {
    fn holds(&self, labels: &Labels) -> bool {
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
