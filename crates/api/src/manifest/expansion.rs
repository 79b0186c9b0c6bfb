//! How much memory a text may take once it is read. A few lines of aliases can stand for gigabytes.

use serde_json::Value;
use serde_saphyr::Budget;

use super::{MAX_ALIAS_EXPANSION, MAX_BYTES, MAX_DEPTH, MAX_DOCUMENTS};

/// Bounds the memory that a file of very short values can take.
const MAX_VALUES: usize = 2_000_000;
/// The text that aliases may add, which leaves room for all the files that a pool can have.
const MAX_ALIASED_BYTES: usize = 16 << 20;
/// What a mapping allocates for its first key.
const MAPPING_BYTES: usize = 640;

/// The most keys and values that a text of `length` bytes may stand for.
pub(super) fn max_values(length: usize) -> usize {
    MAX_VALUES.min(MAX_ALIAS_EXPANSION + length / 4)
}

/// The limits for YAML of `length` bytes. They grow with it, so a small text takes little memory.
pub fn yaml_budget(length: usize) -> Option<Budget> {
    let values = max_values(length);
    let bytes = (2 * MAX_BYTES).min(MAX_ALIASED_BYTES + 2 * length);
    serde_saphyr::budget! {
        max_depth: MAX_DEPTH,
        max_documents: MAX_DOCUMENTS,
        max_nodes: values,
        max_events: 2 * values,
        max_total_scalar_bytes: bytes,
        max_recorded_anchor_events: (2 * values).min(MAX_VALUES / 2),
        max_recorded_anchor_bytes: bytes,
        enforce_alias_anchor_ratio: false,
    }
}

/// About how many keys and values a JSON text has, found without building them.
pub fn count_json_values(json: &[u8]) -> usize {
    let (mut count, mut quoted, mut escaped) = (0, false, false);
    for byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = quoted,
            b'"' => quoted = !quoted,
            b',' | b':' | b'[' | b'{' if !quoted => count += 1,
            _ => {}
        }
    }
    count
}

/// About how many bytes of memory `value` takes, for whoever keeps the values of many texts.
pub fn weight(value: &Value) -> usize {
    let within: usize = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| key.len() + weight(value));
            MAPPING_BYTES + fields.sum::<usize>()
        }
        _ => 0,
    };
    size_of::<Value>() + within
}
