use hostel_api::aws_machine::AWSMachineTemplate;
use hostel_api::node_pool::NodePool;
use serde_json::{Value, json};

use super::world::{World, file, typed};
use crate::changes::{self, Effect};
use crate::planner::Programs;
use crate::{capi, config};

fn aws(options: Value) -> Value {
    let mut aws = json!({"instanceType": "m5.large", "ami": "ami-1", "subnet": {"id": "subnet-1"}});
    aws.as_object_mut()
        .unwrap()
        .extend(options.as_object().unwrap().clone());
    json!({"platform": {"type": "AWS", "aws": aws}})
}

#[test]
fn a_version_reaches_no_machine_before_its_programs_are_at_hand() {
    let unavailable = Programs::Unavailable("no download".to_owned());
    let mut new = World::new(json!({}));
    new.programs = unavailable.clone();
    new.settle();
    assert!(new.owned.deployments.is_empty());
    assert_eq!(new.message("Ready"), "no download");

    // A pool that stays on its version is not told of programs that it already runs.
    let mut world = World::settled(json!({}));
    world.programs = unavailable;
    assert_eq!(world.settle(), [""; 0]);

    let before = world.deployment().spec.template.clone();
    world.set(json!({"release": {"image": "1.34.1"}, "replicas": 3}));
    world.settle();
    assert_eq!(world.message("RolloutBlocked"), "no download");
    assert_eq!(world.deployment().spec.template, before);
    assert_eq!(world.deployment().spec.replicas, Some(3));

    world.programs = Programs::Available;
    world.settle();
    assert_ne!(world.deployment().spec.template, before);
}

/// If this fails, upgrading hostel would replace its users' nodes. Do not update the values.
#[test]
fn revisions_and_template_names_are_pinned() {
    let template = |spec| {
        let world = World::new(spec);
        capi::template(&world.cluster, &world.pool).unwrap()
    };
    let mut configured = World::new(json!({}));
    configured.configure(file("a", "text"));
    configured.cluster.spec.pull_secret = typed(json!({"name": "pull"}));
    let secret =
        json!({"metadata": {"name": "pull"}, "data": {".dockerconfigjson": "eyJhdXRocyI6e319"}});
    (configured.sources.secrets).push(std::sync::Arc::new(typed(secret)));
    let simulated =
        json!({"type": "Local", "local": {"simulated": true, "instanceType": "m5.large"}});
    let full = aws(json!({
        "instanceProfile": "workers",
        "rootVolume": {"size": 20, "type": "io1", "iops": 100, "encrypted": true, "encryptionKey": "k"},
        "securityGroups": [{"filters": [{"name": "tag:a", "values": ["b"]}]}],
        "placement": {"marketType": "Spot", "spot": {"maxPrice": "0.5"}},
    }));
    let identities = [
        World::revision(&World::new(json!({}))),
        configured.revision(),
        template(json!({})),
        template(json!({"platform": simulated})),
        template(aws(json!({}))),
        template(full),
    ];
    assert_eq!(
        identities,
        [
            "62ad9962",
            "6768edec",
            "p-d8713321",
            "p-50131157",
            "p-70c70177",
            "p-91315d28"
        ]
    );
}

#[test]
fn only_what_reaches_a_node_is_in_the_revision() {
    let with = |configuration| {
        let mut world = World::new(json!({}));
        world.cluster.spec.configuration = typed(configuration);
        world.revision()
    };
    let plain = with(json!(null));
    assert_eq!(
        with(json!({"apiServer": {"audit": {"profile": "AllRequestBodies"}}})),
        plain
    );
    assert_ne!(
        with(json!({"proxy": {"httpProxy": "http://proxy.invalid"}})),
        plain
    );

    let mut world = World::new(json!({"release": {"image": "mirror.invalid/k8s:v1.34.3"}}));
    world.cluster.spec.release.image = "1.35.0".to_owned();
    assert_eq!(world.revision(), plain);
}

#[test]
fn the_order_of_security_groups_changes_nothing() {
    let groups = |ids: [&str; 2]| aws(json!({"securityGroups": ids.map(|id| json!({"id": id}))}));
    let mut world = World::settled(groups(["sg-1", "sg-2"]));
    world.set(groups(["sg-2", "sg-1"]));
    assert!(world.settle().is_empty());
}

