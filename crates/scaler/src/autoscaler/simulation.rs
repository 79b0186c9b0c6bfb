//! The planner for a cluster with one autoscaled pool, for the simulation to drive.

use std::sync::Arc;

use hostel_api::{capi::Machine, hosted_cluster::HostedCluster, node_pool::NodePool};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::ResourceExt;

pub use super::fleet::Fleet;
use super::{
    plan::{Memory, Pool, World, plan},
    settings::Settings,
    survey::{OURS, taints_for},
};
use crate::{packing::NodeSettings, pool_nodes::predict};

/// The cluster as the caches have it. It has no DaemonSets and no disruption budgets.
pub struct Seen<'a> {
    pub now: Timestamp,
    pub cluster: &'a HostedCluster,
    pub pool: &'a NodePool,
    pub fleet: &'a Fleet,
    pub machines: Vec<Arc<Machine>>,
    pub nodes: Vec<Arc<Node>>,
    pub pods: Vec<Arc<Pod>>,
}

pub enum Change {
    /// Sets or removes the mark for deletion.
    Mark(Arc<Machine>, Option<&'static str>),
    Taint(Arc<Node>, Vec<Taint>),
    Resize(u32),
}

#[derive(Default)]
pub struct Autoscaler(Memory);

impl Autoscaler {
    /// The changes, in the order in which they are made until one fails.
    pub fn plan(&mut self, seen: Seen) -> Vec<Change> {
        let mut world = World {
            now: seen.now,
            settings: Settings::of(&seen.cluster.spec),
            pools: Vec::new(),
            machines: seen.machines,
            nodes: seen.nodes,
            pods: seen.pods,
            daemons: Vec::new(),
            budgets: Vec::new(),
        };
        let state = seen.fleet.state(seen.pool, seen.cluster, &world);
        world.pools.extend(state.map(|state| Pool {
            predicted: predict(seen.pool, None, None, &NodeSettings::default()),
            ..state
        }));
        let plan = plan(&world, &mut self.0);

        let machines = || world.machines.iter().cloned();
        let unmarked = machines().filter(|it| plan.unmark.contains(&it.name_any()));
        let marked = machines().filter(|it| plan.mark.contains(&it.name_any()));
        let tainted = world.nodes.iter().filter_map(|node| {
            let closes = plan.close.contains(&node.name_any());
            (closes || plan.reopen.contains(&node.name_any()))
                .then(|| Change::Taint(node.clone(), taints_for(node, closes)))
        });
        (unmarked.map(|it| Change::Mark(it, None)))
            .chain(tainted)
            .chain(marked.map(|it| Change::Mark(it, Some(OURS))))
            .chain(plan.resize.values().map(|it| Change::Resize(it.replicas)))
            .collect()
    }
}
