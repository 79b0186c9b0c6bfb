//! Runs the planner for every pool: observes through caches, and applies what it asks for.

mod metrics;
mod observe;
mod parsed;
mod programs;
mod waker;

use hostel_packages::Toolchain;
use hostel_reconcile::{Connection, Controller, Next, ObjectKey};
use jiff::Timestamp;

use crate::planner::{self, teardown};
use crate::tokens::{self, Credential};
use observe::View;

const WORKERS: usize = 16;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
    #[error("cannot list {0} objects; is their CustomResourceDefinition installed?")]
    NoKind(String),
    #[error("reading the pool's configuration was interrupted: {0}")]
    Interrupted(#[from] tokio::task::JoinError),
}

/// Keeps every NodePool's tokens, Cluster API objects and status, until dropped. It talks to
/// nothing but the management API server.
pub async fn run(management: Connection) {
    run_with(management, None).await;
}

/// [`run`], which also fetches a version's node programs before it lets a pool move to that version.
pub async fn run_with_programs(management: Connection, toolchain: Toolchain) {
    run_with(management, Some(toolchain)).await;
}

async fn run_with(management: Connection, toolchain: Option<Toolchain>) {
    let view = View::watch(management.clone(), toolchain).await;
    let shard = management.shard();
    let _published = metrics::publish(view.pools.clone(), view.clusters.clone(), shard.clone());
    Controller::on(view.waker.queue.clone())
        .sharded(shard, view.pools.tenancy())
        .releasing(|key| view.forget(key))
        .debounced_by(|key| view.machines.keys(key).len())
        .workers(WORKERS)
        .run(|key| reconcile(&management, &view, key))
        .await;
}

async fn reconcile(management: &Connection, view: &View, key: ObjectKey) -> Result<Next, Error> {
    let Some(pool) = view.pools.find(&key) else {
        view.forget(&key);
        if view.pools.malformed(&key).is_some() {
            return Ok(Next::Idle);
        }
        let plan = teardown::vanished(&key, &view.outside(&key, None));
        return Ok(plan.apply(management).await?);
    };
    let home = planner::control_plane_namespace(&pool);
    management.catch_up(&home).await?;
    let plan = if pool.metadata.deletion_timestamp.is_some() {
        teardown::plan(&pool, &view.owned(&pool).await?, Timestamp::now())
    } else if view.is_shut_out(&pool).await? {
        teardown::shut_out(&pool, &view.owned(&pool).await?, Timestamp::now())
    } else if let Some(observed) = view.observe(&pool).await? {
        planner::plan(&observed, Timestamp::now(), &mut Credential::random)
    } else {
        planner::without_cluster(&pool, Timestamp::now())
    };
    let rotations = plan.writes().filter(|write| tokens::rotates(write)).count();
    let next = plan.apply(management).await?;
    metrics::observe(&pool, view.pools.find(&key).as_deref(), rotations);
    // An earlier pool of this name may have belonged to another cluster.
    teardown::leftovers(&view.outside(&key, Some(&home)))
        .apply(management)
        .await?;
    Ok(next)
}
