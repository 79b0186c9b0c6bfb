//! What a user does to a HostedCluster, and what befalls its control plane.

use hostel_api::hosted_cluster::HostedCluster;
use hostel_control_plane::Role;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::{Action, TIME_PASSES, delete, patch};
use crate::fixtures::{CLUSTER, KEYS, KUBECONFIG, NAMESPACE, parse};
use crate::world::World;

pub const ACTIONS: &[Action] = &[
    ("edit: upgrade the cluster", 4, |world| {
        let cluster = world.cluster()?;
        let number: u32 = cluster
            .spec
            .release
            .image
            .rsplit('.')
            .next()?
            .parse()
            .ok()?;
        let release = json!({"image": format!("1.34.{}", number + 1)});
        Some(patch(
            world,
            &*cluster,
            json!({"spec": {"release": release}}),
        ))
    }),
    ("edit: pause or resume the cluster", 1, |world| {
        let cluster = world.cluster()?;
        let until = cluster.spec.paused_until.is_none().then_some("true");
        Some(patch(
            world,
            &*cluster,
            json!({"spec": {"pausedUntil": until}}),
        ))
    }),
    ("fault: component crashes", 2, |world| {
        let role = world.random.pick(&Role::ALL);
        world.control_plane.processes.get_mut(&role)?.is_ready = false;
        Some(role.to_string())
    }),
    ("fault: etcd loses its data", 2, |world| {
        world.is_published().then_some(())?;
        world.control_plane.has_data = false;
        world.control_plane.processes.remove(&Role::Etcd);
        world.wake(crate::jobs::Role::Cluster, CLUSTER);
        Some(CLUSTER.to_owned())
    }),
    ("fault: a Secret of the cluster is deleted", 3, |world| {
        world.is_published().then_some(())?;
        let name = world.random.pick(&[KEYS, KUBECONFIG]);
        let secret = world.store.objects.get::<Secret>(name)?;
        Some(delete(world, &*secret))
    }),
    TIME_PASSES,
];

pub fn begin(world: &mut World) {
    let cluster: HostedCluster = parse(json!({
        "metadata": {"namespace": NAMESPACE, "name": CLUSTER},
        "spec": {"release": {"image": "1.34.1"}, "platform": {"type": "Local"}, "clusterID": "00000000-0000-4000-8000-000000000000"},
    }));
    world.store.create(cluster).unwrap();
}

/// Ends a pause, and restores what was lost.
pub fn mend(world: &mut World) {
    let Some(cluster) = world
        .cluster()
        .filter(|it| it.metadata.deletion_timestamp.is_none())
    else {
        return;
    };
    if cluster.spec.paused_until.is_some() {
        patch(world, &*cluster, json!({"spec": {"pausedUntil": null}}));
    }
    world.control_plane.has_data |= world.is_published();
    if let Some(keys) = world.control_plane.first_keys.clone() {
        // It fails if the Secret is still there.
        world.store.create(Secret::clone(&keys)).ok();
    }
}
