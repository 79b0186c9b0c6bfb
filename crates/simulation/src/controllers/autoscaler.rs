//! The autoscaler, and the scheduler that tells it which pods have no room.

use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_api::node_pool::NodePool;
use hostel_machines::simulation::is_deleting;
use hostel_scaler::autoscaler::simulation::{Fleet, Seen};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::api::Api;
use crate::fixtures::{AUTOSCALED, HOME};
use crate::store::Result;
use crate::world::World;

pub async fn autoscaler(api: &Api) -> Result {
    api.catch_up(HOME).await?;
    api.catch_up("").await?;
    let pool = api
        .find::<NodePool>(AUTOSCALED)
        .filter(|it| !is_deleting(&**it));
    let deployment = api.find(AUTOSCALED).map(Fleet::Replace);
    let fleet = deployment.or_else(|| api.find(AUTOSCALED).map(Fleet::InPlace));
    let (Some(pool), Some(fleet)) = (pool, fleet) else {
        return Ok(());
    };
    let plan = {
        let world = &mut *api.world();
        let process = &mut world.processes[api.process];
        process.autoscaler.plan(Seen {
            now: world.store.now,
            cluster: &world.fixtures.cluster,
            pool: &pool,
            fleet,
            machines: process.view.objects.all(),
            nodes: process.view.objects.all(),
            // It gives their watch two seconds after closing a node, and that is taken to be enough.
            pods: world.store.objects.all(),
        })
    };
    api.apply(plan).await
}

/// Deletes one pod whose node is gone, or else binds one that waits. Each fills a node.
pub fn schedule(world: &mut World) {
    let pods = world.store.objects.all::<Pod>();
    let is_stranded = |pod: &&Arc<Pod>| {
        let node = pod.spec.as_ref().unwrap().node_name.as_ref();
        node.is_some_and(|node| world.store.objects.get::<Node>(node).is_none())
    };
    if let Some(pod) = pods.iter().find(is_stranded) {
        world.store.delete(&**pod).unwrap();
        return;
    }
    let mut free = world.store.objects.all::<Node>();
    free.retain(|node| {
        let name = node.name_any();
        let machine = world.store.objects.get::<Machine>(&name);
        node.spec
            .iter()
            .flat_map(|it| it.taints.iter().flatten())
            .count()
            == 0
            && machine.is_some_and(|it| !is_deleting(&*it))
            && !world.runs_a_pod(&name)
    });
    let waiting = pods
        .iter()
        .find(|pod| pod.spec.as_ref().unwrap().node_name.is_none());
    if let Some((pod, node)) = waiting.zip(world.random.any(&free)) {
        world.store.edit(&pod.name_any(), |pod: &mut Pod| {
            pod.spec.get_or_insert_default().node_name = Some(node.name_any());
        });
    }
}
