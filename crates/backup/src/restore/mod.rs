//! Brings a cluster back from a backup. Every step can be repeated.

mod data;
mod machines;
pub(crate) mod objects;
mod steps;
mod stored;

use std::{fmt, fs::File, path::Path, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::{
    cluster_policy::ClusterPolicy,
    conditions,
    hosted_cluster::{HostedCluster, recovery::RESTORING},
};
use hostel_control_plane::{Keys, store::archive::Backup};
use hostel_local::home::Home;
use hostel_reconcile::{Connection, ObjectKey, describe, one_line};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

use self::steps::{Remains, Steps};
pub use self::stored::Stored;
use crate::{
    Identities, Summary,
    contents::Contents,
    plane::{Plane, api_address},
};

const POLL: Duration = Duration::from_millis(250);

/// A backup that has been read to its end.
pub struct Verified {
    pub summary: Summary,
    /// Warnings about the choice of this backup.
    pub remarks: Vec<String>,
    file: File,
    identities: Identities,
    backup: Backup,
    contents: Contents,
}

pub struct Options<'a> {
    /// Set if the cluster is to be served here from now on, and by no other management cluster.
    pub takes_over: Option<&'a Stored<'a>>,
    /// Set where the management cluster runs its control planes as processes of this machine.
    pub home: Option<Home>,
    /// Whether data that the cluster has is discarded.
    pub replace: bool,
    /// For each step of the operator.
    pub limit: Duration,
    /// Takes progress and warnings.
    pub say: fn(String),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Restored {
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

impl Verified {
    pub fn open(path: &Path, identities: &Identities) -> Result<Self> {
        ensure!(
            path.metadata()?.is_file(),
            "a backup is read twice, so it must be a plain file"
        );
        Self::read(File::open(path)?, path.display().to_string(), identities)
    }

    fn read(file: File, place: String, identities: &Identities) -> Result<Self> {
        let backup = identities.read_archive(&file, |_| Ok(()))?;
        Ok(Self {
            summary: Summary::new(place, &backup),
            remarks: Vec::new(),
            contents: Contents::of(&backup)?,
            identities: identities.clone(),
            file,
            backup,
        })
    }

    /// Whether the cluster is there, and no restore of it is unfinished.
    pub async fn is_served_by(&self, management: &Connection) -> Result<bool> {
        let key = ObjectKey::of(&self.contents.cluster.object);
        let live: Option<HostedCluster> = management.get(&key.namespace, &key.name).await?;
        Ok(live.is_some_and(|it| {
            !it.is_recovering() && it.status.is_some_and(|it| it.kubeconfig.is_some())
        }))
    }

    /// `confirm` is asked before data is discarded.
    pub async fn restore(
        self,
        management: &Connection,
        options: Options<'_>,
        confirm: impl FnOnce(String) -> Result<()>,
    ) -> Result<Restored> {
        let Self {
            summary,
            remarks,
            file,
            identities,
            backup,
            mut contents,
        } = self;
        // A copy would write to the original's store, and push its backups out.
        contents
            .others
            .retain(|it| options.takes_over.is_some() || !it.is::<ClusterPolicy>());
        let Options {
            takes_over,
            home,
            replace,
            limit,
            say,
        } = options;
        let key = ObjectKey::of(&contents.cluster.object);
        let live: Option<HostedCluster> = management.get(&key.namespace, &key.name).await?;
        let mut cluster = live.clone().map_or_else(|| contents.cluster.parse(), Ok)?;
        ensure!(
            cluster.metadata.deletion_timestamp.is_none() || live.is_none(),
            "cluster {key} is being deleted"
        );
        ensure!(
            live.as_ref().is_none_or(|it| !it.has_moved()),
            "cluster {key} has moved to another management cluster, and what is left of it here is out of date"
        );
        // A final backup has the mark of its deletion.
        cluster.metadata.deletion_timestamp = None;
        let plane = Plane::new(management, home, &cluster).await?;
        let remains = Remains {
            keys: plane.keys().await?.unwrap_or_default(),
            data: plane.stored_data().await?,
            missing_inputs: objects::missing_inputs(management, live.as_ref(), &contents).await?,
            cluster: live,
        };
        let steps = steps::steps(&remains, &backup, &contents, replace)?;
        if steps.create {
            objects::check_room(management, &contents).await?;
        }
        if replace && remains.data.is_some() {
            let created = backup.manifest.created;
            confirm(format!(
                "Discard all that cluster {key} has stored since {created}?"
            ))?;
        }

        if let Some(stored) = takes_over {
            stored.claim(management).await?;
        }
        let restore = Restore {
            plane,
            identities,
            backup: &backup,
            contents: &contents,
            limit,
            say,
        };
        let mut restored = Restored {
            backup: summary,
            cluster: key,
            kept_data: !steps.load,
            deleted_machines: Vec::new(),
            warnings: remarks,
        };
        let outcome = restore.run(steps, &remains, file, &mut restored).await;
        for warning in &restored.warnings {
            say(format!("warning: {}", one_line(warning)));
        }
        outcome.context("the restore is unfinished; run it again")?;
        Ok(restored)
    }
}

struct Restore<'a> {
    plane: Plane<'a>,
    identities: Identities,
    backup: &'a Backup,
    contents: &'a Contents,
    limit: Duration,
    say: fn(String),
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
        self.wait("the operator to resume", async || {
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
        self.wait("the operator to take the keys", async || {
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
        self.wait(what, async || {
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

    /// Repeats `attempt` until it succeeds. Its last error says what was in the way.
    async fn wait<T>(&self, what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        (self.say)(format!("  waiting for {what}"));
        let started = Instant::now();
        loop {
            match attempt().await {
                Ok(done) => return Ok(done),
                Err(error) if started.elapsed() > self.limit => {
                    let obstacle = one_line(&describe(error.as_ref()));
                    bail!("gave up waiting for {what}: {obstacle}");
                }
                Err(_) => tokio::time::sleep(POLL).await,
            }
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
