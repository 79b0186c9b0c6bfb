//! Chooses new nodes for groups of pods.
//!
//! Pods that only need amounts go to [`bins`](super::bins). The others are then placed one by one,
//! in the room that is left and on further nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    iter::repeat_n,
};

use hostel_api::node_model::ZONE;

use super::{
    Misfit, NodeShape, PodGroup, PodShape, Resources, bins::Problem, fill_or_add, node::HOSTNAME,
    terms::Term, worth,
};

/// Added to every node's worth, so that of equally wasteful choices the one with fewer nodes wins.
const NODE_OVERHEAD: f64 = 100.0;
/// How often pods that spread are placed again. What is still missing then is added when they wait.
const ROUNDS: usize = 8;
/// How many types an [`Unfit`] explains.
const REASONS_SHOWN: usize = 4;

/// Nodes that together hold all of the pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packing {
    /// Counts by [`NodeShape::name`], none of them zero.
    pub nodes: BTreeMap<String, u32>,
}

impl Packing {
    fn add(&mut self, name: String, count: u64) {
        let nodes = self.nodes.entry(name).or_default();
        *nodes = nodes.saturating_add(count.try_into().unwrap_or(u32::MAX));
    }

    pub fn total(&self) -> u32 {
        self.nodes.values().copied().fold(0, u32::saturating_add)
    }
}

/// A pod that no further node would take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unfit {
    /// The position of its group.
    pub group: usize,
    pub requests: Resources,
    /// By type, the largest first.
    pub reasons: Vec<(String, Misfit)>,
}

impl Unfit {
    fn explain(group: usize, pod: &PodShape, shapes: &[NodeShape], nodes: &[NodeShape]) -> Self {
        let mut shapes = Vec::from_iter(shapes);
        shapes.sort_by(|a, b| worth(&b.capacity).total_cmp(&worth(&a.capacity)));
        let reason = |node: &NodeShape| Some((node.name.clone(), node.misfit_among(nodes, pod)?));
        let mut requests = pod.requests.clone();
        requests.set(hostel_api::node_model::PODS, 0);
        Self {
            group,
            requests,
            reasons: shapes.into_iter().filter_map(reason).collect(),
        }
    }
}

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a pod")?;
        if self.requests != Resources::default() {
            write!(f, " that requests {}", self.requests)?;
        }
        f.write_str(" fits no node that is on offer")?;
        for (at, (name, misfit)) in self.reasons.iter().take(REASONS_SHOWN).enumerate() {
            write!(f, "{} {name} {misfit}", if at == 0 { ":" } else { ";" })?;
        }
        match self.reasons.len().saturating_sub(REASONS_SHOWN) {
            0 => Ok(()),
            more => write!(f, "; and {more} more"),
        }
    }
}

impl std::error::Error for Unfit {}

/// The least wasteful nodes found, of any mix of `shapes`. Never worse than one type alone.
pub fn pack(groups: &[PodGroup], shapes: &[NodeShape]) -> Result<Packing, Unfit> {
    pack_within(groups, shapes, &[], u32::MAX)
}

