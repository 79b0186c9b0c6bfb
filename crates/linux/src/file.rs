//! Replacing a file so that readers, and a crash, see the old or the new contents and nothing between.

use std::{
    fs::Permissions,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// How the name of a file that a crash has left behind starts.
pub const TEMPORARY_PREFIX: &str = ".hostel-new-";

/// The file's directory must exist.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut file = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .tempfile_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(contents)?;
    let written = file.as_file();
    written.set_permissions(Permissions::from_mode(mode))?;
    written.sync_all()?;
    file.persist(path)?;
    Ok(())
}
