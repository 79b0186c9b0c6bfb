//! `hostel plan` over 1,000 pools, offline.

use std::{process::Command, time::Instant};

use serde_json::{Value, json};

use crate::{harness::program_under_test, load, report::report};

const CLUSTERS: usize = 100;
const ROUNDS: usize = 7;

/// The fleet as YAML, each cluster with a ConfigMap that all its pools use.
fn fleet(replicas: u32, greeting: &str) -> String {
    let mut objects = Vec::new();
    for cluster in (0..CLUSTERS).map(load::cluster_name) {
        let contents = json!({"source": format!("data:,{greeting}-{cluster}")});
        let files = json!([{"path": "/etc/motd", "contents": contents}]);
        let config = json!({"ignition": {"version": "3.2.0"}, "storage": {"files": files}});
        let text = load::machine_config("50-motd", &json!({"config": config}));
        let data = json!({"data": {"config": text}});
        objects.push(load::object(
            "v1",
            "ConfigMap",
            load::NAMESPACE,
            &cluster,
            data,
        ));
        objects.push(load::cluster(&cluster));
        objects.extend((0..load::POOLS_A_CLUSTER).map(|index| {
            let mut pool = load::pool(&cluster, index);
            pool["spec"]["replicas"] = replicas.into();
            pool["spec"]["config"] = json!([{"name": cluster}]);
            pool
        }));
    }
    serde_saphyr::to_string_multiple(&objects).unwrap()
}

pub fn run() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("old.yaml"), fleet(2, "hello")).unwrap();
    std::fs::write(directory.path().join("new.yaml"), fleet(3, "welcome")).unwrap();
    let round = |_| {
        let mut command = Command::new(program_under_test());
        command.args("plan -f new.yaml --from old.yaml -o json".split(' '));
        let began = Instant::now();
        let output = command.current_dir(&directory).output().unwrap();
        let seconds = began.elapsed().as_secs_f64();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{complaint}");
        let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
        let pools = plan["pools"].as_array().unwrap().iter();
        let replaced = pools.filter(|pool| pool["action"] == "replace").count();
        assert_eq!(replaced, CLUSTERS * load::POOLS_A_CLUSTER);
        seconds
    };
    report(
        "1,000 pools, each with new replicas and configuration",
        (0..ROUNDS).map(round).collect(),
    );
}
