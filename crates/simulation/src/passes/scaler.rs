//! The scaler, with NodePools as its back end.

use hostel_api::node_pool::NodePool;
use hostel_scaler::simulation::{self as planner, Change, Seen};

use crate::api::Api;
use crate::fixtures::NAMESPACE;
use crate::store::{Failure, Result, patched};

pub async fn scaler(api: &Api) -> Result {
    api.catch_up(NAMESPACE).await?;
    let planned = api.cached(|objects| {
        let world = api.world.borrow();
        let malformed = objects.select::<NodePool>(|it| it.malformed);
        planner::plan(Seen {
            now: world.store.now,
            policy: &world.fixtures.policy,
            template: world.fixtures.template.clone(),
            pools: objects.select(|it| !it.malformed),
            malformed_pools: malformed.iter().map(|it| it.metadata.clone()).collect(),
            machines: objects.all(),
            nodes: objects.all(),
            wrappers: objects.all(),
        })
    });
    // Whatever clears the obstacle wakes the scaler.
    let Ok(steps) = planned else {
        api.world().count("effect: scaler holds back");
        return Ok(());
    };
    let mut outcome = Ok(());
    for step in steps {
        if let Some((wrapper, patch)) = &step.record
            && let Err(failure) = api.replace(&patched(&**wrapper, patch)).await
        {
            outcome = Err(failure);
            continue;
        }
        for it in step.changes {
            let changed = change(api, it).await;
            outcome = outcome.and(changed);
            if step.is_buying && changed.is_err() {
                break;
            }
        }
    }
    outcome
}

async fn change(api: &Api, change: Change) -> Result {
    match change {
        Change::Create(pool) => match api.create(&*pool).await {
            Ok(_) | Err(Failure::Conflict) => Ok(()),
            Err(failure) => Err(failure),
        },
        Change::Update(name, edit) => {
            let pool = api.find::<NodePool>(&name).ok_or(Failure::NotFound)?;
            api.update(&pool, edit).await.map(drop)
        }
        Change::Delete(name) => match api.find::<NodePool>(&name) {
            Some(pool) => api.delete(&*pool).await,
            None => Ok(()),
        },
    }
}
