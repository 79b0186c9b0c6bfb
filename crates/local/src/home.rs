//! The directory that holds all local state, and the rules for writing into it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hostel_linux::file::{self, TEMPORARY_PREFIX};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MARKER: &str = "hostel-home.json";
const LAYOUT_VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot tell where to keep local state: set HOSTEL_HOME")]
    NoLocation,
    #[error("cannot {action} {}: {cause}{}", path.display(), hostel_packages::io_remedy(cause, "HOSTEL_HOME"))]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("{} holds files that are not hostel's; set HOSTEL_HOME to a new or empty directory", .0.display())]
    Foreign(PathBuf),
    #[error("{} was written by a newer hostel (format {found}, this one reads {known}); upgrade hostel", path.display())]
    Newer {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("{} is damaged ({cause}); restore it, or start again with `hostel down --purge`", path.display())]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
    #[error("cannot find a free port on {address}: {cause}")]
    NoPort { address: IpAddr, cause: io::Error },
}

/// For `map_err`: says what was being done to which file.
pub(crate) fn failed_to(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    let path = path.to_owned();
    move |cause| Error::Io {
        action,
        path,
        cause,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Home {
    path: PathBuf,
    id: String,
}

/// Held until dropped, or until the process dies.
#[derive(Debug)]
pub struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing alone would leave it held by any child that is between fork and exec.
        let _ = self.0.unlock();
    }
}

#[derive(Serialize, Deserialize)]
struct Marker {}

impl Home {
    /// `HOSTEL_HOME`, else `hostel` in the XDG data directory.
    pub fn from_env() -> Result<Self, Error> {
        let path = hostel_packages::user_directory("HOSTEL_HOME", "XDG_DATA_HOME", ".local/share");
        Self::at(path.ok_or(Error::NoLocation)?)
    }

    /// Touches nothing. Every spelling of one directory gives the same home, before and after it exists.
    pub fn at(path: impl AsRef<Path>) -> Result<Self, Error> {
        let given = path.as_ref();
        let absolute = std::path::absolute(given).map_err(failed_to("resolve", given))?;
        let mut path = PathBuf::new();
        for component in absolute.components() {
            if component == std::path::Component::ParentDir {
                path.pop();
            } else {
                path.push(component);
                path = path.canonicalize().unwrap_or(path);
            }
        }
        let mut id = hex::encode(Sha256::digest(path.as_os_str().as_bytes()));
        id.truncate(8);
        Ok(Self { path, id })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The management plane's admin kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.path.join("kubeconfig")
    }

