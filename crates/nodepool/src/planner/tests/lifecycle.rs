use std::sync::Arc;

use hostel_api::aws_machine::AWSMachineTemplate;
use hostel_api::capi::PAUSED_ANNOTATION;
use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::world::{World, config_map, file, typed};
use crate::capi::handshake;
use crate::condition::*;

fn condition(kind: &str, status: &str, reason: &str, message: &str) -> Value {
    let time = "2030-01-01T00:00:00Z";
    json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": time})
}

pub(super) fn joined() -> Value {
    let conditions = ["Ready", "NodeHealthy"].map(|kind| condition(kind, "True", kind, ""));
    json!({"nodeRef": {"name": "node"}, "conditions": conditions})
}

fn running() -> World {
    let mut world = World::settled(json!({}));
    world.finish();
    world
}

#[test]
fn a_new_pool_takes_six_writes_in_an_order_that_can_stop_anywhere() {
    for (upgrade_type, fleet) in [("Replace", "MachineDeployment"), ("InPlace", "MachineSet")] {
        let log = World::new(json!({"management": {"upgradeType": upgrade_type}})).settle();
        let fleet = format!("create {fleet} p");
        let expected = [
            "metadata",
            "create Secret token-",
            "create Secret user-data-",
            "create LocalMachineTemplate",
            &fleet,
            "status",
        ];
        assert_eq!(log.len(), expected.len(), "{log:?}");
        assert!(
            log.iter()
                .zip(expected)
                .all(|(write, start)| write.starts_with(start)),
            "{log:?}"
        );
    }
}

#[test]
fn no_machine_is_asked_for_before_the_control_plane_is_available() {
    let mut world = World::new(json!({}));
    let status = world.cluster.status.take();
    assert_eq!(world.settle(), ["metadata", "status"]);
    assert_eq!(world.verdict(READY), "False/WaitingForControlPlane");
    assert_eq!(
        world.verdict(IGNITION_ENDPOINT_AVAILABLE),
        "False/IgnitionEndpointMissing"
    );

    world.cluster.status = status;
    world.settle();
    assert_eq!(
        (world.owned.deployments.len(), world.condition(READY)),
        (1, None)
    );
    assert_eq!(
        world.verdict(IGNITION_ENDPOINT_AVAILABLE) + &world.verdict(ROLLOUT_BLOCKED),
        ""
    );
}

#[test]
fn ready_falls_with_the_pass_that_scales_up() {
    let mut world = running();
    assert_eq!(world.verdict(READY), "True/AsExpected");
    world.set(json!({"replicas": 3}));
    world.settle();
    assert_eq!(world.message(READY), "2 of 3 nodes are available");
}

#[test]
fn a_broken_configuration_holds_the_rollout_and_lets_the_pool_scale() {
    let mut world = running();
    let template = world.deployment().spec.template.clone();
    world.configure("kind: [");
    world.set(json!({"replicas": 4, "release": {"image": "1.34.1"}}));
    world.settle();
    assert_eq!(
        world.verdict(VALID_MACHINE_CONFIG),
        "False/ValidationFailed"
    );
    assert!(world.message(ROLLOUT_BLOCKED).contains("ConfigMap config"));
    assert_eq!(
        (
            world.deployment().spec.replicas,
            &world.deployment().spec.template
        ),
        (Some(4), &template)
    );

    // The last good revision's token goes on being rotated.
    world.wait(SignedDuration::from_hours(6));
    assert!(world.tokens()[0].previous.is_some() && world.tokens()[0].expires_at.is_none());

    world.configure(file("a", "good"));
    world.settle();
    assert_eq!(
        world.deployment().spec.template.spec.version.as_deref(),
        Some("1.34.1")
    );
    assert_eq!(world.verdict(ROLLOUT_BLOCKED), "");
}

#[test]
fn counters_of_an_earlier_generation_finish_no_rollout() {
    let mut world = running();
    world.set(json!({"release": {"image": "1.34.1"}}));
    world.settle();
    assert_eq!(world.verdict(UPDATING_VERSION), "True/AsExpected");
    assert_eq!(
        world.pool.status.as_ref().unwrap().version.as_deref(),
        Some("1.34.3")
    );
    world.finish();
    assert_eq!(
        world.pool.status.unwrap().version.as_deref(),
        Some("1.34.1")
    );
}

