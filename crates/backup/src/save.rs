//! Writes a backup, to a file or to a store.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{
    conditions,
    hosted_cluster::{
        HostedCluster,
        sleep::{ETCD_NEEDED_UNTIL, SleepState},
    },
    pause::Pause,
};
use hostel_control_plane::store::{
    Etcd,
    archive::{Backup, Manifest, Writer},
};
use hostel_local::home::Home;
use hostel_reconcile::{Connection, ObjectKey, one_line};
use jiff::{SignedDuration, Timestamp};

use serde_json::{Value, json};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep},
};

use crate::{
    Identities, Store, Summary,
    catalog::{Entry, Receipt, management_id},
    contents::{self, Contents},
    encryption::encrypt,
    plane::{self, Plane},
};

/// A sleeping cluster's etcd ends by itself after this long, if the backup has been killed.
const LOAN: SignedDuration = SignedDuration::from_hours(1);
const ETCD_START_LIMIT: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(250);

/// A file that a backup may be written to.
pub struct Target {
    path: PathBuf,
    overwrite: bool,
    /// The command ends after it.
    is_last: bool,
}

impl Target {
    pub fn new(path: PathBuf, overwrite: bool, is_last: bool) -> Result<Self> {
        ensure!(
            path != Path::new("-"),
            "a backup is read back before it counts, so it needs a file"
        );
        if let Ok(existing) = path.symlink_metadata() {
            let path = path.display();
            ensure!(existing.is_file(), "{path} exists and is not a plain file");
            ensure!(overwrite, "{path} exists; add --overwrite to replace it");
        }
        Ok(Self {
            path,
            overwrite,
            is_last,
        })
    }
}

/// One backup that is to be made.
pub struct Request<'a> {
    pub management: &'a Connection,
    /// Set where `management` runs its control planes as processes of this machine.
    pub home: Option<Home>,
    pub cluster: &'a HostedCluster,
    pub created: Timestamp,
    /// Without any, a file is not encrypted.
    pub recipients: &'a [String],
}

