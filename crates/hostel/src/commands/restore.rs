//! `hostel restore`.

mod data;
mod machines;
pub(super) mod objects;
mod steps;

use std::{fmt, fs::File, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{
    conditions,
    hosted_cluster::{HostedCluster, recovery::RESTORING},
};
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
use serde_json::json;
use tokio::time::Instant;

use self::steps::{Remains, Steps};
use super::backup::{
    Summary,
    objects::Contents,
    plane::{Plane, api_address},
};
use crate::{
    confirm::Confirmation,
    context::{Context, Intent},
    output::{self, OutputArgs},
    overview::one_line,
};

const POLL: Duration = Duration::from_millis(250);

/// Bring a hosted cluster back from a backup
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel restore -f demo.tar.gz                  # put back what is missing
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
    /// Discard the data that the cluster has, and load the backup's
    #[arg(long)]
    replace: bool,
    /// Verify the file and say what it holds; no cluster is needed
    #[arg(long, conflicts_with = "replace")]
    check: bool,
    /// How long to wait for each step of the operator
    #[arg(long, default_value = "10m", value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    confirmation: Confirmation,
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
    /// etcd still had its data, so the backup's was not loaded.
    kept_data: bool,
    /// Their hosts were gone.
    deleted_machines: Vec<String>,
    warnings: Vec<String>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    if let (Some(revision), Some(directory)) = (args.seed_etcd, &args.data_dir) {
        // Once the members have run together, their data is kept even if it has lost its mark.
        let formed = std::env::var("ETCD_INITIAL_CLUSTER_STATE").is_ok_and(|it| it == "existing");
        if !(formed && store::holds_data(directory)) {
            let seeded = store::seed(directory, revision);
            seeded.with_context(|| format!("cannot prepare {}", directory.display()))?;
        }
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
    let remains = Remains {
        keys: plane.keys().await?.unwrap_or_default(),
        data: plane.stored_data().await?,
        missing_inputs: objects::missing_inputs(&management, live.as_ref(), &contents).await?,
        cluster: live,
    };
    let steps = steps::steps(&remains, &backup, &contents, args.replace)?;
    if steps.create {
        objects::check_room(&management, &contents).await?;
    }
    if args.replace && remains.data.is_some() {
        let created = backup.manifest.created;
        (args.confirmation).ask(format_args!(
            "Discard all that cluster {key} has stored since {created}?"
        ))?;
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
        kept_data: !steps.load,
        deleted_machines: Vec::new(),
        warnings: Vec::new(),
    };
    let outcome = restore.run(steps, &remains, file, &mut restored).await;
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

struct Restore<'a> {
    plane: Plane<'a>,
    backup: &'a Backup,
    contents: &'a Contents,
    limit: Duration,
}

impl Restore<'_> {
    async fn run(
        &self,
        steps: Steps,
        remains: &Remains,
        file: File,
        restored: &mut Restored,
    ) -> Result<()> {
        let (plane, contents) = (&self.plane, self.contents);
        let mark = json!({RESTORING: self.backup.checksum});
        if let Some(live) = &remains.cluster {
            let mut patch = json!({"metadata": {"annotations": mark}});
            if steps.create {
                let spec = contents.cluster.parse::<HostedCluster>()?.spec;
                patch["spec"] = json!({"infraID": spec.infra_id, "clusterID": spec.cluster_id});
            }
            plane.management.patch(live, patch).await?;
        }
        objects::make_namespaces(plane).await?;
        // Without its keys, or without its HostedCluster, nothing acts on the cluster's objects.
        let items = if steps.create {
            &contents.others
        } else {
            &remains.missing_inputs
        };
        objects::create(plane, items, &mut restored.warnings).await?;
        let begin = |keys: &mut Keys| {
            keys.begin_restore(&contents.keys, self.backup, remains.data.as_ref());
            Ok((steps.load).then(|| keys.begin_loading(self.backup, Timestamp::now())))
        };
        let (keys, first_revision) = plane.edit_keys(begin).await?;
        if remains.cluster.is_none() {
            objects::create_cluster(plane, contents, self.backup, &mut restored.warnings).await?;
        }
        if let Some(first_revision) = first_revision {
            self.load(&keys, first_revision, file).await?;
        } else {
            self.await_keys_in_use().await?;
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
        let unmark = json!({"metadata": {"annotations": {RESTORING: null}}});
        plane.management.patch(&cluster, unmark).await?;
        plane.edit_keys(finish).await?;
        wait("the operator to resume", self.limit, async || {
            let status = self.live_cluster().await?.status.unwrap_or_default();
            let active = conditions::find(&status.conditions, "ReconciliationActive");
            ensure!(
                active.is_none_or(|it| it.reason != "Restoring"),
                "it has not yet"
            );
            Ok(())
        })
        .await
    }

    /// A cluster that has only lost its keys stays Available, so that says nothing of the operator.
    async fn await_keys_in_use(&self) -> Result<()> {
        wait("the operator to take the keys", self.limit, async || {
            let status = self.live_cluster().await?.status.unwrap_or_default();
            let valid = conditions::find(&status.conditions, "ValidConfiguration")
                .context("no operator has seen the cluster")?;
            ensure!(valid.status == "True", "{}", valid.message);
            Ok(())
        })
        .await
    }

    async fn live_cluster(&self) -> Result<HostedCluster> {
        let key = ObjectKey::of(self.plane.cluster);
        let cluster = self.plane.management.get(&key.namespace, &key.name).await?;
        cluster.context("the HostedCluster is gone")
    }

    async fn await_availability(&self, wanted: bool) -> Result<HostedCluster> {
        let what = if wanted {
            "the cluster to become available"
        } else {
            "the operator to stop the API server"
        };
        wait(what, self.limit, async || {
            let cluster = self.live_cluster().await?;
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
        if self.kept_data {
            writeln!(f, "Its etcd still had its data, which was kept.")?;
        }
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
