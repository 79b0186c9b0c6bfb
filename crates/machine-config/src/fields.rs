//! Reading loosely typed documents so that every field is used, reported or refused.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// An object whose fields are taken out one by one. What remains was not acted on.
pub(crate) struct Fields {
    path: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn new(path: impl Into<String>, rest: Map<String, Value>) -> Self {
        Self {
            path: path.into(),
            rest,
        }
    }

    pub fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() {
            name.to_owned()
        } else {
            format!("{}.{name}", self.path)
        }
    }

    pub fn take<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        match self.rest.remove(name) {
            None | Some(Value::Null) => Ok(T::default()),
            Some(value) => typed(value, &self.path_of(name)),
        }
    }

    pub fn object(&mut self, name: &str) -> Result<Self> {
        Ok(Self::new(self.path_of(name), self.take(name)?))
    }

    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let path = self.path_of(name);
        let items = self
            .take::<Vec<Map<String, Value>>>(name)?
            .into_iter()
            .enumerate();
        Ok(items
            .map(|(index, item)| Self::new(format!("{path}[{index}]"), item))
            .collect())
    }

    /// Whether no field is left that has a value.
    pub fn is_blank(&self) -> bool {
        self.rest.values().all(Value::is_null)
    }

    /// The paths of the remaining fields that ask for something. `ignored` lists those that the
    /// kind has and hostel does not act on. Any other is probably a misspelt one that it does.
    pub fn unused(self, ignored: &str) -> Result<Vec<String>> {
        if let Some(name) = self.rest.keys().find(|name| !lists(ignored, name)) {
            return Err(unknown_field(self.path_of(&format!("{name:.100}"))));
        }
        let asks = |value: &Value| !is_empty(value) && *value != false && *value != "";
        let names = self.rest.iter().filter(|(_, value)| asks(value));
        Ok(names.map(|(name, _)| self.path_of(name)).collect())
    }
}

/// Whether `name` is among the words of `names`.
pub(crate) fn lists(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|listed| listed == name)
}

pub(crate) fn unknown_field(path: String) -> Error {
    let problem = "is not a known field; correct its spelling or indentation, or remove it";
    Error::at(path, problem)
}

/// Refuses a field of a document's `metadata` that Kubernetes objects do not have.
pub fn check_metadata(metadata: &Map<String, Value>) -> Result<()> {
    const FIELDS: &str = "annotations creationTimestamp deletionGracePeriodSeconds \
        deletionTimestamp finalizers generateName generation labels managedFields name namespace \
        ownerReferences resourceVersion selfLink uid";
    let fields = Fields::new("metadata", metadata.clone());
    fields.unused(FIELDS).map(drop)
}

/// Converts `value`, found at `path`. An error names the field but not the value in it.
pub(crate) fn typed<T: DeserializeOwned>(value: Value, path: &str) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let place = match error.path().to_string() {
            inner if inner == "." => path.to_owned(),
            inner if inner.starts_with('[') => format!("{path}{inner}"),
            inner => format!("{path}.{inner}"),
        };
        let message = error.inner().to_string();
        match message.rsplit_once(", expected ") {
            Some((_, expected)) => Error::at(place, format!("expected {expected}")),
            None => Error::at(place, message),
        }
    })
}

pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// Removes, from the leaves up, the fields for which `unwanted` holds.
pub(crate) fn prune(value: &mut Value, unwanted: fn(&Value) -> bool) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| prune(item, unwanted)),
        Value::Object(fields) => fields.retain(|_, field| {
            prune(field, unwanted);
            !unwanted(field)
        }),
        _ => {}
    }
}

/// Compact JSON with sorted keys, whatever features `serde_json` was built with.
pub(crate) fn canonical_json(value: &impl serde::Serialize) -> Vec<u8> {
    // Only maps with keys other than strings fail to convert, and this crate has none.
    let mut value = serde_json::to_value(value).unwrap_or_default();
    value.sort_all_objects();
    value.to_string().into_bytes()
}
