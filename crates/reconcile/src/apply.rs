//! Writes that are skipped when they would change nothing.

use hostel_api::{capi::PAUSED_ANNOTATION, deletion, keys, names};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    Connection, Object, ObjectKey, Result,
    request::{Target, guarded},
};

impl Connection {
    /// Applies `desired` on the server, unless `live` already is what it asks for. Fields that an
    /// earlier apply set and this one lacks are removed. Returns the object if it was written.
    ///
    /// `desired` must be spelled as the server stores it: a Secret's `data`, not `stringData`.
    pub async fn apply<K: Object>(&self, desired: &K, live: Option<&K>) -> Result<Option<K>> {
        let target = Target::new::<K>("apply", ObjectKey::of(desired));
        let desired = stamped(target.encode(desired)?);
        if let Some(live) = live
            && contains(&target.encode(live)?, &desired)
        {
            return Ok(None);
        }
        target
            .decode(&self.apply_json(&target, desired).await?)
            .map(Some)
    }

    /// [`Connection::apply`] for a kind that is not cached: asks the server first. Returns the object as it now is.
    pub async fn ensure<K: Object>(&self, desired: &K) -> Result<K> {
        let key = ObjectKey::of(desired);
        let live = self.get::<K>(&key.namespace, &key.name).await?;
        let written = self.apply(desired, live.as_ref()).await?;
        Ok(written.or(live).unwrap_or_else(|| desired.clone()))
    }

    /// The opposite of [`Connection::ensure`]. An object of that name with another value of the
    /// label [`keys::MANAGED_BY`] is the user's, and stays.
    pub async fn withdraw<K: Object>(&self, desired: &K) -> Result<()> {
        let key = ObjectKey::of(desired);
        let manager = |it: &K| it.meta().labels.as_ref()?.get(keys::MANAGED_BY).cloned();
        match self.get::<K>(&key.namespace, &key.name).await? {
            Some(live) if manager(&live) == manager(desired) => self.delete(&live).await,
            _ => Ok(()),
        }
    }

    /// Makes the status of `object` equal `status`, sending only what differs. Fails with a
    /// conflict if the object changed since it was read. Returns the object if it was written.
    pub async fn patch_status<K: Object>(
        &self,
        object: &K,
        status: &impl Serialize,
    ) -> Result<Option<K>> {
        let target = Target::new::<K>("patch", ObjectKey::of(object));
        let old = target
            .encode(object)?
            .get_mut("status")
            .map(Value::take)
            .unwrap_or_default();
        let Some(status) = merge_patch(&old, &target.encode(status)?) else {
            return Ok(None);
        };
        self.patch_subresource(object, "status", guarded(object, json!({"status": status})))
            .await
            .map(Some)
    }

    /// Deletes an object that hostel's admission policies guard. It is also resumed, because Cluster
    /// API never takes its finalizer off a paused object.
    pub async fn delete_guarded<K: Object>(&self, object: &K) -> Result<()> {
        if object.meta().deletion_timestamp.is_some() {
            return Ok(());
        }
        // With the UID, a later object of the same name refuses the patch.
        let annotations = json!({deletion::ALLOWED: "true", PAUSED_ANNOTATION: null});
        let metadata = json!({"uid": object.meta().uid, "annotations": annotations});
        match self.patch(object, json!({"metadata": metadata})).await {
            Err(error) if error.is_not_found() => Ok(()),
            patched => self.delete(&patched?).await,
        }
    }

    /// Returns the object as it now is.
    pub async fn add_finalizer<K: Object>(&self, object: &K, finalizer: &str) -> Result<K> {
        let mut finalizers = object.meta().finalizers.clone().unwrap_or_default();
        if finalizers.iter().any(|held| held == finalizer) {
            return Ok(object.clone());
        }
        finalizers.push(finalizer.to_owned());
        self.patch_unchanged(object, json!({"metadata": {"finalizers": finalizers}}))
            .await
    }

