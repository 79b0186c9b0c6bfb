//! Reading the descriptions that `create infra` and `create iam` print.

use std::path::Path;

use hostel_api::name_syntax::is_dns_label;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// A JSON object whose keys match in any case, as HyperShift reads them. Errors quote no value: one is a private key.
pub(crate) struct Fields<'a> {
    path: String,
    fields: &'a Map<String, Value>,
}

pub(crate) fn read<T>(flag: &str, path: &Path, parse: impl Fn(&Fields) -> Result<T>) -> Result<T> {
    let values = hostel_api::manifest::read_values(path)
        .map_err(|error| Error::invalid(format!("{flag} {error}")))?;
    match values.as_slice() {
        [Value::Object(fields)] => parse(&Fields {
            path: String::new(),
            fields,
        }),
        _ => Err(Error::invalid("the file must hold one JSON object")),
    }
    .map_err(|error| error.about(format_args!("{flag} {}", path.display())))
}

impl<'a> Fields<'a> {
    fn get(&self, key: &str) -> Option<&'a Value> {
        let in_any_case = || {
            Some(
                self.fields
                    .iter()
                    .find(|(name, _)| name.eq_ignore_ascii_case(key))?
                    .1,
            )
        };
        self.fields
            .get(key)
            .or_else(in_any_case)
            .filter(|value| !value.is_null())
    }

    pub fn error(&self, key: &str, problem: &str) -> Error {
        Error::invalid(format!("{}{key} {problem}", self.path))
    }

    /// Empty if absent.
    pub fn text(&self, key: &str) -> Result<String> {
        let text = self.get(key).map_or(Some(""), Value::as_str);
        text.map(str::to_owned)
            .ok_or_else(|| self.error(key, "must be a string"))
    }

    pub fn checked(
        &self,
        key: &str,
        expected: &str,
        is_valid: impl Fn(&str) -> bool,
    ) -> Result<String> {
        match self.text(key)? {
            text if is_valid(&text) => Ok(text),
            text if text.is_empty() => {
                Err(self.error(key, &format!("is missing; it must be {expected}")))
            }
            _ => Err(self.error(key, &format!("must be {expected}"))),
        }
    }

    pub fn label(&self, key: &str) -> Result<String> {
        self.checked(
            key,
            "a name of lowercase letters, digits and dashes",
            is_dns_label,
        )
    }

    pub fn id(&self, key: &str, prefix: &str) -> Result<String> {
        self.checked(key, &format!("an ID that begins with {prefix}"), |text| {
            text.starts_with(prefix) && is_dns_label(text)
        })
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        self.get(key)
            .map_or(Some(false), Value::as_bool)
            .ok_or_else(|| self.error(key, "must be true or false"))
    }

    fn nested(&self, key: &str, value: Option<&'a Value>) -> Result<Self> {
        let fields = value
            .and_then(Value::as_object)
            .ok_or_else(|| self.error(key, "must be an object"))?;
        Ok(Self {
            path: format!("{}{key}.", self.path),
            fields,
        })
    }

    pub fn object(&self, key: &str) -> Result<Self> {
        self.nested(key, self.get(key))
    }

    pub fn objects(&self, key: &str) -> Result<Vec<Self>> {
        let items = self
            .get(key)
            .map_or(Some(&[][..]), |value| value.as_array().map(Vec::as_slice));
        let items = items.ok_or_else(|| self.error(key, "must be a list"))?;
        items
            .iter()
            .enumerate()
            .map(|(index, item)| self.nested(&format!("{key}[{index}]"), Some(item)))
            .collect()
    }
}
