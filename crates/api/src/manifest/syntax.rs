//! From bytes to values: encodings, YAML, JSON and their limits.

use std::borrow::Cow;

use serde_json::Value;
use serde_saphyr::{Error as YamlError, budget::BudgetBreach};

use super::{
    MAX_ALIAS_EXPANSION, MAX_BYTES, MAX_DEPTH, MAX_DOCUMENTS,
    expansion::{count_json_values, max_values, yaml_budget},
};

/// The documents that are not empty, or what is wrong.
pub(super) fn values(bytes: &[u8]) -> Result<Vec<Value>, String> {
    if bytes.len() > MAX_BYTES {
        return Err(format!("larger than {} MiB; split it", MAX_BYTES >> 20));
    }
    // Joining files that each begin with a byte order mark leaves marks at the start of lines.
    let text = decode_text(bytes)?.replace("\n\u{feff}", "\n");
    let mut values = match json_stream(&text) {
        Some(values) => values,
        None => serde_saphyr::from_multiple_with_options(&text, yaml_options(text.len()))
            .map_err(|error| explain(&error, &text))?,
    };
    values.retain(|value| !value.is_null());
    if values.len() > MAX_DOCUMENTS {
        return Err(too_many_documents());
    }
    if values.iter().any(|value| depth(value) > MAX_DEPTH) {
        return Err(too_deep());
    }
    Ok(values)
}

/// The text of a file that a user has saved: UTF-8, unless a byte order mark says otherwise.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let is_bad =
        |character| character == '\0' || is_malformed && character == char::REPLACEMENT_CHARACTER;
    match text.lines().position(|line| line.contains(is_bad)) {
        Some(index) => Err(format!(
            "line {}: not UTF-8 or UTF-16 text; save the file as UTF-8",
            index + 1
        )),
        None => Ok(text),
    }
}

/// YAML reads one JSON object, but not several in a row, which is what `jq` prints.
fn json_stream(text: &str) -> Option<Vec<Value>> {
    if !text.trim_start().starts_with('{')
        || count_json_values(text.as_bytes()) > max_values(text.len())
    {
        return None;
    }
    let stream = serde_json::Deserializer::from_str(text).into_iter();
    stream
        .take(MAX_DOCUMENTS + 1)
        .collect::<Result<_, _>>()
        .ok()
}

fn yaml_options(length: usize) -> serde_saphyr::Options {
    serde_saphyr::options! {
        budget: yaml_budget(length),
        alias_limits: serde_saphyr::alias_limits! {
            max_total_replayed_events: MAX_ALIAS_EXPANSION,
        },
        // As for kubectl, `mode: 0644` is octal.
        legacy_octal_numbers: true,
        // A snippet would show the lines around the error, which may be a Secret's.
        with_snippet: false,
    }
}

fn explain(error: &YamlError, text: &str) -> String {
    let Some(at) = error.location() else {
        return problem(error);
    };
    let (line, column) = (at.line(), at.column());
    let mut message = format!("line {line}, column {column}: {}", problem(error));
    // Text copied from a web page often has them, and no editor shows them.
    let mut before = text.lines().take(line as usize);
    if let Some(index) = before.position(|line| line.contains('\u{a0}')) {
        message += &format!(" (line {} has a no-break space)", index + 1);
    }
    message
}

/// The library's own messages may quote the input, so only the scanner's fixed ones are passed on.
fn problem(error: &YamlError) -> String {
    match error.without_snippet() {
        YamlError::AliasError { error, .. } => problem(error),
        YamlError::ExternalMessage { msg, .. } => {
            format!("not valid YAML: {msg}; check the indentation and the quotes")
        }
        YamlError::DuplicateMappingKey { .. } => {
            "this key appears twice; remove one, or put --- between two objects".to_owned()
        }
        YamlError::UnknownAnchor { .. } => {
            "an alias has no anchor; if * begins a value, put the value in quotes".to_owned()
        }
        YamlError::Budget { breach, .. } => match breach {
            BudgetBreach::Depth { .. } => too_deep(),
            BudgetBreach::Documents { .. } => too_many_documents(),
            _ => "too many values, or aliases that expand to too much; split the file".to_owned(),
        },
        YamlError::AliasReplayLimitExceeded { .. }
        | YamlError::AliasReplayStackDepthExceeded { .. } => {
            format!("aliases expand to more than {MAX_ALIAS_EXPANSION} values; use fewer")
        }
        _ => "this has no JSON equivalent; use plain keys and put odd values in quotes".to_owned(),
    }
}

fn too_deep() -> String {
    format!("nested more than {MAX_DEPTH} levels deep")
}

fn too_many_documents() -> String {
    format!("more than {MAX_DOCUMENTS} documents; split the file")
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
