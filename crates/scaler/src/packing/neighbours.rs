//! The scheduler's verdicts that depend on other pods: affinity, anti-affinity and topology spread.
//!
//! As in the scheduler, the pods that matter to one pod are first counted by domain. A verdict is
//! then a lookup, and the counts are kept up as pods are placed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Misfit, NodeShape, PodShape, node::HOSTNAME, terms::Spread};

#[derive(Clone)]
pub(super) struct Neighbours<'a> {
    pod: &'a PodShape,
    rules: Vec<Rule<'a>>,
}

#[derive(Clone)]
struct Rule<'a> {
    key: String,
    kind: Kind<'a>,
    /// By label value. Each node is a domain of its own for [`HOSTNAME`], so that is not kept here.
    counts: HashMap<String, u32>,
    /// How many domains have each count.
    levels: BTreeMap<u32, u32>,
    domains: u32,
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    Together,
    /// The pod's own anti-affinities on one key, and those of other pods to it.
    Apart,
    Spread(&'a Spread),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Fits,
    /// More pods of this shape elsewhere would not change it.
    Never {
        rule: usize,
    },
    /// Not before the emptiest domain of a spread has `floor` pods.
    Later {
        rule: usize,
        floor: u32,
    },
}

impl<'a> Neighbours<'a> {
    /// `coming` are the other pods that may yet be noted.
    pub fn of<'b>(
        pod: &'a PodShape,
        nodes: &'b [NodeShape],
        coming: impl Iterator<Item = &'b PodShape>,
    ) -> Self {
        let repelling = nodes
            .iter()
            .filter(|node| node.repels)
            .flat_map(|node| &node.pods);
        let others = repelling
            .map(|it| &*it.0)
            .chain(coming)
            .flat_map(|it| &it.terms.apart);
        let mut apart = BTreeSet::from_iter(pod.terms.apart.iter().map(|it| it.key.as_str()));
        for term in others {
            if !apart.contains(term.key.as_str()) && term.selects(pod) {
                apart.insert(&term.key);
            }
        }
        let mut spreads = Vec::from_iter(
            pod.terms
                .spread
                .iter()
                .map(|it| (it.term.key.as_str(), Kind::Spread(it))),
        );
        // A node waits for its zone before it waits for other nodes.
        spreads.sort_by_key(|it| it.0 == HOSTNAME);
        let together = pod
            .terms
            .together
            .iter()
            .map(|it| (it.key.as_str(), Kind::Together));
        let kinds = together
            .chain(apart.into_iter().map(|key| (key, Kind::Apart)))
            .chain(spreads);
        let rule = |(key, kind): (&str, _)| Rule {
            key: key.to_owned(),
            kind,
            counts: HashMap::new(),
            levels: BTreeMap::new(),
            domains: 0,
        };
        let mut neighbours = Self {
            pod,
            rules: kinds.map(rule).collect(),
        };
        if !neighbours.are_none() {
            nodes.iter().for_each(|node| neighbours.add(node));
        }
        neighbours
    }

    pub fn are_none(&self) -> bool {
        self.rules.is_empty()
    }

    /// Counts a further node, and its pods.
    pub fn add(&mut self, node: &NodeShape) {
        for rule in &mut self.rules {
            if let Some(domain) = rule.domain(self.pod, node) {
                let before = rule.counts.get(domain).copied();
                rule.change(
                    domain,
                    before,
                    before.unwrap_or(0) + rule.on(self.pod, node),
                );
            }
        }
    }

    /// Lets the zone of a node that could be made count as one to spread over.
    pub fn expect(&mut self, node: &NodeShape) {
        for rule in self.rules.iter_mut().filter(|it| it.is_shared_spread()) {
            if let Some(domain) = rule
                .domain(self.pod, node)
                .filter(|it| !rule.counts.contains_key(*it))
            {
                rule.change(domain, None, 0);
            }
        }
    }

    /// Counts `other`, which is about to be placed on `node`.
    pub fn note(&mut self, node: &NodeShape, other: &PodShape) {
        for rule in &mut self.rules {
            if let Some(domain) = rule
                .domain(self.pod, node)
                .filter(|_| rule.concerns(self.pod, other))
            {
                let before = rule
                    .counts
                    .get(domain)
                    .copied()
                    .unwrap_or_else(|| rule.on(self.pod, node));
                rule.change(domain, Some(before), before + 1);
            }
        }
    }

    /// `is_new` for a node that has not been added.
    pub fn verdict(&self, node: &NodeShape, is_new: bool) -> Verdict {
        let pod = self.pod;
        let mut verdict = Verdict::Fits;
        for (at, rule) in self.rules.iter().enumerate() {
            let Some(domain) = node.labels.get(&rule.key) else {
                match rule.kind {
                    Kind::Apart => continue,
                    _ => return Verdict::Never { rule: at },
                }
            };
            let known = rule.counts.get(domain).copied();
            let own = if is_new || rule.key == HOSTNAME {
                rule.on(pod, node)
            } else {
                0
            };
            let held = known.unwrap_or(0) + own;
            match rule.kind {
                Kind::Apart if held > 0 => return Verdict::Never { rule: at },
                Kind::Together if held == 0 && !self.is_first_of_its_kind() => {
                    return Verdict::Never { rule: at };
                }
                Kind::Spread(spread) => {
                    let needed =
                        (held + u32::from(rule.concerns(pod, pod))).saturating_sub(spread.max_skew);
                    let floor = rule.floor((is_new && known.is_none()).then_some(held));
                    if floor < needed && verdict == Verdict::Fits {
                        verdict = Verdict::Later {
                            rule: at,
                            floor: needed,
                        };
                    }
                }
                _ => {}
            }
        }
        verdict
    }

    pub fn misfit(&self, node: &NodeShape, is_new: bool) -> Option<Misfit> {
        let (Verdict::Never { rule } | Verdict::Later { rule, .. }) = self.verdict(node, is_new)
        else {
            return None;
        };
        let Rule { key, kind, .. } = &self.rules[rule];
        Some(match kind {
            Kind::Together => Misfit::Together(key.clone()),
            Kind::Apart => Misfit::Apart(key.clone()),
            Kind::Spread(_) => Misfit::Spread(key.clone()),
        })
    }

    /// The first pod of a set that wants to be together may go anywhere.
    fn is_first_of_its_kind(&self) -> bool {
        let mut together = self
            .rules
            .iter()
            .filter(|it| matches!(it.kind, Kind::Together));
        together.all(|rule| {
            rule.concerns(self.pod, self.pod) && rule.levels.range(1..).next().is_none()
        })
    }

    pub fn floor(&self, rule: usize) -> u32 {
        self.rules[rule].floor(None)
    }

    /// Whether nodes with the same [`Self::shared_domains`] all have to wait for this rule together.
    pub fn is_shared(&self, rule: usize) -> bool {
        self.rules[rule].is_shared_spread()
    }

    pub fn shared_domains<'b>(&self, node: &'b NodeShape) -> Vec<Option<&'b String>> {
        let shared = self.rules.iter().filter(|it| it.is_shared_spread());
        shared.map(|it| node.labels.get(&it.key)).collect()
    }
}