impl Request<'_> {
    /// The file gets its name only when it is on disk and has passed the checks of a restore.
    pub async fn write_to_file(&self, target: &Target) -> Result<Summary> {
        let path = std::path::absolute(&target.path)?;
        let cannot_write = || format!("cannot write the backup {}", target.path.display());
        let file =
            tempfile::tempfile_in(path.parent().unwrap_or(&path)).with_context(cannot_write)?;
        let identities = self.write(&file).await?;
        let backup = read_back(file.try_clone()?, identities)
            .await
            .with_context(cannot_write)?;
        // From here on these signals are ignored, because the file has a temporary name for a moment.
        let endings = [
            SignalKind::interrupt(),
            SignalKind::terminate(),
            SignalKind::hangup(),
        ];
        endings
            .into_iter()
            .filter(|_| target.is_last)
            .try_for_each(|it| signal(it).map(drop))?;
        crate::file::name(&file, &path, target.overwrite).with_context(cannot_write)?;
        Ok(Summary::new(target.path.display().to_string(), &backup))
    }

    /// Retention removes only a backup that `is_scheduled`.
    pub async fn write_to_store(&self, store: &Store, is_scheduled: bool) -> Result<Summary> {
        let entry = Entry::new(self.cluster, self.created);
        ensure!(
            !self.recipients.is_empty(),
            "a store takes only encrypted backups; give --recipient, or select cluster {} with a ClusterPolicy",
            entry.cluster
        );
        // Asked first, so that a store that is down costs the cluster nothing.
        let is_taken = store.get(&entry.receipt()).await?.is_some();
        ensure!(
            !is_taken,
            "{} has a backup of this very second; try again",
            store.destination
        );
        let file = tempfile::tempfile()?;
        let identities = self.write(&file).await?;
        store.put(&entry.data(), &file).await?;
        drop(file);
        let unreadable = || format!("cannot read back what was written to {}", store.destination);
        let stored = store.get(&entry.data()).await?.with_context(unreadable)?;
        let backup = read_back(stored, identities)
            .await
            .with_context(unreadable)?;
        let receipt = Receipt {
            management: management_id(self.management).await?,
            is_final: self.cluster.metadata.deletion_timestamp.is_some(),
            is_scheduled,
        };
        store.put_json(&entry.receipt(), &receipt).await?;
        Ok(Summary::new(store.locate(&entry.data()), &backup))
    }

    /// Returns what opens the file. Of a sleeping cluster, only etcd is started.
    async fn write(&self, file: &File) -> Result<Identities> {
        let Self {
            management,
            cluster,
            ..
        } = *self;
        if cluster.sleep_state() != SleepState::Asleep {
            return self.read_cluster(file, Duration::ZERO).await;
        }
        let valid = cluster
            .status
            .as_ref()
            .and_then(|it| conditions::find(&it.conditions, "ValidConfiguration"));
        let refusal = valid
            .filter(|it| it.status == "False")
            .map(|it| it.message.as_str());
        let pause = Pause::of(cluster.spec.paused_until.as_deref(), Timestamp::now())
            .is_active()
            .then_some("remove its spec.pausedUntil");
        if let Some(why) = pause.or(refusal) {
            bail!(
                "cluster {} sleeps, and its etcd cannot be started: {}",
                ObjectKey::of(cluster),
                one_line(why)
            );
        }
        let mark = |until: Value| json!({"metadata": {"annotations": {ETCD_NEEDED_UNTIL: until}}});
        management
            .patch(cluster, mark(json!(Timestamp::now() + LOAN)))
            .await?;
        let written = self.read_cluster(file, ETCD_START_LIMIT).await;
        management.patch(cluster, mark(Value::Null)).await?;
        written
    }

    async fn read_cluster(&self, file: &File, patience: Duration) -> Result<Identities> {
        let Self {
            management,
            cluster,
            created,
            recipients,
            ..
        } = *self;
        let key = ObjectKey::of(cluster);
        let plane = Plane::new(management, self.home.clone(), cluster).await?;
        let version = cluster.status.as_ref().and_then(|it| it.version.clone());
        let keys = plane.keys().await?.filter(|keys| keys.missing().is_empty());
        let (keys, version) = keys.zip(version).with_context(|| {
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
        let objects = contents::collect(management, cluster).await?;
        let began = Instant::now();
        let (etcd, revision, _) = loop {
            match plane.etcd(&keys).await {
                Err(_) if began.elapsed() < patience => sleep(POLL).await,
                found => {
                    break found.with_context(|| {
                        format!("cannot read the etcd of cluster {key}; see `hostel status`")
                    })?;
                }
            }
        };
        let manifest = Manifest {
            namespace: key.namespace,
            name: key.name,
            created,
            kubernetes_version: version.desired.version,
            revision,
            api_address: plane::api_address(cluster),
        };
        let write = async {
            if recipients.is_empty() {
                dump(&etcd, &manifest, &objects, BufWriter::new(file))
                    .await?
                    .flush()?;
                return anyhow::Ok(Identities::default());
            }
            let (output, identities) = encrypt(file, recipients)?;
            dump(&etcd, &manifest, &objects, output).await?.finish()?;
            Ok(identities)
        };
        write.await.context("cannot write the backup")
    }
}

async fn dump<W: Write>(
    etcd: &Etcd,
    manifest: &Manifest,
    objects: &[Value],
    output: W,
) -> Result<W> {
    let mut writer = Writer::new(output, manifest, objects)?;
    let mut dump = etcd.dump(manifest.revision);
    while let Some(records) = dump.read().await? {
        records.into_iter().try_for_each(|it| writer.add(it))?;
    }
    Ok(writer.finish()?)
}

async fn read_back(file: File, identities: Identities) -> Result<Backup> {
    let backup =
        tokio::task::spawn_blocking(move || identities.read_archive(&file, |_| Ok(()))).await??;
    Contents::of(&backup)?;
    Ok(backup)
}
