//! The agent's own files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use hostel_linux::{Attempt, Result, file};
use serde::{Serialize, de::DeserializeOwned};

/// Where a file that is made anew at each boot goes.
pub(super) fn generated(name: &str) -> PathBuf {
    Path::new("/run/hostel").join(name)
}

pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    serde_json::from_slice(&fs::read(&path).on("read", &path)?).on("parse", &path)
}

/// Replaces the file at once, with one that only root can read.
pub fn write_json(path: impl AsRef<Path>, value: &impl Serialize) -> Result<()> {
    write(
        path.as_ref(),
        &serde_json::to_vec_pretty(value).on("encode", &path)?,
    )
}

pub(super) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory).on("make", directory)?;
    file::replace(path, contents, 0o600).on("write", path)
}
