//! Chooses new nodes for groups of pods.
//!
//! The largest pod left starts a node, which is then topped up with smaller ones. That is tried on
//! every type, the best-used node is repeated while the same pods last, and so on. The work grows
//! with the number of unlike pods, hardly with the number of pods.

use std::{collections::BTreeMap, fmt};

use super::{Misfit, NodeShape, PodGroup, PodShape, Resources};

/// Added to every node's worth, so that of equally wasteful choices the one with fewer nodes wins.
const NODE_OVERHEAD: f64 = 100.0;
/// How many sizes of pod are tried when a node is topped up, spread evenly over those left.
const TOP_UP_SIZES: usize = 64;
/// How many types an [`Unfit`] explains.
const REASONS_SHOWN: usize = 4;

/// Nodes that together hold all of the pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packing {
    /// Counts by [`NodeShape::name`], none of them zero.
    pub nodes: BTreeMap<String, u32>,
}

impl Packing {
    pub fn total(&self) -> u32 {
        self.nodes.values().copied().fold(0, u32::saturating_add)
    }
}

/// A pod that fits no type, even alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unfit {
    /// The position of its group.
    pub group: usize,
    pub requests: Resources,
    /// By type, the largest first.
    pub reasons: Vec<(String, Misfit)>,
}

impl Unfit {
    fn explain(group: usize, pod: &PodShape, shapes: &[NodeShape]) -> Self {
        let mut shapes = Vec::from_iter(shapes);
        shapes.sort_by(|a, b| {
            crate::packing::worth(&b.capacity).total_cmp(&crate::packing::worth(&a.capacity))
        });
        let reason = |node: &NodeShape| Some((node.name.clone(), node.check(pod).err()?));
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
    pack_within(groups, shapes, u32::MAX)
}

/// Like [`pack`], but accepts more waste to stay within `max_nodes`. If nothing found does, the
/// result is the one with the fewest nodes.
pub fn pack_within(
    groups: &[PodGroup],
    shapes: &[NodeShape],
    max_nodes: u32,
) -> Result<Packing, Unfit> {
    let problem = Problem::new(groups, shapes)?;
    let all = Vec::from_iter(0..shapes.len());
    let excess = |counts: &[u64]| counts.iter().sum::<u64>().saturating_sub(max_nodes.into());
    let mixed = problem.solve(&all, Goal::LeastWaste);
    let fewest = (excess(&mixed) > 0).then(|| problem.solve(&all, Goal::FewestNodes));
    let alone = (all.iter())
        .filter(|&&shape| all.len() > 1 && problem.items.iter().all(|item| item.fits[shape]))
        .map(|&shape| problem.solve(&[shape], Goal::LeastWaste));
    // Of equals the first wins, so one type is preferred to a mix, and the caller's order counts.
    let best = (alone.chain([mixed]).chain(fewest))
        .map(|counts| (excess(&counts), problem.cost(&counts), counts))
        .min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));

    let mut packing = Packing::default();
    let counts = best.into_iter().flat_map(|(.., counts)| counts);
    for (shape, count) in shapes.iter().zip(counts).filter(|(_, count)| *count > 0) {
        let nodes = packing.nodes.entry(shape.name.clone()).or_default();
        *nodes = nodes.saturating_add(count.try_into().unwrap_or(u32::MAX));
    }
    Ok(packing)
}

/// A number of nodes that no packing can go below. Pods that fit nowhere are left out.
pub fn lower_bound(groups: &[PodGroup], shapes: &[NodeShape]) -> u32 {
    let mut bound = 0.0_f64;
    let mut by_resource = BTreeMap::<&str, f64>::new();
    for PodGroup { pod, count } in groups {
        let count = f64::from(*count);
        let fitting = Vec::from_iter(shapes.iter().filter(|node| node.room_for(pod) > 0));
        let Some(most) = fitting.iter().map(|node| node.room_for(pod)).max() else {
            continue;
        };
        bound = bound.max(count / most as f64);
        for (name, each) in pod.requests.iter() {
            let offered = fitting.iter().map(|node| node.free.get(name)).max();
            *by_resource.entry(name).or_default() +=
                count * each as f64 / offered.unwrap_or(each) as f64;
        }
    }
    // Rounding must not add a node to an exact fit.
    (by_resource.into_values().fold(bound, f64::max) - 1e-6).ceil() as u32
}

#[derive(Clone, Copy)]
enum Goal {
    LeastWaste,
    FewestNodes,
}

/// Pods of one shape.
struct Item {
    /// Positions in [`Problem::free`], with amounts that are never zero.
    needs: Vec<(usize, u64)>,
    worth: f64,
    count: u64,
    /// For each type, whether an empty node takes the pod. At least one does.
    fits: Vec<bool>,
}

