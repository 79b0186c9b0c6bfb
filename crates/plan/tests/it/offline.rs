//! Plans from files to files.

use std::path::Path;

use hostel_api::manifest;
use hostel_plan::{Action, Baseline, Input};
use serde_json::{Value, json};

use crate::fixtures::*;

const NONE: (&str, u32, u32) = ("none", 0, 0);
const INVALID: (&str, u32, u32) = ("invalid", 0, 0);
const ONE_BY_ONE: (&str, u32, u32) = ("replace", 4, 4);

/// Plans an edit of a pool that has `start` in its spec.
#[track_caller]
fn edit(start: &Value, change: Value, outcome: (&str, u32, u32), words: &str) {
    let from = [cluster(json!({})), pool(start.clone())];
    let to = patched(from[1].clone(), json!({"spec": change}));
    expect(&plan(&from, &[to]), outcome, words);
}

fn examples(path: &str) -> Input {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    Input::new(
        manifest::read_paths(&[examples.join(path)]).unwrap(),
        "clusters",
    )
    .unwrap()
}

#[test]
fn the_example_reads_as_in_the_docs() {
    let baseline = Baseline::offline(examples("plan/before")).unwrap();
    let plan = plan_against(&baseline, &examples("plan/after"));
    let docs = include_str!("../../../../docs/guides/plan.md");
    assert!(
        docs.contains(&plan.to_string()),
        "docs/guides/plan.md should show\n{plan}"
    );
    insta::assert_json_snapshot!(plan);
}

#[test]
fn the_examples_can_be_created() {
    let nothing = Baseline::offline(Input::default()).unwrap();
    for path in ["cluster.yaml", "plan/before"] {
        let plan = plan_against(&nothing, &examples(path));
        assert_eq!(plan.heaviest(), Action::Create, "{plan}");
    }
}

#[test]
fn each_field_has_its_action() {
    let edit = |change, outcome, words| edit(&json!({}), change, outcome, words);
    edit(json!({}), NONE, "1 unchanged");
    edit(json!({"release": {"image": "v1.34.3"}}), NONE, "");
    edit(
        json!({"arch": "amd64", "taints": [], "platform": {"local": {}}}),
        NONE,
        "",
    );
    edit(
        json!({"management": {"autoRepair": true}}),
        ("update", 0, 0),
        "autoRepair: false -> true",
    );
    edit(
        json!({"nodeLabels": {"tier": "web"}}),
        ("update", 4, 0),
        "nodeLabels.tier: unset -> web",
    );
    edit(
        json!({"taints": [{"key": "k", "effect": "NoExecute"}]}),
        ("update", 4, 0),
        "evicts",
    );
    edit(
        json!({"replicas": 7}),
        ("scale", 3, 0),
        "spec.replicas: 4 -> 7",
    );
    edit(
        json!({"replicas": null}),
        ("update", 0, 0),
        "keeps its size",
    );
    edit(json!({"replicas": 0}), ("scale", 4, 0), "4 -> 0");
    edit(
        json!({"replicas": null, "autoScaling": {"min": 1, "max": 9}}),
        ("update", 0, 0),
        "",
    );
    edit(
        json!({"replicas": null, "autoScaling": {"min": 6, "max": 9}}),
        ("scale", 2, 0),
        "",
    );
    edit(
        json!({"release": {"image": "1.34.2"}}),
        ONE_BY_ONE,
        "1.34.3 -> 1.34.2",
    );
    edit(
        json!({"platform": {"local": {"simulated": true}}}),
        ONE_BY_ONE,
        "local.simulated",
    );
}

