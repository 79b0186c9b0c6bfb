//! Makes the backups that ClusterPolicies ask for, and stops the clusters that have been taken over.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use hostel_api::{
    cluster_policy::ClusterPolicy,
    conditions::whole_seconds,
    deletion::PROTECTED,
    hosted_cluster::{
        HostedCluster,
        policies::{BackupStatus, FINAL_BACKUP},
        recovery::{AFTER_MOVING, MOVED_TO},
    },
    node_pool::NodePool,
};
use hostel_local::home::Home;
use hostel_reconcile::{
    Cache, Connection, Controller, Next, ObjectKey, Plan, Severity, Write, describe, merge_patch,
    quote,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use crate::{
    Request, Store,
    catalog::{self, Claim, Entry, Receipt, management_id},
    schedule::duty,
};

/// Each holds a file of the size of a cluster's data.
const AT_ONCE: usize = 4;
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const BACKUP_LIMIT: Duration = Duration::from_secs(3600);
/// How often the store is asked whether another management cluster has claimed a cluster.
const CLAIM_INTERVAL: Duration = Duration::from_secs(30);

struct Reconciler {
    management: Connection,
    home: Option<Home>,
    clusters: Cache<HostedCluster>,
    policies: Cache<ClusterPolicy>,
}

/// Runs until dropped. `home` is set where control planes are processes of this machine.
pub async fn run(management: Connection, home: Option<Home>) {
    let reconciler = Reconciler {
        clusters: management.cache(),
        policies: management.cache(),
        management,
        home,
    };
    let Reconciler {
        management,
        clusters,
        policies,
        ..
    } = &reconciler;
    let selected = clusters.clone();
    let backups = Controller::new("backup")
        .reconciles(clusters)
        .watches(policies, move |policy| {
            let all = selected.in_namespace(&ObjectKey::of(policy).namespace);
            Vec::from_iter(all.iter().map(|it| ObjectKey::of(&**it)))
        })
        .sharded(management.shard(), clusters.tenancy())
        .retrying_within(LONGEST_RETRY)
        .rate_limited()
        .workers(AT_ONCE)
        .run(async |key| {
            reconciler
                .reconcile(key)
                .await
                .map_err(|error| describe(error.as_ref()))
        });
    // Apart from the backups, which may all be waiting for something.
    let claims = Controller::new("claims")
        .watches_changes(clusters, |old, new| {
            let target = |it: Option<&HostedCluster>| Some(it?.backup()?.target.clone());
            new.filter(|_| target(old) != target(new))
                .map(ObjectKey::of)
        })
        .sharded(management.shard(), clusters.tenancy())
        .retrying_within(CLAIM_INTERVAL)
        .workers(AT_ONCE)
        .run(async |key| {
            let Some(cluster) = clusters
                .find(&key)
                .filter(|it| it.backup().is_some() && !it.has_moved())
            else {
                return Ok(Next::Idle);
            };
            let outcome = reconciler.yield_if_claimed(&cluster).await;
            outcome
                .map(|_| Next::After(CLAIM_INTERVAL))
                .map_err(|error| describe(error.as_ref()))
        });
    tokio::join!(backups, claims);
}

impl Reconciler {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        let Some(cluster) = self.clusters.find(&key) else {
            return Ok(Next::Idle);
        };
        let now = whole_seconds(Timestamp::now());
        let duty = duty(&cluster, &self.policies.in_namespace(&key.namespace), now);
        // The target first, so that there is never a finalizer without one.
        if cluster.backup() != duty.status.as_ref() {
            return self
                .record(&cluster, duty.status)
                .await
                .map(|()| Next::Idle);
        }
        if let Some(write) = Write::finalizer(&cluster, FINAL_BACKUP, duty.holds_deletion) {
            return Ok(Plan::only(Some(write)).apply(&self.management).await?);
        }
        let Some(mut status) = duty.status else {
            return Ok(Next::Idle);
        };
        if !duty.backs_up {
            let is_final_due = cluster.metadata.deletion_timestamp.is_some() && duty.holds_deletion;
            let due = status
                .due
                .filter(|_| !cluster.is_restoring())
                .map(|it| it.0);
            return Ok(if is_final_due {
                Next::After(Duration::from_secs(1))
            } else {
                Next::at(due)
            });
        }
        let attempt = tokio::time::timeout(
            BACKUP_LIMIT,
            self.back_up(&cluster, &mut status, duty.keep, now),
        )
        .await;
        let outcome = attempt.context("it took more than an hour").flatten();
        status.failure = outcome
            .as_ref()
            .err()
            .map(|error| quote(&describe(error.as_ref())));
        if let Some(why) = status
            .failure
            .as_ref()
            .filter(|_| cluster.backup().is_some_and(|it| it.failure.is_none()))
        {
            self.management
                .event(&*cluster, Severity::Warning, "BackupFailed", why);
        }
        self.record(&cluster, Some(status)).await?;
        outcome.map(|()| Next::Idle)
    }

    /// Unconditionally, since a conflict with another field would repeat a whole backup.
    async fn record(&self, cluster: &HostedCluster, status: Option<BackupStatus>) -> Result<()> {
        if let Some(patch) = merge_patch(
            &json!({"backup": cluster.backup()}),
            &json!({"backup": status}),
        ) {
            self.management
                .patch_subresource(cluster, "status", json!({"status": patch}))
                .await?;
        }
        Ok(())
    }

    async fn store(&self, status: &BackupStatus) -> Result<Store> {
        let store = Store::open(&status.target.destination).await?;
        ensure!(
            self.home.is_some() || !store.is_folder(),
            "spec.backup.destination: a folder would be lost with the operator's pod; use s3://BUCKET/PREFIX"
        );
        Ok(store)
    }

    async fn back_up(
        &self,
        cluster: &Arc<HostedCluster>,
        status: &mut BackupStatus,
        keep: Option<u32>,
        now: Timestamp,
    ) -> Result<()> {
        // Its stale backups would otherwise push out those of the management cluster that serves it.
        if self.yield_if_claimed(cluster).await? {
            return Ok(());
        }
        let store = self.store(status).await?;
        let request = Request {
            management: &self.management,
            home: self.home.clone(),
            cluster,
            created: now,
            recipients: &status.target.recipients,
        };
        tracing::info!("{}", request.write_to_store(&store, keep.is_some()).await?);
        status.last = Some(Time(now));
        if let Some(keep) = keep {
            let newest = Entry::new(cluster, now);
            let keys = store.list(&format!("{}/", newest.cluster)).await?;
            for entry in catalog::expired(&keys, &newest, keep as usize) {
                // The receipt goes first, so that half a backup is never taken for a good one.
                if store
                    .get_json::<Receipt>(&entry.receipt())
                    .await?
                    .is_none_or(|it| it.is_scheduled)
                {
                    store.delete(&entry.receipt()).await?;
                    store.delete(&entry.data()).await?;
                }
            }
        }
        Ok(())
    }

    /// A claim from before this HostedCluster was made is about an earlier move.
    async fn yield_if_claimed(&self, cluster: &HostedCluster) -> Result<bool> {
        let (Some(status), Some(Time(created))) =
            (cluster.backup(), &cluster.metadata.creation_timestamp)
        else {
            return Ok(false);
        };
        let claim = self
            .store(status)
            .await?
            .get_json::<Claim>(&Entry::new(cluster, *created).claim())
            .await?;
        let Some(claim) = claim.filter(|it| it.time > *created) else {
            return Ok(false);
        };
        if claim.management == management_id(&self.management).await? {
            return Ok(false);
        }
        // Deleting anything here would remove the hosts that the other one now uses.
        let key = ObjectKey::of(cluster);
        for pool in self
            .management
            .list::<NodePool>(hostel_reconcile::Filter::namespace(&key.namespace))
            .await?
        {
            if pool.spec.cluster_name == key.name {
                self.management
                    .patch(
                        &pool,
                        json!({"metadata": {"annotations": {PROTECTED: "true"}}}),
                    )
                    .await?;
            }
        }
        let marks = json!({MOVED_TO: claim.management, PROTECTED: "true"});
        self.management
            .patch(cluster, json!({"metadata": {"annotations": marks}}))
            .await?;
        self.management
            .event(cluster, Severity::Warning, "Moved", AFTER_MOVING);
        Ok(true)
    }
}
