//! `hostel backup`.

pub(super) mod objects;
pub(super) mod plane;

use std::{
    fmt,
    fs::File,
    io::BufWriter,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context as _, Result, ensure};
use hostel_api::{conditions::whole_seconds, hosted_cluster::HostedCluster};
use hostel_control_plane::store::{
    Etcd,
    archive::{self, Backup, Manifest, Writer},
};
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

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
    let (keys, version) = (plane.keys().await?.zip(status.version)).with_context(|| {
        format!("cluster {key} has no keys or has never run; see `hostel status`")
    })?;
    ensure!(
        keys.restore().is_none_or(|restore| !restore.loading),
        "cluster {key} is being restored; finish that with `hostel restore` first"
    );
    let (etcd, revision, _) = plane.etcd(&keys).await?;
    let objects = objects::collect(&management, &cluster).await?;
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
    // It is made for its owner alone.
    let file = tempfile::Builder::new()
        .prefix(".hostel-backup-")
        .tempfile_in(directory)?;
    let copy = async {
        let mut writer = Writer::new(BufWriter::new(file.as_file()), manifest, objects)?;
        let mut dump = etcd.dump(manifest.revision);
        while let Some(records) = dump.read().await? {
            records.into_iter().try_for_each(|it| writer.add(it))?;
        }
        let written = writer.finish()?.into_inner();
        anyhow::Ok(written.map_err(|it| it.into_error())?.sync_all()?)
    };
    tokio::select! {
        copied = copy => copied?,
        // Returning removes the unfinished file, which holds keys.
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
    }
    let backup = archive::read(file.reopen()?, |_| Ok(()))?;
    Contents::of(&backup)?;
    let named = if overwrite {
        file.persist(&path)
    } else {
        file.persist_noclobber(&path)
    };
    named.map_err(|failure| failure.error)?;
    File::open(directory)?.sync_all()?;
    Ok(backup)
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
