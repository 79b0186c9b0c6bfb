//! What users do to their pools, and what befalls hosts.

use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_api::node_pool::NodePool;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Action, TIME_PASSES, any, delete, patch};
use crate::fixtures::{self, INSTANCE_TYPES, RELEASES, Upgrade, upgrade_of};
use crate::kinds::pool_of;
use crate::store::patched;
use crate::world::World;

/// Makes a document invalid from the line in front of it.
const GARBAGE: &str = "[\n";

pub const REPLICAS: Action = ("edit: replicas", 6, |world| {
    let replicas = world.random.below(4);
    edit_pool(world, json!({"replicas": replicas}))
});

pub const RELEASE: Action = ("edit: release", 4, |world| {
    let release = world.random.pick(&RELEASES);
    edit_pool(world, json!({"release": {"image": release}}))
});

/// The actions that change nothing but the user's files.
pub const EDITS: &[Action] = ACTIONS.split_at(ACTIONS.len() - 3).0;

pub const ACTIONS: &[Action] = &[
    ("edit: create pool", 2, create_pool),
    ("edit: delete pool", 1, |world| {
        let pool = any_pool(world)?;
        Some(delete(world, &*pool))
    }),
    REPLICAS,
    RELEASE,
    ("edit: instance type", 4, |world| {
        let name = world.random.pick(&INSTANCE_TYPES);
        edit_pool(
            world,
            json!({"platform": {"local": {"instanceType": name}}}),
        )
    }),
    ("edit: configuration", 2, |world| {
        let text = fixtures::machine_config(world.random.below(3));
        let pool = edit_config(world, |_| text)?;
        world.ledger.revise(&pool);
        Some(pool)
    }),
    ("edit: reformat configuration", 2, |world| {
        edit_config(world, |text| format!("{text}\n# a comment\n"))
    }),
    ("edit: break configuration", 1, |world| {
        edit_config(world, |text| format!("{GARBAGE}{text}"))
    }),
    ("edit: labels and drain timeout", 2, |world| {
        let number = world.random.below(9);
        let (labels, timeout) = (json!({"n": number.to_string()}), format!("{number}m"));
        edit_pool(
            world,
            json!({"nodeLabels": labels, "nodeDrainTimeout": timeout}),
        )
    }),
    ("edit: budgets", 1, |world| {
        let pool = any_pool(world)?;
        let budgets = budgets(world, upgrade_of(&pool));
        Some(patch(
            world,
            &*pool,
            json!({"spec": {"management": budgets}}),
        ))
    }),
    ("edit: pause or resume", 1, |world| {
        let pool = any_pool(world)?;
        let until = pool.spec.paused_until.is_none().then_some("true");
        Some(patch(
            world,
            &*pool,
            json!({"spec": {"pausedUntil": until}}),
        ))
    }),
    ("edit: delete Machine", 2, |world| {
        let machine = any_machine(world)?;
        Some(delete(world, &*machine))
    }),
    ("fault: host dies", 4, |world| {
        let name = any_machine(world)?.name_any();
        let host = world.hosts.by_name.get(&name).filter(|it| !it.is_dead())?;
        world.ledger.lose(&host.pool, &name);
        world.kill_host(&name);
        Some(name)
    }),
    TIME_PASSES,
];

pub fn create_pool(world: &mut World) -> Option<String> {
    // The second is rarer, to keep histories short.
    let name = world.random.pick(&["a", "a", "a", "b"]);
    if world.store.objects.get::<NodePool>(name).is_some() {
        return None;
    }
    if world.store.objects.get::<ConfigMap>(name).is_none() {
        world.store.create(fixtures::config_map(name)).unwrap();
    }
    use Upgrade::{InPlace, OnDelete, Rolling};
    let upgrade = world
        .random
        .pick(&[Rolling, Rolling, Rolling, InPlace, InPlace, OnDelete]);
    let mut management = budgets(world, upgrade);
    management["autoRepair"] = json!(world.random.one_in(2));
    let replicas = 1 + world.random.below(3);
    let spec = json!({"replicas": replicas, "management": management, "config": [{"name": name}]});
    let pool = patched(&fixtures::pool(name, upgrade), &json!({"spec": spec}));
    super::create(world, pool);
    Some(name.to_owned())
}

/// Takes back pauses and broken configuration.
pub fn mend(world: &mut World) {
    for pool in world.store.objects.all::<NodePool>() {
        if pool.spec.paused_until.is_some() {
            patch(world, &*pool, json!({"spec": {"pausedUntil": null}}));
        }
    }
    for map in world
        .store
        .objects
        .select::<ConfigMap>(|it| pool_of(it.object.meta()).is_some())
    {
        let text = config_text(&map);
        if text.starts_with(GARBAGE) {
            let text = text.trim_start_matches(GARBAGE);
            patch(world, &*map, json!({"data": {"config": text}}));
        }
    }
}

fn budgets(world: &mut World, upgrade: Upgrade) -> Value {
    let (surge, unavailable) = world
        .random
        .pick(&[(1, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2)]);
    match upgrade {
        Upgrade::Rolling => {
            let budgets = json!({"maxSurge": surge, "maxUnavailable": unavailable});
            json!({"replace": {"strategy": "RollingUpdate", "rollingUpdate": budgets}})
        }
        Upgrade::InPlace => json!({"inPlace": {"maxUnavailable": unavailable.max(1)}}),
        Upgrade::OnDelete => json!({}),
    }
}

fn any_pool(world: &mut World) -> Option<Arc<NodePool>> {
    any(world, |_| true)
}

fn any_machine(world: &mut World) -> Option<Arc<Machine>> {
    let pool = any_pool(world)?.name_any();
    any(world, |it: &Machine| pool_of(&it.metadata) == Some(&pool))
}

fn edit_pool(world: &mut World, spec: Value) -> Option<String> {
    let pool = any_pool(world)?;
    Some(patch(world, &*pool, json!({"spec": spec})))
}

fn edit_config(world: &mut World, edit: impl FnOnce(&str) -> String) -> Option<String> {
    let pool = any_pool(world)?.name_any();
    let map = world.store.objects.get::<ConfigMap>(&pool)?;
    Some(patch(
        world,
        &*map,
        json!({"data": {"config": edit(config_text(&map))}}),
    ))
}

fn config_text(map: &ConfigMap) -> &str {
    &map.data.as_ref().unwrap()["config"]
}
