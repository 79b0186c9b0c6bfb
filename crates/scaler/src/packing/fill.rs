//! Puts pods on nodes, first node first, as far as the scheduler would let them.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Misfit, NodeShape, PodGroup, PodShape,
    neighbours::{Neighbours, Verdict},
};

/// Puts as many of the group's pods as fit on `nodes`, and says how many.
pub fn fill(nodes: &mut [NodeShape], group: &PodGroup) -> u32 {
    let mut filler = Filler::new(nodes, group, &[]);
    filler.run(nodes);
    group.count - filler.left
}

/// Lowers the groups' counts by what fits. One group may be what another's affinity waits for.
pub(crate) fn fill_all(nodes: &mut [NodeShape], groups: &mut [PodGroup]) {
    let mut is_first = true;
    loop {
        let mut placed = 0;
        for group in groups
            .iter_mut()
            .filter(|it| it.count > 0 && (is_first || it.pod.can_gain_room()))
        {
            let count = fill(nodes, group);
            group.count -= count;
            placed += count;
        }
        if placed == 0 {
            return;
        }
        is_first = false;
    }
}

/// Like [`fill`], but adds the first of `offers` that takes a pod, for as long as there are fewer
/// than `most` nodes. With `spreads_out`, the zones of all offers are spread over.
pub(crate) fn fill_or_add(
    nodes: &mut Vec<NodeShape>,
    group: &PodGroup,
    offers: &[&NodeShape],
    most: usize,
    spreads_out: bool,
) -> u32 {
    let mut offers = offers.to_vec();
    offers.retain(|offer| offer.room_for(&group.pod, 1) > 0);
    let mut filler = Filler::new(nodes, group, &offers);
    if spreads_out {
        offers
            .iter()
            .for_each(|offer| filler.neighbours.expect(offer));
    }
    filler.run(nodes);
    while filler.left > 0 && nodes.len() < most {
        let fits = |offer: &&&NodeShape| filler.neighbours.verdict(offer, true) == Verdict::Fits;
        let Some(&offer) = offers.iter().find(fits) else {
            break;
        };
        filler.neighbours.add(offer);
        filler.enlist(offer, nodes.len());
        nodes.push(offer.clone());
        filler.run(nodes);
    }
    group.count - filler.left
}

/// The nodes on which the scheduler could put `pod` now.
pub fn hosts_for<'a>(
    nodes: &'a [NodeShape],
    pod: &'a PodShape,
) -> impl Iterator<Item = &'a NodeShape> {
    let neighbours = Neighbours::of(pod, nodes, std::iter::empty());
    (nodes.iter()).filter(move |node| {
        node.room_for(pod, 1) > 0 && neighbours.verdict(node, false) == Verdict::Fits
    })
}

impl NodeShape {
    /// Why this node would not take `pod`, were it added to `nodes`.
    pub(crate) fn misfit_among(&self, nodes: &[NodeShape], pod: &PodShape) -> Option<Misfit> {
        let daemons = self.pods.iter().map(|it| &*it.0);
        (self.check(pod).err()).or_else(|| Neighbours::of(pod, nodes, daemons).misfit(self, true))
    }
}

impl PodShape {
    /// Whether placing other pods can open a node to it.
    pub(crate) fn can_gain_room(&self) -> bool {
        !self.terms.together.is_empty() || !self.terms.spread.is_empty()
    }
}

/// Visits a node again only when its verdict can have changed, so the work grows with pods plus nodes.
struct Filler<'a> {
    pod: Arc<PodShape>,
    left: u32,
    neighbours: Neighbours<'a>,
    /// The positions of nodes that may have room, the next one last, for each set of zones that it spreads over.
    open: Vec<Vec<usize>>,
    zones: BTreeMap<Vec<Option<String>>, usize>,
    /// Nodes that have too many of its pods, by rule and the floor that they wait for.
    parked: BTreeMap<(usize, u32), Vec<(usize, usize)>>,
}

impl<'a> Filler<'a> {
    fn new(nodes: &[NodeShape], group: &'a PodGroup, offers: &[&NodeShape]) -> Self {
        let daemons = offers.iter().flat_map(|it| &it.pods).map(|it| &*it.0);
        let mut filler = Self {
            pod: Arc::new(group.pod.clone()),
            left: group.count,
            neighbours: Neighbours::of(&group.pod, nodes, daemons),
            open: Vec::new(),
            zones: BTreeMap::new(),
            parked: BTreeMap::new(),
        };
        if group.pod.terms.spread.is_empty() {
            filler.open.push((0..nodes.len()).rev().collect());
            filler.zones.insert(Vec::new(), 0);
        } else {
            for (at, node) in nodes
                .iter()
                .enumerate()
                .rev()
                .filter(|it| it.1.room_for(&group.pod, 1) > 0)
            {
                filler.enlist(node, at);
            }
        }
        filler
    }

    fn enlist(&mut self, node: &NodeShape, at: usize) {
        let domains = self
            .neighbours
            .shared_domains(node)
            .into_iter()
            .map(Option::<&String>::cloned);
        let list = *self
            .zones
            .entry(domains.collect())
            .or_insert(self.open.len());
        self.open.resize(self.zones.len(), Vec::new());
        self.open[list].push(at);
    }

    fn run(&mut self, nodes: &mut [NodeShape]) {
        loop {
            let before = self.left;
            (0..self.open.len()).for_each(|list| self.use_up(list, nodes));
            if self.left == 0 || !self.unpark() && self.left == before {
                return;
            }
        }
    }

    fn use_up(&mut self, list: usize, nodes: &mut [NodeShape]) {
        while let Some(&at) = self.open[list].last().filter(|_| self.left > 0) {
            let node = &mut nodes[at];
            let room = node.room_for(
                &self.pod,
                if self.neighbours.are_none() {
                    self.left
                } else {
                    1
                },
            );
            match (room > 0).then(|| self.neighbours.verdict(node, false)) {
                Some(Verdict::Fits) => {
                    self.neighbours.note(node, &self.pod);
                    node.place(&self.pod, room);
                    self.left -= room;
                    continue;
                }
                Some(Verdict::Later { rule, .. }) if self.neighbours.is_shared(rule) => return,
                Some(Verdict::Later { rule, floor }) => self
                    .parked
                    .entry((rule, floor))
                    .or_default()
                    .push((list, at)),
                Some(Verdict::Never { .. }) | None => {}
            }
            self.open[list].pop();
        }
    }

    fn unpark(&mut self) -> bool {
        let due = self.parked.extract_if(.., |(rule, floor), _| {
            self.neighbours.floor(*rule) >= *floor
        });
        let due = Vec::from_iter(due.flat_map(|it| it.1));
        for &(list, at) in due.iter().rev() {
            self.open[list].push(at);
        }
        !due.is_empty()
    }
}
