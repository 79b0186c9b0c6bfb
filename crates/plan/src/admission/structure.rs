//! The OpenAPI half of admission: defaults, types, bounds and unknown fields.

use std::collections::HashMap;

use regex::Regex;
use serde_json::{Map, Value};

pub(super) fn patterns(schema: &Value) -> HashMap<String, Regex> {
    let mut patterns = HashMap::new();
    let mut pending = vec![schema];
    while let Some(schema) = pending.pop() {
        if let Some(pattern) = schema["pattern"].as_str()
            // `\w` and `\S` are ASCII classes for the API server.
            && let Ok(regex) = Regex::new(&pattern.replace(r"\w", "[[:word:]]"))
        {
            patterns.insert(pattern.to_owned(), regex);
        }
        pending.extend(properties(schema).map(|(_, property)| property));
        pending.extend(schema.get("items"));
        pending.extend(schema.get("additionalProperties"));
    }
    patterns
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

fn schema_of<'a>(schema: &'a Value, field: &str) -> Option<&'a Value> {
    (schema["properties"].get(field)).or_else(|| schema.get("additionalProperties"))
}

pub(super) fn default(schema: &Value, value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| !value.is_null() || schema_of(schema, name).is_none());
            for (name, property) in properties(schema) {
                if let Some(default) = property.get("default") {
                    fields.entry(name).or_insert_with(|| default.clone());
                }
            }
            for (name, value) in fields {
                if let Some(schema) = schema_of(schema, name) {
                    default(schema, value);
                }
            }
        }
        Value::Array(items) => (items.iter_mut()).for_each(|item| default(&schema["items"], item)),
        _ => {}
    }
}

/// Adds each section that is missing and has no default of its own, as an empty one.
pub(super) fn open_sections(schema: &Value, value: &mut Value) {
    let Value::Object(fields) = value else { return };
    for (name, section) in properties(schema).filter(|(_, it)| it["type"] == "object") {
        let absent = || {
            section
                .get("default")
                .cloned()
                .unwrap_or_else(|| Map::new().into())
        };
        open_sections(section, fields.entry(name).or_insert_with(absent));
    }
}

pub(super) fn problems(
    schema: &Value,
    patterns: &HashMap<String, Regex>,
    object: &Value,
) -> Vec<String> {
    let mut check = Check {
        patterns,
        problems: Vec::new(),
    };
    check.value(schema, object, "");
    check.problems
}

struct Check<'a> {
    patterns: &'a HashMap<String, Regex>,
    problems: Vec<String>,
}

