//! Points a conda program at its libraries, as conda does when it installs one.
//!
//! `LD_LIBRARY_PATH` would not do for runc, which runs itself again with an empty environment.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::cache::{Cache, Entry};
use crate::error::{Error, failed_to};

/// How the library path that conda-forge's build leaves in a program begins. It is padded to leave room for a real one.
const PLACEHOLDER: &[u8] = b"/home/conda/feedstock_root/";

/// A copy of `program`, called `name`, that finds its libraries in `libraries`.
pub(crate) async fn with_libraries(
    cache: &Cache,
    name: &'static str,
    program: PathBuf,
    libraries: PathBuf,
) -> Result<PathBuf, Error> {
    let inputs = hex::encode(Sha256::digest(format!("{program:?} {libraries:?}")));
    let directory = match cache
        .entry(&format!("{name}-relocated-{inputs:.8}"))
        .await?
    {
        Entry::Ready(directory) => directory,
        Entry::Missing(claim) => {
            let build = move |directory: &Path| {
                let mut bytes = fs::read(&program).map_err(failed_to("read", &program))?;
                set_library_path(&mut bytes, libraries.as_os_str().as_bytes())
                    .map_err(failed_to("relocate", &program))?;
                let copy = directory.join(name);
                let written = fs::write(&copy, bytes)
                    .and_then(|()| fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)));
                written.map_err(failed_to("write", &copy))
            };
            claim.fill(build).await?
        }
    };
    Ok(directory.join(name))
}

pub(crate) fn set_library_path(program: &mut [u8], path: &[u8]) -> io::Result<()> {
    let is_library_path =
        |text: &&mut [u8]| text.starts_with(PLACEHOLDER) && text.ends_with(b"/lib");
    let placeholder = program.split_mut(|&byte| byte == 0).find(is_library_path);
    let placeholder =
        placeholder.ok_or_else(|| io::Error::other("it has no library path to replace"))?;
    if path.len() > placeholder.len() || path.contains(&b':') {
        return Err(io::Error::other(
            "set HOSTEL_CACHE to a shorter path without a colon",
        ));
    }
    placeholder[..path.len()].copy_from_slice(path);
    // Only the terminator follows: the linker may have pointed other names at the tail of this string.
    if let Some(end) = placeholder.get_mut(path.len()) {
        *end = 0;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_placeholder_is_replaced_in_place_if_there_is_room() {
        let mut program = b"ELF\0/home/conda/feedstock_root/pad/lib\0rest".to_vec();
        assert!(set_library_path(&mut program, &[b'x'; 35]).is_err());
        set_library_path(&mut program, b"/cache/lib").unwrap();
        assert!(program.starts_with(b"ELF\0/cache/lib\0") && program.ends_with(b"/lib\0rest"));
    }
}
