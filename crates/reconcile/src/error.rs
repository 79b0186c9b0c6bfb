//! A failed request, with what it was for.

use std::fmt::Write;

use crate::ObjectKey;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot {verb} {kind} {key}: {message}")]
pub struct Error {
    pub verb: &'static str,
    pub kind: String,
    pub key: ObjectKey,
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    pub message: String,
}

impl Error {
    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// The object changed since it was read, or exists already.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409)
    }
}

/// An error and its causes on one line, without the repeats of errors that quote their source.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut cause = error.source();
    while let Some(error) = cause {
        let part = error.to_string();
        if !text.contains(&part) {
            let _ = write!(text, ": {part}");
        }
        cause = error.source();
    }
    text
}
