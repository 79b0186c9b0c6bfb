//! Edits of a valid object, derived from upstream's schema so that no field is forgotten.

use std::collections::HashSet;

use serde_json::{Value, json};

/// Sets the field at a JSON pointer, or removes it.
#[derive(Clone, Debug)]
pub struct Mutation {
    pub pointer: String,
    pub value: Option<Value>,
}

impl Mutation {
    pub fn set(pointer: &str, value: Value) -> Self {
        Self {
            pointer: pointer.to_owned(),
            value: Some(value),
        }
    }

    pub fn apply(&self, base: &Value) -> Value {
        let mut object = base.clone();
        let (parent, last) = self.pointer.rsplit_once('/').unwrap();
        match (object.pointer_mut(parent).unwrap(), self.value.clone()) {
            (Value::Array(items), Some(value)) => items[last.parse::<usize>().unwrap()] = value,
            (Value::Array(items), None) => drop(items.remove(last.parse().unwrap())),
            (parent, Some(value)) => parent[last] = value,
            (parent, None) => drop(parent.as_object_mut().unwrap().remove(last)),
        }
        object
    }
}

/// Strings near the edges of the grammars in the schemas.
const TEXTS: &[&str] = &[
    "",
    "a",
    "a-1",
    "A_b",
    "-a",
    "a b",
    "a.example",
    "a.example/b",
    "https://a.example",
    "10.0.0.0/16",
    "fd00::/64",
    "fd00::1",
    "1.5",
    "90s",
    "True",
    "2030-01-02T03:04:05Z",
];

/// Walks objects beside a schema. A field's bounds and grammar are probed only the first time.
#[derive(Default)]
pub struct Mutator {
    probed: HashSet<String>,
}

impl Mutator {
    pub fn mutations(&mut self, schema: &Value, base: &Value) -> Vec<Mutation> {
        let mut found = Vec::new();
        let spec = &schema["properties"]["spec"];
        self.walk(spec, base.get("spec"), "/spec", &mut found);
        found
    }

    fn walk(&mut self, schema: &Value, value: Option<&Value>, at: &str, found: &mut Vec<Mutation>) {
        let mut values: Vec<_> = schema["enum"].as_array().cloned().unwrap_or_default();
        if schema["type"] == "object" {
            values.push(json!({}));
        }
        let field = at.replace(|c: char| c.is_ascii_digit(), "");
        if self.probed.insert(format!("{field} {}", value.is_some())) {
            values.extend(probes(schema, value));
        }
        found.extend(values.into_iter().map(|value| Mutation::set(at, value)));
        let Some(value) = value else { return };
        found.push(Mutation {
            pointer: at.to_owned(),
            value: None,
        });
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            self.walk(property, value.get(name), &format!("{at}/{name}"), found);
        }
        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            self.walk(
                &schema["items"],
                Some(item),
                &format!("{at}/{index}"),
                found,
            );
        }
    }
}

fn probes(schema: &Value, current: Option<&Value>) -> Vec<Value> {
    let mut values = vec![Value::Null, json!(true)];
    let around = |keyword: &str| {
        schema[keyword]
            .as_i64()
            .into_iter()
            .flat_map(|n| [n - 1, n, n + 1])
    };
    match schema["type"].as_str() {
        Some("string") if schema.get("enum").is_some() => values.push(json!("Other?")),
        Some("string") => {
            let has_grammar = ["pattern", "x-kubernetes-validations"]
                .iter()
                .any(|k| schema.get(k).is_some());
            let texts = if has_grammar { TEXTS } else { &TEXTS[..2] };
            values.extend(texts.iter().map(|text| json!(text)));
            values.extend(
                around("maxLength")
                    .skip(1)
                    .map(|n| json!("a".repeat(n as usize))),
            );
        }
        Some("integer") => {
            let edges = around("minimum").chain(around("maximum"));
            values.extend(edges.chain([-1, 0, 4]).map(Value::from));
            values.extend([json!("1"), json!(1.5)]);
        }
        Some("array") => {
            values.push(json!([]));
            if let Some(item) = current.and_then(|list| list.get(0)) {
                let sizes = around("maxItems").skip(1).chain([2]);
                values.extend(sizes.map(|n| json!(vec![item; n as usize])));
            }
        }
        Some("object") if schema.get("additionalProperties").is_some() => {
            let entries = |n| (0..n).map(|i| (format!("k{i}"), "v")).collect::<Value>();
            values.extend([entries(20), entries(21), json!({"a": 1})]);
        }
        Some("object") => {
            if let Some(current) = current {
                let mut misspelt = current.clone();
                misspelt["misspelt"] = json!(1);
                values.push(misspelt);
            }
        }
        Some(_) => values.push(json!("true")),
        None => values.extend([
            json!(-1),
            json!(0),
            json!(3),
            json!("30%"),
            json!("16Gi"),
            json!("3"),
        ]),
    }
    values
}

/// Edits that the schema does not suggest.
pub fn by_hand(base: &Value) -> Vec<Mutation> {
    let long = |n| "a".repeat(n);
    let mut edits = vec![
        ("/metadata/name", json!(long(63))),
        ("/metadata/name", json!(long(64))),
        ("/metadata/name", json!("a.b")),
        ("/metadata/name", json!("A")),
    ];
    if base["kind"] == "NodePool" {
        let budgets = |surge: Value| json!({"strategy": "RollingUpdate", "rollingUpdate": {"maxSurge": surge}});
        edits.extend([
            ("/spec/replicas", json!(1_i64 << 31)),
            ("/spec/management/replace", json!({"strategy": "OnDelete"})),
            ("/spec/management/replace", budgets(json!(0))),
            ("/spec/management/replace", budgets(json!("0%"))),
            ("/spec/management/replace", budgets(json!("200%"))),
            ("/spec/nodeLabels", json!({"a b": "c"})),
            ("/spec/nodeLabels", json!({"a": "b c"})),
            ("/spec/nodeLabels", json!({"a": long(64)})),
            ("/spec/nodeLabels", json!({long(64): "a"})),
            ("/spec/nodeLabels", json!({format!("{}/a", long(254)): "a"})),
            (
                "/spec/nodeLabels",
                json!({format!("{}/{}", long(253), long(63)): ""}),
            ),
            ("/spec/nodeDrainTimeout", json!("0")),
            ("/spec/nodeDrainTimeout", json!("1h30m0.5s")),
            ("/spec/nodeDrainTimeout", json!("-1m")),
            ("/spec/nodeDrainTimeout", json!("999999h")),
        ]);
    } else {
        edits.extend([
            (
                "/spec/capabilities",
                json!({"disabled": ["Ingress", "Console"]}),
            ),
            (
                "/spec/networking",
                json!({"machineNetwork": [{"cidr": "172.31.0.0/16"}]}),
            ),
            (
                "/spec/networking",
                json!({"serviceNetwork": [{"cidr": "10.132.0.0/14"}]}),
            ),
            (
                "/spec/secretEncryption",
                json!({"type": "kms", "kms": {"provider": "AWS"}}),
            ),
            (
                "/spec/secretEncryption",
                json!({"type": "kms", "kms": {"provider": "Other"}}),
            ),
        ]);
    }
    (edits.into_iter())
        .map(|(pointer, value)| Mutation::set(pointer, value))
        .collect()
}
