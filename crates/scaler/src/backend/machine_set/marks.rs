//! Puts a pool's labels and taints on a template, a Machine or a Node.
//!
//! OpenShift copies them from a template only to new Machines, and from a Machine to its Node
//! without ever removing one, so all three are kept up to date here.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::shares::Share;

/// The keys that we put on the object, and may therefore remove.
const ANNOTATION: &str = "hostel.dev/scaler-marks";

#[derive(Default, Serialize, Deserialize)]
struct Keys {
    version: u32,
    labels: Vec<String>,
    taints: Vec<String>,
}

/// For a Machine, or a MachineSet's template.
pub(super) fn machine(machine: &mut Value, share: &Share) {
    let old = mark(machine, share);
    relabel(&mut machine["spec"]["metadata"]["labels"], &old, share);
}

pub(super) fn node(node: &mut Value, share: &Share) {
    let old = mark(node, share);
    relabel(&mut node["metadata"]["labels"], &old, share);
}

/// Sets the taints and the annotation, and returns what the annotation held.
fn mark(object: &mut Value, share: &Share) -> Keys {
    let new = Keys {
        version: 1,
        labels: share.labels.keys().cloned().collect(),
        taints: share.taints.iter().map(|taint| taint.key.clone()).collect(),
    };
    let annotation = &mut object["metadata"]["annotations"][ANNOTATION];
    let old: Keys =
        serde_json::from_str(annotation.as_str().unwrap_or_default()).unwrap_or_default();
    *annotation = json!(json!(new).to_string());

    let wanted: Vec<Value> = (share.taints.iter())
        .map(|taint| json!(k8s_openapi::api::core::v1::Taint::from(taint)))
        .collect();
    let mut taints = (object["spec"]["taints"].as_array().cloned()).unwrap_or_default();
    let is_ours =
        |taint: &Value| (old.taints.iter().chain(&new.taints)).any(|key| taint["key"] == *key);
    taints.retain(|taint| wanted.contains(taint) || !is_ours(taint));
    for taint in wanted {
        if !taints.contains(&taint) {
            taints.push(taint);
        }
    }
    if !taints.is_empty() || !object["spec"]["taints"].is_null() {
        object["spec"]["taints"] = json!(taints);
    }
    old
}

fn relabel(labels: &mut Value, old: &Keys, share: &Share) {
    let mut next = labels.as_object().cloned().unwrap_or_default();
    next.retain(|key, _| !old.labels.contains(key));
    next.extend((share.labels.iter()).map(|(key, value)| (key.clone(), json!(value))));
    *labels = Value::Object(next);
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{assert_keeps, later, text};

    use super::*;
    use crate::backend::machine_set::shares::Shares;

    fn annotation(name: &str) -> String {
        let annotations: Value =
            serde_json::from_str(&text("transcribed/machine-set.json")).unwrap();
        annotations[name].as_str().unwrap().to_owned()
    }

    #[test]
    fn shares_open_whole_and_later_ones_are_refused() {
        let frozen = annotation(crate::backend::machine_set::shares::ANNOTATION);
        let written = Shares::decode(&frozen).unwrap().encode().unwrap();
        let [written, read] = [&written, &frozen].map(|it| serde_json::from_str(it).unwrap());
        assert_keeps(&written, &read);
        assert!(Shares::decode(&later(&frozen)).is_err());
    }

    #[test]
    fn recorded_marks_are_taken_off_and_no_others() {
        let mut marked = json!({
            "metadata": {
                "annotations": {ANNOTATION: annotation(ANNOTATION)},
                "labels": {"hostel.dev/scaler-pool": "train-0123456789", "theirs": "stays"},
            },
            "spec": {"taints": [{"key": "hostel.dev/workload"}, {"key": "theirs"}]},
        });
        node(&mut marked, &Share::default());
        assert_eq!(marked["metadata"]["labels"], json!({"theirs": "stays"}));
        assert_eq!(marked["spec"]["taints"], json!([{"key": "theirs"}]));
    }
}
