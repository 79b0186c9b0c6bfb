//! Which pool an object belongs to.

use std::fmt;

use hostel_api::keys;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// A NodePool's namespace and name.
///
/// A pool's objects live in another namespace, where an owner reference cannot reach, so an
/// annotation with this value is their only link to it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolRef {
    pub namespace: String,
    pub name: String,
}

impl PoolRef {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// The pool whose own metadata this is.
    pub fn of(pool: &ObjectMeta) -> Self {
        Self::new(
            pool.namespace.clone().unwrap_or_default(),
            pool.name.clone().unwrap_or_default(),
        )
    }

    /// Reads `namespace/name`.
    pub fn parse(text: &str) -> Option<Self> {
        let (namespace, name) = text.split_once('/')?;
        Some(Self::new(namespace, name))
    }

    /// The pool that an object is annotated for.
    pub fn owner_of(object: &ObjectMeta) -> Option<Self> {
        Self::parse(annotation(object, keys::NODE_POOL)?)
    }

    /// Metadata for a new object of this pool.
    pub(crate) fn child(&self, namespace: &str, name: &str) -> ObjectMeta {
        ObjectMeta {
            namespace: Some(namespace.to_owned()),
            name: Some(name.to_owned()),
            annotations: Some([(keys::NODE_POOL.to_owned(), self.to_string())].into()),
            ..ObjectMeta::default()
        }
    }
}

impl fmt::Display for PoolRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

pub(crate) fn annotation<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    Some(object.annotations.as_ref()?.get(key)?)
}

pub(crate) fn label<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    Some(object.labels.as_ref()?.get(key)?)
}

/// Sets an annotation, or removes it for `None`.
pub(crate) fn annotate(object: &mut ObjectMeta, key: &str, value: impl Into<Option<String>>) {
    match (value.into(), &mut object.annotations) {
        (Some(value), annotations) => {
            annotations
                .get_or_insert_default()
                .insert(key.to_owned(), value);
        }
        (None, Some(annotations)) => {
            annotations.remove(key);
        }
        (None, None) => {}
    }
}

pub(crate) fn set_label(object: &mut ObjectMeta, key: &str, value: &str) {
    object
        .labels
        .get_or_insert_default()
        .insert(key.to_owned(), value.to_owned());
}
