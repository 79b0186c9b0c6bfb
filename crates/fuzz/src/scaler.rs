//! What the scaler reads: workloads, nodes' settings, OCM's replies and its own records.

use hostel_api::node_model::{Declared, NodeModel};
use hostel_api::{
    name_syntax::{is_label_value, is_qualified_name},
    shapes,
};
use hostel_scaler::{
    Claim,
    backend::ocm::Endpoint,
    fuzzing::{self, Demand},
    packing::{NodeSettings, NodeShape, lower_bound, pack},
};
use serde_json::Value;

use crate::input::{json, text};

pub fn app_wrapper(input: &[u8]) -> Option<()> {
    fuzzing::app_wrapper(json(input)?).map(check)
}

/// The request, with its PodTemplate's `template` beside its own fields.
pub fn provisioning_request(input: &[u8]) -> Option<()> {
    let object: Value = json(input)?;
    let template = serde_json::json!({"template": object["template"]});
    fuzzing::provisioning_request(object, serde_json::from_value(template).ok()?).map(check)
}

fn check(demand: Demand) {
    let pods: u64 = demand.groups.iter().map(|it| u64::from(it.count)).sum();
    assert!(demand.groups.len() <= 32 && pods <= 20_000);
    for (key, value) in &demand.node_labels {
        assert!(
            is_qualified_name(key) && is_label_value(value),
            "{key}={value}"
        );
    }
    let shapes = ["m5.xlarge", "g4dn.12xlarge"];
    let shapes = shapes.map(|name| NodeShape::cloud(name, shapes::lookup(name).unwrap()));
    if let Ok(packing) = pack(&demand.groups, &shapes) {
        assert!(lower_bound(&demand.groups, &shapes) <= packing.total());
        assert!(u64::from(packing.total()) <= pods);
    }
}

/// A KubeletConfiguration, with kernel `arguments` beside its fields.
pub fn kubelet_settings(input: &[u8]) -> Option<()> {
    let kubelet: serde_json::Map<_, _> = json(input)?;
    let settings = NodeSettings {
        kernel_arguments: vec![kubelet.get("arguments")?.as_str()?.to_owned()],
        kubelet,
    };
    let shape = shapes::lookup("m5.4xlarge").unwrap();
    let node = NodeShape::foreseen(
        "m5.4xlarge",
        NodeModel::virtual_machine(
            "m5.4xlarge",
            shape,
            None,
            &Declared {
                numa_nodes: Some(2),
                ..Declared::default()
            },
            &settings,
        ),
    );
    for (name, free) in node.free.iter().filter(|(name, _)| *name != "pods") {
        assert!(free <= node.capacity.get(name), "{name}");
    }
    Some(())
}

/// The input is tried as every kind of reply, as a token, and as an endpoint.
pub fn ocm(input: &[u8]) -> Option<()> {
    const TOKEN: &str = "hunter2";
    let (logged, granted) = fuzzing::ocm_reply(TOKEN, input);
    assert!(!logged.contains(TOKEN) && !logged.contains(char::is_control));
    assert!(logged.chars().count() < 500 && granted.as_deref() != Some(""));
    let text = text(input)?;
    fuzzing::ocm_reply(text, b"");
    if text.parse::<Endpoint>().is_ok() {
        let url: url::Url = text.parse().unwrap();
        let host = url.host_str().unwrap();
        let is_local = ["localhost", "[::1]"].contains(&host) || host.starts_with("127.");
        assert!((url.scheme() == "https" || is_local) && url.password().is_none());
    }
    let pool = fuzzing::ocm_pool(input)?;
    assert!(pool.problem.is_none_or(|it| it.chars().count() <= 400));
    Some(())
}

pub fn machine_set_record(input: &[u8]) -> Option<()> {
    let written = fuzzing::machine_set_record(text(input)?)?;
    // A pool that is being deleted is forgotten in the second pass.
    if !written.contains(r#""deleting":true"#) {
        assert_eq!(fuzzing::machine_set_record(&written), Some(written));
    }
    Some(())
}

pub fn pool_claim(input: &[u8]) -> Option<()> {
    let claim = Claim::from_labels(&json(input)?)?;
    assert_eq!(Claim::from_labels(&claim.to_labels("pool")), Some(claim));
    Some(())
}

pub fn autoscaling(input: &[u8]) -> Option<()> {
    let (cap, provision_time) = fuzzing::autoscaling(&json(input)?);
    assert!(cap != Some(0) && provision_time.is_positive());
    Some(())
}