    pub async fn remove_finalizer<K: Object>(&self, object: &K, finalizer: &str) -> Result<()> {
        let held = object.meta().finalizers.as_deref().unwrap_or_default();
        let kept: Vec<_> = held.iter().filter(|held| *held != finalizer).collect();
        if kept.len() == held.len() {
            return Ok(());
        }
        match self
            .patch_unchanged(object, json!({"metadata": {"finalizers": kept}}))
            .await
        {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }
}

/// Whether [`Connection::apply`] would leave `live` alone.
pub fn is_applied<K: Object>(desired: &K, live: &K) -> bool {
    match (serde_json::to_value(desired), serde_json::to_value(live)) {
        (Ok(desired), Ok(live)) => contains(&live, &stamped(desired)),
        _ => false,
    }
}

/// Marks `desired` as [`stamped`] does.
pub(crate) fn stamp<K: Object>(desired: &mut K) {
    let stamped = stamped(serde_json::to_value(&*desired).unwrap_or_default());
    let digest = stamped["metadata"]["annotations"][keys::APPLIED].as_str();
    let annotations = desired.meta_mut().annotations.get_or_insert_default();
    annotations.extend(digest.map(|digest| (keys::APPLIED.to_owned(), digest.to_owned())));
}

/// Adds a digest of the whole, since comparing fields cannot notice one that is no longer wanted.
fn stamped(mut desired: Value) -> Value {
    if let Some(object) = desired.as_object_mut() {
        object.remove("status");
    }
    let digest = names::digest(desired.to_string().as_bytes(), 16);
    if let Some(Value::Object(metadata)) = desired.get_mut("metadata")
        && let Value::Object(annotations) = metadata.entry("annotations").or_insert(json!({}))
    {
        annotations.insert(keys::APPLIED.to_owned(), digest.into());
    }
    desired
}

/// Whether `live` has all of `desired`. The server may add defaults and drop empty values.
fn contains(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (Value::Object(_) | Value::Null, Value::Object(desired)) => desired
            .iter()
            .all(|(key, value)| contains(live.get(key).unwrap_or(&Value::Null), value)),
        (Value::Array(live), Value::Array(desired)) => {
            live.len() == desired.len()
                && live
                    .iter()
                    .zip(desired)
                    .all(|(live, desired)| contains(live, desired))
        }
        (Value::Null, Value::Array(desired)) => desired.is_empty(),
        (Value::Null, Value::String(desired)) => desired.is_empty(),
        (Value::Null, Value::Bool(desired)) => !desired,
        (_, Value::Null) => true,
        _ => live == desired,
    }
}

/// The JSON merge patch that turns `old` into `new`, if they differ.
pub fn merge_patch(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let removed = old
        .iter()
        .filter(|(key, value)| !new.contains_key(*key) && !value.is_null());
    let mut patch: Map<_, _> = removed.map(|(key, _)| (key.clone(), Value::Null)).collect();
    for (key, value) in new {
        patch.extend(
            merge_patch(old.get(key).unwrap_or(&Value::Null), value)
                .map(|part| (key.clone(), part)),
        );
    }
    (!patch.is_empty()).then_some(Value::Object(patch))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_no_drift_but_edits_and_dropped_fields_are() {
        let desired =
            json!({"metadata": {}, "spec": {"ports": [{"port": 1}], "empty": [], "old": 1}});
        let mut live = stamped(desired.clone());
        live["spec"] = json!({"ports": [{"port": 1, "protocol": "TCP"}], "old": 1});
        assert!(contains(&live, &stamped(desired.clone())));

        let without_old = json!({"metadata": {}, "spec": {"ports": [{"port": 1}], "empty": []}});
        assert!(!contains(&live, &stamped(without_old)));

        live["spec"]["ports"][0]["port"] = json!(2);
        assert!(!contains(&live, &stamped(desired)));
    }

    #[test]
    fn a_merge_patch_has_only_the_differences() {
        let old = json!({"a": 1, "b": {"c": 2, "d": 3}, "e": [1], "f": null});
        assert_eq!(merge_patch(&old, &old), None);
        let new = json!({"a": 1, "b": {"c": 4}, "e": [1, 2], "g": null});
        assert_eq!(
            merge_patch(&old, &new),
            Some(json!({"b": {"c": 4, "d": null}, "e": [1, 2]}))
        );
    }
}
