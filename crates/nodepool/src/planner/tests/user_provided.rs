//! Pools of platform None.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::json;

use super::lifecycle::joined;
use super::world::{World, file, typed};
use crate::capi::handshake;
use crate::condition::*;
use crate::tokens;

fn brought() -> Arc<hostel_api::capi::Machine> {
    let mut spec = hostel_api::capi::MachineSpec::default();
    spec.infrastructure_ref.kind = "UserMachine".to_owned();
    typed(json!({"metadata": {"name": "mine"}, "spec": spec, "status": joined()}))
}

#[test]
fn a_pool_on_platform_none_offers_user_data_and_counts_the_machines_that_join() {
    let mut world = World::new(json!({"platform": {"type": "None"}, "replicas": 1}));
    assert_eq!(world.settle().len(), 4);
    assert!(world.message(READY).contains("hostel node invite"));
    world.owned.machines.push(brought());
    world.settle();
    assert_eq!(
        (
            world.pool.status.as_ref().unwrap().replicas,
            world.verdict(READY)
        ),
        (1, "True/AsExpected".into())
    );

    world.pool.metadata.deletion_timestamp = Some(Time(world.now));
    assert_eq!(world.pass(), ["delete Machine mine", "status"]);
}

#[test]
fn machines_that_users_bring_update_in_place_and_a_revert_is_an_update_too() {
    let management = json!({"upgradeType": "InPlace"});
    let mut world = World::settled(
        json!({"platform": {"type": "None"}, "replicas": 1, "management": management}),
    );
    assert!(world.owned.sets.is_empty());
    world.owned.machines.push(brought());
    world.settle();
    assert_eq!(
        (world.owned.sets[0].spec.replicas, world.verdict(READY)),
        (Some(0), "True/AsExpected".into())
    );

    world.configure(file("a", "b"));
    world.settle();
    assert_eq!(
        world.owned.sets[0].annotations()[handshake::TARGET],
        world.tokens()[1].revision
    );
    assert_eq!(world.verdict(UPDATING_CONFIG), "True/AsExpected");

    let updater = Arc::make_mut(&mut world.owned.sets[0]).annotations_mut();
    updater.insert(handshake::IN_PROGRESS.to_owned(), "0 of 1".to_owned());
    world.set(json!({"config": []}));
    world.settle();
    assert!(world.message(UPDATING_CONFIG).ends_with("; 0 of 1"));
    Arc::make_mut(&mut world.owned.sets[0])
        .annotations_mut()
        .remove(handshake::IN_PROGRESS);
    world.settle();
    assert_eq!(world.verdict(UPDATING_CONFIG), "False/AsExpected");
}

#[test]
fn a_rollout_to_brought_machines_is_not_finished_until_their_user_has_replaced_them() {
    let mut world =
        World::settled(json!({"platform": {"type": "None"}, "release": {"image": "1.34.1"}}));
    let invite = |world: &World| {
        let revision = tokens::target(&world.tokens()).unwrap().revision.clone();
        let mut machine = brought();
        Arc::make_mut(&mut machine).spec.bootstrap.data_secret_name =
            Some(tokens::user_data_secret_name("p", &revision));
        machine
    };
    let version = |world: &World| world.pool.status.clone().unwrap().version.unwrap();
    let mut never_joined = invite(&world);
    Arc::make_mut(&mut never_joined).status = None;
    world.owned.machines = vec![invite(&world)];
    world.settle();

    world.configure(file("a", "b"));
    world.set(json!({"release": {"image": "1.34.3"}}));
    world.settle();
    assert_eq!(version(&world), "1.34.1");
    for kind in [UPDATING_CONFIG, UPDATING_VERSION] {
        assert_eq!(world.verdict(kind), "True/AsExpected");
        assert!(
            world
                .message(kind)
                .ends_with("invite them again: Machine mine")
        );
    }

    world.owned.machines = vec![invite(&world), never_joined];
    world.settle();
    assert_eq!(version(&world), "1.34.3");
    assert_eq!(world.verdict(UPDATING_CONFIG), "False/AsExpected");
}

#[test]
fn what_a_brought_machine_cannot_apply_is_named() {
    let mut world = World::new(json!({"platform": {"type": "None"}}));
    let mut config = file("a", "b");
    config["spec"]["kernelArguments"] = json!(["nosmt"]);
    config["spec"]["config"]["passwd"] = json!({"groups": [{"name": "staff"}]});
    world.configure(config);
    world.settle();
    let message = world.message(UNSUPPORTED_FIELDS);
    assert!(
        message.contains("passwd.groups") && !message.contains("nosmt"),
        "{message}"
    );
}