impl Rule<'_> {
    fn is_shared_spread(&self) -> bool {
        matches!(self.kind, Kind::Spread(_)) && self.key != HOSTNAME
    }

    /// `None` for a node whose pods do not count.
    fn domain<'b>(&self, pod: &PodShape, node: &'b NodeShape) -> Option<&'b String> {
        let counts = match self.kind {
            Kind::Spread(spread) => {
                pod.terms
                    .spread
                    .iter()
                    .all(|it| node.labels.contains_key(&it.term.key))
                    && (!spread.honors_affinity || pod.constraints.select(&node.labels))
                    && (!spread.honors_taints
                        || pod.constraints.untolerated(&node.taints).is_none())
            }
            _ => true,
        };
        node.labels.get(&self.key).filter(|_| counts)
    }

    fn concerns(&self, pod: &PodShape, other: &PodShape) -> bool {
        let repels = |a: &PodShape, b| {
            a.terms
                .apart
                .iter()
                .any(|it| it.key == self.key && it.selects(b))
        };
        match self.kind {
            // The scheduler looks for pods that meet all of the terms at once.
            Kind::Together => pod.terms.together.iter().all(|it| it.selects(other)),
            Kind::Apart => repels(pod, other) || repels(other, pod),
            Kind::Spread(spread) => !other.is_terminating && spread.term.selects(other),
        }
    }

    fn on(&self, pod: &PodShape, node: &NodeShape) -> u32 {
        let concerned = node.pods.iter().filter(|it| self.concerns(pod, &it.0));
        concerned.map(|it| it.1).sum()
    }

    /// `before` is `None` for a new domain.
    fn change(&mut self, domain: &str, before: Option<u32>, now: u32) {
        match before.and_then(|before| Some((before, self.levels.get_mut(&before)?))) {
            Some((before, 1)) => drop(self.levels.remove(&before)),
            Some((_, domains)) => *domains -= 1,
            None => self.domains += 1,
        }
        *self.levels.entry(now).or_default() += 1;
        if self.key != HOSTNAME {
            self.counts.insert(domain.to_owned(), now);
        }
    }

    /// The count of the emptiest domain, were there a `further` one.
    fn floor(&self, further: Option<u32>) -> u32 {
        match self.kind {
            Kind::Spread(spread)
                if self.domains + u32::from(further.is_some()) >= spread.min_domains =>
            {
                self.levels
                    .keys()
                    .next()
                    .copied()
                    .into_iter()
                    .chain(further)
                    .min()
                    .unwrap_or(0)
            }
            _ => 0,
        }
    }
}
