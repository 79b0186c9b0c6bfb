//! Holds requests and replies to OCM's OpenAPI description.

use serde_json::Value;

pub struct Description(Value);

/// What the description says of one method on one path.
pub struct Operation<'a> {
    description: &'a Description,
    operation: &'a Value,
}

impl Description {
    pub fn load() -> Option<Self> {
        let text = std::fs::read(hostel_testkit::upstream()?.join("ocm-openapi.json")).unwrap();
        Some(Self(serde_json::from_slice(&text).unwrap()))
    }

    pub fn operation(&self, method: &str, path: &str) -> Result<Operation<'_>, String> {
        let fits = |template: &str| {
            template.split('/').count() == path.split('/').count()
                && (template.split('/').zip(path.split('/')))
                    .all(|(wanted, part)| wanted == part || wanted.starts_with('{'))
        };
        (self.0["paths"].as_object().unwrap().iter())
            .filter(|(template, _)| fits(template))
            .find_map(|(_, methods)| methods.get(method.to_lowercase()))
            .map(|operation| Operation {
                description: self,
                operation,
            })
            .ok_or_else(|| "there is no such operation".to_owned())
    }

    /// Unlike JSON Schema, this refuses fields that are not described.
    fn check(&self, schema: &Value, value: &Value, at: &str) -> Result<(), String> {
        if let Some(reference) = schema["$ref"].as_str() {
            return self.check(self.0.pointer(&reference[1..]).unwrap(), value, at);
        }
        match (schema["type"].as_str().unwrap_or("object"), value) {
            ("object", Value::Object(fields)) => fields.iter().try_for_each(|(name, value)| {
                let field = (schema["properties"].get(name)).or(schema.get("additionalProperties"));
                let at = format!("{at}.{name}");
                self.check(field.ok_or(format!("{at} is not described"))?, value, &at)
            }),
            ("array", Value::Array(items)) => {
                (items.iter()).try_for_each(|item| self.check(&schema["items"], item, at))
            }
            ("string", Value::String(_)) | ("boolean", Value::Bool(_)) => Ok(()),
            ("integer", _) if value.as_i64().is_some_and(|n| i32::try_from(n).is_ok()) => Ok(()),
            (kind, _) => Err(format!("{at} is {value}, not of type {kind}")),
        }
    }
}

impl Operation<'_> {
    pub fn check_request<'q>(
        &self,
        query: impl Iterator<Item = &'q String>,
        body: &Value,
    ) -> Result<(), String> {
        let parameters = self.operation["parameters"].as_array().unwrap();
        for name in query {
            if !(parameters.iter()).any(|known| known["name"] == *name && known["in"] == "query") {
                return Err(format!("there is no parameter {name}"));
            }
        }
        self.check_body(&self.operation["requestBody"], body, "request")
    }

    pub fn check_reply(&self, status: u16, body: &Value) -> Result<(), String> {
        let reply = self.operation["responses"].get(status.to_string());
        self.check_body(
            reply.ok_or(format!("{status} is not described"))?,
            body,
            "reply",
        )
    }

    fn check_body(&self, message: &Value, body: &Value, what: &str) -> Result<(), String> {
        match &message["content"]["application/json"]["schema"] {
            Value::Null if body.is_null() => Ok(()),
            Value::Null => Err(format!("the {what} should have no body")),
            schema => self.description.check(schema, body, what),
        }
    }
}
