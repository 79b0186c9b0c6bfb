//! What release 64db257 stored, frozen. If a test that reads it fails, mend the code and not the fixture.

use std::path::{Path, PathBuf};

use k8s_openapi::serde::{Serialize, de::DeserializeOwned};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures/64db257")
        .join(name)
}

pub fn text(name: &str) -> String {
    std::fs::read_to_string(path(name)).unwrap_or_else(|error| panic!("fixture {name}: {error}"))
}

/// When the clusters were captured.
pub fn now() -> k8s_openapi::jiff::Timestamp {
    text("captured-at").trim().parse().unwrap()
}

/// The objects of one kind in the management cluster, of which there must be some.
pub fn management<K: Stored>() -> Vec<K> {
    objects("management")
}

/// The objects of one kind in hosted cluster `demo`.
pub fn hosted<K: Stored>() -> Vec<K> {
    objects("hosted")
}

/// The objects of one kind in the namespace of a control plane that runs as pods.
pub fn pods<K: Stored>() -> Vec<K> {
    objects("pods")
}

pub fn named<K: Stored>(objects: Vec<K>, name: &str) -> K {
    let found = objects.into_iter().find(|it| it.name_any() == name);
    found.unwrap_or_else(|| panic!("no fixture of {} {name}", K::kind(&())))
}

pub trait Stored: Resource<DynamicType = ()> + Serialize + DeserializeOwned {}

impl<K: Resource<DynamicType = ()> + Serialize + DeserializeOwned> Stored for K {}

fn objects<K: Stored>(cluster: &str) -> Vec<K> {
    let objects: Vec<K> = opens_whole(&text(&format!("{cluster}/{}.json", K::plural(&()))));
    assert!(!objects.is_empty());
    objects
}

/// Reads `frozen`, and fails unless all of it would be written again.
#[track_caller]
pub fn opens_whole<T: Serialize + DeserializeOwned>(frozen: &str) -> T {
    let opened: T = serde_json::from_str(frozen).unwrap();
    assert_keeps(&json!(opened), &serde_json::from_str(frozen).unwrap());
    opened
}

/// [`opens_whole`], for a format whose field `version` makes this release refuse a later one's.
#[track_caller]
pub fn opens_whole_until_later<T: Serialize + DeserializeOwned>(frozen: &str) -> T {
    let refusal = serde_json::from_str::<T>(&later(frozen)).err();
    let refusal = refusal.expect("a later version was read").to_string();
    assert!(refusal.contains("later release"), "{refusal}");
    opens_whole(frozen)
}

/// `frozen` with a version that no release has written.
#[track_caller]
pub fn later(frozen: &str) -> String {
    let mut value: Value = serde_json::from_str(frozen).unwrap();
    assert_eq!(value["version"], 1);
    value["version"] = json!(1000);
    value.to_string()
}

/// A later release may add fields, and must keep the others.
#[track_caller]
pub fn assert_keeps(written: &Value, frozen: &Value) {
    assert_eq!(first_loss(written, frozen), None, "lost or changed");
}

fn first_loss(written: &Value, frozen: &Value) -> Option<String> {
    let within = |place: &dyn std::fmt::Display, written, frozen| {
        first_loss(written, frozen).map(|rest| format!("/{place}{rest}"))
    };
    match (written, frozen) {
        (Value::Object(_), Value::Object(fields)) => {
            (fields.iter()).find_map(|(name, field)| within(name, &written[name], field))
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            (0..old.len()).find_map(|index| within(&index, &new[index], &old[index]))
        }
        _ => (written != frozen).then(|| format!(": {frozen} became {written}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_added_field_is_no_loss_and_a_missing_one_is() {
        let (less, more) = (json!({"a": [{"b": 1}]}), json!({"a": [{"b": 1, "c": 2}]}));
        assert_eq!(first_loss(&more, &less), None);
        assert_eq!(first_loss(&less, &more).unwrap(), "/a/0/c: 2 became null");
    }
}
