use super::*;

fn at_once() -> Value {
    json!({"scaleDown": {"delayAfterAddSeconds": 0, "unneededDurationSeconds": 0}})
}

/// Node `idle` runs one small pod, which `busy` has room for.
fn two_nodes(settings: Value, changes: Value) -> Paper {
    let mut paper = Paper::new(settings);
    paper.add_nodes(&["busy", "idle"]);
    paper.add_pod(Some("busy"), 2000, Value::Null);
    paper.add_pod(Some("idle"), 500, changes);
    paper
}

#[test]
fn an_unneeded_node_is_closed_then_removed_exactly_once() {
    let mut paper = two_nodes(json!({}), Value::Null);
    assert_eq!(paper.plan().wake, Timestamp::from_second(600).ok());
    assert_eq!(paper.pass(599), "");
    assert_eq!(paper.pass(1), "close idle");
    assert_eq!(paper.pass(1), "");
    assert_eq!(paper.pass(1), "mark idle, a=1");
    assert_eq!(paper.pass(9), "");
    paper.memory = Memory::default();
    assert_eq!(paper.pass(9), "");
    paper.machine("idle").metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
    assert_eq!(paper.pass(9999), "");
}

#[test]
fn a_removal_that_died_before_the_resize_is_finished_or_undone() {
    for (needed_again, expected) in [
        (false, "mark idle, a=1"),
        (true, "unmark idle, reopen idle"),
    ] {
        let mut paper = two_nodes(at_once(), Value::Null);
        assert_eq!(
            [paper.pass(0), paper.pass(2)],
            ["close idle", "mark idle, a=1"]
        );
        (paper.pool().replicas, paper.memory) = (2, Memory::default());
        paper.add_pending(needed_again.into(), 3000);
        assert_eq!(paper.pass(0) + &paper.pass(2), expected);
    }
}

#[test]
fn a_pod_that_lands_as_the_node_closes_calls_the_removal_off_for_a_while() {
    let mut paper = two_nodes(at_once(), Value::Null);
    assert_eq!(paper.pass(0), "close idle");
    paper.add_pod(
        Some("idle"),
        1,
        json!({"metadata": {"ownerReferences": []}}),
    );
    assert_eq!(paper.pass(2), "reopen idle");
    paper.world.pods.pop();
    assert_eq!([paper.pass(179), paper.pass(1)], ["", "close idle"]);
}

