//! Writes a backup.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Seek},
    os::{
        fd::AsRawFd,
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_control_plane::store::{
    Etcd,
    archive::{self, Backup, Manifest, Writer},
};
use hostel_local::home::Home;
use hostel_reconcile::{Connection, ObjectKey, one_line};
use jiff::Timestamp;
use nix::{
    fcntl::{AT_FDCWD, AtFlags},
    unistd::linkat,
};
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    Summary,
    contents::{self, Contents},
    plane::{self, Plane},
};

/// A file that a backup may be written to.
pub struct Target {
    path: PathBuf,
    overwrite: bool,
}

impl Target {
    pub fn new(path: PathBuf, overwrite: bool) -> Result<Self> {
        ensure!(
            path != Path::new("-"),
            "a backup is read back before it counts, so it needs a file"
        );
        if let Ok(existing) = path.symlink_metadata() {
            let path = path.display();
            ensure!(existing.is_file(), "{path} exists and is not a plain file");
            ensure!(overwrite, "{path} exists; add --overwrite to replace it");
        }
        Ok(Self { path, overwrite })
    }
}

/// `home` is set where `management` runs its control planes as processes of this machine.
pub async fn back_up(
    management: &Connection,
    home: Option<Home>,
    key: ObjectKey,
    created: Timestamp,
    target: &Target,
) -> Result<Summary> {
    let Target { path, overwrite } = target;
    let cluster = management.get::<HostedCluster>(&key.namespace, &key.name);
    let cluster = (cluster.await?).with_context(|| {
        format!("there is no cluster {key}; `hostel status` lists what there is")
    })?;
    let plane = Plane::new(management, home, &cluster).await?;
    let status = cluster.status.clone().unwrap_or_default();
    let keys = plane.keys().await?.filter(|keys| keys.missing().is_empty());
    let (keys, version) = keys.zip(status.version).with_context(|| {
        format!("cluster {key} has lost keys or has never run; see `hostel status`")
    })?;
    ensure!(
        !keys.restore().loading && !cluster.is_restoring(),
        "cluster {key} is being restored; finish that with `hostel restore` first"
    );
    if let Some(loss) = cluster.data_loss() {
        bail!("cluster {key} has nothing to back up: {}", one_line(loss));
    }
    // Before etcd's revision is fixed, so that every Machine that has joined here has its Node there.
    let objects = contents::collect(management, &cluster).await?;
    let (etcd, revision, _) = (plane.etcd(&keys).await)
        .with_context(|| format!("cannot read the etcd of cluster {key}; see `hostel status`"))?;
    let manifest = Manifest {
        namespace: key.namespace,
        name: key.name,
        created,
        kubernetes_version: version.desired.version,
        revision,
        api_address: plane::api_address(&cluster),
    };
    let saved = save(&etcd, &manifest, &objects, path, *overwrite).await;
    let backup = saved.with_context(|| format!("cannot write the backup {}", path.display()))?;
    Ok(Summary::new(path, &backup))
}

/// The file gets its name only when it is on disk and has passed the checks of a restore.
async fn save(
    etcd: &Etcd,
    manifest: &Manifest,
    objects: &[Value],
    path: &Path,
    overwrite: bool,
) -> Result<Backup> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    // It holds keys. Without a name, it goes with this process however that ends.
    let mut file = tempfile::tempfile_in(directory)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    let mut writer = Writer::new(BufWriter::new(&file), manifest, objects)?;
    let mut dump = etcd.dump(manifest.revision);
    while let Some(records) = dump.read().await? {
        records.into_iter().try_for_each(|it| writer.add(it))?;
    }
    writer
        .finish()?
        .into_inner()
        .map_err(|it| it.into_error())?;
    file.sync_all()?;
    file.rewind()?;
    let backup = archive::read(&file, |_| Ok(()))?;
    Contents::of(&backup)?;

    // From here on these signals are ignored, because the file has a temporary name for a moment.
    let endings = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ];
    endings
        .into_iter()
        .try_for_each(|it| signal(it).map(drop))?;
    let temporary = tempfile::Builder::new()
        .prefix(".hostel-backup-")
        .make_in(directory, |name| give_name(&file, name))?;
    let named = if overwrite {
        temporary.persist(&path)
    } else {
        temporary.persist_noclobber(&path)
    };
    named.map_err(|failure| failure.error)?;
    File::open(directory)?.sync_all()?;
    Ok(backup)
}

fn give_name(mut file: &File, name: &Path) -> io::Result<()> {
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
