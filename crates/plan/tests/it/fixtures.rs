//! Small manifests, and planning between them.

use hostel_api::manifest;
use hostel_plan::{Baseline, Input, Plan};
use serde_json::{Value, json};

pub const API_VERSION: &str = "hypershift.openshift.io/v1beta1";

/// A JSON merge patch.
pub fn patched(mut value: Value, patch: Value) -> Value {
    let Value::Object(patch) = patch else {
        return patch;
    };
    for (name, change) in patch {
        match value.as_object_mut() {
            Some(fields) if change.is_null() => drop(fields.remove(&name)),
            _ => value[&name] = patched(value[&name].take(), change),
        }
    }
    value
}

pub fn cluster(spec: Value) -> Value {
    let base = json!({"release": {"image": "1.34.3"}, "platform": {"type": "Local"}});
    let spec = patched(base, spec);
    json!({"apiVersion": API_VERSION, "kind": "HostedCluster", "metadata": {"name": "demo"}, "spec": spec})
}

/// A pool of four nodes called `a`.
pub fn pool(spec: Value) -> Value {
    let base = json!({
        "clusterName": "demo",
        "release": {"image": "1.34.3"},
        "replicas": 4,
        "management": {"upgradeType": "Replace"},
        "platform": {"type": "Local"},
    });
    let spec = patched(base, spec);
    json!({"apiVersion": API_VERSION, "kind": "NodePool", "metadata": {"name": "a"}, "spec": spec})
}

pub fn named(name: &str, object: Value) -> Value {
    patched(object, json!({"metadata": {"name": name}}))
}

pub fn config_map(name: &str, key: &str, text: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {key: text}})
}

pub fn kernel_arguments(name: &str, arguments: &[&str]) -> Value {
    let config = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1",
        "kind": "MachineConfig",
        "metadata": {"name": name},
        "spec": {"kernelArguments": arguments},
    });
    config_map(name, "config", &config.to_string())
}

pub fn secret(name: &str, key: &str, text: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {key: text}})
}

pub fn text(objects: &[Value]) -> String {
    Vec::from_iter(objects.iter().map(Value::to_string)).join("\n---\n")
}

pub fn input(objects: &[Value], namespace: &str) -> Input {
    let documents = manifest::parse("new.yaml", text(objects).as_bytes()).unwrap();
    Input::new(documents, namespace).unwrap()
}

pub fn plan_against(baseline: &Baseline, input: &Input) -> Plan {
    hostel_plan::plan(input, baseline, "2030-01-01T00:00:00Z".parse().unwrap()).unwrap()
}

pub fn plan(from: &[Value], to: &[Value]) -> Plan {
    let baseline = Baseline::offline(input(from, "clusters")).unwrap();
    plan_against(&baseline, &input(to, "clusters"))
}

/// Checks the action, nodes and waves of a plan's only pool, and that its text has `words`.
#[track_caller]
pub fn expect(plan: &Plan, outcome: (&str, u32, u32), words: &str) {
    let [pool] = plan.pools.as_slice() else {
        panic!("expected one pool:\n{plan}");
    };
    assert_eq!(
        (pool.action.as_str(), pool.nodes, pool.waves),
        outcome,
        "\n{plan}"
    );
    assert!(plan.to_string().contains(words), "no {words:?} in\n{plan}");
}
