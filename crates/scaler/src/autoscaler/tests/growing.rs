use proptest::prelude::*;

use super::*;
use crate::packing::{CPU, PodShape, Resources};

#[test]
fn a_pool_grows_from_zero_once_however_long_its_nodes_take_to_start() {
    let mut paper = Paper::new(json!({}));
    paper.add_pending(3, 2000);
    assert_eq!(paper.pass(0), "a=2");
    assert_eq!(paper.pass(1), "", "no Machines yet");
    paper.add_machine("one");
    paper.add_machine("two");
    assert_eq!(paper.pass(60), "", "no Nodes yet");
    paper.join("one");
    let tuning = json!({"key": "hostel.dev/tuning", "effect": "NoSchedule"});
    paper.taints("one").push(Taint::clone(&typed(tuning)));
    assert_eq!(paper.pass(60), "", "not tuned yet");
    paper.taints("one").clear();
    paper.join("two");
    paper.memory = Memory::default();
    assert_eq!(paper.pass(60), "", "not scheduled yet");
    paper.add_pending(2, 2000);
    assert_eq!(paper.pass(1), "a=3");
}

#[test]
fn daemons_take_their_share_of_a_new_node() {
    let mut paper = Paper::new(json!({}));
    paper.world.daemons = vec![PodShape::needing(Resources::from_iter([(CPU, 100)])).into()];
    paper.add_pending(4, 2000);
    assert_eq!(paper.pass(0), "a=4");
}

#[test]
fn the_least_wasteful_pool_grows_first_and_the_next_takes_the_rest() {
    let mut paper = Paper::new(json!({}));
    paper.add_pool("gpu", "g4dn.xlarge");
    paper.add_pending(2, 4000);
    assert_eq!(paper.pass(0), "a=2");
    paper.add_pending(9, 4000);
    assert_eq!(paper.pass(0), "a=10, gpu=1");
}

#[test]
fn a_pod_that_gets_no_node_is_told_why() {
    let mut paper = Paper::new(json!({"maxNodesTotal": 3}));
    paper
        .world
        .nodes
        .push(typed(json!({"metadata": {"name": "of-another-pool"}})));
    paper.add_pending(5, 4000);
    paper.pool().is_paused = true;
    assert_eq!(paper.refusal(), "pool a is paused");
    (paper.pool().is_paused, paper.pool().max) = (false, 1);
    assert_eq!(paper.pass(0), "a=1");
    assert_eq!(paper.refusal(), "pool a is at its maximum");
    paper.pool().max = 9;
    assert_eq!(paper.pass(0), "a=2");
    assert_eq!(
        paper.refusal(),
        "pool a is held by the cluster's maxNodesTotal"
    );
    paper.add_pending(1, 5000);
    assert_eq!(
        paper.refusal(),
        "pool a would get a node that has 4 of cpu left, not 5"
    );
}

#[test]
fn some_pending_pods_ask_for_no_node() {
    let daemon_set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d", "controller": true});
    for changes in [
        json!({"metadata": {"annotations": {"autoscaling.x-k8s.io/consume-provisioning-request": "r"}}}),
        json!({"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/consume-provisioning-request": "r"}}}),
        json!({"metadata": {"ownerReferences": [daemon_set]}}),
        json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
        json!({"spec": {"priority": -11}}),
        json!({"status": {"nominatedNodeName": "n"}}),
        json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]}}),
    ] {
        let mut paper = Paper::new(json!({}));
        paper.add_pod(None, 1000, changes.clone());
        assert_eq!(paper.plan(), Plan::default(), "{changes}");
    }
}

#[test]
fn what_a_node_really_offers_corrects_the_prediction_and_is_remembered() {
    let mut paper = Paper::new(json!({}));
    let big = NodeShape::simulated("m5.4xlarge", shapes::lookup("m5.4xlarge").unwrap());
    paper.pool().predicted = Some(big);
    paper.add_pending(1, 8000);
    assert_eq!(paper.pass(0), "a=1");
    paper.add_nodes(&["small"]);
    assert!(paper.refusal().contains("has 4 of cpu left"));
    (paper.world.machines, paper.world.nodes) = (Vec::new(), Vec::new());
    paper.pool().replicas = 0;
    assert!(paper.refusal().contains("has 4 of cpu left"));
}

#[test]
fn a_machine_that_never_starts_is_given_up_and_another_pool_is_tried() {
    let mut paper = Paper::new(json!({"maxNodeProvisionTime": "2m"}));
    paper.add_pool("b", "m5.2xlarge");
    paper.add_pending(1, 4000);
    assert_eq!(paper.pass(0), "a=1");
    paper.add_machine("stuck");
    assert_eq!(paper.plan().wake, Timestamp::from_second(120).ok());
    assert_eq!(paper.pass(119), "");
    assert_eq!(paper.pass(1), "mark stuck, a=0, b=1");
    assert_eq!(paper.pass(1), "");
}

#[test]
fn a_pool_does_not_grow_while_a_rollout_has_a_machine_too_many() {
    let mut paper = Paper::new(json!({}));
    paper.add_nodes(&["old", "new"]);
    (paper.pool().replicas, paper.pool().is_rolling_out) = (1, true);
    paper.add_pending(3, 4000);
    assert_eq!(paper.refusal(), "pool a has yet to give up a machine");
}

#[test]
fn a_pod_that_a_neighbour_repels_gets_a_node() {
    let mut paper = Paper::new(json!({}));
    paper.add_nodes(&["one"]);
    paper.add_pod(Some("one"), 3000, repelling());
    paper.add_pending(1, 100);
    assert_eq!(paper.pass(0), "a=2");
}

