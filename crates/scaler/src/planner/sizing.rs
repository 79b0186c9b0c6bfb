//! How many nodes of which types a workload needs, and where.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use hostel_api::{node_model::ZONE, node_pool::Taint};

use crate::{
    Terms,
    backend::PoolSpec,
    demand::PodSet,
    packing::{Labels, NodeShape, PodGroup, PodShape, pack_within},
};

/// How many combinations of offered labels are tried for one workload.
const MAX_VARIANTS: usize = 32;

/// A kind of node that can be asked for. A workload gets one pool of each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Offer {
    pub instance_type: String,
    /// Its zone, and its values of the labels that the policy offers.
    pub labels: Labels,
}

pub(super) type Need = BTreeMap<Offer, u32>;

/// The nodes that could be made.
#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog {
    /// By instance type, before DaemonSets.
    pub shapes: BTreeMap<String, NodeShape>,
    /// The types whose nodes have turned out to differ from the forecast.
    pub corrected: BTreeSet<String>,
    /// The types for pods that name none.
    pub choices: Vec<String>,
    pub daemons: Vec<Arc<PodShape>>,
}

/// For one workload.
pub(super) struct Sizer<'a> {
    pub catalog: &'a Catalog,
    pub terms: &'a Terms,
    /// The cluster's nodes, for pods that care about others.
    pub around: &'a [NodeShape],
    /// What all of its nodes get.
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Values of [`Offer::place`].
    pub avoided: BTreeSet<String>,
}

impl Offer {
    pub fn of(pool: &PoolSpec, terms: &Terms) -> Self {
        let mut labels = pool.labels.clone();
        labels.retain(|key, _| key == ZONE || terms.node_labels.contains_key(key));
        Self {
            instance_type: pool.instance_type.clone(),
            labels,
        }
    }

    /// What a machine cannot change, such as `m5.xlarge in us-east-1a`.
    pub fn place(&self) -> String {
        let zone = self.labels.get(ZONE).map(|zone| format!(" in {zone}"));
        format!("{}{}", self.instance_type, zone.unwrap_or_default())
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.place())?;
        let mut others = self.labels.iter().filter(|it| it.0 != ZONE);
        others.try_for_each(|(key, value)| write!(f, " {key}={value}"))
    }
}

