//! What `kubectl apply` makes of an existing object.

use serde_json::{Map, Value};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Filled in by the operator, so a user's file lacks them without asking for their removal.
const GENERATED: [&str; 2] = ["infraID", "clusterID"];

/// Applies `file` to a live object. A field that the file lacks goes only if it was applied before.
pub(crate) fn to_live(live: &Value, file: &Value) -> Value {
    let mut object = live.clone();
    merge(&mut object, file, &previously_applied(live));
    object
}

/// Offline the old file is all that was applied, so the new one stands for the whole object.
pub(crate) fn to_file(old: &Value, file: &Value) -> Value {
    let mut object = file.clone();
    let is_export = !old["metadata"]["uid"].is_null();
    if let Some(spec) = object.get_mut("spec").and_then(Value::as_object_mut) {
        for field in GENERATED.into_iter().filter(|_| is_export) {
            if let Some(value) = old["spec"].get(field) {
                spec.entry(field).or_insert_with(|| value.clone());
            }
        }
    }
    object
}

/// A tree with the fields that client-side or server-side apply has set.
fn previously_applied(live: &Value) -> Value {
    let metadata = &live["metadata"];
    let annotation = metadata["annotations"][LAST_APPLIED].as_str();
    let mut applied = annotation
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    for entry in metadata["managedFields"].as_array().into_iter().flatten() {
        let is_operator =
            (entry["manager"].as_str()).is_some_and(|name| name.starts_with("hostel"));
        if entry["operation"] == "Apply" && !is_operator {
            add_owned(&mut applied, &entry["fieldsV1"]);
        }
    }
    applied
}

fn add_owned(applied: &mut Value, owned: &Value) {
    for (key, below) in owned.as_object().into_iter().flatten() {
        let Some(name) = key.strip_prefix("f:") else {
            continue;
        };
        if !applied.is_object() {
            *applied = Map::new().into();
        }
        let field = &mut applied[name];
        if field.is_null() {
            *field = true.into();
        }
        add_owned(field, below);
    }
}

fn merge(object: &mut Value, file: &Value, applied: &Value) {
    let (Some(fields), Some(wanted)) = (object.as_object_mut(), file.as_object()) else {
        *object = file.clone();
        return;
    };
    fields.retain(|name, _| wanted.contains_key(name) || applied[name].is_null());
    for (name, value) in wanted {
        if value.is_null() {
            fields.remove(name);
        } else {
            merge(
                fields.entry(name).or_insert(Value::Null),
                value,
                &applied[name],
            );
        }
    }
}
