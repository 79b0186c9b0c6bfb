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

/// An object as the server sent it but for its `managedFields`, with only its metadata read.
#[derive(Clone)]
pub(crate) struct Raw {
    pub metadata: ObjectMeta,
    pub json: String,
}

impl Raw {
    pub fn read(json: &str) -> serde_json::Result<Self> {
        let json = without_managed_fields(json)?;
        let Head { metadata } = serde_json::from_str(&json)?;
        let metadata = metadata.unwrap_or_default();
        Ok(Self { metadata, json })
    }

    /// Resource versions are etcd revisions, so they order the writes to one kind.
    pub fn revision(&self) -> u64 {
        revision(&self.metadata)
    }

    pub fn decode<K: Object>(&self) -> Result<K, String> {
        serde_json::from_str(&self.json).map_err(|error| {
            // The error quotes the value at fault, which in a Secret must not be shown.
            if K::kind(&()) == "Secret" {
                "it is not a valid Secret".to_owned()
            } else {
                error.to_string()
            }
        })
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
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Self::read(json.get()).map_err(serde::de::Error::custom)
    }
}

#[derive(Deserialize)]
struct Head<Metadata> {
    metadata: Option<Metadata>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bookkeeping<'a> {
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

/// `managedFields` is often half of an object's text, and most of the cost of decoding it.
fn without_managed_fields(json: &str) -> serde_json::Result<String> {
    let Head::<Bookkeeping<'_>> { metadata } = serde_json::from_str(json)?;
    let Some(fields) = metadata.and_then(|it| it.managed_fields).map(RawValue::get) else {
        return Ok(json.to_owned());
    };
    // `fields` is a slice of `json`.
    let start = fields.as_ptr().addr() - json.as_ptr().addr();
    Ok([&json[..start], "null", &json[start + fields.len()..]].concat())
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
