//! Giving a finished file its name.

use std::{
    fs::{self, File, Permissions},
    io::{self, Seek},
    os::{
        fd::AsRawFd,
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
    path::Path,
};

use anyhow::Result;
use nix::{
    fcntl::{AT_FDCWD, AtFlags},
    unistd::linkat,
};

/// `file` has no name yet, so until now it would have gone with this process however that ended.
pub(crate) fn name(file: &File, path: &Path, overwrite: bool) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.sync_all()?;
    let temporary = tempfile::Builder::new()
        .prefix(".hostel-backup-")
        .make_in(directory, |name| link(file, name))?;
    let named = if overwrite {
        temporary.persist(path)
    } else {
        temporary.persist_noclobber(path)
    };
    named.map_err(|failure| failure.error)?;
    Ok(File::open(directory)?.sync_all()?)
}

fn link(mut file: &File, name: &Path) -> io::Result<()> {
    let open = format!("/proc/self/fd/{}", file.as_raw_fd());
    if linkat(
        AT_FDCWD,
        open.as_str(),
        AT_FDCWD,
        name,
        AtFlags::AT_SYMLINK_FOLLOW,
    )
    .is_ok()
    {
        return Ok(());
    }
    // NFS, among others, cannot link a file that has no name.
    let mut copy = (File::options().write(true).create_new(true).mode(0o600)).open(name)?;
    let copied = (file.rewind()).and_then(|()| io::copy(&mut file, &mut copy));
    (copied.and_then(|_| copy.sync_all())).inspect_err(|_| drop(fs::remove_file(name)))
}
