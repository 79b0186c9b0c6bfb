//! Pure helpers for names, counts and metadata that the planners share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostel_api::capi::{PAUSED_ANNOTATION, TemplateMetadata};
use hostel_api::conditions::Conditions;
pub use hostel_api::deletion::leaves_orphans;
use hostel_api::{capi::condition, names};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

/// The longest label value, and so the longest node name that works as a host name label.
const MAX_NAME: usize = 63;
/// Annotation that lists the keys copied from a template, so that they can be taken off again.
const PROPAGATED: &str = "hostel.dev/propagated";

/// `spec.replicas`, which defaults to 1.
pub fn count(replicas: Option<i32>) -> usize {
    usize::try_from(replicas.unwrap_or(1)).unwrap_or(0)
}

pub fn counter(count: usize) -> Option<i32> {
    Some(i32::try_from(count).unwrap_or(i32::MAX))
}

/// When a timeout that began at `start` ends. Zero and absent never end.
pub fn deadline(start: Timestamp, seconds: Option<i32>) -> Option<Timestamp> {
    seconds
        .filter(|seconds| *seconds > 0)
        .map(|seconds| after(start, seconds))
}

pub fn after(start: Timestamp, seconds: i32) -> Timestamp {
    start
        .checked_add(SignedDuration::from_secs(seconds.into()))
        .unwrap_or(Timestamp::MAX)
}

/// The name that `seed` gives to a child of `parent`. It is a valid node name and label value.
pub fn child_name(parent: &impl Resource, seed: &str) -> String {
    let seed = format!("{}/{seed}", parent.uid().unwrap_or_default());
    let base = parent.name_any().replace('.', "-");
    names::shorten(&base, &names::digest(seed.as_bytes(), 5), MAX_NAME)
}

/// An object's name as a label value.
pub fn label_value(name: &str) -> String {
    if name.len() <= MAX_NAME {
        name.to_owned()
    } else {
        names::shorten(name, "0", MAX_NAME)
    }
}

/// Metadata for a new object that `parent` controls.
pub fn child_of<K: Resource<DynamicType = ()>>(parent: &K, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        namespace: parent.namespace(),
        owner_references: parent.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    }
}

/// Compares UIDs, so that a namesake's children are never taken for one's own.
pub fn controls(parent: &impl Resource, child: &impl Resource) -> bool {
    let mut owners = child.owner_references().iter();
    owners.any(|owner| {
        owner.controller == Some(true) && Some(&owner.uid) == parent.meta().uid.as_ref()
    })
}

/// The name of the `K` that controls `child`.
pub fn controller_name<K: Resource<DynamicType = ()>>(child: &impl Resource) -> Option<&str> {
    let mut owners = child.owner_references().iter();
    let owner =
        owners.find(|owner| owner.controller == Some(true) && owner.kind == K::kind(&()))?;
    Some(&owner.name)
}

/// Whether `child` has no controller, or names the `K` called `parent`. The caller knows that the
/// object of that name, if there is one, is not the one that `child` refers to.
pub fn is_orphan<K: Resource<DynamicType = ()>>(child: &impl Resource, parent: &str) -> bool {
    let mut owners = child.owner_references().iter();
    owners.all(|owner| {
        owner.controller != Some(true) || (owner.kind == K::kind(&()) && owner.name == parent)
    })
}

/// The orphans among `objects` whose `label` says that a namesake of `parent` made them, each as it
/// is and as `parent`'s child. Only if `parent` still exists may they be stored: the garbage
/// collector deletes the children of an owner that is gone.
pub fn adoptions<'a, P: Resource<DynamicType = ()>, K: Resource + Clone>(
    parent: &P,
    label: &str,
    objects: &'a [Arc<K>],
) -> Vec<(&'a K, K)> {
    let name = parent.name_any();
    let value = label_value(&name);
    let adopt = |orphan: &'a K| {
        let mut child = orphan.clone();
        let owners = child.owner_references_mut();
        owners.retain(|owner| owner.controller != Some(true));
        owners.extend(parent.controller_owner_ref(&()));
        (orphan, child)
    };
    (objects.iter().map(Arc::as_ref))
        .filter(|it| !is_deleting(parent) && it.labels().get(label) == Some(&value))
        .filter(|it| !controls(parent, *it) && is_orphan::<P>(*it, &name))
        .map(adopt)
        .collect()
}

pub fn is_deleting(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

/// A pause never holds up a deletion.
pub fn is_paused(object: &impl Resource) -> bool {
    object.annotations().contains_key(PAUSED_ANNOTATION) && !is_deleting(object)
}

pub fn created(object: &impl Resource) -> Timestamp {
    object
        .creation_timestamp()
        .map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

/// Sets a condition that is True, with its type as the reason, while there is something to say.
pub fn flag(conditions: &mut Conditions, kind: &str, message: Option<impl AsRef<str>>) {
    match message {
        Some(message) => conditions.set(kind, true, kind, message),
        None => conditions.set(kind, false, &format!("Not{kind}"), ""),
    }
}

pub fn flag_paused(conditions: &mut Conditions, paused: bool) {
    flag(conditions, condition::PAUSED, paused.then_some(""));
}

#[derive(Default, Serialize, Deserialize)]
struct Propagated {
    labels: BTreeSet<String>,
    annotations: BTreeSet<String>,
}

/// Copies labels and annotations onto an object, and removes those that an earlier call copied and
/// that are no longer wanted. Other people's keys stay.
pub fn propagate(wanted: &TemplateMetadata, onto: &mut ObjectMeta) {
    fn sync(
        wanted: &BTreeMap<String, String>,
        copied: &mut BTreeSet<String>,
        onto: &mut BTreeMap<String, String>,
    ) {
        onto.retain(|key, _| !copied.contains(key));
        onto.extend(wanted.clone());
        *copied = wanted.keys().cloned().collect();
    }
    let annotations = onto.annotations.get_or_insert_default();
    let record = annotations
        .get(PROPAGATED)
        .and_then(|text| serde_json::from_str(text).ok());
    let mut record: Propagated = record.unwrap_or_default();
    sync(
        &wanted.labels,
        &mut record.labels,
        onto.labels.get_or_insert_default(),
    );
    sync(&wanted.annotations, &mut record.annotations, annotations);
    annotations.insert(PROPAGATED.to_owned(), serde_json::json!(record).to_string());
}

#[cfg(test)]
mod tests {
    use hostel_api::capi::MachineSet;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn propagation_removes_its_own_keys_only() {
        let labels = |keys: &[&str]| {
            keys.iter()
                .map(|key| (key.to_string(), "v".to_owned()))
                .collect()
        };
        let wanted = |keys| TemplateMetadata {
            labels: labels(keys),
            annotations: BTreeMap::new(),
        };
        let mut meta = ObjectMeta {
            labels: Some(labels(&["foreign"])),
            ..ObjectMeta::default()
        };
        propagate(&wanted(&["a", "b"]), &mut meta);
        propagate(&wanted(&["b", "c"]), &mut meta);
        assert_eq!(meta.labels, Some(labels(&["b", "c", "foreign"])));
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(256))]

        #[test]
        fn any_parent_gives_a_valid_node_name(name in "[a-z0-9]([a-z0-9.-]{0,250}[a-z0-9])?") {
            let child = child_name(&MachineSet::new(&name, Default::default()), "0");
            prop_assert!(child.len() <= 63 && !child.contains('.'), "{}", child);
            prop_assert!(!child.starts_with('-') && !child.ends_with('-'), "{}", child);
            prop_assert!(label_value(&name).len() <= 63);
        }
    }
}