/// Like [`pack`], but accepts more waste to stay within `max_nodes`. If nothing found does, the
/// result is the one with the fewest nodes. The nodes `around` get no pods, but theirs are neighbours.
pub fn pack_within(
    groups: &[PodGroup],
    shapes: &[NodeShape],
    around: &[NodeShape],
    max_nodes: u32,
) -> Result<Packing, Unfit> {
    let mut alike = BTreeMap::<&PodShape, (u64, usize)>::new();
    for (at, group) in groups.iter().enumerate().filter(|(_, it)| it.count > 0) {
        let (count, _) = alike.entry(&group.pod).or_insert((0, at));
        if *count == 0 && shapes.iter().all(|node| node.room_for(&group.pod, 1) == 0) {
            return Err(Unfit::explain(at, &group.pod, shapes, around));
        }
        *count += u64::from(group.count);
    }
    let residents = around
        .iter()
        .chain(shapes)
        .filter(|it| it.repels)
        .flat_map(|it| &it.pods);
    let repelling = BTreeSet::from_iter(residents.flat_map(|it| &it.0.terms.apart));
    let wanted = Vec::from_iter(alike.keys().flat_map(|it| &it.terms.together));
    // A pod that others of the workload keep away from by node can go first: they then take other nodes.
    let is_plain = |pod: &PodShape| {
        pod.terms.all().next().is_none()
            && pod.ports.is_empty()
            && (pod.attachments.is_empty() || shapes.iter().all(|it| it.attachable.is_empty()))
            && (pod.pinned.is_empty() || shapes.iter().all(|it| it.zones.is_none()))
            && !repelling.iter().chain(&wanted).any(|it| it.selects(pod))
            && !alike
                .keys()
                .flat_map(|it| &it.terms.apart)
                .any(|it| it.key != HOSTNAME && it.selects(pod))
    };
    let (plain, mut others): (Vec<Alike>, _) = alike
        .iter()
        .map(|(pod, (count, at))| (*pod, *count, *at))
        .partition(|it| is_plain(it.0));
    let plain = Vec::from_iter(plain.into_iter().map(|it| (it.0, it.1)));
    if others.is_empty() {
        let mut packing = Packing::default();
        for batch in Problem::new(&plain, shapes).best(max_nodes) {
            packing.add(shapes[batch.shape].name.clone(), batch.nodes);
        }
        return Ok(packing);
    }
    let follows = |pod: &PodShape| !pod.terms.together.is_empty();
    others.sort_by(|a, b| {
        follows(a.0)
            .cmp(&follows(b.0))
            .then(worth(&b.0.requests).total_cmp(&worth(&a.0.requests)))
    });
    let around = around
        .iter()
        .map(|node| NodeShape {
            is_closed: true,
            ..node.clone()
        })
        .collect();
    Task {
        plain,
        others,
        around,
        max_nodes,
    }
    .solve(shapes)
}

/// A number of nodes that no packing can go below. Pods that fit nowhere are left out.
pub fn lower_bound(groups: &[PodGroup], shapes: &[NodeShape]) -> u32 {
    let mut bound = 0.0_f64;
    let mut by_resource = BTreeMap::<&str, f64>::new();
    for PodGroup { pod, count } in groups {
        let count = f64::from(*count);
        let fitting = Vec::from_iter(shapes.iter().filter(|node| node.room_for(pod, 1) > 0));
        let Some(most) = fitting
            .iter()
            .map(|node| node.room_for(pod, u32::MAX))
            .max()
        else {
            continue;
        };
        bound = bound.max(count / f64::from(most));
        for (name, each) in pod.requests.iter() {
            let offered = fitting.iter().map(|node| node.free.get(name)).max();
            *by_resource.entry(name).or_default() +=
                count * each as f64 / offered.unwrap_or(each) as f64;
        }
    }
    // Rounding must not add a node to an exact fit.
    (by_resource.into_values().fold(bound, f64::max) - 1e-6).ceil() as u32
}

pub(super) fn price(node: &NodeShape) -> f64 {
    worth(&node.capacity) + NODE_OVERHEAD
}

/// Pods of one shape, and the position of their first group.
type Alike<'a> = (&'a PodShape, u64, usize);

/// The choice of nodes for pods that need more than amounts.
struct Task<'a> {
    plain: Vec<(&'a PodShape, u64)>,
    /// Those with an affinity come last, and otherwise the largest first.
    others: Vec<Alike<'a>>,
    around: Vec<NodeShape>,
    max_nodes: u32,
}

