//! The MachineHealthCheck controller.

pub mod plan;

use std::time::Duration;

use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_reconcile::{Cache, Next, ObjectKey, Pace, Queue, Result, Severity};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::plan::Candidate;
use crate::deployment;
use crate::machine::node::{belongs_to, expected_name};
use crate::objects::{controller_name, is_deleting, is_paused};
use crate::world::{A_WORKER_EACH, World, node_of, queue_changes, tenancy};

const UNCONFIRMED_RETRY: Duration = Duration::from_secs(1);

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
    let (on_machine, on_set, on_deployment) = (wake.clone(), wake.clone(), wake.clone());
    world
        .deployments
        .on_touch(move |it| on_deployment(&it.namespace().unwrap_or_default()));
    world
        .machines
        .on_touch(move |machine| on_machine(&machine.namespace().unwrap_or_default()));
    world
        .sets
        .on_touch(move |set| on_set(&set.namespace().unwrap_or_default()));
    let (tenancy, pace) = (tenancy(&checks), Pace::default());
    let pass = |key| pace.pass(key, |key| reconcile(world, &checks, key));
    tokio::join!(
        world.follow_nodes(move |namespace, _| wake(namespace)),
        world.shard().run(&queue, A_WORKER_EACH, tenancy, pass),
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
    let nodes = (world.live_nodes(&key.namespace)).filter(|_| !world.is_recovering(&key.namespace));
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
            replaceable: is_replaceable(world, machine),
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
        let judged = candidates
            .iter()
            .find(|it| std::ptr::eq(it.machine, *machine));
        if !is_confirmed(world, machine, judged.and_then(|it| it.node)).await? {
            return Ok(Next::After(UNCONFIRMED_RETRY));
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

fn is_replaceable(world: &World, machine: &Machine) -> bool {
    let Some(set) = world.set_of(machine) else {
        return false;
    };
    let deployment = controller_name::<MachineDeployment>(&*set)
        .and_then(|name| world.deployments.get(&set.namespace()?, name));
    is_replaced_by(&set, deployment.as_deref())
}

/// Whether `set` would make another Machine. The sets of a paused deployment carry no mark of the pause.
pub fn is_replaced_by(set: &MachineSet, deployment: Option<&MachineDeployment>) -> bool {
    !is_paused(set) && !deployment.is_some_and(deployment::plan::paused)
}

/// Whether the server has the Node as it was `judged`. A watch can stay open and silent, on a
/// frozen API server or a broken connection, while the Node recovers.
async fn is_confirmed(world: &World, machine: &Machine, judged: Option<&Node>) -> Result<bool> {
    let Some(guest) = world
        .guests
        .in_namespace(&machine.namespace().unwrap_or_default())
    else {
        return Ok(false);
    };
    let name = expected_name(machine).map_or_else(|| machine.name_any(), str::to_owned);
    let node = guest.connection.get::<Node>("", &name).await?;
    let node = node.filter(|node| belongs_to(node, machine));
    Ok(node.map(|node| node.resource_version()) == judged.map(Node::resource_version))
}
