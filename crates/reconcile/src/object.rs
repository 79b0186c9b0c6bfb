//! How objects are named and carried. The plumbing works on JSON, so it is compiled once for all kinds.

use std::{borrow::Cow, fmt};

use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

/// Any typed Kubernetes resource.
pub trait Object:
    Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

/// Namespace and name. The namespace of a cluster-scoped object is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    pub namespace: String,
    pub name: String,
}

impl ObjectKey {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    pub fn of(object: &impl Resource) -> Self {
        Self::from_meta(object.meta())
    }

    pub fn from_meta(meta: &ObjectMeta) -> Self {
        Self::new(
            meta.namespace.as_deref().unwrap_or_default(),
            meta.name.as_deref().unwrap_or_default(),
        )
    }

    /// Reads `namespace/name`, as ownership annotations write it.
    pub fn parse(text: &str) -> Option<Self> {
        text.split_once('/')
            .map(|(namespace, name)| Self::new(namespace, name))
    }

    /// The owner that `object` names in its `annotation`.
    pub fn annotated(object: &impl Resource, annotation: &str) -> Option<Self> {
        Self::parse(object.meta().annotations.as_ref()?.get(annotation)?)
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            f.write_str(&self.name)
        } else {
            write!(f, "{}/{}", self.namespace, self.name)
        }
    }
}

/// An object as the server sent it, with only its metadata read.
#[derive(Clone)]
pub(crate) struct Raw {
    pub metadata: ObjectMeta,
    pub json: Box<RawValue>,
}

impl Raw {
    /// Resource versions are etcd revisions, so they order the writes to one kind.
    pub fn revision(&self) -> u64 {
        revision(&self.metadata)
    }

    pub fn decode<K: Object>(&self) -> Result<K, String> {
        let mut object: K = serde_json::from_str(self.json.get()).map_err(|error| {
            // The error quotes the value at fault, which in a Secret must not be shown.
            if K::kind(&()) == "Secret" {
                "it is not a valid Secret".to_owned()
            } else {
                error.to_string()
            }
        })?;
        object.meta_mut().managed_fields = None;
        Ok(object)
    }
}

pub(crate) fn revision(meta: &ObjectMeta) -> u64 {
    meta.resource_version
        .as_deref()
        .and_then(|text| text.parse().ok())
        .unwrap_or_default()
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head {
            #[serde(default)]
            metadata: ObjectMeta,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Head { metadata } =
            serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        Ok(Self { metadata, json })
    }
}

impl fmt::Debug for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", ObjectKey::of(self))
    }
}

impl Resource for Raw {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
