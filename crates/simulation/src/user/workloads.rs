//! What happens to the workloads that the scaler buys pools for.

use std::sync::Arc;

use hostel_api::node_pool::NodePool;
use hostel_scaler::simulation::AppWrapper;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Action, TIME_PASSES, any, delete, patch};
use crate::fixtures::{INSTANCE_TYPES, parse};
use crate::store::patched;
use crate::world::World;

pub const ACTIONS: &[Action] = &[
    ("edit: submit workload", 6, submit),
    ("edit: resize workload", 4, |world| {
        let (wrapper, demand) = (any_wrapper(world)?, demand(world));
        Some(patch(world, &*wrapper, demand))
    }),
    ("edit: complete workload", 2, |world| {
        let wrapper = any_wrapper(world)?;
        Some(patch(
            world,
            &*wrapper,
            json!({"status": {"state": "Completed"}}),
        ))
    }),
    ("edit: delete workload", 2, |world| {
        let wrapper = any_wrapper(world)?;
        Some(delete(world, &*wrapper))
    }),
    ("fault: workload vanishes", 1, |world| {
        let wrapper = any_wrapper(world)?;
        patch(world, &*wrapper, json!({"metadata": {"finalizers": null}}));
        Some(delete(world, &*wrapper))
    }),
    ("fault: pool turns malformed", 2, |world| {
        let pool = any::<NodePool>(world, |_| true)?;
        world.store.set_malformed(&*pool, true);
        Some(pool.name_any())
    }),
    TIME_PASSES,
];

pub fn submit(world: &mut World) -> Option<String> {
    let name = format!("work{}", world.store.revision);
    let wrapper: AppWrapper = parse(json!({
        "metadata": {"namespace": "work", "name": name},
        "spec": {},
        "status": {"state": "Pending", "conditions": [{"message": "Insufficient resources"}]},
    }));
    let wrapper = patched(&wrapper, &demand(world));
    world.store.create(wrapper).unwrap();
    Some(name)
}

/// Pods that each fill a node, of one type or two.
fn demand(world: &mut World) -> Value {
    let counts = world
        .random
        .pick::<&[u32]>(&[&[1], &[1], &[2], &[2], &[3], &[1, 1], &[2, 1]]);
    let pods = counts
        .iter()
        .map(|count| json!({"replicas": count, "requests": {"cpu": 3}}));
    json!({
        "metadata": {"labels": {"orderedinstance": INSTANCE_TYPES[..counts.len()].join("_")}},
        "spec": {"resources": {"GenericItems": [{"custompodresources": Vec::from_iter(pods)}]}},
    })
}

fn any_wrapper(world: &mut World) -> Option<Arc<AppWrapper>> {
    any(world, |_| true)
}
