//! Directories that are built once, by one process, and appear whole or not at all.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Error, failed_to};

/// A change of layout takes a new directory, so that different releases can share a cache.
const LAYOUT: &str = "v1";

#[derive(Clone, Debug)]
pub(crate) struct Cache {
    pub root: PathBuf,
}

pub(crate) enum Entry {
    Ready(PathBuf),
    Missing(Claim),
}

/// The sole right to build an entry.
pub(crate) struct Claim {
    destination: PathBuf,
    scratch: PathBuf,
    _lock: File,
}

impl Cache {
    pub fn entries(&self) -> PathBuf {
        self.root.join(LAYOUT)
    }

    /// Waits while another task or process builds the entry.
    pub async fn entry(&self, name: &str) -> Result<Entry, Error> {
        let destination = self.entries().join(name);
        if destination.is_dir() {
            return Ok(Entry::Ready(destination));
        }
        let unfinished = self.entries().join("unfinished");
        fs::create_dir_all(&unfinished).map_err(failed_to("create", &unfinished))?;
        let lock_path = unfinished.join(format!("{name}.lock"));
        let lock = File::create(&lock_path).map_err(failed_to("create", &lock_path))?;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                // A blocking wait could not be cancelled.
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                Err(TryLockError::Error(cause)) => {
                    return Err(failed_to("lock", &lock_path)(cause));
                }
            }
        }
        if destination.is_dir() {
            return Ok(Entry::Ready(destination));
        }
        let scratch = unfinished.join(name);
        fs::create_dir_all(&scratch).map_err(failed_to("create", &scratch))?;
        Ok(Entry::Missing(Claim {
            destination,
            scratch,
            _lock: lock,
        }))
    }
}

impl Claim {
    /// Kept from one attempt to the next, and removed with the first success.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Has `build` fill an empty directory, on a thread that holds the claim even if the caller gives up.
    pub async fn fill(
        self,
        build: impl FnOnce(&Path) -> Result<(), Error> + Send + 'static,
    ) -> Result<PathBuf, Error> {
        let failed = failed_to("build", &self.destination);
        let task = tokio::task::spawn_blocking(move || self.build_and_publish(build));
        task.await.map_err(|cause| failed(cause.into()))?
    }

    fn build_and_publish(
        self,
        build: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        let staging = self.scratch.join("staging");
        let _ = fs::remove_dir_all(&staging);
        fs::create_dir(&staging).map_err(failed_to("create", &staging))?;
        let published = build(&staging).and_then(|()| {
            let moved = sync_files(&staging).and_then(|()| fs::rename(&staging, &self.destination));
            moved.map_err(failed_to("write", &self.destination))
        });
        let _ = fs::remove_dir_all(if published.is_ok() {
            &self.scratch
        } else {
            &staging
        });
        published.map(|()| self.destination)
    }
}

/// Without this, a power cut could leave a published entry with empty programs.
fn sync_files(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let found = entry.metadata()?;
        if found.is_dir() {
            sync_files(&entry.path())?;
        } else if found.is_file() && found.len() > SMALL_FILE {
            File::open(entry.path())?.sync_data()?;
        }
    }
    Ok(())
}

/// Packages hold hundreds of licence and documentation files, which are not worth a flush each.
const SMALL_FILE: u64 = 16 * 1024;