#[test]
fn some_pods_keep_their_node() {
    let safe = |value| json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": value});
    let daemon_set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d", "controller": true});
    let volume = json!({"name": "v", "persistentVolumeClaim": {"claimName": "v"}});
    for (changes, keeps) in [
        (json!({"metadata": {"ownerReferences": []}}), true),
        (
            json!({"metadata": {"ownerReferences": [], "annotations": safe("true")}}),
            false,
        ),
        (
            json!({"metadata": {"ownerReferences": []}, "status": {"phase": "Succeeded"}}),
            false,
        ),
        (json!({"metadata": {"annotations": safe("false")}}), true),
        (json!({"metadata": {"namespace": "kube-system"}}), true),
        (
            json!({"metadata": {"namespace": "kube-system", "ownerReferences": [daemon_set]}}),
            false,
        ),
        (
            json!({"metadata": {"annotations": {"autoscaling.x-k8s.io/consume-provisioning-request": "r"}}}),
            true,
        ),
        (json!({"spec": {"volumes": [volume]}}), true),
        (repelling(), true),
        (
            json!({"spec": {"resourceClaims": [{"name": "gpu"}]}, "metadata": {"annotations": safe("true")}}),
            true,
        ),
        (
            json!({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}}),
            true,
        ),
        (
            json!({"spec": {"volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}]}}),
            false,
        ),
        (
            json!({"spec": {"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}}),
            true,
        ),
        (
            json!({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}, "metadata": {"annotations": safe("true")}}),
            false,
        ),
        (
            json!({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}, "metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": "u, v"}}}),
            false,
        ),
        (json!({"spec": {"nodeSelector": {"only": "here"}}}), true),
        (
            json!({"spec": {"nodeSelector": {"only": "here"}, "priority": -11}}),
            false,
        ),
    ] {
        let done = two_nodes(at_once(), changes.clone()).pass(0);
        assert_eq!(done, if keeps { "" } else { "close idle" }, "{changes}");
    }
}

#[test]
fn a_disruption_budget_must_allow_the_eviction() {
    for (namespace, allowed, expected) in [
        ("default", 0, ""),
        ("default", 1, "close idle"),
        ("other", 0, "close idle"),
    ] {
        let mut paper = two_nodes(at_once(), Value::Null);
        paper.world.budgets.push(typed(json!({
            "metadata": {"namespace": namespace},
            "spec": {"selector": {"matchLabels": {"app": "x"}}},
            "status": {"disruptionsAllowed": allowed, "currentHealthy": 2, "desiredHealthy": 2, "expectedPods": 2},
        })));
        assert_eq!(paper.pass(0), expected);
    }
}

#[test]
fn the_pool_the_node_and_the_settings_can_each_forbid_it() {
    let obstacles: [fn(&mut Paper); 9] = [
        |paper| paper.pool().min = 2,
        |paper| paper.pool().is_paused = true,
        |paper| paper.pool().is_rolling_out = true,
        |paper| paper.pool().is_observed = false,
        |paper| paper.pool().replicas = 3,
        |paper| paper.world.settings = Settings::read(&json!({"scaling": "ScaleUpOnly"})),
        |paper| paper.world.settings.utilization_threshold = 0.125,
        |paper| paper.add_pod(Some("busy"), 1501, Value::Null),
        |paper| {
            let key = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
            paper
                .node("idle")
                .annotations_mut()
                .insert(key.into(), "true".into());
        },
    ];
    for (at, obstacle) in obstacles.iter().enumerate() {
        let mut paper = two_nodes(at_once(), Value::Null);
        obstacle(&mut paper);
        assert_eq!(paper.pass(0) + &paper.pass(9999), "", "obstacle {at}");
    }
}

#[test]
fn a_new_machine_delays_removals() {
    let mut paper = two_nodes(
        json!({"scaleDown": {"unneededDurationSeconds": 0}}),
        Value::Null,
    );
    assert_eq!([paper.pass(599), paper.pass(1)], ["", "close idle"]);
}

#[test]
fn empty_nodes_go_together_down_to_the_minimum() {
    let mut paper = Paper::new(at_once());
    paper.add_nodes(&["x", "y", "z"]);
    paper.pool().min = 1;
    assert_eq!(paper.pass(0), "close x, close y");
    assert_eq!(paper.pass(2), "mark x, mark y, a=1");
    assert_eq!(paper.pass(9), "");
}

#[test]
fn nodes_with_pods_go_one_at_a_time_and_never_count_on_each_other() {
    let mut paper = Paper::new(at_once());
    paper.add_nodes(&["x", "y", "z"]);
    for (node, millis) in [("x", 100), ("y", 200), ("z", 300)] {
        paper.add_pod(Some(node), millis, Value::Null);
    }
    assert_eq!(paper.pass(0), "close x");
    assert_eq!(Vec::from_iter(paper.memory.unneeded.keys()), ["x", "y"]);
    assert_eq!(paper.pass(2), "mark x, a=2");
    paper.machine("x").metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
    assert_eq!(paper.pass(9), "");
    paper.world.machines.remove(0);
    paper.world.nodes.remove(0);
    assert_eq!(paper.pass(0), "close y");
}

#[test]
fn a_pod_that_a_neighbour_keeps_from_every_other_node_keeps_its_own() {
    let mut paper = Paper::new(at_once());
    paper.add_nodes(&["ledger", "reports"]);
    paper.add_pod(Some("ledger"), 3000, repelling());
    paper.add_pod(Some("reports"), 100, Value::Null);
    assert_eq!(paper.pass(0), "");
}

#[test]
fn a_node_stays_if_its_small_pod_could_take_the_only_room_of_its_large_one() {
    for (taken, expected) in [(2500, ""), (2200, "close idle")] {
        let mut paper = Paper::new(at_once());
        paper.add_nodes(&["roomy", "tight", "idle"]);
        for (node, millis) in [
            ("roomy", taken),
            ("tight", 3700),
            ("idle", 1500),
            ("idle", 300),
        ] {
            paper.add_pod(Some(node), millis, Value::Null);
        }
        paper.node("roomy").annotations_mut().insert(
            "cluster-autoscaler.kubernetes.io/scale-down-disabled".into(),
            "true".into(),
        );
        assert_eq!(paper.pass(0), expected);
    }
}

fn spread_over_nodes() -> Value {
    let spread = json!({"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "x"}}});
    json!({"spec": {"topologySpreadConstraints": [spread]}})
}

#[test]
fn a_drain_is_not_begun_if_a_budget_would_wait_for_a_pod_that_waits_for_the_node_to_go() {
    let mut paper = Paper::new(at_once());
    paper.add_nodes(&["x", "y"]);
    ["x", "x", "y", "y"]
        .into_iter()
        .for_each(|node| paper.add_pod(Some(node), 100, spread_over_nodes()));
    assert_eq!(paper.plan().close.len(), 1);
    paper.world.budgets.push(typed(json!({
        "metadata": {"namespace": "default"}, "spec": {"selector": {}},
        "status": {"disruptionsAllowed": 1, "currentHealthy": 4, "desiredHealthy": 3, "expectedPods": 4},
    })));
    assert_eq!(paper.pass(0), "");
}

#[test]
fn a_pod_that_a_stuck_drain_keeps_waiting_gets_a_node() {
    let mut paper = Paper::new(at_once());
    paper.add_nodes(&["x", "y"]);
    [Some("x"), None, Some("y"), Some("y")]
        .into_iter()
        .for_each(|node| paper.add_pod(node, 100, spread_over_nodes()));
    (
        paper.machine("x").metadata.deletion_timestamp,
        paper.pool().replicas,
    ) = (Some(Time(Timestamp::UNIX_EPOCH)), 1);
    assert_eq!([paper.pass(59), paper.pass(1)], ["", "a=2"]);
}