#[test]
fn budgets_give_the_waves() {
    let upgrade = || json!({"release": {"image": "1.34.2"}});
    let rolling = |surge: Value, unavailable: Value| {
        let budgets = json!({"maxSurge": surge, "maxUnavailable": unavailable});
        let replace = json!({"strategy": "RollingUpdate", "rollingUpdate": budgets});
        json!({"replicas": 10, "management": {"replace": replace}})
    };
    edit(
        &rolling(json!(2), json!(1)),
        upgrade(),
        ("replace", 10, 4),
        "10 nodes in 4 waves",
    );
    edit(
        &rolling(json!("25%"), json!("25%")),
        upgrade(),
        ("replace", 10, 2),
        "",
    );
    edit(
        &rolling(json!(0), json!("1%")),
        upgrade(),
        ("replace", 10, 10),
        "",
    );
    let in_place =
        json!({"management": {"upgradeType": "InPlace", "inPlace": {"maxUnavailable": "50%"}}});
    edit(&in_place, upgrade(), ("in-place", 4, 2), "");
    edit(
        &in_place,
        json!({"platform": {"local": {"simulated": true}}}),
        ("update", 0, 0),
        "only new",
    );
    let on_delete = json!({"management": {"replace": {"strategy": "OnDelete"}}});
    edit(
        &on_delete,
        upgrade(),
        ("replace", 4, 0),
        "only when you delete it",
    );
    let autoscaled = json!({"replicas": null, "autoScaling": {"min": 0, "max": 6}});
    edit(&autoscaled, upgrade(), ("replace", 6, 6), "autoscaled");
    edit(
        &json!({"pausedUntil": "true"}),
        upgrade(),
        ONE_BY_ONE,
        "paused",
    );
}

#[test]
fn what_would_be_refused_is_invalid() {
    let edit = |change, words| edit(&json!({}), change, INVALID, words);
    edit(
        json!({"management": {"upgradeType": "InPlace"}}),
        "upgradeType: cannot be changed",
    );
    edit(
        json!({"clusterName": "other"}),
        "spec.clusterName: cannot be changed",
    );
    edit(
        json!({"autoscaling": {"min": 1, "max": 2}}),
        "did you mean autoScaling?",
    );
    edit(json!({"replicas": -1}), "at least 0 (new.yaml, document 1)");
    edit(
        json!({"release": {"image": 1.34}}),
        "put the value in quotes",
    );
    edit(
        json!({"release": {"image": "1.35.0"}}),
        "newer than the control plane",
    );
    edit(json!({"release": {"image": "1.33.4"}}), "cannot go back");
    edit(
        json!({"config": [{"name": "typo"}]}),
        "ConfigMap clusters/typo is in none of the files",
    );
}

#[test]
fn a_shared_config_map_shows_its_pools_and_no_others() {
    let uses = || pool(json!({"config": [{"name": "shared"}]}));
    let elsewhere = patched(uses(), json!({"metadata": {"namespace": "other"}}));
    let from = [
        cluster(json!({})),
        kernel_arguments("shared", &["quiet"]),
        uses(),
        named("b", uses()),
        named("c", pool(json!({}))),
        elsewhere,
    ];
    let outcomes = |config_map| {
        let pools = plan(&from, &[config_map]).pools.into_iter();
        Vec::from_iter(pools.map(|pool| format!("{} {}", pool.name, pool.action.as_str())))
    };
    assert_eq!(
        outcomes(kernel_arguments("shared", &["nosmt"])),
        ["a replace", "b replace"]
    );
    assert_eq!(outcomes(from[1].clone()), ["a none", "b none"]);
    assert_eq!(
        outcomes(config_map("shared", "config", "kind: [")),
        ["a invalid", "b invalid"]
    );
}

#[test]
fn an_immutable_config_map_cannot_be_edited() {
    let frozen = |arguments| patched(kernel_arguments("k", arguments), json!({"immutable": true}));
    let from = [frozen(&["quiet"]), pool(json!({"config": [{"name": "k"}]}))];
    expect(&plan(&from, &[frozen(&["nosmt"])]), INVALID, "immutable");
}

#[test]
fn objects_kept_elsewhere_are_assumed_and_said_to_be() {
    let uses = |replicas| pool(json!({"replicas": replicas, "config": [{"name": "elsewhere"}]}));
    let scaled = plan(&[uses(4)], &[uses(5)]);
    expect(
        &scaled,
        ("scale", 1, 0),
        "ConfigMap elsewhere is in none of the files",
    );
    expect(
        &scaled,
        ("scale", 1, 0),
        "HostedCluster demo is in none of the files",
    );
    expect(&plan(&[uses(4)], &[pool(json!({}))]), ONE_BY_ONE, "unknown");
    let ssh = |name| cluster(json!({"sshKey": {"name": name}}));
    let from = [ssh("old"), pool(json!({}))];
    expect(&plan(&from, &[ssh("old")]), NONE, "Secret old");
    expect(&plan(&from, &[ssh("new")]), ONE_BY_ONE, "user core");
}

