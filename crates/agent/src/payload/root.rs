//! A node's file system, seen from wherever its root directory is.

use std::{
    fs::{self, File, Metadata, OpenOptions, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown, symlink},
    path::{Component, Path, PathBuf},
};

use hostel_api::names;
use hostel_machine_config::Account;

/// As many as the kernel follows.
const MAX_LINKS: u32 = 40;

#[derive(Debug, thiserror::Error)]
#[error("cannot write {path}: {problem}")]
pub struct ApplyError {
    /// As the node sees it.
    path: String,
    problem: io::Error,
}

/// Names the node's path that an operation was about.
pub(super) fn about<T>(
    path: &str,
    operation: impl FnOnce() -> io::Result<T>,
) -> Result<T, ApplyError> {
    operation().map_err(|problem| ApplyError {
        path: path.to_owned(),
        problem,
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Owner {
    pub uid: u32,
    gid: u32,
}

impl Owner {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            uid: metadata.uid(),
            gid: metadata.gid(),
        }
    }
}

pub(super) struct Root<'a> {
    directory: &'a Path,
    /// Who stands for the node's root user: on a real node, root itself.
    pub owner: Owner,
}

impl<'a> Root<'a> {
    pub fn open(directory: &'a Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        Ok(Self {
            directory,
            owner: Owner::of(&fs::metadata(directory)?),
        })
    }

    /// Where `path` is, with every link in it followed as the node would: never out of the root.
    pub fn follow(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let mut inside = PathBuf::new();
        self.walk(&mut inside, path.as_ref(), &mut 0)?;
        Ok(self.directory.join(inside))
    }

    /// Like [`follow`](Self::follow), but a link at the end is the thing meant.
    pub fn locate(&self, path: &str) -> io::Result<PathBuf> {
        let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok(self.follow(parent)?.join(name))
    }

    fn walk(&self, inside: &mut PathBuf, path: &Path, links: &mut u32) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir => inside.clear(),
                Component::ParentDir => drop(inside.pop()),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    let here = self.directory.join(&*inside).join(name);
                    if !inspect(&here)?.is_some_and(|metadata| metadata.is_symlink()) {
                        inside.push(name);
                    } else if *links == MAX_LINKS {
                        return Err(io::Error::other("too many levels of symbolic links"));
                    } else {
                        *links += 1;
                        self.walk(inside, &fs::read_link(here)?, links)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn owner(&self, user: Option<&Account>, group: Option<&Account>) -> io::Result<Owner> {
        Ok(Owner {
            uid: user.map_or(Ok(self.owner.uid), |user| self.id(user, "/etc/passwd"))?,
            gid: group.map_or(Ok(self.owner.gid), |group| self.id(group, "/etc/group"))?,
        })
    }

    fn id(&self, account: &Account, database: &str) -> io::Result<u32> {
        let name = match account {
            Account::Id(id) => return Ok(*id),
            Account::Name(name) => name,
        };
        let text = absent_is_none(fs::read_to_string(self.follow(database)?))?.unwrap_or_default();
        let id = text.lines().find_map(|line| {
            let mut fields = line.split(':');
            fields.next().filter(|first| first == name)?;
            fields.nth(1)?.parse().ok()
        });
        id.ok_or_else(|| io::Error::other(format!("{database} has no {name}; give a numeric id")))
    }
}

pub(super) fn absent_is_none<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// What is at `path` itself, if anything.
pub(super) fn inspect(path: &Path) -> io::Result<Option<Metadata>> {
    absent_is_none(fs::symlink_metadata(path))
}

pub(super) fn mode_of(metadata: &Metadata) -> u32 {
    metadata.mode() & 0o7777
}

pub(super) fn set_attributes(directory: &Path, mode: u32, owner: Owner) -> io::Result<()> {
    let now = fs::metadata(directory)?;
    if Owner::of(&now) != owner {
        lchown(directory, Some(owner.uid), Some(owner.gid))?;
    }
    if mode_of(&now) != mode {
        fs::set_permissions(directory, Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// A complete file or link beside its destination, waiting to replace it in one step.
pub(super) struct Staged {
    temporary: PathBuf,
    destination: PathBuf,
}

impl Staged {
    /// The temporary name is derived, so the next attempt clears away what a crash left.
    fn beside(destination: PathBuf) -> io::Result<Self> {
        let name = destination
            .file_name()
            .unwrap_or_default()
            .as_encoded_bytes();
        let temporary = destination.with_file_name(format!(".hostel-{}", names::digest(name, 16)));
        absent_is_none(fs::remove_file(&temporary))?;
        Ok(Self {
            temporary,
            destination,
        })
    }

    pub fn file(
        destination: PathBuf,
        contents: &[u8],
        mode: u32,
        owner: Owner,
    ) -> io::Result<Self> {
        let staged = Self::beside(destination)?;
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&staged.temporary)?;
        file.write_all(contents)?;
        fchown(&file, Some(owner.uid), Some(owner.gid))?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        Ok(staged)
    }

    pub fn link(destination: PathBuf, target: &Path, owner: Owner) -> io::Result<Self> {
        let staged = Self::beside(destination)?;
        symlink(target, &staged.temporary)?;
        lchown(&staged.temporary, Some(owner.uid), Some(owner.gid))?;
        Ok(staged)
    }

    /// A copy of the file or link at `source`, with its mode and owner.
    pub fn copy(source: &Path, destination: PathBuf) -> io::Result<Self> {
        let metadata = fs::symlink_metadata(source)?;
        let owner = Owner::of(&metadata);
        if metadata.is_symlink() {
            Self::link(destination, &fs::read_link(source)?, owner)
        } else {
            Self::file(destination, &fs::read(source)?, mode_of(&metadata), owner)
        }
    }

    pub fn commit(self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.destination)?;
        self.destination
            .parent()
            .map_or(Ok(()), |parent| File::open(parent)?.sync_all())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}
