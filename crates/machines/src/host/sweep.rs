//! Removes hosts whose Machine has gone without them, as when someone takes off its finalizer.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use hostel_api::capi::Machine;
use hostel_reconcile::{Next, Queue};

use super::{Driver, Problem, WHILE_CHANGING, call, contract, id_of};
use crate::provider::{MachineId, Provider, Providers, Removal};
use crate::world::{A_WORKER_EACH, World};

const INTERVAL: Duration = Duration::from_secs(300);

pub async fn run(world: &World, providers: &Providers, driver: Driver) {
    let queue = Queue::<String>::new("host-sweep");
    let kinds: Vec<_> = providers.0.keys().map(|(_, kind)| kind.clone()).collect();
    kinds.iter().for_each(|kind| queue.push(kind.clone()));
    let on_machine = queue.clone();
    world.machines.on_change(move |old, new| {
        // After an orderly deletion there is nothing to find, but one look covers a burst of them.
        if let (Some(gone), None) = (old, new)
            && kinds.contains(&gone.spec.infrastructure_ref.kind)
        {
            on_machine.push_after(gone.spec.infrastructure_ref.kind.clone(), WHILE_CHANGING);
        }
    });
    let sweep_kind = |kind: String| async move {
        let mut next = Next::After(INTERVAL);
        for registered in providers
            .0
            .values()
            .filter(|registered| registered.machine.kind == kind)
        {
            if sweep(world, &registered.provider).await? == Removal::InProgress {
                next = Next::After(WHILE_CHANGING);
            } else if driver == Driver::ClusterApi {
                contract::release_orphans(world, &registered.machine).await?;
            }
        }
        Ok::<_, Problem>(next)
    };
    queue.run(A_WORKER_EACH, sweep_kind).await;
}

async fn sweep(world: &World, provider: &Arc<dyn Provider>) -> Result<Removal, Problem> {
    let lister = Arc::clone(provider);
    let hosts = call(async move { lister.list().await }).await?;
    let outcomes = join_all(
        hosts
            .into_iter()
            .filter(|id| world.sweeps(&id.namespace))
            .map(|id| remove_if_orphaned(world, Arc::clone(provider), id)),
    )
    .await;
    let outcomes = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(if outcomes.contains(&Removal::InProgress) {
        Removal::InProgress
    } else {
        Removal::Gone
    })
}

async fn remove_if_orphaned(
    world: &World,
    provider: Arc<dyn Provider>,
    id: MachineId,
) -> Result<Removal, Problem> {
    let owns = |machine: &Machine| id_of(machine).uid == id.uid;
    if world
        .machines
        .get(&id.namespace, &id.name)
        .is_some_and(|machine| owns(&machine))
    {
        return Ok(Removal::Gone);
    }
    // Only the server's word is good enough to destroy a host on.
    let machine = world
        .management
        .get::<Machine>(&id.namespace, &id.name)
        .await;
    if machine
        .map_err(|error| Problem::new("InternalError", error))?
        .is_some_and(|machine| owns(&machine))
    {
        return Ok(Removal::Gone);
    }
    let name = id.to_string();
    let removal = call(async move { provider.delete(&id).await }).await?;
    if removal == Removal::Gone {
        tracing::info!("removed the host of {name}, which has no Machine");
    }
    Ok(removal)
}
