//! Importing image archives: hostel's own, and those that the user loads.

use std::{
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use hostel_api::names::digest;
use hostel_linux::{Attempt, Result, boot, program};
use hostel_packages::{BUSYBOX_IMAGE, COREDNS_IMAGE, PAUSE_IMAGE};
use tokio::{process::Command, sync::watch, time::Instant};

use super::{
    Node, containerd, files,
    problems::{Problems, Source},
};

const BETWEEN_CHECKS: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(2);
/// More than one, since containerd may have been restarting.
const ATTEMPTS_FOR_LOADED: u32 = 3;

/// Whether the archives that were there at boot have been dealt with.
pub(super) type Imported = watch::Sender<bool>;

pub(super) async fn keep_imported(
    node: &Node,
    imported: &Imported,
    problems: &Problems,
) -> Infallible {
    for archive in &node.programs.images {
        import_own(node, archive, problems).await;
    }
    problems.resolve(Source::Images);
    if !node.identity.shares_kernel {
        pin_own(node).await;
    }
    let mut next_check = Instant::now() + BETWEEN_CHECKS;
    loop {
        for archive in loaded_archives() {
            if let Err(error) = import_loaded(node, &archive).await {
                tracing::warn!("{error}");
            }
        }
        imported.send_if_modified(|done| !std::mem::replace(done, true));
        tokio::time::sleep(POLL).await;
        // Local nodes in namespaces never collect images.
        if !node.identity.shares_kernel && Instant::now() > next_check {
            if let Err(error) = restore_own(node).await {
                tracing::warn!("{error}");
            }
            next_check = Instant::now() + BETWEEN_CHECKS;
        }
    }
}

/// In the order of their archives. A node of another architecture than the operator's may lack the last.
fn own(node: &Node) -> impl Iterator<Item = &'static str> + use<> {
    [PAUSE_IMAGE, BUSYBOX_IMAGE, COREDNS_IMAGE]
        .into_iter()
        .take(node.programs.images.len())
}

/// On a full disk the kubelet deletes every image that no container uses, and no registry has
/// these. A pin keeps it from that, but containerd knows of pins only from 1.6.22.
async fn restore_own(node: &Node) -> Result<()> {
    let listed = program::run(ctr(node, &["list", "--quiet"])?, "")
        .await
        .to("list the images")?;
    if !own(node).all(|name| listed.lines().any(|line| line == name)) {
        for archive in &node.programs.images {
            import(node, archive).await?;
        }
        pin_own(node).await;
    }
    Ok(())
}

async fn pin_own(node: &Node) {
    for name in own(node) {
        let pin = async {
            let label = ctr(node, &["label", name, "io.cri-containerd.pinned=pinned"])?;
            program::run(label, "").await.to(format_args!("pin {name}"))
        };
        if let Err(error) = pin.await {
            tracing::warn!("{error}");
        }
    }
}

/// No pod can start without these, so it never gives up.
async fn import_own(node: &Node, archive: &Path, problems: &Problems) {
    let receipt =
        Path::new(boot::IMAGE_RECEIPTS).join(digest(archive.as_os_str().as_encoded_bytes(), 16));
    // Where the kubelet collects unused images, one may have gone since the last boot.
    if receipt.exists() && node.identity.shares_kernel {
        return;
    }
    while let Err(error) = import(node, archive)
        .await
        .and_then(|()| files::write(&receipt, b""))
    {
        tracing::warn!("{error}");
        problems.note(Source::Images, error.to_string());
        tokio::time::sleep(RETRY).await;
    }
}

async fn import_loaded(node: &Node, archive: &Path) -> Result<()> {
    let receipt = Path::new(boot::IMAGE_RECEIPTS).join(archive.file_name().unwrap_or_default());
    if receipt.exists() {
        return Ok(());
    }
    let mut outcome = import(node, archive).await;
    for _ in 1..ATTEMPTS_FOR_LOADED {
        if outcome.is_err() {
            tokio::time::sleep(RETRY).await;
            outcome = import(node, archive).await;
        }
    }
    let reason = outcome.as_ref().err().map(|error| error.cause.to_string());
    files::write(&receipt, reason.unwrap_or_default().as_bytes())?;
    outcome
}

fn loaded_archives() -> Vec<PathBuf> {
    let entries = fs::read_dir(boot::IMAGES).into_iter().flatten().flatten();
    let mut archives: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == "tar"))
        .collect();
    archives.sort();
    archives
}

async fn import(node: &Node, archive: &Path) -> Result<()> {
    let mut ctr = ctr(
        node,
        &["import", "--snapshotter", containerd::snapshotter()],
    )?;
    ctr.arg(archive);
    program::run(ctr, "").await.map(drop).on("import", archive)
}

/// `ctr images` with further `arguments`.
fn ctr(node: &Node, arguments: &[&str]) -> Result<Command> {
    let mut ctr = node.command(&node.programs.ctr)?;
    ctr.args([
        "--address",
        &containerd::socket(node),
        "--namespace",
        "k8s.io",
        "images",
    ]);
    ctr.args(arguments);
    Ok(ctr)
}
