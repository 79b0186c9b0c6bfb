//! The scaler, with NodePools as its back end.

use hostel_api::node_pool::NodePool;
use hostel_scaler::simulation::{Seen, reconcile};

use crate::api::Api;
use crate::fixtures::NAMESPACE;
use crate::store::{Failure, Result};

pub async fn scaler(api: &Api) -> Result {
    api.catch_up(NAMESPACE).await?;
    let seen = api.cached(|objects| {
        let world = api.world.borrow();
        let malformed = objects.select::<NodePool>(|it| it.malformed);
        Seen {
            now: world.store.now,
            policy: world.fixtures.policy.clone(),
            template: world.fixtures.template.clone(),
            pools: objects.select(|it| !it.malformed),
            malformed_pools: malformed.iter().map(|it| it.metadata.clone()).collect(),
            machines: objects.all(),
            nodes: objects.all(),
            wrappers: objects.all(),
        }
    });
    let Ok(outcome) = reconcile(seen, api, |name| api.find(name)).await else {
        // Whatever clears the obstacle wakes the scaler.
        api.world().count("effect: scaler holds back");
        return Ok(());
    };
    outcome.map_err(|_| Failure::NoAnswer)
}
