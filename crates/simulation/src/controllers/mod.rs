//! One reconcile of each controller: it reads a view, and applies the real planner's plan.

mod autoscaler;
mod cluster;
mod lifecycle;
mod pool;
mod rollout;
mod scaler;

use crate::api::Api;
use crate::jobs::{Job, Role};

/// A reconcile that fails is run again.
pub async fn run(api: Api, (role, name): Job) {
    let outcome = match role {
        Role::Cluster => cluster::cluster(&api, &name).await,
        Role::Pool => pool::pool(&api, &name).await,
        Role::InPlace => pool::in_place(&api, &name).await,
        Role::Deployment => rollout::deployment(&api, &name).await,
        Role::Set => rollout::set(&api, &name).await,
        Role::Health => rollout::health(&api, &name).await,
        Role::Machine => lifecycle::machine(&api, &name).await,
        Role::Host => lifecycle::host(&api, &name).await,
        Role::Scaler => scaler::scaler(&api).await,
        Role::Autoscaler => autoscaler::autoscaler(&api).await,
        Role::Scheduler => return autoscaler::schedule(&mut api.world()),
        Role::Collector => return api.world().collect(),
        Role::Node => return api.world().tend_node(&name),
    };
    if outcome.is_err() {
        api.world().wake(role, &name);
    }
}
