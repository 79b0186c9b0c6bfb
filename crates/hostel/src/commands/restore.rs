//! `hostel restore`.

mod data;
mod machines;
pub(super) mod objects;

use std::{fmt, fs::File, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{conditions, hosted_cluster::HostedCluster, pause::Pause, version::KubeVersion};
use hostel_control_plane::{
    Keys,
    store::{
        self,
        archive::{self, Backup},
    },
};
use hostel_reconcile::{ObjectKey, describe};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use super::backup::{
    Summary,
    objects::Contents,
    plane::{Plane, api_address},
};
use crate::{
    context::{Context, Intent},
    output::{self, OutputArgs},
    overview::one_line,
};

const POLL: Duration = Duration::from_millis(250);

/// Bring a hosted cluster back from a backup
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel restore -f demo.tar.gz                  # make the cluster again
  hostel restore -f demo.tar.gz --replace        # put its data back, and keep its nodes
  hostel restore -f demo.tar.gz --check          # only verify the file

The whole file is verified before anything is changed. If a restore is interrupted, run it again.")]
pub struct Args {
    /// A file from `hostel backup`
    #[arg(
        short,
        long,
        value_name = "FILE",
        required_unless_present = "seed_etcd"
    )]
    file: Option<PathBuf>,
    /// If the cluster exists, discard its data
    #[arg(long)]
    replace: bool,
    /// Verify the file and say what it holds; no cluster is needed
    #[arg(long, conflicts_with = "replace")]
    check: bool,
    /// How long to wait for each step of the operator
    #[arg(long, default_value = "10m", value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
    /// What the etcd pods of a restored cluster run first
    #[arg(long, hide = true, requires = "data_dir", conflicts_with = "file")]
    seed_etcd: Option<i64>,
    #[arg(hide = true, requires = "seed_etcd", conflicts_with = "file")]
    data_dir: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Restored {
    #[serde(flatten)]
    backup: Summary,
    #[serde(skip)]
    cluster: ObjectKey,
    /// Their hosts were gone.
    deleted_machines: Vec<String>,
    warnings: Vec<String>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    if let (Some(revision), Some(directory)) = (args.seed_etcd, &args.data_dir) {
        let seeded = store::seed(directory, revision);
        seeded.with_context(|| format!("cannot prepare {}", directory.display()))?;
        return Ok(ExitCode::SUCCESS);
    }
    let path = args.file.clone().unwrap_or_default();
    let verified = verify(&path).with_context(|| format!("cannot use {}", path.display()));
    let (file, backup, contents) = verified?;
    let summary = Summary::new(&path, &backup);
    if args.check {
        args.output.print(&summary)?;
        return Ok(ExitCode::SUCCESS);
    }

    let management = context.management(Intent::Change).await?;
    let key = ObjectKey::of(&contents.cluster.object);
    let live: Option<HostedCluster> = management.get(&key.namespace, &key.name).await?;
    let cluster = live.clone().map_or_else(|| contents.cluster.parse(), Ok)?;
    let plane = Plane::new(context, &management, &cluster).await?;
    let keys = plane.keys().await?;
    let start = start(
        live.as_ref(),
        keys.as_ref(),
        &backup,
        &contents,
        args.replace,
    )?;
    if start == Start::Create {
        objects::check_room(&management, &contents).await?;
    }

    let restore = Restore {
        plane,
        backup: &backup,
        contents: &contents,
        limit: args.timeout,
    };
    let mut restored = Restored {
        backup: summary,
        cluster: key,
        deleted_machines: Vec::new(),
        warnings: Vec::new(),
    };
    let outcome = restore.run(start, file, &mut restored).await;
    for warning in &restored.warnings {
        output::note(format_args!("warning: {}", one_line(warning)));
    }
    outcome.context("the restore is unfinished; run it again")?;
    args.output.print(&restored)?;
    Ok(ExitCode::SUCCESS)
}

fn verify(path: &std::path::Path) -> Result<(File, Backup, Contents)> {
    ensure!(
        path.metadata()?.is_file(),
        "a backup is read twice, so it must be a plain file"
    );
    let file = File::open(path)?;
    let backup = archive::read(&file, |_| Ok(()))?;
    let contents = Contents::of(&backup)?;
    Ok((file, backup, contents))
}

/// The first step that is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Start {
    Create,
    Load,
    /// An earlier run has loaded this backup, and the cluster may have taken writes since.
    Finish,
}