#[test]
fn a_revision_that_never_gets_ready_says_why_and_is_undone_by_reverting() {
    let mut world = running();
    let good = world.deployment().spec.template.clone();
    world.configure(file("a", "bad"));
    world.settle();
    world.launch(
        "new",
        json!({"conditions": [condition("Ready", "False", "NotReady", "no kubelet")]}),
    );
    world.settle();
    assert!(
        world
            .message(ALL_MACHINES_READY)
            .contains("Machine new: no kubelet")
    );
    assert_eq!(world.verdict(ROLLOUT_BLOCKED), "");

    world.wait(world.now.duration_until(world.due.unwrap()));
    assert_eq!(world.verdict(ROLLOUT_BLOCKED), "True/MachineNotReady");
    assert_eq!(world.message(ROLLOUT_BLOCKED), "Machine new: no kubelet");

    world.set(json!({"config": []}));
    world.settle();
    assert_eq!(world.deployment().spec.template, good);
    assert_eq!(world.verdict(UPDATING_CONFIG), "True/AsExpected");
    world.owned.machines.clear();
    world.finish();
    assert_eq!(
        world.verdict(UPDATING_CONFIG) + &world.verdict(ROLLOUT_BLOCKED),
        "False/AsExpected"
    );
}

#[test]
fn labels_and_taints_go_to_machines_and_not_into_the_template() {
    let mut world = running();
    world.launch("m", joined());
    world.settle();
    let too_long_with_its_prefix = "k".repeat(63);
    world.set(json!({"nodeLabels": {"a": "b", too_long_with_its_prefix: "c"}, "taints": [{"key": "t", "effect": "NoSchedule"}]}));
    assert_eq!(world.settle(), ["update Machine m"]);
    assert_eq!(
        json!(world.owned.machines[0].labels()),
        json!({"managed.hypershift.openshift.io.a": "b"})
    );
    world.set(json!({"nodeLabels": {}}));
    assert_eq!(world.settle(), ["update Machine m"]);
    assert!(world.owned.machines[0].labels().is_empty());
}

#[test]
fn a_timed_pause_holds_changes_until_it_ends() {
    let mut world = running();
    world.set(json!({"pausedUntil": "2030-01-01T02:00:00+01:00", "replicas": 5}));
    world.configure(file("a", "b"));
    assert_eq!(world.settle(), ["update MachineDeployment p", "status"]);
    assert!(
        world
            .deployment()
            .annotations()
            .contains_key(PAUSED_ANNOTATION)
    );
    assert_eq!(
        (world.deployment().spec.replicas, world.verdict(READY)),
        (Some(2), "True/AsExpected".into())
    );

    world.wait(world.now.duration_until(world.due.unwrap()));
    assert!(
        !world
            .deployment()
            .annotations()
            .contains_key(PAUSED_ANNOTATION)
    );
    assert_eq!(
        (world.deployment().spec.replicas, world.tokens().len()),
        (Some(5), 2)
    );
}

#[test]
fn an_autoscalers_choice_stands_within_the_bounds_and_sets_the_in_place_budget() {
    let management = json!({"upgradeType": "InPlace", "inPlace": {"maxUnavailable": "30%"}});
    let bounds = json!({"min": 0, "max": 10});
    let mut world =
        World::settled(json!({"replicas": null, "autoScaling": bounds, "management": management}));
    for (chosen, replicas, budget) in [(0, 0, "1"), (7, 7, "2"), (50, 10, "3")] {
        Arc::make_mut(&mut world.owned.sets[0]).spec.replicas = Some(chosen);
        world.settle();
        let set = &world.owned.sets[0];
        assert_eq!(
            (
                set.spec.replicas,
                &*set.annotations()[handshake::MAX_UNAVAILABLE]
            ),
            (Some(replicas), budget)
        );
    }
}

#[test]
fn a_pool_of_an_unknown_instance_type_scales_to_zero_once_its_template_has_a_capacity() {
    let aws = json!({"instanceType": "zz9.large", "ami": "ami-1", "subnet": {"id": "subnet-1"}});
    let spec = json!({"replicas": null, "autoScaling": {"min": 0, "max": 3}, "platform": {"type": "AWS", "aws": aws}});
    let mut world = World::settled(spec);
    assert_eq!(world.deployment().spec.replicas, Some(1));
    assert!(
        world
            .message(AUTOSCALING_ENABLED)
            .starts_with("between 1 and 3")
    );
    let mut template = world.templates::<AWSMachineTemplate>().remove(0);
    Arc::make_mut(&mut template).status = typed(json!({"capacity": {"cpu": "2"}}));
    world.owned.templates[0] = template.into();
    world.settle();
    assert_eq!(world.message(AUTOSCALING_ENABLED), "between 0 and 3 nodes");
}

