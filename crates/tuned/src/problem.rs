//! Where in which profile something is wrong.

use std::fmt;

/// A line of a profile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub profile: String,
    /// Counted from 1; 0 stands for the profile as a whole.
    pub line: usize,
}

impl Location {
    pub(crate) fn new(profile: &str, line: usize) -> Self {
        Self {
            profile: profile.to_owned(),
            line,
        }
    }

    pub(crate) fn problem(&self, message: impl Into<String>) -> Problem {
        Problem {
            at: self.clone(),
            message: message.into(),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "profile {}", quote(&self.profile))?;
        if self.line > 0 {
            write!(f, ", line {}", self.line)?;
        }
        Ok(())
    }
}

/// An error or a warning.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{at}: {message}")]
pub struct Problem {
    pub at: Location,
    pub message: String,
}

/// A user's text as it appears in a message: quoted, escaped and short.
pub(crate) fn quote(text: &str) -> String {
    let short = &text[..text.floor_char_boundary(80)];
    let more = if short.len() < text.len() { "..." } else { "" };
    format!("{short:?}{more}")
}
