//! Packs pods that only need amounts.
//!
//! The largest pod left starts a node, which is then topped up with smaller ones. That is tried on
//! every type, the best-used node is repeated while the same pods last, and so on. The work grows
//! with the number of unlike pods, hardly with the number of pods.

use std::{collections::BTreeMap, sync::Arc};

use super::{NodeShape, PodShape, pack::price, worth};

/// How many sizes of pod are tried when a node is topped up, spread evenly over those left.
const TOP_UP_SIZES: usize = 64;

/// Nodes that are alike, down to their pods.
pub(super) struct Batch {
    /// The position of their type.
    pub shape: usize,
    pub nodes: u64,
    /// Positions of items, and how many of each a node has.
    pods: Vec<(usize, u64)>,
    worth: f64,
}

#[derive(Clone, Copy)]
enum Goal {
    LeastWaste,
    FewestNodes,
}

/// Pods of one shape.
struct Item {
    pod: Arc<PodShape>,
    /// Positions in [`Problem::free`], with amounts that are never zero.
    needs: Vec<(usize, u64)>,
    worth: f64,
    count: u64,
    /// For each type, whether an empty node takes the pod. At least one does.
    fits: Vec<bool>,
}

/// The input with resource names replaced by positions.
pub(super) struct Problem {
    /// The largest first.
    items: Vec<Item>,
    /// By type, then resource.
    free: Vec<Vec<u64>>,
    prices: Vec<f64>,
}

impl Problem {
    /// Each pod must fit one of `shapes`.
    pub fn new(pods: &[(&PodShape, u64)], shapes: &[NodeShape]) -> Self {
        let mut positions = BTreeMap::new();
        let mut free = vec![Vec::new(); shapes.len()];
        let mut items = Vec::new();
        for &(pod, count) in pods {
            let needs = pod.requests.iter().map(|(name, each)| {
                let next = positions.len();
                let position = positions.entry(name).or_insert_with(|| {
                    free.iter_mut()
                        .zip(shapes)
                        .for_each(|(free, node)| free.push(node.free.get(name)));
                    next
                });
                (*position, each)
            });
            items.push(Item {
                pod: Arc::new(pod.clone()),
                needs: needs.collect(),
                // Even a pod that requests nothing is worth placing.
                worth: worth(&pod.requests) + 1.0,
                count,
                fits: shapes
                    .iter()
                    .map(|node| node.room_for(pod, 1) > 0)
                    .collect(),
            });
        }
        items.sort_by(|a, b| b.worth.total_cmp(&a.worth));
        Self {
            items,
            free,
            prices: shapes.iter().map(price).collect(),
        }
    }

    /// The least wasteful nodes found, which are never worse than one type alone. More waste is
    /// accepted to stay within `max_nodes`.
    pub fn best(&self, max_nodes: u32) -> Vec<Batch> {
        let all = Vec::from_iter(0..self.prices.len());
        let excess = |batches: &[Batch]| {
            batches
                .iter()
                .map(|it| it.nodes)
                .sum::<u64>()
                .saturating_sub(max_nodes.into())
        };
        let cost = |batches: &[Batch]| {
            batches
                .iter()
                .map(|it| it.nodes as f64 * self.prices[it.shape])
                .sum::<f64>()
        };
        let mixed = self.solve(&all, Goal::LeastWaste);
        let fewest = (excess(&mixed) > 0).then(|| self.solve(&all, Goal::FewestNodes));
        let alone = (all.iter())
            .filter(|&&shape| all.len() > 1 && self.items.iter().all(|item| item.fits[shape]))
            .map(|&shape| self.solve(&[shape], Goal::LeastWaste));
        // Of equals the first wins, so one type is preferred to a mix, and the caller's order counts.
        let best = (alone.chain([mixed]).chain(fewest))
            .min_by(|a, b| excess(a).cmp(&excess(b)).then(cost(a).total_cmp(&cost(b))));
        best.unwrap_or_default()
    }

    /// One of the batch's nodes, with its pods on it.
    pub fn loaded(&self, batch: &Batch, empty: &NodeShape) -> NodeShape {
        let mut node = empty.clone();
        for &(item, each) in &batch.pods {
            node.place(&self.items[item].pod, each.try_into().unwrap_or(u32::MAX));
        }
        node
    }

    /// Every item must fit one of `allowed`.
    fn solve(&self, allowed: &[usize], goal: Goal) -> Vec<Batch> {
        let mut batches = Vec::new();
        let mut left = Vec::from_iter(self.items.iter().map(|item| item.count));
        let mut open = Vec::from_iter(0..left.len());
        let merit = |load: &Batch| match goal {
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
            for &(item, each) in &best.pods {
                left[item] -= each * repeats;
                if left[item] == 0
                    && let Ok(at) = open.binary_search(&item)
                {
                    open.remove(at);
                }
            }
            batches.push(Batch {
                nodes: repeats,
                ..best
            });
        }
        batches
    }

    fn load(&self, shape: usize, open: &[usize], left: &[u64]) -> Batch {
        let mut free = self.free[shape].clone();
        let mut load = Batch {
            nodes: 0,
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
