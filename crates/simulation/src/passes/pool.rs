//! The NodePool controller and the in-place updater.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::capi::MachineSet;
use hostel_api::node_pool::NodePool;
use hostel_api::node_update;
use hostel_machines::simulation::is_deleting;
use hostel_nodepool::simulation::{self as planner, Change, Note, Observed, Owned, Write};
use hostel_nodepool::tokens::Credential;
use kube::ResourceExt;

use crate::api::Api;
use crate::fixtures::HOME;
use crate::kinds::Kind;
use crate::store::Result;

pub async fn pool(api: &Api, name: &str) -> Result {
    let Some(pool) = api.find::<NodePool>(name) else {
        return leftovers(api, name).await;
    };
    api.catch_up(HOME).await?;
    let owned = api.cached(|objects| Owned {
        secrets: objects.of_pool(name),
        local_templates: objects.of_pool(name),
        deployments: objects.of_pool(name),
        sets: objects.of_pool(name),
        health_checks: objects.of_pool(name),
        machines: objects.of_pool(name),
        ..Owned::default()
    });
    let plan = if is_deleting(&*pool) {
        planner::teardown(&pool, &owned, api.now())
    } else {
        let (config, mut world) = (api.find(name), api.world());
        let observed = Observed {
            pool: pool.clone(),
            cluster: world.fixtures.cluster.clone(),
            ignition_ca: Some("CA".to_owned()),
            programs: Default::default(),
            inputs: world.fixtures.inputs(&pool, config),
            owned,
            taken_names: BTreeSet::new(),
        };
        planner::plan(&observed, world.store.now, &mut || Credential {
            bearer: world.random.below(usize::MAX).to_string(),
            bootstrap: "abcdef.0123456789abcdef".to_owned(),
        })
    };

    let pool = api.update(&pool, |it| it.metadata = plan.metadata).await?;
    let mut outcome = Ok(());
    for write in plan.ordered.0 {
        outcome = send(api, write).await;
        if outcome.is_err() {
            break;
        }
    }
    for write in plan.independent.0 {
        outcome = outcome.and(send(api, write).await);
    }
    outcome?;
    api.update(&pool, |it| it.status = Some(plan.status))
        .await
        .map(drop)
}

/// For a pool that has gone without its finalizer.
async fn leftovers(api: &Api, name: &str) -> Result {
    let writes = planner::leftovers(&api.cached(|objects| Owned {
        secrets: objects.of_pool(name),
        health_checks: objects.of_pool(name),
        machines: objects.of_pool(name),
        ..Owned::default()
    }));
    if !writes.0.is_empty() && api.get::<NodePool>(name).await?.is_none() {
        for write in writes.0 {
            send(api, write).await?;
        }
    }
    Ok(())
}

async fn send(api: &Api, write: Write) -> Result {
    match write {
        Write::Secret(Change::Update { wanted, .. }) => api.replace(&*wanted).await.map(drop),
        Write::MachineDeployment(Change::Update { wanted, .. }) => {
            api.replace(&*wanted).await.map(drop)
        }
        Write::MachineSet(Change::Update { wanted, .. }) => api.replace(&*wanted).await.map(drop),
        Write::Secret(it) => change(api, it).await,
        Write::LocalMachineTemplate(it) => change(api, it).await,
        Write::MachineDeployment(it) => change(api, it).await,
        Write::MachineSet(it) => change(api, it).await,
        Write::MachineHealthCheck(it) => change(api, it).await,
        Write::Machine(it) => change(api, it).await,
        Write::ConfigMap(_) | Write::AWSMachineTemplate(_) => panic!("no pool needs to {write}"),
    }
}

async fn change<K: Kind>(api: &Api, change: Change<K>) -> Result {
    match change {
        Change::Create(object) => api.create(&*object).await.map(drop),
        Change::Update { live, wanted } => api.patch(&*live, &*wanted).await,
        Change::Delete(object) => api.delete(&*object).await,
    }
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
    let (pool, members) = planner::observe(&set, machines, |node| api.find(node)).unwrap();
    let plan = planner::plan_in_place(&pool, api.now());
    for (index, (machine, _)) in members.iter().enumerate() {
        let notes = planner::machine_notes(&set, &pool, &plan, (index, machine));
        annotate(api, machine, &notes).await?;
    }
    for node in plan
        .tell
        .iter()
        .filter_map(|index| members[*index].1.as_ref())
    {
        annotate(api, node, &[(node_update::DESIRED, Some(&pool.target))]).await?;
    }
    annotate(
        api,
        &set,
        &planner::set_notes(&set, &pool.target, &plan.outcome),
    )
    .await
}

async fn annotate<K: Kind + PartialEq>(api: &Api, object: &Arc<K>, notes: &[Note<'_>]) -> Result {
    let annotate = |object: &mut K| {
        for (key, value) in notes {
            match value {
                Some(value) => object
                    .annotations_mut()
                    .insert((*key).to_owned(), (*value).to_owned()),
                None => object.annotations_mut().remove(*key),
            };
        }
    };
    api.update(object, annotate).await.map(drop)
}
