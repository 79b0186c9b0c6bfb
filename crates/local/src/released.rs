//! The home of a release.

use std::path::Path;

use hostel_testkit::released::{assert_keeps, later, path};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::home::{self, Home};

/// For reading only.
pub fn home() -> Home {
    Home::at(path("home")).unwrap()
}

/// Fails unless a reader of `version` opens the state file whole, and refuses a later one.
#[track_caller]
pub fn assert_opens<T: Serialize + DeserializeOwned>(file: &Path, version: u32) {
    let frozen = std::fs::read_to_string(file).unwrap();
    let state: T = home::read_state(file, version).unwrap().unwrap();
    let whole: Value = serde_json::from_str(&frozen).unwrap();
    assert_keeps(&json!(state), &whole["state"]);

    let copy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&copy, later(&frozen)).unwrap();
    let refusal = home::read_state::<T>(copy.path(), version);
    assert!(matches!(refusal, Err(home::Error::Newer { .. })));
}
