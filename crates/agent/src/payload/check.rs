//! Whether a payload could be written, found out without writing any of it.

use std::{collections::BTreeMap, io, path::Path};

use hostel_machine_config::{Account, Entry, EntryKind, Payload};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::{
    apply::entries_for,
    ledger::{LEDGER_DIR, Ledger},
    root::{ApplyError, Root, about, inspect},
};

/// Finds unknown owners, paths that the machine has another use for, and read-only or full disks.
/// `new_users` will exist by then, each with a group of its name.
pub(crate) fn check(
    payload: &Payload,
    root: &Path,
    new_users: &[String],
) -> Result<(), ApplyError> {
    let root = about("/", || Root::open(root))?;
    let ledger = about(LEDGER_DIR, || Ledger::open(&root))?;
    // All files are staged at once, so their sizes add up on each file system.
    let mut needed = BTreeMap::new();
    for (path, entry) in entries_for(payload, &root)? {
        // What an earlier payload wrote makes way, even where a file becomes a directory.
        let is_ours = |path: &Path| {
            let undo = path.to_str().and_then(|path| ledger.paths().get(path));
            undo.copied()
        };
        let mut above = Path::new(&path).ancestors().skip(1);
        let replaces_ours = is_ours(Path::new(&path)).is_some();
        let is_below_our_file =
            above.any(|it| is_ours(it).is_some_and(|it| !it.is_for_directory()));
        about(&path, || {
            let exists =
                |it: &&Account| !matches!(it, Account::Name(name) if new_users.contains(name));
            root.owner(
                entry.user.as_ref().filter(exists),
                entry.group.as_ref().filter(exists),
            )?;
            if is_below_our_file {
                return Ok(());
            }
            if !replaces_ours {
                check_kind(&root, &path, &entry)?;
            }
            check_room(&root, &path, &entry, &mut needed)
        })?;
    }
    Ok(())
}

fn check_kind(root: &Root, path: &str, entry: &Entry) -> io::Result<()> {
    let location = match entry.is_directory() {
        true => root.follow(path)?,
        false => root.locate(path)?,
    };
    match inspect(&location)? {
        Some(found) if entry.is_directory() && !found.is_dir() => {
            Err(io::Error::other("a file is in the way"))
        }
        Some(found) if !entry.is_directory() && !found.is_file() && !found.is_symlink() => {
            Err(io::Error::other("a directory or device is in the way"))
        }
        _ => Ok(()),
    }
}

fn check_room(
    root: &Root,
    path: &str,
    entry: &Entry,
    needed: &mut BTreeMap<u64, u64>,
) -> io::Result<()> {
    let location = root.locate(path)?;
    let size = match &entry.kind {
        EntryKind::File { contents, .. } => {
            let contents: &[u8] = contents.as_ref();
            let same_size = inspect(&location)?
                .is_some_and(|found| found.is_file() && found.len() == contents.len() as u64);
            if same_size && std::fs::read(&location)? == contents {
                return Ok(());
            }
            contents.len() as u64
        }
        _ if inspect(&location)?.is_some() => return Ok(()),
        _ => 0,
    };
    let mut directories = location.ancestors().skip(1);
    let Some(directory) = directories.find(|directory| directory.exists()) else {
        return Ok(());
    };
    let disk = statvfs(directory)?;
    let total = needed.entry(disk.filesystem_id()).or_default();
    *total += size;
    if disk.flags().contains(FsFlags::ST_RDONLY) {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    } else if disk.blocks() > 0 && *total > disk.blocks_free().saturating_mul(disk.fragment_size())
    {
        Err(io::ErrorKind::StorageFull.into())
    } else {
        Ok(())
    }
}