impl Sizer<'_> {
    /// An empty node, as its pods find it once they have the workload's toleration.
    pub fn shape(&self, offer: &Offer) -> Option<NodeShape> {
        let mut shape = self.catalog.shapes.get(&offer.instance_type)?.clone();
        shape.name = offer.to_string();
        shape
            .labels
            .extend(self.labels.clone().into_iter().chain(offer.labels.clone()));
        shape.taints = self.taints.iter().map(Into::into).collect();
        let mut shape = shape.with_daemons(&self.catalog.daemons);
        shape.taints.clear();
        Some(shape)
    }

    /// The error says why the workload can never be met under the terms.
    pub fn size(&self, sets: &[PodSet]) -> Result<Need, String> {
        let mut by_type = BTreeMap::<Option<&String>, Vec<PodGroup>>::new();
        for set in sets {
            by_type
                .entry(set.instance_type.as_ref())
                .or_default()
                .push(set.pods.clone());
        }
        let (mut need, cap) = (Need::new(), self.terms.max_nodes);
        // Named types first: the free choice then knows how much of the cap is left.
        for (named, groups) in by_type.into_iter().rev() {
            if let Some((name, allowed)) = named
                .zip(self.terms.instance_types.as_ref())
                .filter(|it| !it.1.contains(it.0))
            {
                return Err(format!(
                    "the instance type {name} is not allowed; use one of {}",
                    allowed.join(", ")
                ));
            }
            let offers = self.offers(
                named.map_or(&self.catalog.choices, std::slice::from_ref),
                &groups,
            );
            let nodes = match offers
                .first()
                .filter(|it| named.is_some() && self.shape(it).is_none())
            {
                // With the hardware unknown, only a node for each pod is sure to be enough.
                Some(offer) => {
                    Need::from([(offer.clone(), groups.iter().map(|it| it.count).sum())])
                }
                None => self.choose(
                    &offers,
                    &groups,
                    self.around,
                    cap.saturating_sub(need.values().sum()),
                )?,
            };
            for (offer, count) in nodes {
                *need.entry(offer).or_default() += count;
            }
        }
        match need.values().sum::<u32>() {
            total if total > cap => Err(format!("it needs {total} nodes, and the limit is {cap}")),
            _ => Ok(need),
        }
    }

    /// The nodes that hold the whole workload, if it can run on machines like those of `pool` alone.
    pub fn size_on(&self, pool: &Offer, sets: &[PodSet]) -> Option<(Offer, u32)> {
        let name = &pool.instance_type;
        let group = |set: &PodSet| {
            set.instance_type
                .as_ref()
                .is_none_or(|it| it == name)
                .then(|| set.pods.clone())
        };
        let groups: Vec<_> = sets.iter().map(group).collect::<Option<_>>()?;
        let mut offers = self.offers(std::slice::from_ref(name), &groups);
        offers.retain(|it| it.place() == pool.place());
        let mut need = self.choose(&offers, &groups, self.around, u32::MAX).ok()?;
        need.pop_first().filter(|_| need.is_empty())
    }

    pub fn choose(
        &self,
        offers: &[Offer],
        groups: &[PodGroup],
        around: &[NodeShape],
        max_nodes: u32,
    ) -> Result<Need, String> {
        let shapes = Vec::from_iter(offers.iter().filter_map(|it| self.shape(it)));
        if shapes.is_empty() {
            return Err("the allowed instance types cannot be booted, or their hardware is unknown; describe it in the CapacityPolicy's spec.shapes".to_owned());
        }
        let packing =
            pack_within(groups, &shapes, around, max_nodes).map_err(|unfit| unfit.to_string())?;
        Ok(offers
            .iter()
            .filter_map(|it| Some((it.clone(), *packing.nodes.get(&it.to_string())?)))
            .collect())
    }

    /// Each type in each zone, with the values of the offered labels that the groups could use.
    fn offers(&self, types: &[String], groups: &[PodGroup]) -> Vec<Offer> {
        let mut variants = vec![Labels::new()];
        for (key, values) in &self.terms.node_labels {
            let is_wanted = |value: &&String| groups.iter().any(|it| it.pod.could_use(key, value));
            let others = Vec::from_iter(values.iter().skip(1).filter(is_wanted));
            // The first value is the default, unless every pod asks for another.
            let is_excluded = |first: &&String| {
                groups
                    .iter()
                    .all(|it| !it.pod.could_use(key, first) && it.pod.selects_on(key))
            };
            let values = Vec::from_iter(
                values
                    .first()
                    .filter(|it| others.is_empty() || !is_excluded(it))
                    .into_iter()
                    .chain(others),
            );
            let with = |labels: &Labels, value: &String| {
                labels
                    .clone()
                    .into_iter()
                    .chain([(key.clone(), value.clone())])
                    .collect()
            };
            let all = variants
                .iter()
                .flat_map(|labels| values.iter().map(|value| with(labels, value)));
            variants = all.take(MAX_VARIANTS).collect();
        }
        let zones = self
            .terms
            .zones
            .iter()
            .map(Some)
            .chain(self.terms.zones.is_empty().then_some(None));
        let mut offers = Vec::new();
        for zone in zones {
            for (instance_type, labels) in types
                .iter()
                .flat_map(|name| variants.iter().map(move |it| (name, it)))
            {
                let mut offer = Offer {
                    instance_type: instance_type.clone(),
                    labels: labels.clone(),
                };
                offer
                    .labels
                    .extend(zone.map(|it| (ZONE.to_owned(), it.clone())));
                offers.push(offer);
            }
        }
        offers.retain(|it| !self.avoided.contains(&it.place()));
        offers
    }
}