/// The input with resource names replaced by positions. A claim is a resource that a node has once.
struct Problem {
    /// The largest first.
    items: Vec<Item>,
    /// By type, then resource.
    free: Vec<Vec<u64>>,
    prices: Vec<f64>,
}

/// The pods of one node: positions of items, and how many of each.
struct Load {
    shape: usize,
    pods: Vec<(usize, u64)>,
    worth: f64,
}

impl Problem {
    fn new(groups: &[PodGroup], shapes: &[NodeShape]) -> Result<Self, Unfit> {
        let mut alike = BTreeMap::<&PodShape, u64>::new();
        for (at, group) in groups.iter().enumerate().filter(|(_, it)| it.count > 0) {
            let count = alike.entry(&group.pod).or_default();
            if *count == 0 && shapes.iter().all(|node| node.room_for(&group.pod) == 0) {
                return Err(Unfit::explain(at, &group.pod, shapes));
            }
            *count += u64::from(group.count);
        }

        let mut positions = BTreeMap::new();
        let mut free = vec![Vec::new(); shapes.len()];
        let mut items = Vec::new();
        for (pod, count) in alike {
            let amounts = pod.requests.iter().map(|(name, each)| (name, false, each));
            let claims = pod.claims.iter().map(|name| (name.as_str(), true, 1));
            let needs = amounts.chain(claims).map(|(name, is_claim, each)| {
                let next = positions.len();
                let position = positions.entry((name, is_claim)).or_insert_with(|| {
                    for (free, node) in free.iter_mut().zip(shapes) {
                        free.push(if is_claim { 1 } else { node.free.get(name) });
                    }
                    next
                });
                (*position, each)
            });
            items.push(Item {
                needs: needs.collect(),
                // Even a pod that requests nothing is worth placing.
                worth: crate::packing::worth(&pod.requests) + 1.0,
                count,
                fits: shapes.iter().map(|node| node.room_for(pod) > 0).collect(),
            });
        }
        items.sort_by(|a, b| b.worth.total_cmp(&a.worth));
        let price = |node: &NodeShape| crate::packing::worth(&node.capacity) + NODE_OVERHEAD;
        Ok(Self {
            items,
            free,
            prices: shapes.iter().map(price).collect(),
        })
    }

    fn cost(&self, counts: &[u64]) -> f64 {
        let costs = counts.iter().zip(&self.prices);
        costs.map(|(count, price)| *count as f64 * price).sum()
    }

    /// How many nodes of each type. Every item must fit one of `allowed`.
    fn solve(&self, allowed: &[usize], goal: Goal) -> Vec<u64> {
        let mut counts = vec![0; self.prices.len()];
        let mut left = Vec::from_iter(self.items.iter().map(|item| item.count));
        let mut open = Vec::from_iter(0..left.len());
        let merit = |load: &Load| match goal {
            Goal::LeastWaste => load.worth / self.prices[load.shape],
            Goal::FewestNodes => load.worth - self.prices[load.shape] * 1e-9,
        };
        while let Some(&largest) = open.first() {
            let loads = (allowed.iter())
                .filter(|&&shape| self.items[largest].fits[shape])
                .map(|&shape| self.load(shape, &open, &left));
            let Some(best) = loads.min_by(|a, b| merit(b).total_cmp(&merit(a))) else {
                break;
            };
            let repeats = best.pods.iter().map(|&(item, each)| left[item] / each);
            let repeats = repeats.min().unwrap_or(1);
            counts[best.shape] += repeats;
            for (item, each) in best.pods {
                left[item] -= each * repeats;
                if left[item] == 0
                    && let Ok(at) = open.binary_search(&item)
                {
                    open.remove(at);
                }
            }
        }
        counts
    }

    fn load(&self, shape: usize, open: &[usize], left: &[u64]) -> Load {
        let mut free = self.free[shape].clone();
        let mut load = Load {
            shape,
            pods: Vec::new(),
            worth: 0.0,
        };
        for &at in open.iter().step_by(open.len().div_ceil(TOP_UP_SIZES)) {
            let item = &self.items[at];
            if !item.fits[shape] || item.needs.iter().any(|&(at, each)| free[at] < each) {
                continue;
            }
            let room = item.needs.iter().map(|&(at, each)| free[at] / each);
            let count = room.fold(left[at], u64::min);
            for &(at, each) in &item.needs {
                free[at] -= each * count;
            }
            load.pods.push((at, count));
            load.worth += item.worth * count as f64;
        }
        load
    }
}
