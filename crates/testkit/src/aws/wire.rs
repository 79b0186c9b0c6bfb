//! Requests and answers in AWS's query and REST protocols.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde_json::Value;

pub type Answer = Result<Value, Fault>;

#[derive(Clone, Debug, Default)]
pub struct Call {
    /// As in IAM policies, such as `ec2`.
    pub service: String,
    pub action: String,
    /// The access key's ID. Empty if the call is not signed.
    pub key: String,
    pub region: String,
    pub path: String,
    pub body: String,
    /// From the query and, if it is a form, the body.
    pub params: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub code: String,
    pub message: String,
}

impl Fault {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self {
            code: code.to_owned(),
            message: message.into(),
        }
    }

    fn status(&self) -> u16 {
        match self.code.as_str() {
            "RequestLimitExceeded" | "SlowDown" => 503,
            "InternalError" | "InsufficientInstanceCapacity" => 500,
            "AuthFailure" => 401,
            "UnauthorizedOperation" | "AccessDenied" | "InvalidClientTokenId" => 403,
            "BucketAlreadyOwnedByYou"
            | "EntityAlreadyExists"
            | "DeleteConflict"
            | "HostedZoneAlreadyExists" => 409,
            code if code.starts_with("NoSuch") => 404,
            _ => 400,
        }
    }
}

/// Refuses the call unless `holds`.
pub fn ensure(holds: bool, code: &str, message: impl Into<String>) -> Result<(), Fault> {
    if holds {
        Ok(())
    } else {
        Err(Fault::new(code, message))
    }
}

impl Call {
    pub(super) fn read(head: &http::request::Parts, body: &[u8]) -> Self {
        let authorization = head
            .headers
            .get("authorization")
            .and_then(|value| value.to_str().ok());
        let credential = authorization.and_then(|text| text.split_once("Credential="));
        let unsigned = if head.method == "GET" {
            "///s3"
        } else {
            "///sts"
        };
        let scope: Vec<&str> = credential
            .map_or(unsigned, |(_, rest)| rest)
            .split('/')
            .collect();
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let mut call = Self {
            key: scope[0].to_owned(),
            region: scope[2].to_owned(),
            service: scope[3].to_owned(),
            path: head.uri.path().to_owned(),
            body: String::from_utf8_lossy(body).into_owned(),
            params: url::form_urlencoded::parse(query).into_owned().collect(),
            action: String::new(),
        };
        call.action = match call.service.as_str() {
            "route53" => super::route53::action(head.method.as_str(), &call.path).to_owned(),
            "s3" => super::s3::action(head.method.as_str(), &call).to_owned(),
            "ecr" => head.headers["x-amz-target"]
                .to_str()
                .unwrap()
                .rsplit('.')
                .next()
                .unwrap()
                .to_owned(),
            _ => {
                call.params
                    .extend(url::form_urlencoded::parse(body).into_owned());
                call.get("Action").unwrap_or_default().to_owned()
            }
        };
        call
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.params.get(name).map(String::as_str)
    }

    pub fn need(&self, name: &str) -> Result<&str, Fault> {
        self.get(name)
            .ok_or_else(|| Fault::new("MissingParameter", name))
    }

    /// The values of `name.1`, `name.2` and so on.
    pub fn list(&self, name: &str) -> Vec<&str> {
        (1..)
            .map_while(|index| self.get(&format!("{name}.{index}")))
            .collect()
    }

    /// The parameters under `name.1.`, `name.2.` and so on, without that prefix.
    pub fn groups(&self, name: &str) -> Vec<Self> {
        let group = |index: usize| {
            let prefix = format!("{name}.{index}.");
            let inside = |(key, value): (&String, &String)| {
                Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()))
            };
            let params: BTreeMap<_, _> = self.params.iter().filter_map(inside).collect();
            (!params.is_empty()).then(|| Self {
                params,
                ..Self::default()
            })
        };
        (1..).map_while(group).collect()
    }

    /// The pairs under `name`, held to the limits that all services share.
    pub fn tags(&self, name: &str) -> Result<BTreeMap<String, String>, Fault> {
        let mut tags = BTreeMap::new();
        for tag in self.groups(name) {
            let (key, value) = (tag.need("Key")?, tag.get("Value").unwrap_or_default());
            let fits = key.len() <= 128 && value.len() <= 256 && !key.starts_with("aws:");
            let is_new = tags.insert(key.to_owned(), value.to_owned()).is_none();
            ensure(
                fits && is_new,
                "InvalidParameterValue",
                format!("tag {key}"),
            )?;
        }
        ensure(tags.len() <= 50, "TagLimitExceeded", "at most 50 tags")?;
        Ok(tags)
    }

    /// The status and the body.
    pub(super) fn reply(&self, answer: Answer) -> (u16, String) {
        let action = &self.action;
        let fault = match answer {
            Ok(Value::String(raw)) => return (200, raw),
            Ok(value) => {
                let inner = match self.service.as_str() {
                    "ec2" => xml(&value, Some("item")),
                    "route53" => xml(&value, None),
                    _ => format!(
                        "<{action}Result>{}</{action}Result>",
                        xml(&value, Some("member"))
                    ),
                };
                return (200, format!("<{action}Response>{inner}</{action}Response>"));
            }
            Err(fault) => fault,
        };
        let error = format!(
            "<Error><Code>{}</Code><Message>{}</Message></Error>",
            fault.code,
            escape(&fault.message)
        );
        let body = match self.service.as_str() {
            "ec2" => format!("<Response><Errors>{error}</Errors></Response>"),
            "s3" => error,
            _ => format!("<ErrorResponse>{error}</ErrorResponse>"),
        };
        (fault.status(), body)
    }
}

/// Without a `member` name, an array repeats the element that holds it.
fn xml(value: &Value, member: Option<&str>) -> String {
    let mut text = String::new();
    let mut element = |name: &str, value: &Value| {
        write!(text, "<{name}>{}</{name}>", xml(value, member)).unwrap()
    };
    match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                match value {
                    Value::Null => {}
                    Value::Array(items) if member.is_none() => {
                        items.iter().for_each(|item| element(name, item))
                    }
                    _ => element(name, value),
                }
            }
        }
        Value::Array(items) => items.iter().for_each(|item| element(member.unwrap(), item)),
        Value::String(plain) => return escape(plain),
        other => return other.to_string(),
    }
    text
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

/// The contents of every element called `name`.
pub(super) fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    let (open, close) = (format!("<{name}>"), format!("</{name}>"));
    xml.split(&open)
        .skip(1)
        .filter_map(|rest| Some(rest.split_once(&close)?.0))
        .collect()
}

/// Every value at a dotted path, through arrays.
pub fn values_at(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        Value::Null => BTreeSet::new(),
        Value::Array(items) => items
            .iter()
            .flat_map(|item| values_at(item, path))
            .collect(),
        Value::Object(_) => {
            let (first, rest) = path.split_once('.').unwrap_or((path, ""));
            values_at(&value[first], rest)
        }
        Value::String(text) => [text.clone()].into(),
        other => [other.to_string()].into(),
    }
}