#[test]
fn repair_starts_for_restored_nodes_that_never_call_ignition_again() {
    let mut world =
        World::settled(json!({"management": {"upgradeType": "Replace", "autoRepair": true}}));
    assert!(world.owned.health_checks.is_empty());
    world.launch("restored", joined());
    assert!(
        world
            .settle()
            .contains(&"create MachineHealthCheck p".to_owned())
    );

    let short_circuit = condition(
        "RemediationAllowed",
        "False",
        "TooManyUnhealthy",
        "3 are down",
    );
    Arc::make_mut(&mut world.owned.health_checks[0]).status =
        typed(json!({"conditions": [short_circuit]}));
    world.finish();
    assert_eq!(world.verdict(READY), "False/TooManyUnhealthy");
}

#[test]
fn the_reasons_of_many_machines_fit_the_schema() {
    let mut world = running();
    for n in 0..100 {
        let unready = condition(
            "Ready",
            "False",
            &format!("SomeLongReason{n}"),
            &"why ".repeat(500),
        );
        world.launch(&format!("m{n}"), json!({"conditions": [unready]}));
    }
    world.settle();
    let all = world.condition(ALL_MACHINES_READY).unwrap();
    assert!(all.reason.len() <= 1024 && all.reason.ends_with(",ReasonsTruncated"));
    assert!(all.message.ends_with("and more"));
}

#[test]
fn machines_inside_the_pod_network_are_reported() {
    let mut world = running();
    let at = |addresses: [&str; 2]| json!({"addresses": addresses.map(|it| json!({"type": "InternalIP", "address": it}))});
    world.launch("fine", at(["10.132.0.5", "192.0.2.1"]));
    world.launch("inside", at(["10.132.0.6", "169.254.0.1"]));
    world.settle();
    assert!(
        world
            .message(CLUSTER_NETWORK_CIDR_CONFLICT)
            .starts_with("Machine inside: 10.132.0.6")
    );
}

#[test]
fn what_has_no_effect_is_named() {
    let mut world = running();
    world.set(json!({"replicas": -1, "platform": {"type": "Local", "local": {"instanceType": "m5.large"}}}));
    world.set(json!({"nodeLabels": {"kubernetes.io/hostname": "mine"}}));
    let mut unit = file("a", "b");
    unit["spec"]["config"]["systemd"] = json!({"units": [{"name": "a.service", "enabled": true}]});
    world.configure(unit);
    world.settle();
    let message = world.message(UNSUPPORTED_FIELDS);
    for part in [
        "spec.replicas",
        "local.instanceType",
        "a.service",
        "kubernetes.io/hostname",
    ] {
        assert!(message.contains(part), "{part} in {message}");
    }
    assert_eq!(world.deployment().spec.replicas, Some(2));
}

#[test]
fn deletion_resumes_a_paused_pool_and_takes_secrets_after_machines() {
    let mut world = running();
    world.launch("m", joined());
    world.set(json!({"pausedUntil": "true"}));
    world.settle();
    let mut machine = world.owned.machines[0].clone();
    world.pool.metadata.deletion_timestamp = Some(Time(world.now));
    assert_eq!(
        world.pass()[..3],
        [
            "update MachineSet m",
            "update MachineDeployment p",
            "delete MachineDeployment p"
        ]
    );
    // Its finalizer keeps a deleted Machine until it is drained.
    Arc::make_mut(&mut machine).metadata.deletion_timestamp = Some(Time(world.now));
    world.owned.machines = vec![machine];
    world.settle();
    assert_eq!(world.owned.secrets.len(), 2);
    assert!(
        world
            .message(READY)
            .starts_with("waiting for these to go: Machine m")
    );

    world.owned.machines.clear();
    world.pass();
    assert!(world.owned.secrets.is_empty() && !world.pool.finalizers().is_empty());
    world.pass();
    assert!(world.pool.finalizers().is_empty());
    // What a cache shows until it learns that the pool is gone.
    world.pool.metadata.finalizers = None;
    assert!(world.pass().is_empty());
}

