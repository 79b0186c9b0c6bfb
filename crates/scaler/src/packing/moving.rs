//! Whether the pods of a drained node all find a place.
//!
//! It is not enough that some arrangement exists. The scheduler places them one by one, in any
//! order, and a small pod may take the only room that a large one has.

use std::{borrow::Cow, sync::Arc};

use super::{
    NodeShape, PodShape,
    neighbours::{Neighbours, Verdict},
};

/// Bounds the search for one pod, in nodes looked at. The worst-looking arrangement comes first, and is always followed to its end.
const EFFORT: usize = 5000;

/// Whether each of `pods` fits on `nodes`, wherever the others have gone.
pub(crate) fn can_move(nodes: &[NodeShape], pods: &[Arc<PodShape>]) -> bool {
    let mut kinds = Vec::from_iter(pods.iter().enumerate());
    kinds.dedup_by_key(|it| it.1);
    kinds.into_iter().all(|(at, pod)| {
        let others = [&pods[..at], &pods[at + 1..]].concat();
        let neighbours = Neighbours::of(pod, nodes, others.iter().map(Arc::as_ref));
        let roomy = nodes.iter().filter(|node| node.room_for(pod, 1) > 0);
        if neighbours.are_none() && roomy.take(pods.len()).count() > others.len() {
            return true;
        }
        let mut nodes = Vec::from_iter(nodes.iter().filter(|it| !it.is_closed).map(Cow::Borrowed));
        // The nodes that are easiest to take from it come first, and those that it has no use for last.
        nodes.sort_by_cached_key(|node| match takes(&neighbours, node, pod) {
            true => node.room_for(pod, pods.len() as u32),
            false => u32::MAX,
        });
        let mut search = Search {
            pod,
            nodes,
            effort: EFFORT,
        };
        !search.strands(&neighbours, &others)
    })
}

fn takes(neighbours: &Neighbours, node: &NodeShape, pod: &PodShape) -> bool {
    node.room_for(pod, 1) > 0 && neighbours.verdict(node, false) == Verdict::Fits
}

struct Search<'a> {
    pod: &'a PodShape,
    nodes: Vec<Cow<'a, NodeShape>>,
    effort: usize,
}

impl Search<'_> {
    /// The other pods' own affinities are left out, which can only find more ways.
    fn strands(&mut self, neighbours: &Neighbours, others: &[Arc<PodShape>]) -> bool {
        let Some(first) = self
            .nodes
            .iter()
            .position(|node| takes(neighbours, node, self.pod))
        else {
            return true;
        };
        let Some((other, rest)) = others.split_first() else {
            return false;
        };
        let mut has_host = false;
        for at in (first..self.nodes.len()).chain(0..first) {
            self.effort = self.effort.saturating_sub(1);
            if has_host && self.effort == 0 {
                break;
            }
            if self.nodes[at].room_for(other, 1) == 0 {
                continue;
            }
            has_host = true;
            let (before, mut neighbours) = (self.nodes[at].clone(), neighbours.clone());
            neighbours.note(&before, other);
            self.nodes[at].to_mut().place(other, 1);
            self.effort = self.effort.saturating_sub(first + 10);
            if self.strands(&neighbours, rest) {
                return true;
            }
            self.nodes[at] = before;
        }
        !has_host && self.strands(neighbours, rest)
    }
}
