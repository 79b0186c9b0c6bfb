//! All that a simulated machine remembers: one private file in the home.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use hostel_api::names;
use hostel_machines::MachineId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Image;
use crate::home::{Error, failed_to, read_state, write_state};

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Stored {
    pub id: MachineId,
    pub instance_type: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<hostel_api::node_model::Declared>,
    /// Emptied once the payload is fetched.
    pub user_data: String,
    /// What the next boot runs.
    pub image: Option<Image>,
    /// PEM, as is the certificate.
    pub key: Option<String>,
    pub certificate: Option<String>,
    /// Set by a rotation, in place of the payload's authority.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trust: Option<hostel_trust::Trust>,
}

/// Cheap to clone.
#[derive(Clone)]
pub(super) struct Disk {
    path: PathBuf,
    contents: Arc<Mutex<Contents>>,
}

struct Contents {
    stored: Stored,
    /// A write that was under way when the machine was deleted must not bring the file back.
    detached: bool,
}

impl Disk {
    fn new(path: PathBuf, stored: Stored) -> Self {
        Self {
            path,
            contents: Arc::new(Mutex::new(Contents {
                stored,
                detached: false,
            })),
        }
    }

    pub async fn create(directory: &Path, stored: Stored) -> Result<Self, Error> {
        let disk = Self::new(path_of(directory, &stored.id), stored);
        disk.update(|_| ()).await?;
        Ok(disk)
    }

    /// `None` if it is missing or cannot be read.
    pub fn open(directory: &Path, id: &MachineId) -> Option<Self> {
        let path = path_of(directory, id);
        let stored = read_state(&path, FORMAT).ok()??;
        Some(Self::new(path, stored))
    }

    /// One that cannot be read is logged and left out, so that the others still run.
    pub async fn all(directory: &Path) -> Result<Vec<Self>, Error> {
        let listed = directory.to_owned();
        let list = move || {
            let entries = match fs::read_dir(&listed) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                entries => entries.map_err(failed_to("list", &listed))?,
            };
            let paths = entries.flatten().map(|entry| entry.path());
            let read = |path: PathBuf| {
                let stored =
                    read_state(&path, FORMAT).inspect_err(|error| tracing::warn!("{error}"));
                Some(Self::new(path, stored.ok()??))
            };
            Ok(paths
                .filter(|path| path.extension().is_some_and(|ending| ending == "json"))
                .filter_map(read)
                .collect())
        };
        unblocked(directory, list).await
    }

    pub fn read(&self) -> Stored {
        self.contents.lock().stored.clone()
    }

    /// Takes effect only once it is on disk.
    pub async fn update(
        &self,
        change: impl FnOnce(&mut Stored) + Send + 'static,
    ) -> Result<(), Error> {
        let disk = self.clone();
        let write = move || {
            let mut contents = disk.contents.lock();
            let mut stored = contents.stored.clone();
            change(&mut stored);
            if !contents.detached {
                write_state(&disk.path, FORMAT, &stored)?;
            }
            contents.stored = stored;
            Ok(())
        };
        unblocked(&self.path, write).await
    }

    pub fn detach(&self) {
        self.contents.lock().detached = true;
    }

    pub fn erase(directory: &Path, id: &MachineId) -> Result<(), Error> {
        let path = path_of(directory, id);
        match hostel_linux::file::remove(&path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(failed_to("remove", &path)(cause))
            }
            _ => Ok(()),
        }
    }
}

fn path_of(directory: &Path, id: &MachineId) -> PathBuf {
    directory.join(format!(
        "{}.json",
        names::digest(format!("{id}/{}", id.uid).as_bytes(), 32)
    ))
}

/// Hundreds of machines that each wait for the disk would stall the operator's other tasks.
async fn unblocked<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|cause| failed_to("use", path)(io::Error::other(cause)))?
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[tokio::test]
    async fn a_disk_opens_whole_where_its_machine_looks() {
        let directory = home().path().join("simulated");
        let [disk] = &Disk::all(&directory).await.unwrap()[..] else {
            panic!("expected one disk")
        };
        assert_opens::<Stored>(&path_of(&directory, &disk.read().id), FORMAT);
    }
}
