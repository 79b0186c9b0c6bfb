//! An object of any kind, so that one list holds the writes to all kinds and the executor is compiled once.

use std::{
    any::{Any, TypeId},
    fmt,
    sync::Arc,
};

use kube::api::{ApiResource, ObjectMeta};
use serde_json::Value;

use crate::{Object, ObjectKey};

trait Erased: Any + Send + Sync {
    fn metadata(&self) -> &ObjectMeta;
    fn resource(&self) -> ApiResource;
    fn json(&self) -> serde_json::Result<Value>;
}

impl<K: Object> Erased for K {
    fn metadata(&self) -> &ObjectMeta {
        self.meta()
    }

    fn resource(&self) -> ApiResource {
        ApiResource::erase::<K>(&())
    }

    fn json(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub struct AnyObject(Arc<dyn Erased>);

impl<K: Object> From<Arc<K>> for AnyObject {
    fn from(object: Arc<K>) -> Self {
        Self(object)
    }
}

impl AnyObject {
    pub fn meta(&self) -> &ObjectMeta {
        self.0.metadata()
    }

    pub fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    pub fn resource(&self) -> ApiResource {
        self.0.resource()
    }

    pub fn to_json(&self) -> serde_json::Result<Value> {
        self.0.json()
    }

    /// `None` if it is of another kind.
    pub fn downcast<K: Object>(&self) -> Option<Arc<K>> {
        let object: Arc<dyn Any + Send + Sync> = self.0.clone();
        object.downcast().ok()
    }

    /// The same for all versions of one object.
    pub(super) fn identity(&self) -> (TypeId, ObjectKey) {
        let object: &dyn Any = &*self.0;
        (object.type_id(), ObjectKey::from_meta(self.meta()))
    }
}

impl fmt::Display for AnyObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.resource().kind, self.name())
    }
}
