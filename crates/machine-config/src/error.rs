//! What can be wrong with a configuration. Messages name fields and never quote file contents.

/// A configuration or payload that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct Error {
    place: String,
    problem: String,
}

impl Error {
    pub(crate) fn at(place: impl Into<String>, problem: impl ToString) -> Self {
        Self {
            place: place.into(),
            problem: problem.to_string(),
        }
    }

    /// Says which larger thing the faulty field belongs to.
    pub(crate) fn within(self, outer: &str) -> Self {
        Self {
            place: format!("{outer}, {}", self.place),
            ..self
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
