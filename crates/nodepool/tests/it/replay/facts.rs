//! What users and other controllers rely on in a state, as names and values that can be compared.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{items, name, text};

pub type Facts = BTreeMap<String, String>;

/// A recording's keys, with their kinds.
pub const KINDS: [(&str, &str); 7] = [
    ("machineDeployments", "MachineDeployment"),
    ("machineSets", "MachineSet"),
    ("machineHealthChecks", "MachineHealthCheck"),
    ("awsMachineTemplates", "AWSMachineTemplate"),
    ("configMaps", "ConfigMap"),
    ("machines", "Machine"),
    ("secrets", "Secret"),
];

/// One side's earlier steps.
#[derive(Clone, Default)]
pub struct History {
    /// Hashes differ between the sides, so each is known by the order in which it first appeared.
    pub hashes: Vec<String>,

    machine: Option<Value>,
}

pub fn show(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

fn flatten(path: &str, value: &Value, facts: &mut Facts) {
    match value {
        Value::Null => {}
        Value::Object(map) => map
            .iter()
            .for_each(|(key, it)| flatten(&format!("{path}.{key}"), it, facts)),
        Value::Array(list) => list
            .iter()
            .zip(0..)
            .for_each(|(it, n)| flatten(&format!("{path}.{n}"), it, facts)),
        _ => drop(facts.insert(path.to_owned(), show(value))),
    }
}

impl History {
    pub fn facts(&mut self, state: &Value, rejected: bool) -> Facts {
        let pool = &state["nodePool"];

        let mut facts = Facts::new();
        let mut note = |path: &str, value: &Value| flatten(path, value, &mut facts);
        note("rollout", &self.rollout(state));
        note("rejected", &json!(rejected));
        let status = &pool["status"];
        note("version", &status["version"]);
        note(
            "replicas",
            &json!(status["replicas"].as_i64().unwrap_or_default()),
        );
        note("finalizers", &pool["metadata"]["finalizers"]);
        note("owner", &pool["metadata"]["ownerReferences"][0]["name"]);
        note("annotations", &pool["metadata"]["annotations"]);
        for it in items(&status["conditions"]) {
            let verdict = format!("{}/{}", text(&it["status"]), text(&it["reason"]));
            note(&format!("condition.{}", text(&it["type"])), &json!(verdict));
        }
        for (key, kind) in KINDS {
            for object in items(&state[key]) {
                let path = format!("{kind}.{}", name(object));
                note(&path, &json!("exists"));
                note(&format!("{path}.labels"), &object["metadata"]["labels"]);
                note(
                    &format!("{path}.annotations"),
                    &object["metadata"]["annotations"],
                );
                match kind {
                    "AWSMachineTemplate" => note(&path, &object["spec"]["template"]),
                    "ConfigMap" => note(&path, &documents(&object["data"])),
                    _ => {}
                }
            }
            for object in items(&state["storedAsV1beta2"][key])
                .iter()
                .filter(|_| kind.starts_with("Machine") && kind != "Machine")
            {
                note(
                    &format!("{kind}.{}.spec", text(&object["name"])),
                    &object["spec"],
                );
            }
        }
        let mut facts: Facts = facts
            .iter()
            .map(|(key, value)| self.generalise(key, value))
            .collect();
        // A status that is behind the spec is not the controller's answer yet.
        let behind = |it: &Value| it["observedGeneration"] != pool["metadata"]["generation"];
        if pool["metadata"]["uid"].is_string()
            && !pool["metadata"]["deletionTimestamp"].is_string()
            && items(&status["conditions"]).iter().any(behind)
        {
            facts.insert("stale".to_owned(), "true".to_owned());
        }
        facts
    }

    fn rollout(&mut self, state: &Value) -> Value {
        let fleets = ["machineDeployments", "machineSets"]
            .map(|key| &state["storedAsV1beta2"][key][0]["spec"]["template"]["spec"]);
        let Some(spec) = fleets.into_iter().find(|spec| !spec.is_null()) else {
            return json!(false);
        };
        let names = [
            &spec["bootstrap"]["dataSecretName"],
            &spec["infrastructureRef"]["name"],
        ];
        for hash in names.map(|name| text(name).rsplit('-').next().unwrap().to_owned()) {
            if !self.hashes.contains(&hash) {
                self.hashes.push(hash);
            }
        }
        let machine = if fleets[0].is_null() {
            json!(names[0])
        } else {
            json!([names, spec["version"]])
        };
        self.machine
            .replace(machine.clone())
            .map_or(json!("created"), |before| json!(before != machine))
    }

    fn generalise(&self, key: &str, value: &str) -> (String, String) {
        let general = |text: &str| {
            let numbered = self.hashes.iter().zip(1..);
            let text = numbered.fold(text.to_owned(), |text, (hash, n)| {
                text.replace(hash, &format!("#{n}"))
            });
            text.replace("hypershift.openshift.io/", "hs/")
        };
        let unpredictable = ["-time", "-timestamp", "nodePoolCurrentConfig"]
            .iter()
            .any(|end| key.ends_with(end));
        (
            general(key),
            general(if unpredictable { "set" } else { value }),
        )
    }
}

/// The documents of a ConfigMap, without the empty fields that Go's encoder adds.
fn documents(data: &Value) -> Value {
    let parse = |yaml: &Value| json!(serde_saphyr::from_multiple::<Value>(text(yaml)).unwrap());
    data.as_object()
        .into_iter()
        .flatten()
        .map(|(key, yaml)| (key.clone(), parse(yaml)))
        .collect()
}
