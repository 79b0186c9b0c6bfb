//! Constraints that a field adds to its generated schema: `#[schemars(transform = rules()...)]`.

use schemars::{Schema, transform::Transform};
use serde_json::{Map, Value, json};

/// Lowercase letters, digits and inner dashes.
pub(crate) const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
/// The key of a label or a taint.
pub(crate) const LABEL_KEY: &str = "^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
/// The value of a label or a taint, apart from its length.
pub(crate) const LABEL_VALUE: &str = "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";

/// Starts an empty set of constraints.
pub(crate) fn rules() -> Rules {
    Rules::default()
}

pub(crate) fn duration_of_at_least(least: &str) -> Rules {
    rules().max_length(40).rule(
        &format!("self.matches('^(0|([0-9]{{1,6}}([.][0-9]+)?(ms|s|m|h))+)$') && duration(self) >= duration('{least}') && duration(self) <= duration('720h')"),
        &format!("must be a duration such as 90s, 10m or 1h30m, from {least} to 720h"),
    )
}

/// Keywords and CEL rules to add to a schema.
#[derive(Default)]
pub(crate) struct Rules {
    keywords: Map<String, Value>,
    validations: Vec<Value>,
    each: Option<Box<Rules>>,
}

impl Rules {
    pub fn set(mut self, keyword: &str, value: impl Into<Value>) -> Self {
        self.keywords.insert(keyword.to_owned(), value.into());
        self
    }

    pub fn default_to(self, value: impl Into<Value>) -> Self {
        self.set("default", value)
    }

    pub fn max_length(self, max: u32) -> Self {
        self.set("maxLength", max)
    }

    pub fn length(self, min: u32, max: u32) -> Self {
        self.set("minLength", min).max_length(max)
    }

    pub fn max_items(self, max: u32) -> Self {
        self.set("maxItems", max)
    }

    pub fn at_least(self, min: i64) -> Self {
        self.set("minimum", min)
    }

    pub fn between(self, min: i64, max: i64) -> Self {
        self.at_least(min).set("maximum", max)
    }

    pub fn pattern(self, pattern: &str) -> Self {
        self.set("pattern", pattern)
    }

    pub fn one_of(self, values: &[&str]) -> Self {
        self.set("enum", values)
    }

    /// A list without duplicates.
    pub fn unique(self) -> Self {
        self.set("x-kubernetes-list-type", "set")
    }

    /// A list whose entries are told apart by `key`.
    pub fn keyed_by(self, key: &str) -> Self {
        self.set("x-kubernetes-list-type", "map")
            .set("x-kubernetes-list-map-keys", [key].as_slice())
    }

    /// A CEL expression that must hold, and what to tell the user when it does not.
    pub fn rule(mut self, rule: &str, message: &str) -> Self {
        self.validations
            .push(json!({"rule": rule, "message": message}));
        self
    }

    pub fn immutable(self) -> Self {
        self.rule("self == oldSelf", "cannot be changed after creation")
    }

    /// A string that is immutable from the moment that it is not empty.
    pub fn set_once(self) -> Self {
        self.rule(
            "oldSelf == '' || self == oldSelf",
            "cannot be changed once it is set",
        )
    }

    /// Constrains the items of a list or the values of a map.
    pub fn each(mut self, rules: Rules) -> Self {
        self.each = Some(Box::new(rules));
        self
    }

    fn add_to(&self, schema: &mut Map<String, Value>) {
        schema.extend(self.keywords.clone());
        if !self.validations.is_empty()
            && let Value::Array(existing) = schema
                .entry("x-kubernetes-validations")
                .or_insert_with(|| json!([]))
        {
            existing.extend(self.validations.iter().cloned());
        }
        if let Some(each) = &self.each {
            for keyword in ["items", "additionalProperties"] {
                if let Some(Value::Object(inner)) = schema.get_mut(keyword) {
                    each.add_to(inner);
                }
            }
        }
    }
}

impl Transform for Rules {
    fn transform(&mut self, schema: &mut Schema) {
        self.add_to(schema.ensure_object());
    }
}
