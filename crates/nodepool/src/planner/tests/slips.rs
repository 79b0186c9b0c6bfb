//! Edits that lose something by mistake, none of which may cost a node.

use std::sync::Arc;

use jiff::SignedDuration;
use kube::ResourceExt;
use serde_json::json;

use super::world::{World, config_map, file, typed};
use crate::condition::*;
use crate::config::{CORE_ANNOTATION, CORE_LABEL};

#[test]
fn a_slip_in_the_configuration_holds_the_rollout_until_it_is_taken_out() {
    let good = file("a", "text").to_string();
    let kubelet = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "KubeletConfig",
        "spec": {"kubeletConfig": {"maxPods": "200"}},
    });
    for (key, text, words) in [
        ("confg", good.clone(), "out of spec.config"),
        ("config", String::new(), "out of the pool's spec.config"),
        ("config", good.replace("storage", "storge"), "storge"),
        ("config", kubelet.to_string(), "maxPods"),
    ] {
        let mut world = World::new(json!({}));
        world.configure(&good);
        world.settle();
        world.sources.config_maps = vec![config_map("config", key, &text)];
        assert_eq!(world.settle(), ["status"]);
        assert!(world.message(ROLLOUT_BLOCKED).contains(words), "{words}");

        world.set(json!({"config": []}));
        world.settle();
        assert_eq!(world.tokens().len(), 2);
    }
}

#[test]
fn a_core_config_map_that_vanishes_holds_the_rollout_until_the_pool_lets_it_go() {
    let mut core = config_map("core", "config", &file("a", "text").to_string());
    let label = (CORE_LABEL.to_owned(), "true".to_owned());
    Arc::make_mut(&mut core).metadata.labels = Some([label].into());
    let mut world = World::new(json!({}));
    world.sources.generated = vec![core];
    world.settle();

    world.sources.generated.clear();
    assert_eq!(world.settle(), ["status"]);
    assert!(world.message(ROLLOUT_BLOCKED).contains("ConfigMap core"));

    world.pool.annotations_mut().remove(CORE_ANNOTATION);
    world.settle();
    assert_eq!(world.tokens().len(), 2);
}

#[test]
fn an_emptied_ssh_key_holds_the_rollout() {
    let secret = |key: &str| typed(json!({"metadata": {"name": "s"}, "data": {"id_rsa.pub": key}}));
    let mut world = World::new(json!({}));
    world.cluster.spec.ssh_key = typed(json!({"name": "s"}));
    world.sources.secrets = vec![secret("a2V5")];
    world.settle();
    world.sources.secrets = vec![secret("Cg==")];
    assert_eq!(world.settle(), ["status"]);
    assert!(
        world
            .message(ROLLOUT_BLOCKED)
            .contains("remove spec.sshKey")
    );
}

#[test]
fn a_pool_without_a_size_keeps_the_one_it_has_even_if_its_deployment_is_lost() {
    let autoscaled = json!({"replicas": null, "autoScaling": {"min": 2, "max": 5}});
    for spec in [json!({}), autoscaled] {
        let mut world = World::settled(spec);
        world.finish();
        world.set(json!({"replicas": null, "autoScaling": null}));
        world.settle();
        assert_eq!(world.deployment().spec.replicas, Some(2));
        assert_eq!(world.verdict(SIZE_SPECIFIED), "False/SizeKept");

        world.owned.deployments.clear();
        world.pass();
        assert_eq!(world.deployment().spec.replicas, Some(2));

        world.set(json!({"replicas": 0}));
        world.pass();
        assert_eq!(world.deployment().spec.replicas, Some(0));
        assert_eq!(world.verdict(SIZE_SPECIFIED), "");
    }
}

#[test]
fn a_pool_with_enough_nodes_and_a_stuck_machine_is_not_ready() {
    for (phase, minutes) in [("Provisioned", 10), ("Failed", 0)] {
        let mut world = World::settled(json!({}));
        world.finish();
        let ready = json!({
            "type": "Ready", "status": "False", "reason": "NotReady", "message": "the cause",
            "lastTransitionTime": "2030-01-01T00:00:00Z",
        });
        world.launch("m", json!({"phase": phase, "conditions": [ready]}));
        if minutes > 0 {
            world.settle();
            assert_eq!(world.verdict(READY), "True/AsExpected");
            assert_eq!(world.due, "2030-01-01T00:10:00Z".parse().ok());
        }
        world.wait(SignedDuration::from_mins(minutes));
        assert_eq!(world.verdict(READY), "False/MachineStuck");
        assert_eq!(world.message(READY), "Machine m: the cause");
    }
}
