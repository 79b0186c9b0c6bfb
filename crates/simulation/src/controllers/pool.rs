//! The NodePool controller and the in-place updater.

use std::collections::BTreeSet;

use hostel_api::capi::MachineSet;
use hostel_api::infra::LocalMachineTemplate;
use hostel_api::node_pool::NodePool;
use hostel_machines::simulation::is_deleting;
use hostel_nodepool::planner::{self, Observed, teardown};
use hostel_nodepool::tokens::Credential;
use hostel_nodepool::{Owned, in_place};
use hostel_reconcile::ObjectKey;

use crate::api::Api;
use crate::fixtures::{HOME, NAMESPACE};
use crate::store::Result;

fn owned(api: &Api, pool: &str) -> Owned {
    api.cached(|objects| Owned {
        secrets: objects.of_pool(pool),
        config_maps: Vec::new(),
        templates: (objects.of_pool::<LocalMachineTemplate>(pool).into_iter())
            .map(Into::into)
            .collect(),
        deployments: objects.of_pool(pool),
        sets: objects.of_pool(pool),
        health_checks: objects.of_pool(pool),
        machines: objects.of_pool(pool),
    })
}

pub async fn pool(api: &Api, name: &str) -> Result {
    let Some(pool) = api.find::<NodePool>(name) else {
        let key = ObjectKey::new(NAMESPACE, name);
        return api.apply(teardown::vanished(&key, &owned(api, name))).await;
    };
    api.catch_up(HOME).await?;
    let owned = owned(api, name);
    let plan = if is_deleting(&*pool) {
        teardown::plan(&pool, &owned, api.now())
    } else {
        let (config, mut world) = (api.find(name), api.world());
        let observed = Observed {
            cluster: world.fixtures.cluster.clone(),
            ignition_ca: Some("CA".to_owned()),
            programs: Default::default(),
            awaits_wave: false,
            inputs: world.fixtures.inputs(&pool, config),
            pool,
            owned,
            taken_names: BTreeSet::new(),
        };
        planner::plan(&observed, world.store.now, &mut || Credential {
            bearer: world.random.below(usize::MAX).to_string(),
            bootstrap: "abcdef.0123456789abcdef".to_owned(),
        })
    };
    api.apply(plan).await
}

pub async fn in_place(api: &Api, name: &str) -> Result {
    api.catch_up("").await?;
    let Some(set) = api
        .find::<MachineSet>(name)
        .filter(|set| !is_deleting(&**set))
    else {
        return Ok(());
    };
    let machines = api.cached(|objects| objects.all());
    let (pool, members) = in_place::observe(&set, machines, |node| api.find(node)).unwrap();
    let plan = in_place::plan(&pool, api.now());
    api.apply(in_place::writes(&set, &pool, &members, &plan))
        .await
}
