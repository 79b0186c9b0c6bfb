//! Images that the user puts on a cluster's nodes. The archives are kept for nodes that come later.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use hostel_api::names::digest;
use hostel_linux::{Attempt, Error, boot};
use hostel_packages::HostelImage;

use crate::{
    home::{self, Home},
    image_archive::{self, Fault},
    node_error::NodeError,
    provider::machines_in,
    sandbox::Sandbox,
    supervisor::Supervisor,
};

const OWN_PREFIX: &str = "hostel-";
const IMPORT_TIMEOUT: Duration = Duration::from_secs(600);
const RECEIPT_POLL: Duration = Duration::from_millis(200);

/// Imports an OCI or Docker archive, gzipped or not, on the cluster's running nodes, and returns
/// their number. Nodes that start later import it too.
pub async fn load_image(
    home: &Home,
    control_plane_namespace: &str,
    archive: &Path,
) -> Result<usize, NodeError> {
    let (source, image_dir) = (archive.to_owned(), directory(home, control_plane_namespace));
    let stored = tokio::task::spawn_blocking(move || store(&source, &image_dir))
        .await
        .to("store the archive")??;
    let Some(supervisor) = Supervisor::connect(home).await? else {
        return Ok(0);
    };
    let mut imported = 0;
    for (id, sandbox) in machines_in(home, control_plane_namespace)? {
        let receipt = tokio::time::timeout(
            IMPORT_TIMEOUT,
            wait_for_receipt(&supervisor, &sandbox, &stored),
        )
        .await;
        let reason = match receipt.ok().transpose()? {
            Some(None) => continue,
            Some(Some(reason)) => reason,
            None => format!("it did not answer within {} s", IMPORT_TIMEOUT.as_secs()),
        };
        if !reason.is_empty() {
            fs::remove_file(&stored).on("remove", &stored)?;
            return Err(NodeError::ImportFailed {
                node: id.name,
                reason,
            });
        }
        imported += 1;
    }
    Ok(imported)
}

/// Offers the image of hostel itself to the cluster's nodes, in place of an earlier build's. It does
/// not wait for their import, and costs one `stat` when the image is there already.
pub async fn load_own_image(
    home: &Home,
    control_plane_namespace: &str,
    image: &HostelImage,
) -> Result<(), NodeError> {
    let image_dir = directory(home, control_plane_namespace);
    let path = image_dir.join(format!(
        "{OWN_PREFIX}{}.tar",
        digest(image.name().as_bytes(), 16)
    ));
    if path.exists() {
        return Ok(());
    }
    let image = image.clone();
    let write = move || {
        home::create_private_dir(&image_dir)?;
        let archive = tempfile::NamedTempFile::new_in(&image_dir).on("write to", &image_dir)?;
        image.write(archive.path())?;
        archive.as_file().sync_all().on("write", archive.path())?;
        publish(archive, &path, &image_dir, |name| {
            name.starts_with(OWN_PREFIX)
        })
    };
    tokio::task::spawn_blocking(write)
        .await
        .to("assemble hostel's image")?
}

/// Removes the archives of a cluster that is being deleted.
pub fn forget_images(home: &Home, control_plane_namespace: &str) -> Result<(), NodeError> {
    let image_dir = directory(home, control_plane_namespace);
    Error::unless_missing(fs::remove_dir_all(&image_dir).on("remove", &image_dir))?;
    Ok(())
}

pub(crate) fn directory(home: &Home, control_plane_namespace: &str) -> PathBuf {
    home.path().join("images").join(control_plane_namespace)
}

/// `None` if the node is not running.
async fn wait_for_receipt(
    supervisor: &Supervisor,
    sandbox: &Sandbox,
    archive: &Path,
) -> Result<Option<String>, NodeError> {
    let receipt = sandbox
        .on_disk(boot::IMAGE_RECEIPTS)
        .join(archive.file_name().unwrap_or_default());
    while supervisor
        .state(&sandbox.unit_name())
        .await?
        .is_some_and(|unit| unit.running)
    {
        if let Ok(text) = fs::read_to_string(&receipt) {
            return Ok(Some(text));
        }
        tokio::time::sleep(RECEIPT_POLL).await;
    }
    Ok(None)
}

