//! An API server in memory: resource versions, UIDs, generations, finalizers and conflicts.
//!
//! It serves as the management cluster and the hosted one. Names are unique within a kind.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostel_api::conditions::whole_seconds;
use hostel_reconcile::{Update, merge_patch};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::kinds::{KINDS, Kind, Object, pool_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Conflict,
    NotFound,
    /// It may or may not have been done.
    NoAnswer,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// An object as one write left it.
#[derive(Clone)]
pub struct Version {
    pub revision: u64,
    pub object: Object,
    /// Operators can read no more than its metadata.
    pub malformed: bool,
    pub gone: bool,
}

/// For each kind, its objects by name.
#[derive(Clone, Default)]
pub struct Tables(pub [BTreeMap<String, Version>; KINDS.len()]);

impl Tables {
    pub fn get<K: Kind>(&self, name: &str) -> Option<Arc<K>> {
        K::within(&self.0[K::INDEX].get(name)?.object).cloned()
    }

    pub fn all<K: Kind>(&self) -> Vec<Arc<K>> {
        self.select(|_| true)
    }

    pub fn of_pool<K: Kind>(&self, pool: &str) -> Vec<Arc<K>> {
        self.select(|version| pool_of(version.object.meta()) == Some(pool))
    }

    pub fn select<K: Kind>(&self, wanted: impl Fn(&Version) -> bool) -> Vec<Arc<K>> {
        let versions = self.0[K::INDEX].values().filter(|version| wanted(version));
        (versions.filter_map(|version| K::within(&version.object).cloned())).collect()
    }
}

#[derive(Default)]
pub struct Store {
    pub now: Timestamp,
    pub revision: u64,
    pub objects: Tables,
    /// For each kind, all that its watches deliver.
    pub logs: [Vec<Version>; KINDS.len()],
    /// The writes that have yet to be checked, each with the object that it replaced.
    pub unchecked: Vec<(Option<Object>, Version)>,
}

impl Store {
    pub fn create<K: Kind>(&mut self, object: K) -> Result<Version> {
        self.insert(object.into_object())
    }

    pub fn insert(&mut self, mut object: Object) -> Result<Version> {
        if self.stored(&object).is_ok() {
            return Err(Failure::Conflict);
        }
        let meta = object.meta_mut();
        meta.uid = Some(format!("uid-{}", self.revision));
        meta.creation_timestamp = Some(Time(whole_seconds(self.now)));
        meta.generation = Some(1);
        Ok(self.commit(object, false))
    }

    /// A server-side apply by the object's only manager.
    pub fn apply(&mut self, mut object: Object) -> Result<Version> {
        let Ok(stored) = self.stored(&object) else {
            return self.insert(object);
        };
        object.meta_mut().uid.clone_from(&stored.object.meta().uid);
        Ok(self.commit(object, false))
    }

    /// Fails unless `object` has the stored resource version.
    pub fn replace<K: Kind>(&mut self, object: K) -> Result<Version> {
        let object = object.into_object();
        let stored = self.stored(&object)?;
        if stored.object.meta().resource_version != object.meta().resource_version {
            return Err(Failure::Conflict);
        }
        Ok(self.commit(object, stored.malformed))
    }

    /// As [`hostel_reconcile::Server::update_object`].
    pub fn update(&mut self, update: &Update, version: Option<&str>) -> Result<Version> {
        let wanted = Object::of(&update.wanted);
        let stored = self.stored(&wanted)?;
        let (meta, read) = (stored.object.meta(), update.live.meta());
        if meta.uid != read.uid
            || version.is_some_and(|it| meta.resource_version.as_deref() != Some(it))
        {
            return Err(Failure::Conflict);
        }
        if meta.resource_version == read.resource_version {
            return Ok(self.commit(wanted, stored.malformed));
        }
        let patch = merge_patch(
            &update.live.to_json().unwrap(),
            &update.wanted.to_json().unwrap(),
        );
        Ok(self.commit(
            stored.object.patched(&patch.unwrap_or(json!({}))),
            stored.malformed,
        ))
    }

    pub fn delete<K: Kind>(&mut self, object: &K) -> Result<Version> {
        self.remove(&object.clone().into_object())
    }

    /// Deletes exactly this object, not a later one of the same name.
    pub fn remove(&mut self, object: &Object) -> Result<Version> {
        let mut stored = self.stored(object)?;
        if stored.object.meta().uid != object.meta().uid {
            return Err(Failure::NotFound);
        }
        if stored.object.meta().deletion_timestamp.is_some() {
            return Ok(stored);
        }
        let meta = stored.object.meta_mut();
        meta.deletion_timestamp = Some(Time(whole_seconds(self.now)));
        meta.generation = meta.generation.map(|generation| generation + 1);
        Ok(self.commit(stored.object, stored.malformed))
    }

    /// A write by someone who reads the store itself, and so meets no conflict.
    pub fn edit<K: Kind>(&mut self, name: &str, edit: impl FnOnce(&mut K)) {
        let mut object = K::clone(&self.objects.get(name).unwrap());
        edit(&mut object);
        self.replace(object).unwrap();
    }

    /// [`Self::edit`], for the metadata of an object of any kind.
    pub fn amend(&mut self, object: &Object, edit: impl FnOnce(&mut ObjectMeta)) {
        let mut object = object.clone();
        edit(object.meta_mut());
        self.commit(object, false);
    }

    pub fn set_malformed<K: Kind>(&mut self, object: &K, malformed: bool) {
        self.commit(object.clone().into_object(), malformed);
    }

    fn stored(&self, object: &Object) -> Result<Version> {
        let stored = self.objects.0[object.index()].get(object.name());
        stored.cloned().ok_or(Failure::NotFound)
    }

    fn commit(&mut self, mut object: Object, malformed: bool) -> Version {
        self.revision += 1;
        let (kind, name) = (object.index(), object.name().to_owned());
        let old = self.objects.0[kind].remove(&name).map(|old| old.object);
        let is_new_spec = old.as_ref().is_some_and(|old| old.has_other_spec(&object));
        let meta = object.meta_mut();
        meta.resource_version = Some(self.revision.to_string());
        meta.generation = meta.generation.map(|it| it + i64::from(is_new_spec));
        let is_held = meta.finalizers.as_ref().is_some_and(|it| !it.is_empty());
        let gone = meta.deletion_timestamp.is_some() && !is_held;
        let version = Version {
            revision: self.revision,
            object,
            malformed,
            gone,
        };
        if !gone {
            self.objects.0[kind].insert(name, version.clone());
        }
        self.logs[kind].push(version.clone());
        self.unchecked.push((old, version.clone()));
        version
    }
}

/// `object` after a JSON merge patch.
pub fn patched<K: Kind>(object: &K, patch: &Value) -> K {
    let mut object = json!(object);
    json_patch::merge(&mut object, patch);
    serde_json::from_value(object).unwrap()
}
