//! What a pipeline that is gated on a plan must not let through unseen.

use hostel_packages::Toolchain;
use hostel_plan::{Action, Baseline, Plan};
use serde_json::{Value, json};

use crate::fixtures::*;

fn pruning(from: &[Value], to: &[Value]) -> Plan {
    let baseline = Baseline::offline(input(from, "clusters")).unwrap();
    plan_against(&baseline, &input(to, "clusters").pruning(true))
}

#[test]
fn a_file_that_is_gone_is_named_or_pruned() {
    let (demo, a) = (cluster(json!({})), pool(json!({})));
    let both = [demo.clone(), a.clone()];
    let kept = plan(&both, &both[..1]);
    assert_eq!(kept.unlisted, ["NodePool clusters/a"]);
    expect(
        &kept,
        ("none", 0, 0),
        "kept without --prune: NodePool clusters/a",
    );
    assert!(!kept.is_disruptive());

    let pruned = pruning(&both, &both[..1]);
    expect(&pruned, ("delete", 4, 0), "4 nodes removed");
    assert!(pruned.is_disruptive() && pruned.unlisted.is_empty());

    let orphaned = pruning(&both, &both[1..]);
    expect(&orphaned, ("delete", 4, 0), "its cluster is deleted");
    assert_eq!(orphaned.clusters[0].action, Action::Delete);

    let protected = patched(
        a,
        json!({"metadata": {"annotations": {"hostel.dev/protected": "true"}}}),
    );
    expect(
        &pruning(&[demo, protected], &both[..1]),
        ("invalid", 0, 0),
        "protected",
    );
}

#[test]
fn pruning_spares_the_scalers_pools_and_refuses_what_is_in_use() {
    let demo = cluster(json!({}));
    let bought = patched(
        pool(json!({})),
        json!({"metadata": {"labels": {hostel_api::capacity_policy::LABEL: "limits"}}}),
    );
    expect(
        &pruning(&[demo.clone(), bought], &[demo]),
        ("none", 0, 0),
        "",
    );
    let both = [
        pool(json!({"config": [{"name": "c"}]})),
        kernel_arguments("c", &["quiet"]),
    ];
    expect(
        &pruning(&both, &both[..1]),
        ("invalid", 0, 0),
        "the pool still uses it",
    );
}

#[test]
fn only_what_evicts_pods_is_disruptive() {
    let taint = |effect| json!({"taints": [{"key": "k", "effect": effect}]});
    for (edit, words, added_and_removed, is_disruptive) in [
        (json!({"replicas": 6}), "scale up by 2 nodes", (2, 0), false),
        (
            json!({"replicas": 1}),
            "scale down by 3 nodes",
            (0, 3),
            true,
        ),
        (taint("NoSchedule"), "spec.taints", (0, 0), false),
        (taint("NoExecute"), "evicts the pods", (0, 0), true),
        (
            json!({"replicas": 3, "release": {"image": "1.34.2"}}),
            "replace",
            (0, 1),
            true,
        ),
    ] {
        let plan = plan(&[pool(json!({}))], &[pool(edit)]);
        assert!(plan.to_string().contains(words), "{plan}");
        assert_eq!(
            (plan.pools[0].added, plan.pools[0].removed),
            added_and_removed,
            "{plan}"
        );
        assert_eq!(plan.is_disruptive(), is_disruptive, "{plan}");
    }
}

#[test]
fn what_has_no_effect_is_named() {
    const ANNOTATION: &str = "hypershift.openshift.io/disable-profiling";
    let edited =
        cluster(json!({"configuration": {"scheduler": {"profile": "HighNodeUtilization"}}}));
    let edited = patched(
        edited,
        json!({"metadata": {"annotations": {ANNOTATION: "9"}}}),
    );
    let text = plan(&[cluster(json!({}))], &[edited]).to_string();
    for named in [ANNOTATION, "spec.configuration.scheduler"] {
        let is_note = |line: &str| line.contains(named) && line.contains("is not acted on");
        assert!(text.lines().any(is_note), "{text}");
    }
}

