//! The planner for a cluster with one autoscaled pool, for the simulation to drive.

use std::sync::Arc;

use hostel_api::{capi::Machine, hosted_cluster::HostedCluster, node_pool::NodePool};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

pub use super::fleet::Fleet;
use super::{
    plan::{Memory, Pool, World, plan},
    settings::Settings,
    writes::writes,
};
use crate::{packing::NodeSettings, pool_nodes::predict};

/// The cluster as the caches have it. It has no DaemonSets and no disruption budgets.
pub struct Seen<'a> {
    pub now: Timestamp,
    pub cluster: &'a HostedCluster,
    pub pool: &'a Arc<NodePool>,
    pub fleet: Fleet,
    pub machines: Vec<Arc<Machine>>,
    pub nodes: Vec<Arc<Node>>,
    pub pods: Vec<Arc<Pod>>,
}

#[derive(Default)]
pub struct Autoscaler(Memory);

impl Autoscaler {
    pub fn plan(&mut self, seen: Seen) -> hostel_reconcile::Plan {
        let mut world = World {
            now: seen.now,
            settings: Settings::of(&seen.cluster.spec),
            pools: Vec::new(),
            machines: seen.machines,
            nodes: seen.nodes,
            pods: seen.pods,
            daemons: Vec::new(),
            context: Default::default(),
            budgets: Vec::new(),
        };
        let state = seen.fleet.state(seen.pool, seen.cluster, &world);
        world.pools.extend(state.map(|state| Pool {
            predicted: predict(seen.pool, None, None, &NodeSettings::default()),
            ..state
        }));
        let plan = plan(&world, &mut self.0);
        let targets = [(seen.pool.name_any(), (seen.pool.clone(), seen.fleet))];
        writes(&plan, &world, &targets.into())
    }
}