/// Refuses whatever would lose data that the user has not given up.
fn start(
    live: Option<&HostedCluster>,
    keys: Option<&Keys>,
    backup: &Backup,
    contents: &Contents,
    replace: bool,
) -> Result<Start> {
    let backed_up: HostedCluster = contents.cluster.parse()?;
    let key = ObjectKey::of(&backed_up);
    let is_same = match (keys, live) {
        (Some(keys), _) => keys.are_of_same_cluster(&contents.keys),
        (None, Some(live)) => live.spec.cluster_id == backed_up.spec.cluster_id,
        (None, None) => true,
    };
    let loading = keys.and_then(Keys::restore).is_some_and(|it| it.loading);
    let Some(live) = live else {
        let plane = super::backup::plane::namespace_of(&backed_up);
        ensure!(
            is_same,
            "namespace {plane} holds the keys of another cluster of this name; delete it first"
        );
        ensure!(
            replace || loading || keys.is_none(),
            "namespace {plane} still holds the cluster's control plane; add --replace to discard its data"
        );
        return Ok(Start::Create);
    };
    ensure!(
        is_same,
        "cluster {key} is not the one that was backed up, only a namesake; destroy it first"
    );
    ensure!(
        !Pause::of(live.spec.paused_until.as_deref(), Timestamp::now()).is_active(),
        "cluster {key} is paused; remove its spec.pausedUntil first"
    );
    let running = live.status.as_ref().and_then(|it| it.version.as_ref());
    if let Some(running) = running.and_then(|it| it.desired.version.parse::<KubeVersion>().ok()) {
        let saved: KubeVersion = backup.manifest.kubernetes_version.parse()?;
        ensure!(
            (saved.minor..=saved.minor + 1).contains(&running.minor),
            "cluster {key} runs {running}, which cannot take the data of {saved}; destroy it first"
        );
    }
    if loading || replace {
        Ok(Start::Load)
    } else if keys.and_then(Keys::unfinished_restore) == Some(&backup.checksum) {
        Ok(Start::Finish)
    } else {
        let created = backup.manifest.created;
        bail!("cluster {key} exists; add --replace to discard all that it stored since {created}")
    }
}

struct Restore<'a> {
    plane: Plane<'a>,
    backup: &'a Backup,
    contents: &'a Contents,
    limit: Duration,
}

impl Restore<'_> {
    async fn run(&self, start: Start, file: File, restored: &mut Restored) -> Result<()> {
        let plane = &self.plane;
        if start != Start::Finish {
            objects::make_namespaces(plane).await?;
            let begin = |keys: &mut Keys| {
                Ok(keys.begin_restore(&self.contents.keys, self.backup, Timestamp::now()))
            };
            let (keys, first_revision) = plane.edit_keys(begin).await?;
            if start == Start::Create {
                objects::create(plane, self.contents, &mut restored.warnings).await?;
            }
            self.load(&keys, first_revision, file).await?;
        }
        let cluster = self.await_availability(true).await?;
        let expected = &self.backup.manifest.api_address;
        if let (Some(old), Some(new)) = (expected, api_address(&cluster))
            && *old != new
        {
            restored.warnings.push(format!(
                "the API server has moved from {old} to {new}; \
                 nodes and kubeconfigs that hold the old address must be replaced"
            ));
        }
        restored.deleted_machines = self
            .settle_machines(&cluster, &mut restored.warnings)
            .await?;
        let finish = |keys: &mut Keys| {
            keys.finish_restore();
            Ok(())
        };
        plane.edit_keys(finish).await.map(drop)
    }

    async fn await_availability(&self, wanted: bool) -> Result<HostedCluster> {
        let key = ObjectKey::of(self.plane.cluster);
        let what = if wanted {
            "the cluster to become available"
        } else {
            "the operator to stop the API server"
        };
        wait(what, self.limit, async || {
            let cluster = self.plane.management.get(&key.namespace, &key.name).await?;
            let cluster: HostedCluster = cluster.context("the HostedCluster is gone")?;
            let status = cluster.status.clone().unwrap_or_default();
            let available = conditions::find(&status.conditions, "Available")
                .context("no operator has seen the cluster")?;
            ensure!(
                (available.status == "True") == wanted,
                "Available is {}: {}",
                available.status,
                available.message
            );
            Ok(cluster)
        })
        .await
    }
}

/// Repeats `attempt` until it succeeds. Its last error says what was in the way.
async fn wait<T>(what: &str, limit: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    output::note(format_args!("  waiting for {what}"));
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(done) => return Ok(done),
            Err(error) if started.elapsed() > limit => {
                let obstacle = one_line(&describe(error.as_ref()));
                bail!("gave up waiting for {what}: {obstacle}");
            }
            Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}

impl fmt::Display for Restored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\nRestored cluster {}.", self.backup, self.cluster)?;
        if !self.deleted_machines.is_empty() {
            let machines = self.deleted_machines.join(", ");
            writeln!(
                f,
                "The hosts of these Machines were gone, so their pools make new ones: {machines}"
            )?;
        }
        Ok(())
    }
}
