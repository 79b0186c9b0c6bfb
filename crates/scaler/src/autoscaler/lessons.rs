//! Corrects the forecast by what happens: what nodes really offer, and which pods the scheduler denies them.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::keys::MIRROR_POD;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::plan::{Plan, Pool, World, later};
use crate::{
    demand::pods::denial,
    packing::{NodeShape, PodGroup, PodShape, Resources, hosts_for},
};

/// How long the scheduler gets to use room. Its longest back-off is 10 s.
const PATIENCE: SignedDuration = SignedDuration::from_mins(1);
/// Then another node is tried: a plug-in may have been installed, or a policy changed.
const LESSON_LASTS: SignedDuration = SignedDuration::from_hours(1);

#[derive(Default)]
pub(super) struct Lessons {
    /// By pool.
    samples: BTreeMap<String, Sample>,
    /// By pool, the devices that its nodes should have, and since when. Older nodes never will.
    devices: BTreeMap<String, (Resources, Timestamp)>,
    /// Pods that wait although they seem to fit: how many, and since when it has been that many.
    expected: BTreeMap<PodShape, (u32, Timestamp)>,
    /// The pools whose nodes such pods were denied, and until when they are not tried again.
    denied: BTreeMap<PodShape, BTreeMap<String, Timestamp>>,
}

struct Sample {
    /// It says nothing about a pool whose spec has changed since.
    predicted: Option<NodeShape>,
    /// With its static pods on it.
    node: NodeShape,
    /// When it was made.
    born: Timestamp,
}

impl Lessons {
    pub fn follow(&mut self, world: &World, plan: &mut Plan) {
        let is_current = |name: &String, sample: &Sample| {
            (world.pools.iter()).any(|it| {
                it.name == *name && !it.is_rolling_out && it.predicted == sample.predicted
            })
        };
        self.samples.retain(|name, sample| is_current(name, sample));
        let mut before = std::mem::take(&mut self.devices);
        for pool in &world.pools {
            let devices = pool
                .predicted
                .as_ref()
                .map(|it| it.free.devices())
                .unwrap_or_default();
            let since = before
                .remove(&pool.name)
                .map_or(Timestamp::MIN, |(old, since)| {
                    if old == devices { since } else { world.now }
                });
            self.devices.insert(pool.name.clone(), (devices, since));
        }
        self.denied.retain(|_, pools| {
            pools.retain(|_, until| !plan.has_come(*until, world.now));
            !pools.is_empty()
        });
    }

    pub fn sample(
        &mut self,
        pool: &Pool,
        node: &Node,
        born: Timestamp,
        pods: &[&Pod],
        world: &World,
    ) {
        let mut shape = NodeShape::of_node(node, &world.context);
        let statics = pods
            .iter()
            .filter(|pod| pod.annotations().contains_key(MIRROR_POD));
        for pod in statics.filter_map(|pod| PodShape::of_pod(pod, &world.context).ok()) {
            shape.place(&Arc::new(pod), 1);
        }
        self.samples.insert(
            pool.name.clone(),
            Sample {
                predicted: pool.predicted.clone(),
                node: shape,
                born,
            },
        );
    }

    /// Those that a node of the pool should have, if it was made at `born`.
    pub fn devices(&self, pool: &Pool, born: Timestamp) -> Option<&Resources> {
        Some(&self.devices.get(&pool.name).filter(|it| born >= it.1)?.0)
    }

    /// The pool's next node with its daemons: the prediction, corrected by what its newest node has reported.
    pub fn next_node(&self, pool: &Pool, world: &World, plan: &mut Plan) -> Option<NodeShape> {
        let Some(sample) = self.samples.get(&pool.name) else {
            return Some(
                pool.predicted
                    .clone()?
                    .renamed(&pool.name)
                    .with_daemons(&world.daemons),
            );
        };
        let mut node = sample.node.clone();
        node.taints.clone_from(&pool.taints);
        let Some(predicted) = &pool.predicted else {
            return Some(node.renamed(&pool.name).with_daemons(&world.daemons));
        };
        node.labels.extend(predicted.labels.clone());
        node.zones = node.zones.or(predicted.zones.clone());
        let devices = predicted.free.devices();
        if !node.free.covers(&devices)
            && (self.devices(pool, sample.born).is_none()
                || plan.has_come(later(sample.born, LESSON_LASTS), world.now))
        {
            node.free.raise_to(&devices);
        }
        // Its other labels may be those of node feature discovery, and bring daemons to every node.
        // They may also be its user's for this one node, so no pod is bought a node for them.
        let mut node = node.renamed(&pool.name).with_daemons(&world.daemons);
        node.labels
            .retain(|key, _| key.starts_with("topology.") || predicted.labels.contains_key(key));
        Some(node.renamed(&pool.name))
    }

    /// Keeps `pod` from the pools that its kind has been denied.
    pub fn restrict(&self, pod: &mut PodShape) {
        if !self.denied.is_empty() {
            let pools = self.denied.get(&pod.unlabelled());
            pod.avoided
                .extend(pools.into_iter().flat_map(|it| it.keys().cloned()));
        }
    }

    /// Restricts each group, and notices new denials. `is_quiet` unless nodes are going,
    /// which the scheduler still counts.
    pub fn apply(
        &mut self,
        waiting: &mut [(PodGroup, &Arc<Pod>)],
        nodes: &[NodeShape],
        is_quiet: bool,
        now: Timestamp,
        plan: &mut Plan,
    ) {
        let mut before = std::mem::take(&mut self.expected);
        for (PodGroup { pod, count }, oldest) in waiting {
            let key = pod.clone();
            self.restrict(pod);
            if !is_quiet || hosts_for(nodes, pod).next().is_none() {
                continue;
            }
            let since = before
                .remove(&key)
                .filter(|it| it.0 == *count)
                .map_or(now, |it| it.1);
            if !plan.has_come(later(since, PATIENCE), now) {
                self.expected.insert(key, (*count, since));
                continue;
            }
            let pools = BTreeMap::from_iter(
                hosts_for(nodes, pod).map(|it| (it.pool().clone(), later(now, LESSON_LASTS))),
            );
            let names = Vec::from_iter(pools.keys().map(String::as_str)).join(", ");
            let said = denial(oldest).unwrap_or_default();
            let message = format!(
                "for an hour such pods get and keep no node of {names}, where there seemed to be room; the scheduler says: {said}"
            );
            plan.note(oldest, "NodeNotUsed", message);
            pod.avoided.extend(pools.keys().cloned());
            self.denied
                .entry(key.unlabelled())
                .or_default()
                .extend(pools);
        }
    }
}
