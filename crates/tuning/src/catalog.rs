//! A pool's profiles and rules taken together, and the choice of a profile for a node.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::name_syntax;
use hostel_api::tuned::{LabelMatch, LabelSubject, ProfileText, Recommend, TunedSpec};
use hostel_api::tuning_status::digest;
use hostel_tuned::Profiles;
use serde::{Deserialize, Serialize};

use crate::Invalid;

pub(crate) const DEFAULT_TUNED: &str = "default";
const DEFAULT_PROFILE: &str = "openshift-node";
const MAX_RULES: usize = 64;
/// Each is a watch on the hosted cluster.
const MAX_POD_LABELS: usize = 8;
/// Leaves room for the pool's hash in the hosted cluster.
const MAX_NAME: usize = 244;

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NamedTuned {
    pub name: String,
    pub spec: TunedSpec,
}

impl NamedTuned {
    /// The rules that hold where a pool's own do not.
    pub fn fallback() -> Self {
        let role = |role| LabelMatch {
            label: format!("node-role.kubernetes.io/{role}"),
            ..LabelMatch::default()
        };
        let rule = |priority, profile: &str, matches| Recommend {
            profile: profile.to_owned(),
            priority,
            matches,
            ..Recommend::default()
        };
        let recommend = vec![
            rule(
                30,
                "openshift-control-plane",
                vec![role("control-plane"), role("infra")],
            ),
            rule(40, DEFAULT_PROFILE, Vec::new()),
        ];
        Self {
            name: DEFAULT_TUNED.to_owned(),
            spec: TunedSpec {
                recommend,
                ..TunedSpec::default()
            },
        }
    }

    fn invalid(&self, problem: impl Into<String>) -> Invalid {
        Invalid::Tuned {
            name: self.name.clone(),
            problem: problem.into(),
        }
    }

    fn check(&self) -> Result<(), Invalid> {
        if !name_syntax::is_subdomain(&self.name) || self.name.len() > MAX_NAME {
            return Err(self.invalid(format!(
                "metadata.name must be a lower-case DNS name of at most {MAX_NAME} characters"
            )));
        }
        if self.spec.profile.is_empty() && self.spec.recommend.is_empty() {
            return Err(self.invalid(
                "its spec is empty; put it back, or take its ConfigMap out of spec.tuningConfig",
            ));
        }
        for (index, rule) in self.spec.recommend.iter().enumerate() {
            if rule.priority < 0 {
                return Err(self.invalid(format!(
                    "spec.recommend[{index}].priority must not be negative"
                )));
            }
            if let Some(entry) = entries(&rule.matches)
                .into_iter()
                .find(|entry| !name_syntax::is_qualified_name(&entry.label))
            {
                return Err(self.invalid(format!(
                    "spec.recommend[{index}].match: {:?} is not a label key",
                    entry.label
                )));
            }
        }
        for profile in &self.spec.profile {
            hostel_tuned::check(&profile.name, &profile.data)?;
        }
        Ok(())
    }
}

/// Refuses Tuneds that are malformed or that contradict one another.
pub(crate) fn check(tuneds: &[NamedTuned]) -> Result<(), Invalid> {
    let mut objects = BTreeMap::new();
    let mut texts = BTreeMap::new();
    for tuned in tuneds {
        tuned.check()?;
        if objects
            .insert(&tuned.name, &tuned.spec)
            .is_some_and(|other| *other != tuned.spec)
        {
            return Err(tuned.invalid("two different objects have this name; rename one"));
        }
        for ProfileText { name, data } in &tuned.spec.profile {
            if let Some((other, text)) = texts.insert(name, (&tuned.name, data))
                && text != data
            {
                let same = text
                    .lines()
                    .zip(data.lines())
                    .take_while(|(a, b)| a == b)
                    .count();
                let line = same + 1;
                return Err(tuned.invalid(format!(
                    "profile {name:?}, line {line}: it differs from the profile of that name in Tuned {other:?}; rename one"
                )));
            }
        }
    }
    let catalog = Catalog::new(tuneds);
    if catalog.own_rules().count() > MAX_RULES || catalog.pod_labels().len() > MAX_POD_LABELS {
        return Err(Invalid::Whole(format!(
            "a pool may have {MAX_RULES} rules, which may name {MAX_POD_LABELS} pod labels"
        )));
    }
    Ok(())
}

fn entries(matches: &[LabelMatch]) -> Vec<&LabelMatch> {
    matches
        .iter()
        .flat_map(|entry| std::iter::once(entry).chain(entries(&entry.matches)))
        .collect()
}

/// On OpenShift every node of a pool has this label, and profiles use it to mean all of them.
fn asks_only_for_a_worker(entry: &LabelMatch) -> bool {
    entry.label == "node-role.kubernetes.io/worker"
        && entry.value.as_deref().is_none_or(str::is_empty)
        && entry.subject != Some(LabelSubject::Pod)
        && entry.matches.is_empty()
}

/// What a rule can ask about a node.
#[derive(Clone, Debug, Default)]
pub(crate) struct Candidate {
    pub labels: Labels,
    /// Key and value of the labels of its pods, as far as rules name them.
    pub pod_labels: BTreeSet<(String, String)>,
}

impl Candidate {
    fn meets(&self, matches: &[LabelMatch]) -> bool {
        matches.is_empty()
            || matches
                .iter()
                .any(|entry| self.has(entry) && self.meets(&entry.matches))
    }

