//! Replacing a file so that readers, and a crash, see the old or the new contents and nothing between.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// How the name of a file that a crash has left behind starts.
pub const TEMPORARY_PREFIX: &str = ".hostel-new-";

/// The file's directory must exist.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut file = tempfile::Builder::new()
        .prefix(&draft_prefix(path))
        .tempfile_in(directory_of(path))?;
    file.write_all(contents)?;
    let written = file.as_file();
    written.set_permissions(Permissions::from_mode(mode))?;
    written.sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// Removes the file, and what a crash in [`replace`] has left of its contents.
pub fn remove(path: &Path) -> io::Result<()> {
    let prefix = draft_prefix(path);
    for entry in fs::read_dir(directory_of(path))?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            fs::remove_file(entry.path())?;
        }
    }
    fs::remove_file(path)
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("."))
}

fn draft_prefix(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // The draft's name must still fit the file system.
    let name = &name[..name.floor_char_boundary(200)];
    format!("{TEMPORARY_PREFIX}{name}~")
}
