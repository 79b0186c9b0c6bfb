//! Making a node's files match a payload.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use hostel_api::node_spec::NODE_SPEC_PATH;
use hostel_linux::boot;
use hostel_machine_config::{Entry, EntryKind, Payload};

use super::{
    ledger::{LEDGER_DIR, Ledger, Undo},
    root::{ApplyError, Owner, Root, Staged, about, inspect, mode_of, set_attributes},
};

/// Writes `payload` below `root`, and undoes what earlier payloads wrote and this one lacks.
///
/// No file is replaced until all are staged, and each is then replaced in one step. `node.json`
/// comes last, so the revision in it is one that was written in full. After a failure or a crash,
/// applying this payload or any other puts things right.
pub fn apply(payload: &Payload, root: &Path) -> Result<(), ApplyError> {
    apply_and_list(payload, root).map(drop)
}

/// [`apply`] on a thread that may block. Returns the files and links that it changed.
pub(crate) async fn apply_off_thread(
    payload: Payload,
    root: PathBuf,
) -> Result<BTreeSet<String>, ApplyError> {
    let applied = tokio::task::spawn_blocking(move || apply_and_list(&payload, &root)).await;
    about("/", || Ok(applied?))?
}

/// Undoes all that payloads have written below `root`.
pub(crate) fn remove(root: &Path) -> Result<(), ApplyError> {
    let root = about("/", || Root::open(root))?;
    undo(&mut about(LEDGER_DIR, || Ledger::open(&root))?, |_| true)
}

pub(super) fn apply_and_list(
    payload: &Payload,
    root: &Path,
) -> Result<BTreeSet<String>, ApplyError> {
    let root = about("/", || Root::open(root))?;
    let mut ledger = about(LEDGER_DIR, || Ledger::open(&root))?;
    let mut wanted = entries_for(payload, &root)?;
    let parents = parents(&wanted);
    let files = ledger
        .paths()
        .iter()
        .filter(|(_, undo)| !undo.is_for_directory());
    let dropped = files.filter(|(path, _)| wanted.get(*path).is_none_or(Entry::is_directory));
    let mut changed: BTreeSet<_> = dropped.map(|(path, _)| path.clone()).collect();

    // What must become a directory, or stop being one, has to make way first.
    let is_directory = |path: &str| wanted.get(path).map(Entry::is_directory);
    let changes_kind = |(path, undo): &(&String, &Undo)| {
        let as_directory = is_directory(path).or(parents.contains(*path).then_some(true));
        as_directory.is_some_and(|as_directory| as_directory != undo.is_for_directory())
    };
    let in_the_way: Vec<_> = ledger
        .paths()
        .iter()
        .filter(changes_kind)
        .map(|p| p.0.clone())
        .collect();
    undo(&mut ledger, |path| {
        in_the_way
            .iter()
            .any(|top| Path::new(path).starts_with(top))
    })?;

    for path in parents {
        let ours = ledger.paths().get(&path) == Some(&Undo::RemoveDirectory);
        if ours || about(&path, || inspect(&root.follow(&path)?))?.is_none() {
            let kind = EntryKind::Directory { mode: 0o755 };
            wanted.entry(path).or_insert(Entry {
                kind,
                user: None,
                group: None,
            });
        }
    }
    for (path, entry) in &wanted {
        about(path, || ledger.remember(path, entry.is_directory()))?;
    }
    about(LEDGER_DIR, || ledger.save())?;

    let mut staged = BTreeMap::new();
    for (path, entry) in &wanted {
        staged.extend(about(path, || stage(&root, path, entry))?.map(|file| (path.as_str(), file)));
    }
    changed.extend(staged.keys().map(|path| (*path).to_owned()));
    let node_spec = staged.remove(NODE_SPEC_PATH);
    for (path, file) in staged {
        about(path, || file.commit())?;
    }
    undo(&mut ledger, |path| !wanted.contains_key(path))?;
    about(NODE_SPEC_PATH, || node_spec.map_or(Ok(()), Staged::commit))?;
    Ok(changed)
}

/// A local node leaves out what its sandbox cannot write.
pub(super) fn entries_for(
    payload: &Payload,
    root: &Root,
) -> Result<BTreeMap<String, Entry>, ApplyError> {
    Ok(
        match about(boot::DRIVE, || root.follow(boot::DRIVE))?.is_dir() {
            true => payload.local_entries(),
            false => payload.entries(),
        },
    )
}

fn parents(entries: &BTreeMap<String, Entry>) -> BTreeSet<String> {
    let ancestors = entries
        .keys()
        .flat_map(|path| Path::new(path).ancestors().skip(1));
    ancestors
        .filter_map(Path::to_str)
        .filter(|path| *path != "/")
        .map(str::to_owned)
        .collect()
}

/// Undoes the chosen paths, children before their parents.
fn undo(ledger: &mut Ledger, chosen: impl Fn(&str) -> bool) -> Result<(), ApplyError> {
    let paths: Vec<_> = ledger
        .paths()
        .keys()
        .rev()
        .filter(|path| chosen(path))
        .cloned()
        .collect();
    let undone = paths
        .iter()
        .try_for_each(|path| about(path, || ledger.undo(path)));
    about(LEDGER_DIR, || ledger.save()).and(undone)
}

/// Makes a directory at once. Stages a file or link, unless it is there already.
fn stage(root: &Root, path: &str, entry: &Entry) -> io::Result<Option<Staged>> {
    let owner = root.owner(entry.user.as_ref(), entry.group.as_ref())?;
    let location = if entry.is_directory() {
        root.follow(path)?
    } else {
        root.locate(path)?
    };
    let found = inspect(&location)?.filter(|found| Owner::of(found) == owner);
    match &entry.kind {
        EntryKind::Directory { mode } => {
            fs::create_dir_all(&location)?;
            set_attributes(&location, *mode, owner).map(|()| None)
        }
        EntryKind::File { contents, mode } => {
            let contents = contents.as_ref();
            let alike = found.is_some_and(|found| {
                found.is_file() && mode_of(&found) == *mode && found.len() == contents.len() as u64
            });
            if alike && fs::read(&location)? == contents {
                return Ok(None);
            }
            Staged::file(location, contents, *mode, owner).map(Some)
        }
        EntryKind::Link { target } => {
            let target = Path::new(target);
            if found.is_some_and(|found| found.is_symlink()) && fs::read_link(&location)? == target
            {
                return Ok(None);
            }
            Staged::link(location, target, owner).map(Some)
        }
    }
}