    fn has(&self, entry: &LabelMatch) -> bool {
        let fits = |key: &String, value: &String| {
            *key == entry.label && entry.value.as_ref().is_none_or(|wanted| wanted == value)
        };
        match entry.subject {
            Some(LabelSubject::Pod) => self.pod_labels.iter().any(|(key, value)| fits(key, value)),
            _ => self.labels.iter().any(|(key, value)| fits(key, value)),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Catalog {
    pub profiles: Profiles,
    /// Best first, each with whether it is the pool's own.
    rules: Vec<(Recommend, bool)>,
    profiles_digest: String,
}

impl Catalog {
    pub fn new(tuneds: &[NamedTuned]) -> Self {
        let fallback = NamedTuned::fallback();
        let mut all: Vec<_> = [(&fallback, false)]
            .into_iter()
            .chain(tuneds.iter().map(|tuned| (tuned, true)))
            .collect();
        all.sort_by_key(|(tuned, _)| &tuned.name);
        let mut rules: Vec<_> = all
            .iter()
            .flat_map(|(tuned, own)| tuned.spec.recommend.iter().map(|rule| (rule.clone(), *own)))
            .collect();
        rules.sort_by_key(|(rule, _)| rule.priority);
        for (rule, _) in &mut rules {
            if rule.matches.iter().any(asks_only_for_a_worker) {
                rule.matches.clear();
            }
        }
        let texts = tuneds.iter().flat_map(|tuned| &tuned.spec.profile);
        let profiles: Profiles = texts
            .map(|profile| (profile.name.clone(), profile.data.clone()))
            .collect();
        let profiles_digest = digest(
            profiles
                .iter()
                .flat_map(|(name, data)| [name.as_str(), data]),
        );
        Self {
            profiles,
            rules,
            profiles_digest,
        }
    }

    /// The pool's own rules, best first.
    pub fn own_rules(&self) -> impl Iterator<Item = &Recommend> {
        self.rules
            .iter()
            .filter(|(_, own)| *own)
            .map(|(rule, _)| rule)
    }

    /// The rules that can win: those up to the first that fits every node.
    pub fn reachable_rules(&self) -> impl Iterator<Item = &Recommend> {
        let last = self
            .rules
            .iter()
            .position(|(rule, _)| rule.matches.is_empty())
            .unwrap_or_default();
        self.rules.iter().take(last + 1).map(|(rule, _)| rule)
    }

    /// The profile of nodes that no label singles out. Its kernel arguments are the pool's.
    pub fn pool_profile(&self) -> &str {
        self.reachable_rules()
            .last()
            .map_or(DEFAULT_PROFILE, |rule| &rule.profile)
    }

    pub fn choose(&self, node: &Candidate) -> Recommend {
        self.reachable_rules()
            .find(|rule| node.meets(&rule.matches))
            .cloned()
            .unwrap_or_default()
    }

    /// The keys of the pod labels that rules ask about.
    pub fn pod_labels(&self) -> BTreeSet<&str> {
        let all = self.own_rules().flat_map(|rule| entries(&rule.matches));
        all.filter(|entry| entry.subject == Some(LabelSubject::Pod))
            .map(|entry| entry.label.as_str())
            .collect()
    }

    /// Tells a report on `profile` as it is now from one on an earlier text.
    pub fn edition(&self, profile: &str) -> String {
        digest([self.profiles_digest.as_str(), profile])
    }

    /// Whether `profile` is hostel's and not the user's.
    pub fn is_built_in(profiles: &Profiles, profile: &str) -> bool {
        hostel_tuned::is_built_in(profile) && !profiles.contains_key(profile)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_best_rule_that_fits_wins() {
        let tuneds: Vec<NamedTuned> = serde_json::from_value(json!([
            {"name": "z", "spec": {"recommend": [{"profile": "tie-lost", "priority": 10, "match": [{"label": "zone"}]}]}},
            {"name": "a", "spec": {"recommend": [
                {"profile": "either", "priority": 10, "match": [{"label": "zone", "value": "a"}, {"label": "gpu"}]},
                {"profile": "nested", "priority": 5, "match": [{"label": "gpu", "match": [{"label": "app", "value": "db", "type": "pod"}]}]},
            ]}},
        ]))
        .unwrap();
        let catalog = Catalog::new(&tuneds);
        let choose = |labels: &[(&str, &str)], pods: &[(&str, &str)]| {
            let owned = |(key, value): &(&str, &str)| (key.to_string(), value.to_string());
            catalog
                .choose(&Candidate {
                    labels: labels.iter().map(owned).collect(),
                    pod_labels: pods.iter().map(owned).collect(),
                })
                .profile
        };
        assert_eq!(choose(&[], &[("app", "db")]), "openshift-node");
        assert_eq!(
            choose(&[("node-role.kubernetes.io/infra", "")], &[]),
            "openshift-control-plane"
        );
        assert_eq!(choose(&[("zone", "a")], &[]), "either");
        assert_eq!(choose(&[("zone", "b")], &[]), "tie-lost");
        assert_eq!(
            choose(&[("gpu", "1"), ("app", "db")], &[("app", "web")]),
            "either"
        );
        assert_eq!(
            choose(&[("gpu", "1")], &[("app", "web"), ("app", "db")]),
            "nested"
        );
    }
}
