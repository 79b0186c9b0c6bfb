//! `hostel backup`.

pub(super) mod objects;
pub(super) mod plane;

use std::{
    fmt,
    fs::{self, File, Permissions},
    io::{self, BufWriter, Seek},
    os::{
        fd::AsRawFd,
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{conditions::whole_seconds, hosted_cluster::HostedCluster};
use hostel_control_plane::store::{
    Etcd,
    archive::{self, Backup, Manifest, Writer},
};
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;
use nix::{
    fcntl::{AT_FDCWD, AtFlags},
    unistd::linkat,
};
use serde::Serialize;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

use self::{objects::Contents, plane::Plane};
use super::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::{
    context::{Context, Intent},
    output::OutputArgs,
    overview::one_line,
};

/// Save a hosted cluster's data, keys and pools in one file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel backup --name demo                      # to clusters-demo-<time>.tar.gz
  hostel backup --name demo -f demo.tar.gz --overwrite

The cluster keeps running. The file holds its private keys and is not encrypted.")]
pub struct Args {
    /// The cluster to back up
    #[arg(long)]
    name: String,
    /// Its namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// The file to write [default: <namespace>-<name>-<time>.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Replace the file if it exists, once the new backup is complete
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    output: OutputArgs,
}

/// What `backup` and `restore` say about a file.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    file: String,
    #[serde(flatten)]
    manifest: Manifest,
    etcd_keys: u64,
    management_objects: usize,
    checksum: String,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let created = whole_seconds(Timestamp::now());
    let key = ObjectKey::new(&args.namespace, &args.name);
    let path = args.file.clone().unwrap_or_else(|| {
        let time = created.strftime("%Y%m%dT%H%M%SZ");
        format!("{}-{}-{time}.tar.gz", key.namespace, key.name).into()
    });
    ensure!(
        path != Path::new("-"),
        "a backup is read back before it counts, so it needs a file"
    );
    if let Ok(existing) = path.symlink_metadata() {
        let path = path.display();
        ensure!(existing.is_file(), "{path} exists and is not a plain file");
        ensure!(
            args.overwrite,
            "{path} exists; add --overwrite to replace it"
        );
    }

    let management = context.management(Intent::Read).await?;
    let cluster = management.get::<HostedCluster>(&key.namespace, &key.name);
    let cluster = (cluster.await?).with_context(|| {
        format!("there is no cluster {key}; `hostel status` lists what there is")
    })?;
    let plane = Plane::new(context, &management, &cluster).await?;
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
    let objects = objects::collect(&management, &cluster).await?;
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
    let saved = save(&etcd, &manifest, &objects, &path, args.overwrite).await;
    let backup = saved.with_context(|| format!("cannot write the backup {}", path.display()))?;
    args.output.print(&Summary::new(&path, &backup))?;
    Ok(ExitCode::SUCCESS)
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

impl Summary {
    pub fn new(file: &Path, backup: &Backup) -> Self {
        Self {
            file: file.display().to_string(),
            manifest: backup.manifest.clone(),
            etcd_keys: backup.records,
            management_objects: backup.objects.len(),
            checksum: backup.checksum.clone(),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Manifest {
            namespace,
            name,
            created,
            kubernetes_version,
            ..
        } = &self.manifest;
        f.write_str(&one_line(&format!(
            "{} holds cluster {namespace}/{name} as of {created}: Kubernetes {kubernetes_version}, \
             {} etcd keys, {} management objects.",
            self.file, self.etcd_keys, self.management_objects
        )))
    }
}