#[test]
fn an_orphaning_deletion_only_lets_the_pool_go() {
    let mut world = running();
    world.launch("m", joined());
    world.settle();
    world.pool.metadata.deletion_timestamp = Some(Time(world.now));
    world.pool.finalizers_mut().push("orphan".to_owned());
    assert_eq!(world.pass(), ["metadata"]);
    assert_eq!(world.pool.finalizers(), ["orphan"]);
    // Someone else's finalizer keeps the pool after the garbage collector is done.
    world.pool.metadata.finalizers = Some(vec!["example.com/other".to_owned()]);
    assert!(world.pass().is_empty());
}

#[test]
fn an_autoscaled_pool_that_lost_its_deployment_keeps_its_size() {
    let mut world = running();
    world.set(json!({"replicas": null, "autoScaling": {"min": 1, "max": 5}}));
    for name in ["a", "b", "c"] {
        world.launch(name, joined());
    }
    world.owned.deployments.clear();
    world.pass();
    assert_eq!(world.deployment().spec.replicas, Some(3));
}

#[test]
fn deletion_leaves_a_deployments_sets_to_the_deployment() {
    let mut world = running();
    world.launch("m", joined());
    let owner = json!({"apiVersion": "v1", "kind": "MachineDeployment", "name": "p", "uid": "1"});
    Arc::make_mut(&mut world.owned.sets[0])
        .metadata
        .owner_references = typed(json!([owner]));
    world.pool.metadata.deletion_timestamp = Some(Time(world.now));
    let delete_set = "delete MachineSet m".to_owned();
    assert!(!world.pass().contains(&delete_set));
    assert!(world.pass().contains(&delete_set));
}

#[test]
fn no_rollout_starts_towards_a_pull_secret_or_trust_bundle_that_is_missing() {
    let mut world = running();
    let template = world.deployment().spec.template.clone();
    let mut spec = json!(world.cluster.spec);
    spec["pullSecret"] = json!({"name": "pull"});
    spec["additionalTrustBundle"] = json!({"name": "trust"});
    world.cluster.spec = typed(spec);
    world.set(json!({"replicas": 3}));
    world.settle();
    assert!(world.message(ROLLOUT_BLOCKED).contains("Secret pull"));

    let secret = json!({"metadata": {"name": "pull"}, "data": {".dockerconfigjson": "e30="}});
    world.sources.secrets.push(typed(secret));
    world
        .sources
        .config_maps
        .push(config_map("trust", "misspelt", "PEM"));
    world.settle();
    assert!(world.message(ROLLOUT_BLOCKED).contains("ConfigMap trust"));
    let spec = &world.deployment().spec;
    assert_eq!((spec.replicas, &spec.template), (Some(3), &template));

    world.sources.config_maps = vec![config_map("trust", "ca-bundle.crt", "PEM")];
    world.settle();
    assert_ne!(world.deployment().spec.template, template);
}

#[test]
fn an_in_place_pool_keeps_its_last_template_until_no_machine_can_need_it() {
    let mut world = World::settled(json!({"management": {"upgradeType": "InPlace"}}));
    let mut templates_after = |platform: Value, generation: i64, ready: i32| {
        let status =
            json!({"observedGeneration": generation, "replicas": 2, "readyReplicas": ready});
        Arc::make_mut(&mut world.owned.sets[0]).status = typed(status);
        world.set(json!({"platform": platform}));
        world.settle();
        world.owned.templates.len()
    };
    let simulated = json!({"type": "Local", "local": {"simulated": true}});
    assert_eq!(templates_after(simulated.clone(), 1, 2), 2);
    assert_eq!(templates_after(simulated.clone(), 2, 1), 2);
    assert_eq!(templates_after(simulated, 2, 2), 1);
}

#[test]
fn a_template_stays_while_the_deployment_may_still_make_a_set_for_it() {
    let mut world = running();
    world.launch("first", joined());
    for size in ["m5.large", "m5.xlarge"] {
        let local = json!({"simulated": true, "instanceType": size});
        world.set(json!({"platform": {"type": "Local", "local": local}}));
        world.settle();
    }
    assert_eq!(world.owned.templates.len(), 3);
    world.finish();
    assert_eq!(world.owned.templates.len(), 3, "its sets are late");
    world.launch("last", joined());
    world.settle();
    assert_eq!(world.owned.templates.len(), 2);
}
