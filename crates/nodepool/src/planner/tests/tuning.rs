use std::sync::Arc;

use hostel_api::tuning_status::{self as tuning, Verdict};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::world::{World, config_map, file, typed};
use crate::condition::*;
use crate::config::GENERATED_LABEL;
use crate::mirror::Role;

fn tune(world: &mut World, data: &str) -> Vec<String> {
    let tuned = json!({
        "apiVersion": "tuned.openshift.io/v1", "kind": "Tuned", "metadata": {"name": "t"},
        "spec": {"profile": [{"name": "t", "data": data}]},
    });
    world.sources.config_maps = vec![config_map("t", "tuning", &tuned.to_string())];
    world.set(json!({"tuningConfig": [{"name": "t"}]}));
    world.settle()
}

fn served() -> World {
    let mut world = World::new(json!({}));
    world.cluster.status.as_mut().unwrap().conditions =
        vec![typed(said(tuning::TUNING_SERVED, "True"))];
    world
}

fn said(kind: &str, status: &str) -> Value {
    json!({"type": kind, "status": status, "reason": "Said", "message": "", "lastTransitionTime": "2030-01-01T00:00:00Z"})
}

fn put(world: &mut World, name: &str, labels: Value, data: Value) {
    world.owned.config_maps.retain(|map| map.name_any() != name);
    let map = json!({"metadata": {"name": name, "labels": labels}, "data": data});
    world.owned.config_maps.push(typed::<Arc<ConfigMap>>(map));
}

fn generate(world: &mut World, text: &str) {
    let labels = json!({tuning::ROLE_LABEL: tuning::ROLE_GENERATED, GENERATED_LABEL: "true"});
    put(
        world,
        "generated",
        labels,
        json!({"config": file("g", text).to_string()}),
    );
}

/// Plays the tuning controller's last write.
fn judge(world: &mut World, bootable: bool, conditions: Value) {
    let maps = &world.owned.config_maps;
    let text = |map: &Arc<ConfigMap>, key: &str| map.data.as_ref().unwrap()[key].clone();
    let copy = text(
        maps.iter().find(|map| Role::Tuned.marks(map)).unwrap(),
        "tuning",
    );
    let generated = maps.iter().filter(|map| map.name_any() == "generated");
    let verdict = Verdict {
        version: tuning::VERDICT_VERSION,
        inputs: tuning::input_hash([copy.as_str()], None),
        generated: generated
            .map(|it| (it.name_any(), tuning::config_hash(&text(it, "config"))))
            .collect(),
        bootable,
        conditions: typed(conditions),
    };
    let data = json!({tuning::VERDICT_KEY: json!(verdict).to_string()});
    put(
        world,
        "verdict",
        json!({tuning::ROLE_LABEL: tuning::ROLE_VERDICT}),
        data,
    );
    world.settle();
}

#[test]
fn the_first_machine_waits_for_a_verdict_that_it_can_boot_with() {
    let mut world = served();
    assert_eq!(
        tune(&mut world, "bad"),
        ["metadata", "create ConfigMap tuned-p", "status"]
    );
    assert_eq!(world.verdict(READY), "False/WaitingForTuning");
    judge(
        &mut world,
        false,
        json!([said(tuning::VALID_TUNING_CONFIG, "False")]),
    );
    assert_eq!(world.verdict(tuning::VALID_TUNING_CONFIG), "False/Said");
    assert!(world.owned.deployments.is_empty());

    tune(&mut world, "good");
    generate(&mut world, "one");
    judge(
        &mut world,
        true,
        json!([said(tuning::TUNING_APPLIED, "True")]),
    );
    assert_eq!(
        (world.owned.deployments.len(), world.tokens().len()),
        (1, 1)
    );
    assert_eq!(world.verdict(tuning::TUNING_APPLIED), "True/Said");
}

#[test]
fn a_change_of_release_and_tuning_is_one_rollout_and_the_pool_scales_meanwhile() {
    let mut world = served();
    tune(&mut world, "one");
    judge(
        &mut world,
        true,
        json!([said(tuning::TUNING_APPLIED, "True")]),
    );
    world.set(json!({"release": {"image": "1.34.1"}, "replicas": 3}));
    tune(&mut world, "two");
    generate(&mut world, "two");
    world.settle();
    assert_eq!(
        (world.tokens().len(), world.deployment().spec.replicas),
        (1, Some(3))
    );
    assert_eq!(world.verdict(ROLLOUT_BLOCKED), "True/WaitingForTuning");

    judge(&mut world, true, json!([]));
    assert_eq!(world.tokens().len(), 2);
    assert_eq!(
        world.verdict(ROLLOUT_BLOCKED) + &world.verdict(tuning::TUNING_APPLIED),
        ""
    );
}