/// Keeps the archive as `<time>-<digest>.tar`: where two give an image the same name, the later wins.
fn store(archive: &Path, image_dir: &Path) -> Result<PathBuf, NodeError> {
    let source = File::open(archive).on("open", archive)?;
    let metadata = source.metadata().on("read", archive)?;
    let size = metadata.is_file().then_some(metadata.len());
    home::create_private_dir(image_dir)?;
    let mut copy = tempfile::NamedTempFile::new_in(image_dir).on("write to", image_dir)?;
    let path = archive.to_owned();
    let digest = match image_archive::copy(source, size, &mut copy) {
        Ok(digest) => digest,
        Err(Fault::Io(error)) => Err(error).on("copy", archive)?,
        Err(Fault::Swells(ratio)) => return Err(NodeError::ImageSwells { path, ratio }),
        Err(Fault::NotAnImage(reason)) => {
            let reason = reason.to_owned();
            return Err(NodeError::NotAnImage { path, reason });
        }
    };
    copy.as_file().sync_all().on("copy", archive)?;

    let suffix = format!("-{digest}.tar");
    let time = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos();
    let path = image_dir.join(format!("{time:020}{suffix}"));
    publish(copy, &path, image_dir, |name| name.ends_with(&suffix))?;
    Ok(path)
}

/// Puts `archive` at `path`, and removes the other files of the folder that it `replaces`.
fn publish(
    archive: tempfile::NamedTempFile,
    path: &Path,
    image_dir: &Path,
    replaces: impl Fn(&str) -> bool,
) -> Result<(), NodeError> {
    archive.persist(path).on("write", path)?;
    for entry in fs::read_dir(image_dir).on("list", image_dir)?.flatten() {
        if entry.path() != path && replaces(&entry.file_name().to_string_lossy()) {
            Error::unless_missing(fs::remove_file(entry.path()).on("remove", entry.path()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn tar_with(name: &str, contents: &str) -> Vec<u8> {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        let mut builder = tar::Builder::new(Vec::new());
        builder
            .append_data(&mut header, name, contents.as_bytes())
            .unwrap();
        builder.into_inner().unwrap()
    }

    fn store_bytes(directory: &Path, bytes: &[u8]) -> Result<PathBuf, NodeError> {
        fs::write(directory.join("given"), bytes).unwrap();
        store(&directory.join("given"), &directory.join("image_dir"))
    }

    #[test]
    fn an_archive_that_is_loaded_again_is_kept_once_and_comes_last() {
        let directory = tempfile::tempdir().unwrap();
        let plain = tar_with("index.json", "one");
        let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzipped.write_all(&plain).unwrap();

        let first = store_bytes(directory.path(), &plain).unwrap();
        let other = store_bytes(directory.path(), &tar_with("manifest.json", "two")).unwrap();
        let again = store_bytes(directory.path(), &gzipped.finish().unwrap()).unwrap();
        assert!(!first.exists() && other.exists() && other < again);
        assert_eq!(fs::read(again).unwrap(), plain);
    }

    #[test]
    fn what_is_no_image_is_refused_and_not_kept() {
        let directory = tempfile::tempdir().unwrap();
        for (bytes, reason) in [
            (vec![b'x'; 2000], "not a tar file"),
            (tar_with("notes", "x"), "neither index.json"),
        ] {
            let message = store_bytes(directory.path(), &bytes)
                .unwrap_err()
                .to_string();
            assert!(
                message.contains("given") && message.contains(reason),
                "{message}"
            );
        }
        assert_eq!(
            fs::read_dir(directory.path().join("image_dir"))
                .unwrap()
                .count(),
            0
        );
    }
}