impl Task<'_> {
    /// Of the ways that place every pod within the cap, the first found. Later ones narrow the
    /// choice, since pods that must be together fail when the first of them gets too small a node.
    fn solve(&self, offers: &[NodeShape]) -> Result<Packing, Unfit> {
        let zones = BTreeSet::from_iter(offers.iter().map(|it| it.labels.get(ZONE)));
        let in_zone = |zone| {
            Vec::from_iter(
                offers
                    .iter()
                    .filter(|it| it.labels.get(ZONE) == zone)
                    .cloned(),
            )
        };
        let mut prices = Vec::from_iter(offers.iter().map(price));
        prices.sort_by(f64::total_cmp);
        prices.dedup();
        let from_price =
            |least: f64| Vec::from_iter(offers.iter().filter(|it| price(it) >= least).cloned());
        let has_zones = zones.len() > 1;
        let narrower = (has_zones.then(|| (offers.to_vec(), false)).into_iter())
            .chain(
                zones
                    .into_iter()
                    .filter(|_| has_zones)
                    .map(|zone| (in_zone(zone), false)),
            )
            .chain(
                prices
                    .into_iter()
                    .skip(1)
                    .map(|least| (from_price(least), true)),
            );
        let mut best = self.attempt(offers, true);
        for (offers, spreads_out) in narrower {
            let total = best.as_ref().map_or(u32::MAX, Packing::total);
            if best.is_ok() && total <= self.max_nodes {
                break;
            }
            let fits = |pod| offers.iter().any(|node| node.room_for(pod, 1) > 0);
            if self.plain.iter().all(|it| fits(it.0))
                && let Ok(packing) = self.attempt(&offers, spreads_out)
                && packing.total() < total
            {
                best = Ok(packing);
            }
        }
        best
    }

    fn attempt(&self, offers: &[NodeShape], spreads_out: bool) -> Result<Packing, Unfit> {
        let problem = Problem::new(&self.plain, offers);
        let mut start = self.around.clone();
        for batch in problem.best(self.max_nodes) {
            start.extend(repeat_n(
                problem.loaded(&batch, &offers[batch.shape]),
                batch.nodes as usize,
            ));
        }
        let spreads = self.others.iter().any(|it| !it.0.terms.spread.is_empty());
        // All nodes are there before the first pod comes, and a node that was added late is an
        // empty domain from the start. So the pods are placed again, until they need no more.
        for _ in 0..ROUNDS {
            let mut nodes = start.clone();
            self.place(&mut nodes, offers, spreads_out)?;
            let added = nodes
                .drain(start.len()..)
                .filter_map(|node| offers.iter().find(|it| it.name == node.name));
            let before = start.len();
            start.extend(added.cloned());
            if !spreads || start.len() == before {
                break;
            }
        }
        let mut packing = Packing::default();
        start
            .drain(self.around.len()..)
            .for_each(|node| packing.add(node.name, 1));
        Ok(packing)
    }

    fn place(
        &self,
        nodes: &mut Vec<NodeShape>,
        offers: &[NodeShape],
        spreads_out: bool,
    ) -> Result<(), Unfit> {
        let group = |&(pod, count, at): &Alike| {
            (
                PodGroup {
                    pod: pod.clone(),
                    count: count.try_into().unwrap_or(u32::MAX),
                },
                at,
            )
        };
        let mut left = Vec::from_iter(self.others.iter().map(group));
        while let Some((first, at)) = left.first().cloned() {
            let mut placed = 0;
            for (group, _) in &mut left {
                let count = fill_or_add(
                    nodes,
                    group,
                    &ranked(offers, group, spreads_out),
                    usize::MAX,
                    spreads_out,
                );
                group.count -= count;
                placed += count;
            }
            if placed == 0 {
                return Err(Unfit::explain(at, &first.pod, offers, nodes));
            }
            left.retain(|it| it.0.count > 0);
        }
        Ok(())
    }
}

/// The offers that take the group's pods, the cheapest for all of them first.
fn ranked<'a>(
    offers: &'a [NodeShape],
    PodGroup { pod, count }: &PodGroup,
    spreads_out: bool,
) -> Vec<&'a NodeShape> {
    let on_itself = |terms: &[Term]| terms.iter().any(|it| it.key == HOSTNAME && it.selects(pod));
    let domains =
        |key| BTreeSet::from_iter(offers.iter().map(|it| it.labels.get(key))).len() as u32;
    let domains = pod
        .terms
        .spread
        .iter()
        .filter(|_| spreads_out)
        .map(|it| domains(&it.term.key))
        .max();
    let each = count.div_ceil(domains.unwrap_or(1).max(1));
    let is_alone = pod.terms.apart.iter().any(|it| it.selects(pod));
    let cost = |node: &'a NodeShape| {
        let room = node.room_for(pod, if is_alone { 1 } else { each });
        let is_too_small = on_itself(&pod.terms.together) && room < *count;
        (room > 0).then(|| {
            (
                is_too_small,
                f64::from(each.div_ceil(room)) * price(node),
                node,
            )
        })
    };
    let mut ranked = Vec::from_iter(offers.iter().filter_map(cost));
    ranked.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    ranked.into_iter().map(|it| it.2).collect()
}