impl Check<'_> {
    fn fail(&mut self, path: &str, problem: impl std::fmt::Display) {
        self.problems.push(format!("{path}: {problem}"));
    }

    fn value(&mut self, schema: &Value, value: &Value, path: &str) {
        let either = schema["x-kubernetes-int-or-string"] == true;
        let expected = schema["type"].as_str().unwrap_or_default();
        match (value, expected) {
            (Value::Object(fields), "object") => self.object(schema, fields, path),
            (Value::Array(items), "array") => self.list(schema, items, path),
            (Value::Bool(_), "boolean") => {}
            (Value::String(text), _) if either || expected == "string" => {
                self.string(schema, text, path);
            }
            (Value::Number(number), _) if either || expected == "integer" => {
                match number.as_i64() {
                    Some(number) => self.integer(schema, number, path),
                    None => self.fail(path, "must be a whole number"),
                }
            }
            _ if either => self.fail(path, "must be a whole number or a string"),
            (Value::Number(_) | Value::Bool(_), "string") => {
                self.fail(path, "must be a string; put the value in quotes");
            }
            (_, "string") => self.fail(path, "must be a string"),
            (_, "integer") => self.fail(path, "must be a whole number, without quotes"),
            (_, "boolean") => self.fail(path, "must be true or false, without quotes"),
            (_, "array") => self.fail(path, "must be a list"),
            _ => self.fail(path, "must be a mapping"),
        }
    }

    fn object(&mut self, schema: &Value, fields: &Map<String, Value>, path: &str) {
        let child = |name: &str| match path {
            "" => name.to_owned(),
            _ => format!("{path}.{name}"),
        };
        self.size(schema, "Properties", fields.len(), "entries", path);
        let required = schema["required"].as_array().into_iter().flatten();
        for name in required.filter_map(Value::as_str) {
            if !fields.contains_key(name) {
                self.fail(&child(name), "is required");
            }
        }
        for (name, value) in fields {
            match schema_of(schema, name) {
                _ if path.is_empty() && matches!(&**name, "apiVersion" | "kind" | "metadata") => {}
                Some(schema) => self.value(schema, value, &child(name)),
                None if schema["x-kubernetes-preserve-unknown-fields"] == true => {}
                None => self.fail(&child(name), unknown_field(schema, name)),
            }
        }
    }

    fn list(&mut self, schema: &Value, items: &[Value], path: &str) {
        if !self.size(schema, "Items", items.len(), "entries", path) {
            return;
        }
        let is_set = schema["x-kubernetes-list-type"] == "set";
        for (index, item) in items.iter().enumerate() {
            let path = format!("{path}[{index}]");
            if is_set && items.iter().take(index).any(|earlier| earlier == item) {
                self.fail(&path, "repeats an earlier entry");
            }
            self.value(&schema["items"], item, &path);
        }
    }

    fn string(&mut self, schema: &Value, text: &str, path: &str) {
        if let Some(allowed) = schema["enum"].as_array() {
            if !allowed.iter().any(|value| value == text) {
                let allowed: Vec<_> = allowed.iter().map(Value::to_string).collect();
                self.fail(path, format_args!("must be one of {}", allowed.join(", ")));
            }
        } else if self.size(schema, "Length", text.chars().count(), "characters", path)
            && let Some(pattern) = schema["pattern"].as_str()
            && let Some(regex) = self.patterns.get(pattern)
            && !regex.is_match(text)
        {
            self.fail(path, format_args!("must match {pattern}"));
        }
    }

    fn integer(&mut self, schema: &Value, number: i64, path: &str) {
        let (lowest, highest) = match schema["format"].as_str() {
            Some("int32") => (i32::MIN.into(), i32::MAX.into()),
            _ => (i64::MIN, i64::MAX),
        };
        let bound = |keyword: &str| schema[keyword].as_f64().map(|bound| bound as i64);
        let min = bound("minimum").unwrap_or(lowest);
        let max = bound("maximum").unwrap_or(highest);
        if number < min {
            self.fail(path, format_args!("must be at least {min}"));
        } else if number > max {
            self.fail(path, format_args!("must be at most {max}"));
        }
    }

    /// Checks `min<keyword>` and `max<keyword>`, and says whether they hold.
    fn size(&mut self, schema: &Value, keyword: &str, size: usize, unit: &str, path: &str) -> bool {
        let bound = |side: &str| schema[format!("{side}{keyword}")].as_u64();
        let problem = match (bound("min"), bound("max"), size as u64) {
            (Some(1), _, 0) => "must not be empty".to_owned(),
            (Some(min), _, size) if size < min => format!("must have at least {min} {unit}"),
            (_, Some(max), size) if size > max => format!("must have at most {max} {unit}"),
            _ => return true,
        };
        self.fail(path, problem);
        false
    }
}

fn unknown_field(schema: &Value, name: &str) -> String {
    let known: Vec<_> = properties(schema).map(|(name, _)| name.as_str()).collect();
    let loosely = |name: &str| name.trim_end_matches('s').to_ascii_lowercase();
    match known.iter().find(|known| loosely(known) == loosely(name)) {
        Some(similar) => format!("unknown field; did you mean {similar}?"),
        None => format!("unknown field; the known ones are {}", known.join(", ")),
    }
}
