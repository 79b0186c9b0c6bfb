//! The programs that a payload names, on a machine that gets them from the Ignition server.

use std::{
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use hostel_linux::{Attempt, Error};
use hostel_machine_config::{Download, Payload};
use hostel_packages::{BUNDLE_DIR, Installed, sha256_of};

use super::fetch::{FetchError, Fetcher, failed};

const TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MAX_BYTES: usize = 2 << 30;

impl Fetcher {
    /// Fetches those that are not below `root` yet. No running program is among them.
    pub async fn programs(&self, payload: &Payload, root: &Path) -> Result<(), FetchError> {
        for download in payload.downloads() {
            if !Path::new(&download.path).starts_with(BUNDLE_DIR) {
                return Err(FetchError::Program(
                    download.path.clone(),
                    "is outside hostel's directory",
                ));
            }
            let path = root.join(download.path.trim_start_matches('/'));
            if !has_digest(&path, download).await? {
                self.program(download, &path).await?;
            }
        }
        Ok(())
    }

    async fn program(&self, download: &Download, path: &Path) -> Result<(), FetchError> {
        let refuse = |problem| Err(FetchError::Program(download.path.clone(), problem));
        let directory = path.parent().unwrap_or(path);
        fs::create_dir_all(directory).on("make", directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory).on("write", path)?;
        let mut response = self.get(&download.url(self.endpoint()), TIMEOUT).await?;
        let mut length = 0;
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            length += chunk.len();
            if length > MAX_BYTES {
                return refuse("is larger than 2 GiB");
            }
            file.write_all(&chunk).on("write", path)?;
        }
        if !has_digest(file.path(), download).await? {
            return refuse("does not match its checksum");
        }
        let written = file.as_file();
        (written.set_permissions(Permissions::from_mode(0o755)))
            .and_then(|()| written.sync_all())
            .on("write", path)?;
        Ok(file.persist(path).map(drop).on("write", path)?)
    }
}

async fn has_digest(path: &Path, download: &Download) -> Result<bool, Error> {
    let path = path.to_owned();
    let hashed = tokio::task::spawn_blocking(move || sha256_of(&path).on("read", &path));
    let found = Error::unless_missing(hashed.await.to("check a program")?)?;
    Ok(found.as_ref() == Some(&download.sha256))
}

/// Removes the programs of earlier revisions.
pub fn remove_other_programs(installed: &Installed) -> Result<(), Error> {
    for entry in fs::read_dir(BUNDLE_DIR).on("list", BUNDLE_DIR)? {
        let path = entry.on("list", BUNDLE_DIR)?.path();
        if !installed.programs.roots.contains(&path) {
            fs::remove_dir_all(&path).on("remove", &path)?;
        }
    }
    Ok(())
}
