//! A workload's pods on the nodes that are packed for them, beside the pods that already run.

use super::*;
use crate::{
    claim,
    packing::{PodGroup, alike, pack_within},
};

#[derive(Debug, Default)]
pub struct Tally {
    refused: u32,
    /// It ran when it was given plenty of nodes.
    refused_wrongly: u32,
    ran_at_once: u32,
    /// The scheduler arranged unlike pods in another way, and the rest got further nodes.
    topped_up: u32,
    /// Likewise, but no further node could help.
    incomplete: u32,
    nodes: usize,
    unused_nodes: usize,
}

impl Case<'_> {
    pub(super) async fn serve_a_workload(&mut self) {
        let mut apps = self.dice.apps();
        apps.truncate(self.dice.pick(&[1, 2, 2, 3]));
        for (mut pod, count) in apps.clone() {
            let selector = pod
                .spec
                .get_or_insert_default()
                .node_selector
                .get_or_insert_default();
            selector.insert(claim::WORKLOAD.to_owned(), "it".to_owned());
            self.waiting
                .extend(std::iter::repeat_n(Arc::new(pod), count as usize));
        }
        let offers = Vec::from_iter(self.paper.world.pools.iter().map(|pool| {
            let mut node = pool.predicted.clone().unwrap();
            node.labels
                .insert(claim::WORKLOAD.to_owned(), "it".to_owned());
            node
        }));
        let loaded = Vec::from_iter(
            offers
                .iter()
                .map(|it| it.clone().with_daemons(&self.paper.world.daemons)),
        );
        let (mut bought, mut rounds) = (Vec::new(), 0);
        while !self.waiting.is_empty() {
            let room = self.bench.room();
            let groups = alike(
                &Vec::from_iter(&self.waiting),
                &room,
                &self.bench.context,
                usize::MAX,
            );
            let groups: Vec<PodGroup> = groups.into_iter().map(|it| it.0).collect();
            let Ok(packing) = pack_within(&groups, &loaded, &room, u32::MAX) else {
                break;
            };
            for offer in &offers {
                for _ in 0..packing.nodes.get(&offer.name).copied().unwrap_or_default() {
                    bought.push(self.bench.add_node(offer, self.daemon.as_ref()).await);
                }
            }
            assert!(self.settle().await > 0, "{packing:?} ran no pod");
            rounds += 1;
        }
        if rounds == 0 {
            // Plenty of every kind of node must not be enough either.
            for offer in offers.iter().flat_map(|it| [it; 4]) {
                self.bench.add_node(offer, self.daemon.as_ref()).await;
            }
            self.settle().await;
        }
        let unused = bought.iter().filter(|it| !self.is_used(it)).count();
        let (tally, is_whole) = (&mut self.tally.workloads, self.waiting.is_empty());
        *match (rounds, is_whole) {
            (0, false) => &mut tally.refused,
            (0, true) => &mut tally.refused_wrongly,
            (1, true) => &mut tally.ran_at_once,
            (_, true) => &mut tally.topped_up,
            (_, false) => &mut tally.incomplete,
        } += 1;
        tally.nodes += bought.len();
        tally.unused_nodes += unused;
        assert!(
            apps.len() > 1 || [(0, false, 0), (1, true, 0)].contains(&(rounds, is_whole, unused)),
            "alike pods leave the scheduler no other way"
        );
    }
}
