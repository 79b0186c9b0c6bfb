//! What to run, how it is doing, and where that is stored.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::Error;
use crate::home::{self, Home};

const FORMAT: u32 = 1;

/// A process to keep running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    pub name: String,
    pub program: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub restart: Restart,
    /// At shutdown, lower orders stop first, and equal ones together.
    pub stop_order: i32,
    /// The time from SIGTERM to SIGKILL.
    pub stop_timeout_seconds: u64,
    /// Changing it restarts the process; for instance a hash of the files that it reads once.
    pub revision: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Restart {
    Always,
    /// Any other end is final, until the unit changes or the next daemon starts.
    OnExitCode(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The process was adopted from an earlier daemon, so its status went to another parent.
    Unknown,
    NotStarted(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnitState {
    pub name: String,
    pub pid: Option<u32>,
    pub running: bool,
    /// False once the process has ended for good, true while it runs or waits to be restarted.
    pub wanted: bool,
    pub restarts: u32,
    pub last_exit: Option<Exit>,
    /// The last lines of the log. Only `Supervisor::state` fills it.
    pub log_tail: String,
    pub log: PathBuf,
}

impl Unit {
    pub fn new(name: impl Into<String>, program: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            program: program.into(),
            args: Vec::new(),
            env: BTreeMap::new(),
            restart: Restart::Always,
            stop_order: 0,
            stop_timeout_seconds: 10,
            revision: String::new(),
        }
    }

    pub(super) fn store(&self, home: &Home) -> Result<(), Error> {
        Ok(home::write_state(&file_of(home, &self.name), FORMAT, self)?)
    }

    pub fn load(home: &Home, name: &str) -> Result<Option<Self>, home::Error> {
        home::read_state(&file_of(home, name), FORMAT)
    }

    /// Every stored unit, or why it cannot be read.
    pub(super) fn stored(home: &Home) -> Vec<Result<Self, home::Error>> {
        let files = fs::read_dir(super::directory(home))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let units = files.filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == "json")
        });
        units
            .filter_map(|path| home::read_state(&path, FORMAT).transpose())
            .collect()
    }
}

pub(super) fn file_of(home: &Home, name: &str) -> PathBuf {
    super::directory(home).join(format!("{name}.json"))
}

/// Names become file names.
pub(super) fn check_name(name: &str) -> Result<(), Error> {
    let is_plain = name
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_'));
    if is_plain
        && (1..=200).contains(&name.len())
        && !name.starts_with('.')
        && name != super::DAEMON_LOG
    {
        Ok(())
    } else {
        Err(Error::InvalidName(name.to_owned()))
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::Unknown => write!(f, "ended"),
            Self::NotStarted(reason) => write!(f, "could not start: {reason}"),
        }
    }
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn units_open_whole() {
        let units = Unit::stored(&home());
        assert_eq!(units.len(), 3);
        for unit in units {
            assert_opens::<Unit>(&file_of(&home(), &unit.unwrap().name), FORMAT);
        }
    }
}
