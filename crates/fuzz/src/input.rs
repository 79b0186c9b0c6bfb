//! From a fuzzer's bytes to what parsers take.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::NamedTempFile;

pub fn text(input: &[u8]) -> Option<&str> {
    str::from_utf8(input).ok()
}

/// Texts with form feeds between them. Those that are missing are empty.
pub fn texts<const N: usize>(input: &[u8]) -> Option<[&str; N]> {
    let mut parts = text(input)?.splitn(N, '\u{c}');
    Some([(); N].map(|()| parts.next().unwrap_or_default()))
}

pub fn json<T: DeserializeOwned>(input: &[u8]) -> Option<T> {
    serde_json::from_slice(input).ok()
}

pub fn file(input: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(input).unwrap();
    file
}

pub fn gzip(input: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(input).unwrap();
    encoder.finish().unwrap()
}

/// serde_json may read a fraction back with another last digit, so these spoil a round trip.
pub fn has_fraction(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_fraction),
        Value::Object(fields) => fields.values().any(has_fraction),
        other => other.is_f64(),
    }
}
