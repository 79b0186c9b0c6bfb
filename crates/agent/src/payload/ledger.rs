//! What payloads have written on this node, and what was there before.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use hostel_api::{names, node_spec::V1};
use hostel_machine_config::{INVENTORY_PATH, Inventory};
use serde::{Deserialize, Serialize};

use super::root::{Owner, Root, Staged, absent_is_none, inspect, mode_of, set_attributes};

pub(super) const LEDGER_DIR: &str = "/var/lib/hostel/payload";
const LEDGER_FILE: &str = "ledger.json";

/// How to undo a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "undo", rename_all = "camelCase")]
pub(super) enum Undo {
    RemoveFile,
    /// From the copy in the ledger's directory.
    RestoreFile,
    RemoveDirectory,
    RestoreDirectory {
        mode: u32,
        owner: Owner,
    },
}

impl Undo {
    pub fn is_for_directory(self) -> bool {
        matches!(self, Self::RemoveDirectory | Self::RestoreDirectory { .. })
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: V1,
    paths: BTreeMap<String, Undo>,
}

/// A path is entered and saved before it is first written, and leaves only after it was undone,
/// so every step can be repeated after a crash.
pub(super) struct Ledger<'a> {
    root: &'a Root<'a>,
    directory: PathBuf,
    stored: Stored,
    unsaved: bool,
    /// Copies that can go once the ledger is saved without them.
    spent: Vec<PathBuf>,
}

impl<'a> Ledger<'a> {
    pub fn open(root: &'a Root<'a>) -> io::Result<Self> {
        let directory = root.follow(LEDGER_DIR)?;
        directory.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)?;
        let stored = match absent_is_none(fs::read(directory.join(LEDGER_FILE)))? {
            Some(json) => serde_json::from_slice(&json)?,
            None => written_by_ignition(root)?,
        };
        let directory_has_ledger = directory.join(LEDGER_FILE).exists();
        Ok(Self {
            root,
            directory,
            // Ignition's files are known only until the inventory is replaced.
            unsaved: !directory_has_ledger,
            stored,
            spent: Vec::new(),
        })
    }

    pub fn paths(&self) -> &BTreeMap<String, Undo> {
        &self.stored.paths
    }

    fn copy_of(&self, path: &str) -> PathBuf {
        self.directory.join(names::digest(path.as_bytes(), 32))
    }

    /// Notes what is at `path`, unless a payload has written it before.
    pub fn remember(&mut self, path: &str, as_directory: bool) -> io::Result<()> {
        if self.stored.paths.contains_key(path) {
            return Ok(());
        }
        let location = if as_directory {
            self.root.follow(path)?
        } else {
            self.root.locate(path)?
        };
        let undo = match (inspect(&location)?, as_directory) {
            (None, true) => Undo::RemoveDirectory,
            (None, false) => Undo::RemoveFile,
            (Some(found), true) if found.is_dir() => Undo::RestoreDirectory {
                mode: mode_of(&found),
                owner: Owner::of(&found),
            },
            (Some(found), false) if found.is_file() || found.is_symlink() => {
                Staged::copy(&location, self.copy_of(path))?.commit()?;
                Undo::RestoreFile
            }
            (Some(_), true) => return Err(io::Error::other("a file is in the way")),
            (Some(_), false) => {
                return Err(io::Error::other("a directory or device is in the way"));
            }
        };
        self.stored.paths.insert(path.to_owned(), undo);
        self.unsaved = true;
        Ok(())
    }

    /// Puts back what was at `path` before any payload.
    pub fn undo(&mut self, path: &str) -> io::Result<()> {
        match self.stored.paths.get(path).copied() {
            None => return Ok(()),
            Some(Undo::RemoveFile) => {
                // Looked at first: a read-only file system refuses even to remove nothing.
                let location = self.root.locate(path)?;
                if inspect(&location)?.is_some() {
                    fs::remove_file(location)?;
                }
            }
            Some(Undo::RestoreFile) => {
                let (copy, location) = (self.copy_of(path), self.root.locate(path)?);
                if !is_copy(&copy, &location)? {
                    Staged::copy(&copy, location)?.commit()?;
                }
                self.spent.push(copy);
            }
            // It stays if others have put something in it since.
            Some(Undo::RemoveDirectory) => drop(fs::remove_dir(self.root.follow(path)?)),
            Some(Undo::RestoreDirectory { mode, owner }) => {
                absent_is_none(set_attributes(&self.root.follow(path)?, mode, owner))?;
            }
        }
        self.stored.paths.remove(path);
        self.unsaved = true;
        Ok(())
    }

    pub fn save(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.unsaved) {
            let json = serde_json::to_vec(&self.stored)?;
            Staged::file(
                self.directory.join(LEDGER_FILE),
                &json,
                0o600,
                self.root.owner,
            )?
            .commit()?;
        }
        self.spent.drain(..).try_for_each(fs::remove_file)
    }
}

/// Ignition keeps no copy of what it replaces, so these can only be removed.
fn written_by_ignition(root: &Root) -> io::Result<Stored> {
    let Some(json) = absent_is_none(fs::read(root.follow(INVENTORY_PATH)?))? else {
        return Ok(Stored::default());
    };
    let paths = serde_json::from_slice::<Inventory>(&json)?
        .paths
        .into_iter();
    Ok(Stored {
        version: V1,
        paths: paths.map(|path| (path, Undo::RemoveFile)).collect(),
    })
}

/// Whether `other` is a file or link just like `original`.
fn is_copy(original: &std::path::Path, other: &std::path::Path) -> io::Result<bool> {
    let Some((a, b)) = inspect(original)?.zip(inspect(other)?) else {
        return Ok(false);
    };
    let attributes = |found| {
        (
            fs::Metadata::file_type(found),
            mode_of(found),
            Owner::of(found),
        )
    };
    Ok(attributes(&a) == attributes(&b)
        && match a.is_symlink() {
            true => fs::read_link(original)? == fs::read_link(other)?,
            false => fs::read(original)? == fs::read(other)?,
        })
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{opens_whole_until_later, path, text};

    use super::*;
    use crate::payload::{apply, tests::with_files};

    #[test]
    fn what_a_release_wrote_on_a_node_is_undone() {
        opens_whole_until_later::<Stored>(&text(&format!("node{LEDGER_DIR}/{LEDGER_FILE}")));
        let disk = tempfile::tempdir().unwrap();
        let mut copy = std::process::Command::new("cp");
        let copied = copy.arg("-R").arg(path("node")).arg(disk.path()).status();
        assert!(copied.unwrap().success());
        let root = disk.path().join("node");
        let read = |name| fs::read_to_string(root.join(name)).ok();
        assert!(read("etc/kept/greeting").is_some());
        assert_eq!(read("etc/nsswitch.conf").unwrap(), "hosts: files dns\n");

        apply(&with_files("next", &[]), &root).unwrap();
        assert!(!root.join("etc/kept").exists());
        assert!(
            read("etc/nsswitch.conf")
                .unwrap()
                .starts_with("passwd: files")
        );
    }
}