#[test]
fn cluster_changes_reach_its_pools() {
    let old = || json!({"release": {"image": "1.33.4"}});
    let from = [cluster(old()), pool(old())];
    let edit = |change| plan(&from, &[cluster(patched(old(), change))]);
    let mirrors = json!([{"source": "docker.io", "mirrors": ["mirror.example"]}]);
    expect(
        &edit(json!({"imageContentSources": mirrors})),
        ONE_BY_ONE,
        "mirrors of registry docker.io",
    );
    expect(
        &edit(json!({"release": {"image": "1.34.3"}})),
        NONE,
        "1.33.4 -> 1.34.3",
    );
    expect(
        &edit(json!({"platform": {"type": "None"}})),
        INVALID,
        "platform.type: cannot be changed",
    );
    let both = plan(&from, &[cluster(json!({})), pool(json!({}))]);
    expect(
        &both,
        ONE_BY_ONE,
        "when the control plane has been upgraded",
    );
}

#[test]
fn a_cluster_without_pools_can_be_invalid() {
    for change in [
        json!({"fips": true}),
        json!({"release": {"image": "1.33.4"}}),
    ] {
        let plan = plan(&[cluster(json!({}))], &[cluster(change)]);
        assert_eq!(plan.heaviest(), Action::Invalid, "{plan}");
        assert!(
            plan.first_problem()
                .unwrap()
                .starts_with("HostedCluster demo is invalid")
        );
    }
}

#[test]
fn a_cluster_change_names_what_it_restarts() {
    let from = [cluster(json!({"release": {"image": "1.33.4"}}))];
    let edit = |change: Value| plan(&from, &[patched(from[0].clone(), change)]);
    let upgrade = edit(json!({"spec": {"release": {"image": "1.34.3"}}}));
    assert_eq!(
        upgrade.to_string(),
        "HostedCluster clusters/demo: update, restarts 3 components
  update    spec.release.image: 1.33.4 -> 1.34.3
  restarts  kube-apiserver, for spec.release
  restarts  kube-controller-manager, for spec.release
  restarts  kube-scheduler, for spec.release

No pool is named or affected.
"
    );
    assert_eq!(
        json!(upgrade)["clusters"][0]["restarts"][0],
        json!({"component": "kube-apiserver", "fields": ["spec.release"]})
    );

    let harmless = edit(json!({"spec": {"pausedUntil": "false"}}));
    assert!(
        harmless.to_string().contains("update, restarts nothing"),
        "{harmless}"
    );
    let annotations = json!({"hypershift.openshift.io/restart-date": "now"});
    let restart = edit(json!({"metadata": {"annotations": annotations}}));
    assert!(
        restart
            .to_string()
            .contains("restarts  kube-apiserver, for annotation"),
        "{restart}"
    );

    let leap = edit(json!({"spec": {"release": {"image": "1.35.0"}}}));
    assert!(
        leap.first_problem()
            .unwrap()
            .contains("one minor version at a time")
    );
    assert_eq!(leap.clusters[0].restarts, []);
}

#[test]
fn an_upgrade_that_would_leave_a_pool_behind_is_invalid() {
    let release = |image: &str| json!({"release": {"image": image}});
    let old_pool = patched(
        pool(release("1.30.3")),
        json!({"status": {"version": "1.30.3"}}),
    );
    let from = [cluster(release("1.33.4")), old_pool];
    let alone = plan(&from, &[cluster(release("1.34.3"))]);
    assert!(
        alone
            .first_problem()
            .unwrap()
            .contains("NodePool a (1.30.3)")
    );

    let together = plan(
        &from,
        &[cluster(release("1.34.3")), pool(release("1.31.4"))],
    );
    assert_eq!(together.clusters[0].action, Action::Update, "{together}");
    assert!(
        together.to_string().contains("the upgrade starts once"),
        "{together}"
    );
}

