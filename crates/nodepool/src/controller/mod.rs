//! Runs the planner for every pool: observes through caches, and applies what it asks for.

mod apply;
mod events;
mod metrics;
mod observe;
mod parsed;
mod programs;
mod waker;

use hostel_api::node_pool::NodePool;
use hostel_packages::Toolchain;
use hostel_reconcile::{Connection, Next, ObjectKey, Tenancy};
use jiff::Timestamp;

use crate::planner::{self, teardown};
use crate::tokens::Credential;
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
    #[error("cannot encode an object: {0}")]
    Encode(#[from] serde_json::Error),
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
    let tenancy = |key: &ObjectKey| Some(Tenancy::of_pool(&*view.pools.find(key)?));
    let pass = |key| reconcile(&management, &view, key);
    shard
        .run_releasing(&view.waker.queue, WORKERS, tenancy, pass, |key| {
            view.forget(key)
        })
        .await;
}

async fn reconcile(management: &Connection, view: &View, key: ObjectKey) -> Result<Next, Error> {
    let Some(pool) = view.pools.find(&key) else {
        // Deleting on the word of a cache alone could hit a pool that was made a moment ago.
        let leftovers = view.leftovers(&key, None);
        if !leftovers.0.is_empty()
            && management
                .get::<NodePool>(&key.namespace, &key.name)
                .await?
                .is_none()
        {
            apply::each(management, leftovers).await?;
        }
        view.forget(&key);
        return Ok(Next::Idle);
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
    let next = Next::at(plan.due);
    apply::plan(management, &pool, plan).await?;
    // An earlier pool of this name may have belonged to another cluster.
    apply::each(management, view.leftovers(&key, Some(&home))).await?;
    Ok(next)
}
