//! Pods that come and go on an autoscaled pool.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::{Action, TIME_PASSES, any, delete};
use crate::fixtures::{self, AUTOSCALED, Upgrade, parse};
use crate::jobs::Role;
use crate::store::patched;
use crate::world::World;

pub const ACTIONS: &[Action] = &[
    ("edit: pod arrives", 3, add_pod),
    ("edit: pod ends", 4, |world| {
        let pod = any::<Pod>(world, |_| true)?;
        Some(delete(world, &*pod))
    }),
    // As long as a node stays closed before it is removed.
    ("edit: a moment passes", 5, |world| {
        world.store.now += SignedDuration::from_secs(3);
        world.wake(Role::Autoscaler, "");
        Some("3 seconds".to_owned())
    }),
    TIME_PASSES,
];

pub fn begin(world: &mut World) {
    let upgrade = world.random.pick(&[Upgrade::Rolling, Upgrade::InPlace]);
    let bounds = json!({"min": world.random.below(2), "max": 2 + world.random.below(2)});
    let spec = json!({"spec": {"replicas": null, "autoScaling": bounds}});
    let pool = patched(&fixtures::pool(AUTOSCALED, upgrade), &spec);
    super::create(world, pool);
    for _ in 0..2 {
        add_pod(world);
    }
}

/// It fills a node, and having no controller it must never be evicted.
fn add_pod(world: &mut World) -> Option<String> {
    let name = format!("pod{}", world.store.revision);
    let waiting = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let pod: Pod = parse(json!({
        "metadata": {"namespace": "work", "name": name},
        "spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "3"}}}]},
        "status": {"phase": "Pending", "conditions": [waiting]},
    }));
    world.store.create(pod).unwrap();
    Some(name)
}