#[test]
fn a_resource_claim_buys_nothing_and_is_named() {
    let mut paper = Paper::new(json!({}));
    paper.add_pod(
        None,
        100,
        json!({"spec": {"resourceClaims": [{"name": "gpu"}]}}),
    );
    assert!(paper.refusal().contains("resource claim gpu"));
}

#[test]
fn a_node_that_the_scheduler_denies_is_given_back_and_another_pool_is_tried() {
    let mut paper =
        Paper::new(json!({"scaleDown": {"delayAfterAddSeconds": 0, "unneededDurationSeconds": 0}}));
    paper.add_pool("b", "m5.2xlarge");
    paper.add_pending(1, 4000);
    assert_eq!(paper.pass(0), "a=1");
    paper.add_nodes(&["useless"]);
    assert_eq!([paper.pass(1), paper.pass(59)], ["", ""]);
    paper.world.now += SignedDuration::from_secs(1);
    let plan = paper.plan();
    assert_eq!(
        (plan.notes[0].reason, plan.resize["b"].replicas),
        ("NodeNotUsed", 1)
    );
    assert_eq!(
        [paper.pass(0), paper.pass(2)],
        ["close useless, b=1", "mark useless, a=0"]
    );
}

#[test]
fn a_node_is_awaited_until_it_has_its_devices_and_is_not_bought_again_without_them() {
    let mut paper = Paper::new(json!({}));
    paper
        .pool()
        .predicted
        .as_mut()
        .unwrap()
        .free
        .set("example.com/fuse", 1);
    paper.add_pod(None, 1, json!({"spec": {"containers": [{"name": "c", "resources": {"limits": {"example.com/fuse": "1"}}}]}}));
    assert_eq!(paper.pass(0), "a=1");
    paper.add_nodes(&["bare"]);
    assert_eq!(
        (paper.pass(899), paper.plan().notes),
        (String::new(), vec![])
    );
    assert_eq!(paper.pass(1), "");
    assert!(paper.refusal().contains("has 0 of example.com/fuse left"));
    (
        paper.world.machines,
        paper.world.nodes,
        paper.pool().replicas,
    ) = (Vec::new(), Vec::new(), 0);
    assert_eq!([paper.pass(2699), paper.pass(1)], ["", "a=1"]);
}

#[test]
fn a_node_from_before_devices_were_declared_says_nothing_about_them() {
    let mut paper = Paper::new(json!({}));
    paper.add_nodes(&["old"]);
    assert_eq!(paper.pass(1), "");
    paper
        .pool()
        .predicted
        .as_mut()
        .unwrap()
        .free
        .set("example.com/fuse", 1);
    paper.add_pod(None, 1, json!({"spec": {"containers": [{"name": "c", "resources": {"limits": {"example.com/fuse": "1"}}}]}}));
    assert_eq!(paper.pass(1), "a=2");
}

#[test]
fn daemons_that_follow_a_late_label_count_on_the_next_node() {
    let mut paper = Paper::new(json!({}));
    paper.world.daemons = vec![
        PodShape::needing(Resources::from_iter([(CPU, 1000)]))
            .selecting("feature", "yes")
            .into(),
    ];
    paper.add_nodes(&["one"]);
    paper
        .node("one")
        .labels_mut()
        .insert("feature".into(), "yes".into());
    paper.add_pod(Some("one"), 1000, Value::Null);
    paper.add_pending(1, 3500);
    assert!(paper.refusal().contains("has 3 of cpu left"));
}

#[test]
fn machines_that_will_bring_no_node_hold_up_no_other_pool() {
    fn say(paper: &mut Paper, kind: &str, reason: &str) {
        let condition = json!({"type": kind, "status": "False", "reason": reason, "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z"});
        paper.machine("m").status.get_or_insert_default().conditions =
            serde_json::from_value(json!([condition])).unwrap();
    }
    let cases: [fn(&mut Paper) -> String; 3] = [
        |paper| {
            paper.add_machine("m");
            say(paper, "InfrastructureReady", "InsufficientCapacity");
            paper.pass(1)
        },
        |paper| {
            paper.add_nodes(&["m"]);
            paper.world.nodes.clear();
            say(paper, "NodeHealthy", "NodeDeleted");
            paper.pass(1)
        },
        |paper| paper.pass(1) + &paper.pass(60),
    ];
    for (case, expected) in cases.into_iter().zip(["mark m, a=0, b=1", "b=1", "b=1"]) {
        let mut paper = Paper::new(json!({}));
        paper.add_pool("b", "m5.2xlarge");
        paper.pool().max = 1;
        paper.add_pending(1, 4000);
        assert_eq!(paper.pass(0), "a=1");
        assert_eq!(case(&mut paper), expected);
    }
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(48))]

    #[test]
    fn growth_keeps_every_bound_and_a_second_pass_adds_nothing(
        pods in prop::collection::vec((1..8_usize, 100..12_000_u64), 0..6),
        maxima in prop::array::uniform3(1..8_u32),
        total in 1..20_u32,
    ) {
        let mut paper = Paper::new(json!({"maxNodesTotal": total}));
        paper.add_pool("b", "c5.4xlarge");
        paper.add_pool("c", "m5.large");
        for (pool, max) in paper.world.pools.iter_mut().zip(maxima) {
            pool.max = max;
        }
        pods.iter().for_each(|&(count, millis)| paper.add_pending(count, millis));
        prop_assert_eq!(paper.pass(0).is_empty(), pods.is_empty());
        prop_assert!(paper.world.pools.iter().all(|pool| pool.replicas <= pool.max));
        prop_assert!(paper.world.pools.iter().map(|pool| pool.replicas).sum::<u32>() <= total);
        prop_assert_eq!(paper.pass(1), "");
    }
}
