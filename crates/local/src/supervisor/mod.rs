//! One detached daemon for each home, which keeps the home's processes running.
//!
//! Units are stored in the home and write their logs themselves, so they outlive the daemon, and its successor adopts them.

mod client;
mod daemon;
mod keeper;
mod log;
pub(crate) mod process;
pub(crate) mod protocol;
#[cfg(test)]
mod tests;
mod unit;

use std::io;
use std::path::PathBuf;

pub use client::{Supervisor, repoint, running_units, stop};
pub use daemon::serve;
pub use unit::{Exit, Restart, Unit, UnitState};

use crate::home::{self, Home};

/// Held by the daemon for as long as it lives.
const LOCK: &str = "supervisor";
/// The daemon's own log, which no unit may be named after.
const DAEMON_LOG: &str = "supervisor";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Home(#[from] home::Error),
    #[error(
        "{0:?} cannot name a process: use up to 200 lowercase letters, digits, dots, dashes and underscores"
    )]
    InvalidName(String),
    #[error("cannot reach hostel's supervisor ({0}); `hostel up` starts it")]
    Unreachable(io::Error),
    #[error("hostel's supervisor did not start: {0}")]
    NotStarted(String),
    #[error("hostel is shutting down; try again when `hostel down` has finished")]
    ShuttingDown,
    #[error("`hostel down` has stopped this home; `hostel up` resumes it")]
    Stopped,
    #[error("{0}")]
    Refused(String),
}

pub fn log_path(home: &Home, unit: &str) -> PathBuf {
    home.path().join("logs").join(format!("{unit}.log"))
}

fn directory(home: &Home) -> PathBuf {
    home.path().join("supervisor")
}
