//! Objects for the planners' tests.

use hostel_api::capi::Machine;
use hostel_api::conditions::Conditions;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn machine_spec() -> Value {
    json!({
        "clusterName": "infra",
        "bootstrap": {"dataSecretName": "data"},
        "infrastructureRef": {"apiGroup": "example.com", "kind": "HostTemplate", "name": "host"},
    })
}

/// A Machine of pool `workers`, made at second 0, whose host is up and has not joined.
pub fn provisioned(name: &str) -> Machine {
    let mut machine: Machine = parse(json!({
        "metadata": {
            "name": name,
            "creationTimestamp": at(0),
            "annotations": {hostel_api::keys::NODE_POOL: "clusters/workers"},
        },
        "spec": machine_spec(),
        "status": {"addresses": [
            {"type": "Hostname", "address": name},
            {"type": "InternalIP", "address": "192.0.2.7"},
        ]},
    }));
    machine.spec.provider_id = Some(format!("test://{name}"));
    machine
}

pub fn joined(name: &str) -> Machine {
    let mut machine = provisioned(name);
    machine.status.get_or_insert_default().node_ref = Some(parse(json!({"name": name})));
    machine
}

pub fn set_condition(machine: &mut Machine, kind: &str, value: bool) {
    let status = machine.status.get_or_insert_default();
    let mut conditions = Conditions::new(&status.conditions, None, at(0));
    conditions.set(kind, value, "Test", "");
    status.conditions = conditions.into_vec();
}

pub fn node(name: &str, ready: &str, since: i64) -> Node {
    parse(json!({
        "metadata": {"name": name},
        "spec": {"providerID": format!("test://{name}")},
        "status": {"conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": at(since)}]},
    }))
}
