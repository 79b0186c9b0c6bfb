use std::{fmt::Display, io, path::Path};

/// A failed request to the operating system, with what it was for.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    pub action: String,
    pub cause: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Says what a call was trying to do, in words that follow "cannot".
pub trait Attempt<T>: Sized {
    fn to(self, action: impl Display) -> Result<T>;

    fn on(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.to(format_args!("{verb} {}", path.as_ref().display()))
    }
}

impl<T, E: Into<io::Error>> Attempt<T> for std::result::Result<T, E> {
    fn to(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error {
            action: action.to_string(),
            cause: cause.into(),
        })
    }
}

impl Error {
    /// Turns "no such file" into `None`.
    pub fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.cause.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}