    /// Eight hexadecimal digits that tell this home's links, rules and cgroups from those of other homes.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn exists(&self) -> bool {
        self.path.join(MARKER).exists()
    }

    /// Like `exists`, but a home that this user may not enter is an error.
    pub fn try_exists(&self) -> Result<bool, Error> {
        self.path
            .join(MARKER)
            .try_exists()
            .map_err(failed_to("look into", &self.path))
    }

    /// Makes the home if it is missing. A directory with other files in it is refused, as `purge` would delete them.
    pub fn create(&self) -> Result<(), Error> {
        let marker = self.path.join(MARKER);
        if read_state::<Marker>(&marker, LAYOUT_VERSION)?.is_some() {
            return Ok(());
        }
        create_private_dir(&self.path)?;
        // The marker is looked for again because another process may be creating the home too.
        if !self.contents()?.is_empty() && !self.exists() {
            return Err(Error::Foreign(self.path.clone()));
        }
        fs::set_permissions(&self.path, Permissions::from_mode(0o700))
            .map_err(failed_to("restrict", &self.path))?;
        write_state(&marker, LAYOUT_VERSION, &Marker {})
    }

    /// Deletes the home. Stop what runs from it first.
    pub fn purge(&self) -> Result<(), Error> {
        if !self.path.exists() {
            return Ok(());
        }
        let contents = self.contents()?;
        if !self.exists() {
            return match contents.is_empty() {
                true => Ok(()),
                false => Err(Error::Foreign(self.path.clone())),
            };
        }
        // The marker goes last, so that an interrupted purge can be repeated.
        for entry in contents.iter().chain([&self.path.join(MARKER)]) {
            let is_dir = entry.symlink_metadata().is_ok_and(|found| found.is_dir());
            let removed = if is_dir {
                fs::remove_dir_all(entry)
            } else {
                fs::remove_file(entry)
            };
            removed.map_err(failed_to("remove", entry))?;
        }
        // A home that is a mount point stays behind, empty.
        let _ = fs::remove_dir_all(&self.path);
        Ok(())
    }

    /// `None` if someone else holds the lock. Creates the home.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>, Error> {
        self.try_lock_by(name, File::try_lock)
    }

    /// Like [`Self::try_lock`], but others may hold it in this way too.
    pub fn try_lock_shared(&self, name: &str) -> Result<Option<Lock>, Error> {
        self.try_lock_by(name, File::try_lock_shared)
    }

    fn try_lock_by(
        &self,
        name: &str,
        lock: fn(&File) -> Result<(), TryLockError>,
    ) -> Result<Option<Lock>, Error> {
        self.create()?;
        let directory = self.path.join("locks");
        create_private_dir(&directory)?;
        let path = directory.join(name);
        let file = File::create(&path).map_err(failed_to("create", &path))?;
        match lock(&file) {
            Ok(()) => Ok(Some(Lock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(failed_to("lock", &path)(cause)),
        }
    }

    /// Waits for the lock.
    pub async fn lock(&self, name: &str) -> Result<Lock, Error> {
        loop {
            if let Some(lock) = self.try_lock(name)? {
                return Ok(lock);
            }
            // A blocking wait could not be cancelled.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// What is in the home apart from the marker and leftovers.
    fn contents(&self) -> Result<Vec<PathBuf>, Error> {
        let entries = fs::read_dir(&self.path).map_err(failed_to("read", &self.path))?;
        let counts = |entry: &fs::DirEntry| {
            let name = entry.file_name();
            name != MARKER
                && name != "lost+found"
                && !name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
        };
        Ok(entries.flatten().filter(counts).map(|e| e.path()).collect())
    }
}

/// Creates a directory and its parents for their owner only.
pub fn create_private_dir(path: &Path) -> Result<(), Error> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.map_err(failed_to("create", path))
}

/// Replaces a file so that readers, and a crash, see the old or the new contents and nothing between.
/// A file that is already right is left alone.
pub fn write_atomic(path: &Path, bytes: &[u8], mode: u32) -> Result<(), Error> {
    let has_mode =
        fs::metadata(path).is_ok_and(|found| found.permissions().mode() & 0o7777 == mode);
    if has_mode && fs::read(path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    let directory = path.parent().unwrap_or(Path::new("."));
    create_private_dir(directory)?;
    file::replace(path, bytes, mode).map_err(failed_to("write", path))
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    state: T,
}

/// Stores a value as JSON that only the owner can read, under a format version.
pub fn write_state<T: Serialize>(path: &Path, version: u32, state: &T) -> Result<(), Error> {
    let json = serde_json::to_vec_pretty(&Versioned { version, state })
        .map_err(|cause| failed_to("encode", path)(cause.into()))?;
    write_atomic(path, &json, 0o600)
}

/// Reads what `write_state` stored. `None` if there is no file; a format newer than `version` is refused.
pub fn read_state<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>, Error> {
    let json = match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.map_err(failed_to("read", path))?,
    };
    let damaged = |cause| Error::Damaged {
        path: path.to_owned(),
        cause,
    };
    let stored: Versioned<serde_json::Value> = serde_json::from_slice(&json).map_err(damaged)?;
    if stored.version > version {
        return Err(Error::Newer {
            path: path.to_owned(),
            found: stored.version,
            known: version,
        });
    }
    serde_json::from_value(stored.state)
        .map(Some)
        .map_err(damaged)
}

/// A TCP port that is free now and that this process has not handed out before.
///
/// It lies below the kernel's ephemeral range, where no outgoing connection can take it while its server is stopped.
pub fn free_port(address: IpAddr) -> Result<u16, Error> {
    static HANDED_OUT: parking_lot::Mutex<Vec<u16>> = parking_lot::Mutex::new(Vec::new());
    let mut handed_out = HANDED_OUT.lock();
    let mut cause = io::Error::from(ErrorKind::AddrInUse);
    for _ in 0..1000 {
        let port = rand::random_range(12_000..30_000);
        if handed_out.contains(&port) {
            continue;
        }
        match TcpListener::bind((address, port)) {
            Ok(_) => {
                // Old ports were bound long ago or given up, and the range must not run dry.
                if handed_out.len() == 1000 {
                    handed_out.remove(0);
                }
                handed_out.push(port);
                return Ok(port);
            }
            Err(error) => cause = error,
        }
    }
    Err(Error::NoPort { address, cause })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_names_the_same_home() {
        let dir = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(dir.path(), dir.path().join("link")).unwrap();
        let before = Home::at(dir.path().join("link/./x/../home/")).unwrap();
        before.create().unwrap();
        assert_eq!(before, Home::at(dir.path().join("home")).unwrap());
        assert_ne!(before.id(), Home::at(dir.path()).unwrap().id());
    }

    #[test]
    fn a_directory_with_other_files_is_neither_adopted_nor_purged() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("thesis.tex"), "").unwrap();
        let home = Home::at(dir.path()).unwrap();
        assert!(matches!(home.create(), Err(Error::Foreign(_))));
        assert!(matches!(home.purge(), Err(Error::Foreign(_))));
        assert!(dir.path().join("thesis.tex").exists());
    }

    #[test]
    fn purge_removes_the_home_but_follows_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::at(dir.path().join("home")).unwrap();
        home.create().unwrap();
        write_atomic(&dir.path().join("outside/file"), b"x", 0o600).unwrap();
        std::os::unix::fs::symlink(dir.path().join("outside"), home.path().join("link")).unwrap();
        home.purge().unwrap();
        home.purge().unwrap();
        assert!(!home.path().exists());
        assert!(dir.path().join("outside/file").exists());
    }

    #[test]
    fn state_is_private_and_versioned() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a/state.json");
        assert_eq!(read_state::<u8>(&path, 1).unwrap(), None);
        write_state(&path, 2, &7).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(read_state::<u8>(&path, 2).unwrap(), Some(7));
        assert!(matches!(
            read_state::<String>(&path, 1),
            Err(Error::Newer { found: 2, .. })
        ));
        fs::write(&path, "{").unwrap();
        assert!(matches!(
            read_state::<u8>(&path, 2),
            Err(Error::Damaged { .. })
        ));
    }

    #[test]
    fn a_lock_has_one_holder() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::at(dir.path()).unwrap();
        let held = home.try_lock("up").unwrap();
        assert!(held.is_some() && home.try_lock("up").unwrap().is_none());
        drop(held);
        assert!(home.try_lock("up").unwrap().is_some());
    }

    #[test]
    fn ports_are_not_handed_out_twice() {
        let port = |_| free_port([127, 0, 0, 1].into()).unwrap();
        let ports: std::collections::BTreeSet<u16> = (0..500).map(port).collect();
        assert_eq!(ports.len(), 500);
    }
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn the_marker_opens() {
        assert_opens::<Marker>(&home().path().join(MARKER), LAYOUT_VERSION);
    }
}