#[test]
fn a_new_file_system_is_said_to_stop_an_update_in_place() {
    let with = |storage: Value| {
        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "c"},
            "spec": {"config": {"ignition": {"version": "3.2.0"}, "storage": storage}},
        });
        config_map("c", "config", &config.to_string())
    };
    let spec = json!({
        "config": [{"name": "c"}], "management": {"upgradeType": "InPlace"}, "platform": {"local": {"vm": {"cpus": 2}}},
    });
    let formatted = with(json!({"filesystems": [{"device": "/dev/vdb", "format": "xfs"}]}));
    expect(
        &plan(&[with(json!({})), pool(spec)], &[formatted]),
        ("in-place", 4, 4),
        "until you delete their Machines",
    );
}

#[test]
fn a_sysctl_is_live_and_a_kernel_argument_rolls() {
    let tuned = |sysctl: &str, argument: &str| {
        let data =
            format!("[sysctl]\nnet.core.somaxconn={sysctl}\n[bootloader]\ncmdline={argument}\n");
        let tuned = json!({
            "apiVersion": "tuned.openshift.io/v1",
            "kind": "Tuned",
            "metadata": {"name": "t"},
            "spec": {"profile": [{"name": "p", "data": data}], "recommend": [{"profile": "p", "priority": 20}]},
        });
        config_map("t", "tuning", &tuned.to_string())
    };
    let from = [
        tuned("1024", "quiet"),
        pool(json!({"tuningConfig": [{"name": "t"}]})),
    ];
    expect(
        &plan(&from, &[tuned("4096", "quiet")]),
        ("update", 4, 0),
        "net.core.somaxconn",
    );
    expect(
        &plan(&from, &[tuned("1024", "nosmt")]),
        ONE_BY_ONE,
        "kernel argument nosmt added",
    );
    expect(
        &plan(&from, &[config_map("t", "tuning", "kind: Pod")]),
        INVALID,
        "",
    );

    let in_place = json!({"spec": {"management": {"upgradeType": "InPlace"}}});
    let from = [from[0].clone(), patched(from[1].clone(), in_place)];
    expect(
        &plan(&from, &[tuned("4096", "quiet")]),
        ("update", 4, 0),
        "net.core.somaxconn",
    );
    expect(
        &plan(&from, &[tuned("1024", "nosmt")]),
        ("in-place", 4, 4),
        "kernel argument nosmt added",
    );
}

#[test]
fn secrets_are_never_shown() {
    let objects = |word: &str| {
        let file = json!({"path": "/etc/token", "contents": {"source": format!("data:,{word}")}});
        let config =
            json!({"config": {"ignition": {"version": "3.2.0"}, "storage": {"files": [file]}}});
        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1",
            "kind": "MachineConfig",
            "metadata": {"name": "m"},
            "spec": config,
        });
        [
            cluster(json!({
                "sshKey": {"name": "ssh"},
                "pullSecret": {"name": "pull"},
                "configuration": {"proxy": {"httpProxy": format!("http://me:{word}@proxy.example")}},
            })),
            pool(json!({"config": [{"name": "m"}]})),
            config_map("m", "config", &config.to_string()),
            secret("ssh", "id_rsa.pub", &format!("ssh-ed25519 {word}")),
            secret("pull", ".dockerconfigjson", word),
        ]
    };
    let plan = plan(&objects("hunter1"), &objects("hunter2"));
    for words in [
        "Secret ssh changed",
        "Secret pull changed",
        "proxy changed",
        "/etc/token",
    ] {
        expect(&plan, ONE_BY_ONE, words);
    }
    assert!(!format!("{plan} {plan:?}").contains("hunter"), "{plan}");
}

#[test]
fn text_from_a_manifest_cannot_forge_lines() {
    let plan = plan(&[], &[pool(json!({"x\n\u{1b}[2J": 1}))]);
    expect(&plan, INVALID, r"spec.x\n\u{1b}[2J: unknown field");
}

#[test]
fn a_misspelt_kind_is_an_error_and_another_kind_is_skipped() {
    let of_kind = |kind| patched(pool(json!({})), json!({"kind": kind}));
    for kind in ["nodepool", "NodePools", "NodePool.", "ＮodePool"] {
        let documents = manifest::parse("a.yaml", text(&[of_kind(kind)]).as_bytes()).unwrap();
        let error = Input::new(documents, "clusters").err().unwrap();
        assert!(error.to_string().contains("no such kind"), "{error}");
    }
    let namespace = patched(of_kind("Namespace"), json!({"apiVersion": "v1"}));
    assert_eq!(plan(&[], &[namespace]).skipped, ["Namespace a"]);
}
