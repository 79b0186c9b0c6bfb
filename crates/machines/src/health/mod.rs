//! The MachineHealthCheck controller.

mod plan;

use hostel_api::capi::{Machine, MachineHealthCheck};
use hostel_reconcile::{Cache, Next, ObjectKey, Queue, Result, Severity};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::plan::Candidate;
use crate::machine::node::expected_name;
use crate::objects::{is_deleting, is_paused};
use crate::world::{A_WORKER_EACH, World, node_of, queue_changes};

pub async fn run(world: &World) {
    let queue = Queue::new("machinehealthcheck");
    let checks = world.management.cache::<MachineHealthCheck>();
    queue_changes(&checks, &queue);
    let wake = {
        let (queue, checks) = (queue.clone(), checks.clone());
        move |namespace: &str| {
            checks
                .in_namespace(namespace)
                .iter()
                .for_each(|check| queue.push(ObjectKey::of(&**check)));
        }
    };
    let (on_machine, on_set) = (wake.clone(), wake.clone());
    world
        .machines
        .on_touch(move |machine| on_machine(&machine.namespace().unwrap_or_default()));
    world
        .sets
        .on_touch(move |set| on_set(&set.namespace().unwrap_or_default()));
    tokio::join!(
        world.follow_nodes(move |namespace, _| wake(namespace)),
        queue.run(A_WORKER_EACH, |key| reconcile(world, &checks, key)),
    );
}

async fn reconcile(
    world: &World,
    checks: &Cache<MachineHealthCheck>,
    key: ObjectKey,
) -> Result<Next> {
    let Some(check) = checks.find(&key).filter(|check| !is_deleting(&**check)) else {
        return Ok(Next::Idle);
    };
    let nodes = world.live_nodes(&key.namespace);
    if nodes.is_none()
        && let Some(patience) = world.patience(&key.namespace)
    {
        return Ok(Next::After(patience));
    }
    let machines = world.machines.in_namespace(&key.namespace);
    let their_nodes: Vec<_> = machines
        .iter()
        .map(|machine| node_of(machine, nodes.as_ref()?))
        .collect();
    let candidates: Vec<_> = std::iter::zip(&machines, &their_nodes)
        .map(|(machine, node)| Candidate {
            machine,
            node: node.as_deref(),
            replaceable: world.set_of(machine).is_some_and(|set| !is_paused(&*set)),
        })
        .collect();
    let plan = plan::plan(
        &check,
        &candidates,
        nodes.as_ref().and_then(Cache::live_since),
        Timestamp::now(),
    );
    world.management.patch_status(&*check, &plan.status).await?;

    for (machine, why) in &plan.replace {
        if !cluster_answers(world, machine).await? {
            break;
        }
        world.management.delete(*machine).await?;
        let message = format!("replacing Machine {}: {why}", machine.name_any());
        tracing::info!("MachineHealthCheck {key} is {message}");
        world.management.event(
            &*check,
            Severity::Warning,
            "MachineMarkedUnhealthy",
            message,
        );
    }
    Ok(Next::at(plan.look_again))
}

/// A watch on a frozen API server stays open and silent, so only a request shows that it works.
async fn cluster_answers(world: &World, machine: &Machine) -> Result<bool> {
    let Some(guest) = world
        .guests
        .in_namespace(&machine.namespace().unwrap_or_default())
    else {
        return Ok(false);
    };
    let name = expected_name(machine).map_or_else(|| machine.name_any(), str::to_owned);
    guest.connection.get::<Node>("", &name).await.map(|_| true)
}
