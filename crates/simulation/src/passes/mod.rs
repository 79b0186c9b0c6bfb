//! One pass of each controller: the real planner between a view and the faulty API.
//!
//! Writes are sent in the controller's order, and are conditional where the controller's are.

mod autoscaler;
mod lifecycle;
mod pool;
mod rollout;
mod scaler;

use std::sync::Arc;

use hostel_machines::simulation::{has_finalizer, is_deleting};
use kube::ResourceExt;

use crate::api::Api;
use crate::jobs::{Job, Role};
use crate::kinds::Kind;
use crate::store::Result;

/// A pass that fails is run again.
pub async fn run(api: Api, (role, name): Job) {
    let outcome = match role {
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

/// The object with `finalizer` on it; `None` if it is gone, or is going and no longer held.
async fn held<K: Kind + PartialEq>(
    api: &Api,
    name: &str,
    finalizer: &str,
) -> Result<Option<Arc<K>>> {
    match api.find::<K>(name) {
        Some(object) if has_finalizer(&*object, finalizer) => Ok(Some(object)),
        Some(object) if !is_deleting(&*object) => {
            let hold = |it: &mut K| it.finalizers_mut().push(finalizer.to_owned());
            api.update(&object, hold).await.map(Some)
        }
        _ => Ok(None),
    }
}

async fn release<K: Kind + PartialEq>(api: &Api, object: &Arc<K>, finalizer: &str) -> Result {
    let release = |it: &mut K| it.finalizers_mut().retain(|held| held != finalizer);
    match api.update(object, release).await {
        // The watch is about to say so.
        Ok(_) | Err(crate::store::Failure::NotFound) => Ok(()),
        Err(failure) => Err(failure),
    }
}
