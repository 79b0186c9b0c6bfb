//! `hostel plan`: its exit codes, and that what it predicts is what happens.

use hostel_testkit::eventually;
use serde_json::{Value, json};

use crate::harness::{Host, run};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/plan");

#[test]
fn the_exit_code_makes_a_gate() {
    Host::with(async |host| {
        let plan = async |files: &str, input: &str| {
            let mut command = host.command(&format!("plan --from before -f {files}"));
            run(command.current_dir(EXAMPLES), input).await
        };
        for (files, code) in [
            ("after", 0),
            ("after --fail-on replace", 3),
            ("after --fail-on in-place", 3),
            ("after/web.yaml --fail-on in-place", 0),
            ("after --fail-on scale", 2),
        ] {
            assert_eq!(plan(files, "").await.code, Some(code), "{files}");
        }
        let web = std::fs::read_to_string(format!("{EXAMPLES}/after/web.yaml")).unwrap();
        let refused = plan("- --fail-on replace", &web.replace("Replace", "InPlace")).await;
        assert_eq!(refused.code, Some(1));
        assert!(refused.stderr.contains("upgradeType"), "{refused:?}");
        plan("-", "").await.failed_with("no objects");
        plan("absent.yaml", "").await.failed_with("absent.yaml");
    });
}

#[test]
fn what_was_predicted_happens() {
    Host::with(async |host| {
        host.up("--simulated --nodes 2").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let predict_and_apply = async |objects: &Value| {
            let mut command = host.command("plan -n clusters -f - -o json");
            let plan = run(&mut command, &objects.to_string()).await.json();
            management.apply(objects).await;
            let pool = &plan["pools"][0];
            (pool["action"].clone(), pool["nodes"].as_u64().unwrap())
        };
        let original = guest.ready_nodes(2).await;

        let mut spec = management
            .kubectl("get nodepool demo -o jsonpath={.spec}")
            .await
            .json();
        spec["replicas"] = json!(3);
        spec["nodeLabels"] = json!({"tier": "web"});
        let mut pool = json!({
            "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool",
            "metadata": {"name": "demo"}, "spec": spec,
        });
        assert_eq!(predict_and_apply(&pool).await, (json!("scale"), 1));
        let scaled = guest.ready_nodes(3).await;
        assert!(original.iter().all(|node| scaled.contains(node)));
        assert_eq!(predict_and_apply(&pool).await, (json!("none"), 0));

        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig",
            "metadata": {"name": "arguments"}, "spec": {"kernelArguments": ["nosmt"]},
        });
        let config_map = json!({
            "apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {"name": "arguments"}, "data": {"config": config.to_string()},
        });
        pool["spec"]["config"] = json!([{"name": "arguments"}]);
        let both = json!({"apiVersion": "v1", "kind": "List", "items": [config_map, pool]});
        assert_eq!(predict_and_apply(&both).await, (json!("replace"), 3));
        eventually("every node to be replaced", || async {
            let nodes = guest.ready_nodes(3).await;
            (!nodes.iter().any(|node| scaled.contains(node))).then_some(())
        })
        .await;
        assert_eq!(predict_and_apply(&both).await, (json!("none"), 0));

        crate::bombs::a_running_plane_refuses_them(host).await;
    });
}

fn pool(name: &str, edit: (&str, Value)) -> String {
    let mut pool = json!({
        "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": name},
        "spec": {
            "clusterName": "demo", "release": {"image": "1.34.3"}, "replicas": 3,
            "management": {"upgradeType": "Replace"}, "platform": {"type": "Local"},
        },
    });
    pool["spec"][edit.0] = edit.1;
    pool.to_string()
}

#[test]
fn the_exit_code_tells_what_a_change_in_a_subfolder_would_do() {
    let root = tempfile::tempdir().unwrap();
    let same = || ("replicas", json!(3));
    let write = |side: &str, edit: Option<(&str, Value)>| {
        let side = root.path().join(side);
        std::fs::remove_dir_all(&side).ok();
        std::fs::create_dir_all(side.join("team")).unwrap();
        std::fs::write(side.join("a.yaml"), pool("a", same())).unwrap();
        if let Some(edit) = edit {
            std::fs::write(side.join("team/b.yaml"), pool("b", edit)).unwrap();
        }
    };
    write("old", Some(same()));
    std::fs::create_dir(root.path().join("empty")).unwrap();
    let release = |image| Some(("release", json!({"image": image})));
    let evicting = ("taints", json!([{"key": "k", "effect": "NoExecute"}]));
    for (edit, flags, code, words) in [
        (
            release("1.33.4"),
            "--from empty",
            1,
            "given with --from hold no objects",
        ),
        (
            Some((
                "platform",
                json!({"type": "Local", "local": {"simulated": true}}),
            )),
            "--from old --fail-on replace",
            3,
            "replace",
        ),
        (
            release("1.34.99"),
            "--from old --fail-on replace",
            1,
            "1.34.99",
        ),
        (
            None,
            "--from old --fail-on replace",
            0,
            "kept without --prune: NodePool clusters/b",
        ),
        (None, "--from old --prune --fail-on replace", 3, "delete"),
        (
            Some(("replicas", json!(1))),
            "--from old --fail-on replace",
            0,
            "scale down by 2",
        ),
        (
            Some(("replicas", json!(1))),
            "--from old --fail-on disruption",
            3,
            "scale down by 2",
        ),
        (
            Some(("replicas", json!(5))),
            "--from old --fail-on disruption",
            0,
            "scale up by 2",
        ),
        (
            Some(evicting),
            "--from old --fail-on disruption",
            3,
            "evicts",
        ),
    ] {
        write("new", edit);
        let mut plan = std::process::Command::new(crate::harness::program_under_test());
        plan.args(["plan", "-f", "new"]).args(flags.split(' '));
        let ran = plan
            .current_dir(&root)
            .env_remove("HOSTEL_PROGRAMS")
            .output()
            .unwrap();
        let printed = String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap();
        assert!(printed.contains(words), "{flags}: {printed}");
        assert_eq!(ran.status.code(), Some(code), "{flags}: {printed}");
    }
}