#[tokio::test]
async fn a_release_that_cannot_be_had_is_invalid() {
    let objects = |image| {
        let release = json!({"release": {"image": image}});
        [cluster(release.clone()), pool(release)]
    };
    let baseline = Baseline::offline(input(&objects("1.34.3"), "clusters")).unwrap();
    let toolchain = Toolchain::new("/nonexistent");
    let after = input(&objects("1.34.99"), "clusters");
    let plan = plan_against(&baseline.with_programs(&toolchain, &after).await, &after);
    expect(&plan, ("invalid", 0, 0), "1.34.99");
    assert_eq!(plan.clusters[0].action, Action::Invalid);
}

#[test]
fn a_default_that_is_spelled_out_is_no_change() {
    let spelled = [
        cluster(json!({
            "fips": false,
            "issuerURL": "https://kubernetes.default.svc",
            "networking": {
                "networkType": "OVNKubernetes",
                "clusterNetwork": [{"cidr": "10.132.0.0/14"}],
                "serviceNetwork": [{"cidr": "172.31.0.0/16"}],
            },
            "autoscaling": {"scaling": "ScaleUpAndScaleDown"},
        })),
        pool(json!({
            "arch": "amd64",
            "nodeDrainTimeout": "0s",
            "pausedUntil": "false",
            "platform": {"local": {"simulated": false}},
            "management": {
                "autoRepair": false,
                "replace": {"strategy": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            },
        })),
    ];
    let plan = plan(&[cluster(json!({})), pool(json!({}))], &spelled);
    assert_eq!(plan.heaviest(), Action::None, "{plan}");
}

#[test]
fn a_clusters_values_are_shown_unless_they_may_be_secret() {
    let edited = cluster(json!({
        "autoscaling": {"maxNodesTotal": 7},
        "configuration": {"proxy": {"httpProxy": "http://user:hunter2@proxy.example"}},
    }));
    let text = plan(&[cluster(json!({}))], &[edited]).to_string();
    assert!(
        text.contains("spec.autoscaling.maxNodesTotal: unset -> 7"),
        "{text}"
    );
    assert!(
        text.contains("httpProxy added") && !text.contains("hunter2"),
        "{text}"
    );
}

#[test]
fn a_clusters_keys_may_not_be_pruned_or_be_unusable() {
    let encrypted = cluster(
        json!({"secretEncryption": {"type": "aescbc", "aescbc": {"activeKey": {"name": "k"}}}}),
    );
    let both = [encrypted, secret("k", "key", &"k".repeat(32))];
    assert_eq!(plan(&both, &both[..1]).heaviest(), Action::None);
    let pruned = pruning(&both, &both[..1]);
    assert_eq!(pruned.pruned, ["Secret clusters/k"]);
    assert_eq!(pruned.heaviest(), Action::Invalid);
    assert_eq!(
        plan(&both, &[secret("k", "misspelt", "k")]).heaviest(),
        Action::Invalid
    );
    assert_eq!(
        plan(&both, &[secret("k", "key", &"x".repeat(32))]).heaviest(),
        Action::Update
    );
}

#[test]
fn a_pool_without_a_size_may_have_any() {
    let plan = plan(
        &[pool(json!({"replicas": null}))],
        &[pool(json!({"replicas": 1}))],
    );
    assert!(plan.is_disruptive(), "{plan}");
}

#[test]
fn what_the_api_server_would_refuse_does_not_pass() {
    let both = [
        pool(json!({"config": [{"name": "c"}]})),
        kernel_arguments("c", &["quiet"]),
    ];
    for (index, slip, words) in [
        (
            0,
            json!({"metadata": {"labels": {"a b": "c"}}}),
            "metadata.labels.a b",
        ),
        (1, json!({"Data": {"k": "v"}}), "Data: unknown field"),
    ] {
        expect(
            &plan(&both, &[patched(both[index].clone(), slip)]),
            ("invalid", 0, 0),
            words,
        );
    }
    let misspelt = text(&[patched(pool(json!({})), json!({"kind": "NodPool"}))]);
    let documents = hostel_api::manifest::parse("a.yaml", misspelt.as_bytes()).unwrap();
    assert!(hostel_plan::Input::new(documents, "clusters").is_err());
}
