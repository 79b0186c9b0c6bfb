//! IAM's evaluation of policies, for the operators that hostel's use. Any other is a panic.

use std::collections::BTreeSet;

use serde_json::Value;

use super::account::{Account, Tags};
use super::ec2::matches;
use super::wire::values_at;

/// One question to a policy.
#[derive(Clone, Debug)]
pub struct Need {
    pub action: String,
    pub resource: String,
    /// A key can have several values.
    pub context: Vec<(String, String)>,
}

impl Need {
    pub fn new(action: &str, resource: impl Into<String>) -> Self {
        Self {
            action: action.to_owned(),
            resource: resource.into(),
            context: Vec::new(),
        }
    }

    pub fn with(mut self, key: &str, value: impl Into<String>) -> Self {
        self.context.push((key.to_owned(), value.into()));
        self
    }

    pub fn on_resource_with(self, tags: &Tags) -> Self {
        tags.iter().fold(self, |need, (key, value)| {
            need.with(&format!("aws:ResourceTag/{key}"), value)
        })
    }

    pub fn requesting(self, tags: &Tags) -> Self {
        tags.iter().fold(self, |need, (key, value)| {
            need.with(&format!("aws:RequestTag/{key}"), value)
                .with("aws:TagKeys", key)
        })
    }

    fn meets(&self, operator: &str, key: &str, listed: &BTreeSet<String>) -> bool {
        let values = Vec::from_iter(self.context.iter().filter(|it| it.0 == key).map(|it| &it.1));
        let is_listed = values.iter().any(|it| listed.contains(*it));
        match operator {
            "StringEquals" | "ForAnyValue:StringEquals" => is_listed,
            "StringEqualsIfExists" => is_listed || values.is_empty(),
            "StringNotEquals" => !is_listed,
            "ForAnyValue:StringNotEquals" => values.iter().any(|it| !listed.contains(*it)),
            "StringLike" | "ArnLike" | "ArnEquals" => values
                .iter()
                .any(|it| listed.iter().any(|pattern| matches(pattern, it))),
            "Null" => listed.contains(&values.is_empty().to_string()),
            other => panic!("the condition operator {other} is not imitated"),
        }
    }

    /// `subject` is the path in a statement that must match the resource. A denial wins.
    pub(super) fn is_allowed_by(&self, policies: &[Value], subject: &str) -> bool {
        let applies = |statement: &&Value| {
            let names = |path, text: &str| {
                values_at(statement, path)
                    .iter()
                    .any(|pattern| matches(pattern, text))
            };
            let mut conditions = statement["Condition"].as_object().into_iter().flatten();
            names("Action", &self.action)
                && names(subject, &self.resource)
                && conditions.all(|(operator, tests)| {
                    tests
                        .as_object()
                        .unwrap()
                        .iter()
                        .all(|(key, listed)| self.meets(operator, key, &values_at(listed, "")))
                })
        };
        let statements = policies
            .iter()
            .flat_map(|it| it["Statement"].as_array())
            .flatten();
        let effects = Vec::from_iter(statements.filter(applies).map(|it| &it["Effect"]));
        !effects.is_empty() && effects.iter().all(|it| *it == "Allow")
    }
}

impl Account {
    pub fn permits(&self, role: &str, need: &Need) -> bool {
        let policies = self
            .all("role-policy")
            .filter(|policy| policy.has("RoleName", role));
        need.is_allowed_by(
            &Vec::from_iter(policies.map(|it| serde_json::from_str(&it.text("Document")).unwrap())),
            "Resource",
        )
    }

    /// Whether the object `bucket/key` can be read without credentials.
    pub(super) fn is_public(&self, object: &str) -> bool {
        let bucket = self.get("bucket", object.split('/').next().unwrap());
        let policy = bucket
            .map(|it| it.fields["Policy"].clone())
            .filter(|it| values_at(it, "Statement.Principal").contains("*"));
        Need::new("s3:GetObject", format!("arn:aws:s3:::{object}"))
            .is_allowed_by(policy.as_slice(), "Resource")
    }
}
