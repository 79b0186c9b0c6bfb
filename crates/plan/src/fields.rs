//! Differences between JSON values, field by field.

use std::{collections::BTreeSet, fmt};

use serde_json::Value;

/// A field that differs. An absent one is null.
pub(crate) struct Difference<'a> {
    pub path: String,
    old: &'a Value,
    new: &'a Value,
}

/// The innermost fields that differ below `path`. Lists are compared whole.
pub(crate) fn differences<'a>(path: &str, old: &'a Value, new: &'a Value) -> Vec<Difference<'a>> {
    let is_empty = |value: &Value| {
        value.is_null() || value == false || value.as_array().is_some_and(Vec::is_empty)
    };
    if old == new || (is_empty(old) && is_empty(new)) {
        return Vec::new();
    }
    if ![old, new]
        .iter()
        .all(|value| value.is_object() || value.is_null())
    {
        let path = path.to_owned();
        return vec![Difference { path, old, new }];
    }
    let fields = [old, new]
        .into_iter()
        .filter_map(Value::as_object)
        .flatten();
    let names: BTreeSet<_> = fields.map(|(name, _)| name).collect();
    let below = |name: &String| differences(&format!("{path}.{name}"), &old[name], &new[name]);
    names.into_iter().flat_map(below).collect()
}

/// The value at a dotted path, or null.
pub(crate) fn at<'a>(object: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(object, |value, name| &value[name])
}

impl Difference<'_> {
    /// Leaves the values out where they may hold credentials. A spec names its Secrets, so those can only be in an address.
    pub fn redacted(&self) -> String {
        let has_user = |value: &Value| show(value).replace("@sha256:", "").contains('@');
        let has_query = |value: &Value| show(value).contains('?');
        if !self.path.contains(".proxy")
            && ![self.old, self.new]
                .into_iter()
                .any(|it| has_user(it) || has_query(it))
        {
            return self.to_string();
        }
        format!(
            "{} {}",
            self.path,
            verb(!self.old.is_null(), !self.new.is_null())
        )
    }
}

pub(crate) fn verb(was_there: bool, is_there: bool) -> &'static str {
    match (was_there, is_there) {
        (false, _) => "added",
        (_, false) => "removed",
        _ => "changed",
    }
}

impl fmt::Display for Difference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} -> {}", self.path, show(self.old), show(self.new))
    }
}

fn show(value: &Value) -> String {
    match value {
        Value::Null => "unset".to_owned(),
        Value::String(text) if text.is_empty() => "unset".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(show)).join(", ")),
        Value::Object(fields) => match fields.get("name") {
            Some(name) if fields.len() == 1 => show(name),
            _ => {
                let fields = fields
                    .iter()
                    .map(|(name, value)| format!("{name}: {}", show(value)));
                format!("{{{}}}", Vec::from_iter(fields).join(", "))
            }
        },
        _ => value.to_string(),
    }
}