#[test]
fn a_broken_document_leaves_the_last_good_copy_and_no_verdict_excuses_it() {
    let mut world = served();
    tune(&mut world, "good");
    judge(
        &mut world,
        true,
        json!([said(tuning::VALID_TUNING_CONFIG, "True")]),
    );
    for (text, complaint) in [
        ("kind: [", "ConfigMap t"),
        ("", "holds 0 objects"),
        (
            "{apiVersion: v1, kind: Pod}",
            "must be a tuned.openshift.io/v1 Tuned",
        ),
        (
            "{apiVersion: tuned.openshift.io/v1, kind: Tuned, metadata: {}, spec: {nope: 1}}",
            "nope",
        ),
    ] {
        world.sources.config_maps = vec![config_map("t", "tuning", text)];
        assert_eq!(world.settle(), ["status"]);
        assert!(
            world
                .message(tuning::VALID_TUNING_CONFIG)
                .contains(complaint),
            "{text}"
        );
    }
}

#[test]
fn a_copy_whose_name_is_taken_gets_another() {
    let mut world = World::new(json!({}));
    put(&mut world, "tuned-p", json!({}), json!({"theirs": "x"}));
    let log = tune(&mut world, "data");
    assert!(
        log.iter()
            .any(|write| write.starts_with("create ConfigMap tuned-p-")),
        "{log:?}"
    );
    assert!(world.owned.config_maps[0].labels().is_empty());
}

proptest::proptest! {
    #![proptest_config(hostel_testkit::proptest_config(128))]

    #[test]
    fn the_copy_says_what_the_user_wrote(data in "[-a =#:'\"\\[\\\\$\n\r\t.0é]{0,24}") {
        let mut world = World::new(json!({}));
        tune(&mut world, &data);
        let copy = &world.owned.config_maps[0].data.as_ref().unwrap()["tuning"];
        let documents = hostel_api::manifest::parse("copy", format!("{copy}---\n{copy}").as_bytes()).unwrap();
        let texts = documents.iter().map(|it| it.value["spec"]["profile"][0]["data"].as_str());
        proptest::prop_assert_eq!(Vec::from_iter(texts), [Some(&*data); 2]);
    }
}

#[test]
fn generated_configuration_that_loses_its_label_rolls_nothing() {
    let mut world = served();
    tune(&mut world, "one");
    generate(&mut world, "one");
    judge(&mut world, true, json!([]));
    put(
        &mut world,
        "generated",
        json!({tuning::ROLE_LABEL: tuning::ROLE_GENERATED}),
        json!({"config": file("g", "one").to_string()}),
    );
    world.settle();
    assert_eq!(world.tokens().len(), 1);
    assert_eq!(world.verdict(ROLLOUT_BLOCKED), "True/WaitingForTuning");
}

#[test]
fn generated_configuration_that_is_lost_rolls_nothing_whatever_is_lost_with_it() {
    let tuned = || {
        let mut world = served();
        tune(&mut world, "one");
        generate(&mut world, "one");
        judge(&mut world, true, json!([]));
        (world.owned.config_maps).retain(|map| map.name_any() != "generated");
        world
    };
    let assert_held = |mut world: World, reason: &str| {
        world.settle();
        assert_eq!(world.tokens().len(), 1);
        assert_eq!(world.verdict(ROLLOUT_BLOCKED), format!("True/{reason}"));
    };

    // With tuning's record, and the nodes have not said again what they need.
    let mut world = tuned();
    let valid = json!([said(tuning::VALID_TUNING_CONFIG, "True")]);
    judge(&mut world, false, valid);
    assert_held(world, "WaitingForTuning");

    // With the cluster's word that a tuning controller serves it.
    let mut world = tuned();
    world.cluster.status.as_mut().unwrap().conditions.clear();
    assert_held(world, "WaitingForTuning");

    // With the verdict, the copies and the user's own ConfigMap.
    let mut world = tuned();
    world.owned.config_maps.clear();
    world.sources.config_maps.clear();
    assert_held(world, "InvalidConfiguration");
}

#[test]
fn a_pool_whose_tuning_was_dropped_is_not_ready() {
    let mut world = served();
    tune(&mut world, "one");
    judge(&mut world, true, json!([]));
    world.finish();
    for (kind, reason, ready) in [
        (tuning::TUNING_CONSISTENT, "InvalidReport", false),
        (tuning::TUNING_APPLIED, "NoNodeMatches", false),
        (tuning::TUNING_APPLIED, "Failed", false),
        (tuning::TUNING_APPLIED, "SettingsRefused", true),
    ] {
        let mut condition = said(kind, "False");
        (condition["reason"], condition["message"]) = (reason.into(), "why".into());
        judge(&mut world, true, json!([condition]));
        let expected = match ready {
            true => ("True/AsExpected", ""),
            false => ("False/TuningNotApplied", "why"),
        };
        assert_eq!((&*world.verdict(READY), world.message(READY)), expected);
    }
}
