//! What a pod requires of the pods around it.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{PodAffinityTerm, PodSpec, TopologySpreadConstraint},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

use super::{Context, Labels, PodShape, constraints::Requirement};

/// Some pods, and the node label whose values are their domains.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Term {
    pub key: String,
    /// `None` for all.
    namespaces: Option<BTreeSet<String>>,
    /// `None` selects no pod.
    labels: Option<BTreeSet<Requirement>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Spread {
    pub term: Term,
    pub max_skew: u32,
    pub min_domains: u32,
    pub honors_affinity: bool,
    pub honors_taints: bool,
}

/// The hard ones only.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Terms {
    pub together: Vec<Term>,
    pub apart: Vec<Term>,
    pub spread: Vec<Spread>,
}

/// The pod's required affinity terms, and its required anti-affinity terms.
pub(super) fn required(spec: &PodSpec) -> [&[PodAffinityTerm]; 2] {
    let affinity = spec.affinity.as_ref();
    [
        affinity.and_then(|it| {
            it.pod_affinity
                .as_ref()?
                .required_during_scheduling_ignored_during_execution
                .as_deref()
        }),
        affinity.and_then(|it| {
            it.pod_anti_affinity
                .as_ref()?
                .required_during_scheduling_ignored_during_execution
                .as_deref()
        }),
    ]
    .map(Option::unwrap_or_default)
}

impl Terms {
    pub fn of(namespace: &str, labels: &Labels, spec: &PodSpec, context: &Context) -> Self {
        let like_its_own = |keys: &Option<Vec<String>>, operator| {
            let keys = keys.iter().flatten();
            Vec::from_iter(keys.filter_map(|key| {
                Some(Requirement::new(
                    key,
                    operator,
                    vec![labels.get(key)?.clone()],
                ))
            }))
        };
        let affinity = |term: &PodAffinityTerm| {
            let mut namespaces = BTreeSet::from_iter(term.namespaces.iter().flatten().cloned());
            match &term.namespace_selector {
                Some(selector) => namespaces.extend(context.namespaces_of(selector)),
                None if namespaces.is_empty() => namespaces.extend([namespace.to_owned()]),
                None => {}
            }
            let is_everywhere = term.namespace_selector.as_ref().is_some_and(is_empty);
            let own = [
                like_its_own(&term.match_label_keys, "In"),
                like_its_own(&term.mismatch_label_keys, "NotIn"),
            ];
            Term {
                key: term.topology_key.clone(),
                namespaces: (!is_everywhere).then_some(namespaces),
                labels: requirements(term.label_selector.as_ref(), own.concat()),
            }
        };
        let spread = |it: &TopologySpreadConstraint| Spread {
            term: Term {
                key: it.topology_key.clone(),
                namespaces: Some([namespace.to_owned()].into()),
                // Here the scheduler counts no pod for an empty selector.
                labels: requirements(
                    it.label_selector.as_ref(),
                    like_its_own(&it.match_label_keys, "In"),
                )
                .filter(|it| !it.is_empty()),
            },
            max_skew: it.max_skew.unsigned_abs(),
            min_domains: it.min_domains.map_or(1, i32::unsigned_abs),
            honors_affinity: it.node_affinity_policy.as_deref() != Some("Ignore"),
            honors_taints: it.node_taints_policy.as_deref() == Some("Honor"),
        };
        let [together, apart] = required(spec).map(|terms| terms.iter().map(affinity).collect());
        let spreads = spec.topology_spread_constraints.iter().flatten();
        let spread = spreads
            .filter(|it| it.when_unsatisfiable == "DoNotSchedule")
            .map(spread)
            .collect();
        Self {
            together,
            apart,
            spread,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Term> {
        let spread = self.spread.iter().map(|it| &it.term);
        self.together.iter().chain(&self.apart).chain(spread)
    }
}

impl Term {
    pub fn on_label(topology_key: &str, key: &str, value: &str) -> Self {
        Self {
            key: topology_key.to_owned(),
            namespaces: None,
            labels: Some([Requirement::new(key, "In", vec![value.to_owned()])].into()),
        }
    }

    pub fn selects(&self, pod: &PodShape) -> bool {
        self.labels
            .as_ref()
            .is_some_and(|all| all.iter().all(|it| it.holds(&pod.labels)))
            && self
                .namespaces
                .as_ref()
                .is_none_or(|it| it.contains(&pod.namespace))
    }

    /// The pod labels that it looks at.
    pub fn label_keys(&self) -> impl Iterator<Item = &String> {
        self.labels.iter().flatten().map(|it| &it.key)
    }
}

pub(super) fn is_empty(selector: &LabelSelector) -> bool {
    selector.match_labels.iter().flatten().next().is_none()
        && selector.match_expressions.iter().flatten().next().is_none()
}

fn requirements(
    selector: Option<&LabelSelector>,
    further: Vec<Requirement>,
) -> Option<BTreeSet<Requirement>> {
    let labels = selector?.match_labels.iter().flatten();
    let labels = labels.map(|(key, value)| Requirement::new(key, "In", vec![value.clone()]));
    let expressions = selector?.match_expressions.iter().flatten();
    let expressions = expressions
        .map(|it| Requirement::new(&it.key, &it.operator, it.values.clone().unwrap_or_default()));
    Some(labels.chain(expressions).chain(further).collect())
}