#[test]
fn a_pool_waits_for_its_default_image_and_another_default_rolls_nothing() {
    let mut world = World::settled(aws(json!({"ami": null})));
    assert_eq!(
        world.verdict("ValidPlatformImage"),
        "False/DefaultImagePending"
    );
    assert!(world.owned.templates.is_empty());
    for default in ["ami-first", "ami-newer"] {
        let annotations = world.pool.metadata.annotations.get_or_insert_default();
        annotations.insert(
            hostel_api::aws_machine::DEFAULT_AMI.to_owned(),
            default.to_owned(),
        );
        world.settle();
        let images = world
            .templates::<AWSMachineTemplate>()
            .into_iter()
            .map(|it| json!(it.spec.template.spec.ami));
        assert_eq!(Vec::from_iter(images), [json!({"id": "ami-first"})]);
    }
}

#[test]
fn each_field_rolls_nodes_exactly_when_it_is_classed_so() {
    let edits = [
        (json!({"release": {"image": "1.34.2"}}), Effect::Replace),
        (json!({"release": {"image": "v1.34.3"}}), Effect::None),
        (json!({"replicas": 5}), Effect::Scale),
        (
            json!({"replicas": null, "autoScaling": {"min": 0, "max": 1}}),
            Effect::Scale,
        ),
        (json!({"nodeLabels": {"a": "b"}}), Effect::Live),
        (
            json!({"taints": [{"key": "a", "effect": "NoExecute"}]}),
            Effect::Live,
        ),
        (
            json!({"nodeDrainTimeout": "1m", "nodeVolumeDetachTimeout": "1m"}),
            Effect::None,
        ),
        (
            json!({"management": {"upgradeType": "Replace", "autoRepair": true}}),
            Effect::None,
        ),
        (json!({"pausedUntil": "true"}), Effect::None),
        (aws(json!({"instanceType": "m5.xlarge"})), Effect::Replace),
        (aws(json!({"ami": "ami-2"})), Effect::Replace),
        (aws(json!({"subnet": {"id": "subnet-2"}})), Effect::Replace),
        (aws(json!({"instanceProfile": "other"})), Effect::Replace),
        (
            aws(json!({"rootVolume": {"size": 20, "type": "gp3"}})),
            Effect::Replace,
        ),
        (
            aws(json!({"securityGroups": [{"id": "sg-1"}]})),
            Effect::Replace,
        ),
        (
            aws(json!({"placement": {"tenancy": "host"}})),
            Effect::Replace,
        ),
        (
            aws(json!({"placement": {"tenancy": "default", "marketType": "OnDemand"}})),
            Effect::None,
        ),
        (
            aws(json!({"resourceTags": [{"key": "a", "value": "b"}]})),
            Effect::None,
        ),
    ];
    for (edit, effect) in edits {
        let mut world = World::settled(aws(json!({})));
        let machine = |world: &World| {
            let spec = world.deployment().spec.template.spec.clone();
            (spec.bootstrap, spec.infrastructure_ref, spec.version)
        };
        let (old, before): (NodePool, _) = (world.pool.clone(), machine(&world));
        world.set(edit.clone());
        world.settle();
        let heaviest = changes::between(&old, &world.pool)
            .iter()
            .map(|it| it.effect)
            .max();
        assert_eq!(heaviest, Some(effect), "{edit}");
        assert_eq!(
            machine(&world) != before,
            effect == Effect::Replace,
            "{edit}"
        );
    }
}

#[test]
fn a_configuration_too_large_to_store_is_refused() {
    let mut world = World::new(json!({"config": [{"name": "0"}, {"name": "1"}, {"name": "2"}]}));
    for name in ["0", "1", "2"] {
        let noise =
            (0..12_000).map(|n| hostel_api::names::digest(format!("{name}{n}").as_bytes(), 64));
        let text = file(&format!("f{name}"), &noise.collect::<String>()).to_string();
        world
            .sources
            .config_maps
            .push(super::world::config_map(name, "config", &text));
    }
    let error = world.inputs().config.err().unwrap();
    assert!(matches!(error, config::ConfigError::TooLarge(_)), "{error}");
}
