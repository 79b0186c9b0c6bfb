//! The planner joined to the NodePool back end's decisions, for the simulation to drive.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::{capacity_policy::CapacityPolicy, capi::Machine, node_pool::NodePool, shapes};
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::Value;

pub use crate::demand::app_wrapper::AppWrapper;
use crate::{
    backend::node_pool::{self, Footing},
    controller::{execute::record_patch, nodes},
    packing::NodeShape,
    planner::{self, Catalog, Input},
    policy,
    record::State,
};

/// One cluster as the caches have it. It has no pods.
pub struct Seen<'a> {
    pub now: Timestamp,
    pub policy: &'a CapacityPolicy,
    pub template: Arc<NodePool>,
    pub pools: Vec<Arc<NodePool>>,
    pub malformed_pools: Vec<ObjectMeta>,
    pub machines: Vec<Arc<Machine>>,
    pub nodes: Vec<Arc<Node>>,
    pub wrappers: Vec<Arc<AppWrapper>>,
}

#[derive(Default)]
pub struct Step {
    /// A conditional merge patch, without which no change is made.
    pub record: Option<(Arc<AppWrapper>, Value)>,
    /// The changes stop at the first that fails.
    pub is_buying: bool,
    pub changes: Vec<Change>,
}

pub enum Change {
    Create(Box<NodePool>),
    /// A pool's name, and the edit of its spec.
    Update(String, Box<dyn Fn(&mut NodePool)>),
    Delete(String),
}

/// The error says why nothing can be planned.
pub fn plan(seen: Seen) -> Result<Vec<Step>, String> {
    let Seen { policy, .. } = seen;
    let namespace = policy.namespace().unwrap_or_default();
    let cluster = ObjectKey::new(namespace, &policy.spec.cluster_name);
    node_pool::all_readable(&seen.malformed_pools, &cluster)?;
    let pools = node_pool::read_all(&seen.pools, &seen.machines, &cluster);
    let wrappers = seen.wrappers.iter();
    let (wrappers, workloads): (Vec<_>, _) =
        (wrappers.filter_map(|it| Some((it, it.workload()?)))).unzip();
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
        nodes: nodes::count(&pools, &seen.nodes, &[]),
        catalog: Catalog {
            shapes: choices.iter().filter_map(shape).collect(),
            choices,
            daemons: Vec::new(),
        },
        workloads,
        pools,
        ..Input::default()
    };
    let footing = Footing {
        template: seen.template,
        policy: policy.name_any(),
        shapes: BTreeMap::new(),
    };

    let plan = planner::plan(&input);
    let mut steps = Vec::new();
    for step in plan.steps {
        let (wrapper, workload) = (wrappers[step.workload], &input.workloads[step.workload]);
        let (old, new) = (workload.record.as_ref(), step.record.as_ref());
        let patch = record_patch(wrapper.finalizers(), workload, old, new, step.finalizer);
        let changes = step.changes.into_iter().map(|it| change(&footing, it));
        steps.push(Step {
            record: patch.map(|patch| (wrapper.clone(), patch)),
            is_buying: new.is_some_and(|it| it.state == State::Provisioning),
            changes: changes.collect::<Result<_, _>>()?,
        });
    }
    let swept = plan.sweep.into_iter();
    steps.push(Step {
        changes: (swept.map(|(pool, _)| Change::Delete(pool.spec.name))).collect(),
        ..Step::default()
    });
    Ok(steps)
}

fn change(footing: &Footing, change: planner::Change) -> Result<Change, String> {
    Ok(match change {
        planner::Change::Create(spec) => Change::Create(node_pool::derive(footing, &spec)?.into()),
        planner::Change::Update(spec) => Change::Update(
            spec.name.clone(),
            Box::new(move |pool| node_pool::write(&spec, &mut pool.spec)),
        ),
        planner::Change::Delete(pool) => Change::Delete(pool.spec.name),
    })
}
