//! The planner, its executor and the NodePool back end's writes, for the simulation to drive.

use std::sync::Arc;

use hostel_api::{capacity_policy::CapacityPolicy, capi::Machine, node_pool::NodePool, shapes};
use hostel_reconcile::{ObjectKey, Server};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, api::ObjectMeta};

pub use crate::demand::app_wrapper::AppWrapper;
use crate::{
    backend::{
        BackendError,
        node_pool::{self, PoolTemplate},
    },
    controller::{
        execute::{Executor, Memory, Pools, Source},
        nodes,
    },
    packing::NodeShape,
    planner::{self, Catalog, Change, Input},
    policy,
};

/// One cluster as the caches have it. It has no pods.
pub struct Seen {
    pub now: Timestamp,
    pub policy: CapacityPolicy,
    pub template: Arc<NodePool>,
    pub pools: Vec<Arc<NodePool>>,
    pub malformed_pools: Vec<ObjectMeta>,
    pub machines: Vec<Arc<Machine>>,
    pub nodes: Vec<Arc<Node>>,
    pub wrappers: Vec<Arc<AppWrapper>>,
}

/// One reconcile. `find` reads a pool from the cache. The outer error says why nothing can be planned.
pub async fn reconcile(
    seen: Seen,
    server: &impl Server,
    find: impl Fn(&str) -> Option<Arc<NodePool>>,
) -> Result<Result<(), BackendError>, String> {
    let policy = &seen.policy;
    let namespace = policy.namespace().unwrap_or_default();
    let cluster = ObjectKey::new(namespace, &policy.spec.cluster_name);
    node_pool::all_readable(&seen.malformed_pools, &cluster)?;
    let pools = node_pool::read_all(&seen.pools, &seen.machines, &cluster);
    let wrappers = seen.wrappers.iter();
    let (wrappers, workloads): (Vec<_>, _) =
        (wrappers.filter_map(|it| Some((Source::AppWrapper(it.clone()), it.workload()?)))).unzip();
    let choices = policy.spec.instance_types.clone();
    let shape = |name: &String| {
        Some((
            name.clone(),
            NodeShape::simulated(name, shapes::lookup(name)?),
        ))
    };
    let input = Input {
        now: seen.now,
        terms: policy::terms(policy, Some(&seen.template)),
        max_name_length: node_pool::MAX_NAME,
        nodes: nodes::count(&pools, &seen.nodes, &[], &Default::default()),
        catalog: Catalog {
            shapes: choices.iter().filter_map(shape).collect(),
            choices,
            ..Catalog::default()
        },
        workloads,
        pools,
        ..Input::default()
    };
    let pool_template = PoolTemplate::under(policy, seen.template)?;
    let executor = Executor {
        cluster: server,
        pools: &CachedPools {
            server,
            find,
            pool_template,
        },
        memory: &Memory::default(),
        // The simulation checks each write before the next is made.
        at_once: 1,
    };
    Ok(executor
        .execute(&input, &wrappers, planner::plan(&input))
        .await)
}

struct CachedPools<'a, S, F> {
    server: &'a S,
    find: F,
    pool_template: PoolTemplate,
}

impl<S: Server, F: Fn(&str) -> Option<Arc<NodePool>>> Pools for CachedPools<'_, S, F> {
    async fn change(&self, change: &Change) -> Result<(), BackendError> {
        let plan = match change {
            Change::Create(spec) => node_pool::creation(&self.pool_template, spec)?,
            Change::Update(spec) => node_pool::edit((self.find)(&spec.name), spec)?,
            Change::Delete(pool) => node_pool::removal((self.find)(&pool.spec.name)),
        };
        match plan.apply(self.server).await {
            // Only the scaler gives out such names here.
            Err(error) if error.is_conflict() && error.verb == "create" => Ok(()),
            outcome => Ok(outcome.map(drop)?),
        }
    }
}
