//! The HostedCluster controller: what it watches, and the frame of one pass.

mod expiry;
mod guest;
mod inputs;
pub(crate) mod objects;
mod provision;
mod renewal;
mod teardown;
mod unmanaged;

use std::{collections::HashMap, sync::Arc};

use hostel_api::{
    conditions,
    hosted_cluster::{HostedCluster, HostedClusterStatus},
    keys, names,
    node_pool::NodePool,
};
use hostel_reconcile::{
    Cache, Connection, Filter, Next, Object, ObjectKey, OfCluster, Pace, Queue, Referenced, Result,
    Severity, Tenancy, plane_of,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;

use self::provision::Stop;
use crate::{CONTROLLER, Runtime, status, store};

/// Most of a pass is spent waiting for one cluster, which must not hold up the others.
const WORKERS: usize = 256;

/// Where machines fetch their payloads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IgnitionEndpoint {
    /// `host:port`.
    pub address: String,
    pub ca_pem: String,
}

struct Controller {
    management: Connection,
    runtime: Arc<dyn Runtime>,
    ignition: Option<IgnitionEndpoint>,
    certificate_lifetime: Option<SignedDuration>,
    upkeep: store::Upkeep,
    clusters: Cache<HostedCluster>,
    pools: Cache<NodePool>,
    namespaces: Cache<Namespace>,
    secrets: Cache<Secret>,
    config_maps: Cache<ConfigMap>,
    user_secrets: Referenced<Secret>,
    guests: Mutex<HashMap<ObjectKey, guest::Guest>>,
}

/// Runs the control planes of this shard's HostedClusters, until dropped.
pub async fn run(
    management: Connection,
    runtime: Arc<dyn Runtime>,
    ignition: Option<IgnitionEndpoint>,
    certificate_lifetime: Option<SignedDuration>,
) {
    let ours = || Filter::labels(format!("{}={CONTROLLER}", keys::MANAGED_BY));
    let controller = Controller {
        runtime,
        ignition,
        certificate_lifetime,
        upkeep: store::Upkeep::default(),
        clusters: management.cache(),
        pools: management.cache(),
        namespaces: management.cache_where(ours()),
        secrets: management.cache_where(ours()),
        config_maps: management.cache_where(ours()),
        user_secrets: management.referenced(),
        guests: Mutex::default(),
        management,
    };
    let queue = Queue::new(CONTROLLER);
    controller.subscribe(&queue);
    let Controller {
        clusters,
        pools,
        namespaces,
        secrets,
        config_maps,
        ..
    } = &controller;
    tokio::join!(
        clusters.ready(),
        pools.ready(),
        namespaces.ready(),
        secrets.ready(),
        config_maps.ready()
    );
    let shard = controller.management.shard();
    let _expiry = expiry::publish(secrets.clone(), shard.clone());
    let tenancy = |key: &ObjectKey| Some(Tenancy::of_cluster(&*clusters.find(key)?));
    let pace = Pace::default();
    let pass = |key| pace.pass(key, |key| controller.reconcile(key));
    shard
        .run_releasing(&queue, WORKERS, tenancy, pass, |key| controller.forget(key))
        .await;
}

fn wake_owner<K: Object>(cache: &Cache<K>, queue: &Queue) {
    let queue = queue.clone();
    cache.on_touch(move |child| {
        if let Some(owner) = ObjectKey::annotated(child, keys::CLUSTER) {
            queue.push(owner);
        }
    });
}

impl Controller {
    fn subscribe(&self, queue: &Queue) {
        let on_cluster = queue.clone();
        self.clusters
            .on_touch(move |cluster| on_cluster.push(ObjectKey::of(cluster)));
        let on_pool = queue.clone();
        self.pools.on_change(move |old, new| {
            if let (Some(pool), None) | (None, Some(pool)) = (old, new) {
                on_pool.push(pool.cluster());
            }
        });
        wake_owner(&self.namespaces, queue);
        wake_owner(&self.secrets, queue);
        wake_owner(&self.config_maps, queue);
    }

    fn forget(&self, cluster: &ObjectKey) {
        self.guests.lock().remove(cluster);
        self.upkeep.forget(cluster);
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        let Some(cluster) = self.clusters.find(&key) else {
            self.forget(&key);
            return Ok(Next::Idle);
        };
        if cluster.metadata.deletion_timestamp.is_some() {
            return self.tear_down(&cluster).await;
        }
        let mut seen = self.check(&cluster);
        let mut cluster = match self.adopt(&cluster).await {
            Ok(adopted) => adopted,
            Err(Stop::Api(error)) => return Err(error),
            Err(stop) => {
                stop.note(&mut seen);
                let status = |it: &_| status::status(it, &seen, Timestamp::now());
                self.report(&cluster, status).await?;
                return Ok(Next::After(provision::HEALTH_INTERVAL));
            }
        };
        if cluster
            .status
            .as_ref()
            .is_none_or(|status| conditions::find(&status.conditions, "Available").is_none())
        {
            // The next step may be a download, which should not pass in silence.
            cluster = self
                .report(&cluster, |cluster| {
                    status::status(cluster, &seen, Timestamp::now())
                })
                .await?;
        }
        let interval = self.provision(&cluster, &mut seen).await;
        self.report(&cluster, |cluster| {
            status::status(cluster, &seen, Timestamp::now())
        })
        .await?;
        Ok(Next::After(interval))
    }

    /// Adds the finalizer and the IDs in one write. The IDs are those that the control plane has
    /// served under, or else derived, so a repeat gives the same.
    ///
    /// A cluster whose keys are lost is not adopted. Deleting it then leaves an earlier one's data
    /// alone, and a restore can give it that cluster's IDs.
    async fn adopt(&self, cluster: &HostedCluster) -> Result<HostedCluster, Stop> {
        let (spec, mut finalizers) = (&cluster.spec, cluster.finalizers().to_vec());
        let held = finalizers.iter().any(|it| it == keys::FINALIZER);
        if held && spec.infra_id.is_some() && spec.cluster_id.is_some() {
            return Ok(cluster.clone());
        }
        finalizers.extend((!held).then(|| keys::FINALIZER.to_owned()));
        let plane = plane_of(&ObjectKey::of(cluster));
        let (secret, stored) = self.stored_keys(cluster, &plane).await?;
        let is_own = secret.is_some_and(|secret| objects::belongs_to(&secret, cluster));
        let earlier = |entry| stored.entries.get(entry).filter(|_| is_own).cloned();
        let uid = cluster.uid().unwrap_or_default();
        let stem: String = cluster.name_any().chars().take(21).collect();
        let infra_id = (spec.infra_id.clone().or_else(|| earlier(inputs::INFRA_ID)))
            .unwrap_or_else(|| format!("{stem}-{}", names::digest(uid.as_bytes(), 5)));
        let cluster_id = (spec.cluster_id.clone()).or_else(|| earlier(inputs::CLUSTER_ID));
        let spec = json!({"infraID": infra_id, "clusterID": cluster_id.unwrap_or(uid)});
        let patch = json!({"metadata": {"finalizers": finalizers}, "spec": spec});
        Ok(self.management.patch_unchanged(cluster, patch).await?)
    }

    /// Writes the status if it differs, over whatever other controllers added during the pass.
    async fn report(
        &self,
        cluster: &HostedCluster,
        plan: impl Fn(&HostedCluster) -> HostedClusterStatus,
    ) -> Result<HostedCluster> {
        let same_spec = |latest: &Arc<HostedCluster>| {
            latest.uid() == cluster.uid()
                && latest.metadata.generation == cluster.metadata.generation
        };
        let latest = self
            .clusters
            .find(&ObjectKey::of(cluster))
            .filter(same_spec);
        let before = latest.as_deref().unwrap_or(cluster);
        let Some(after) = self.management.patch_status(before, &plan(before)).await? else {
            return Ok(before.clone());
        };
        self.announce(before, &after);
        Ok(after)
    }

    fn announce(&self, before: &HostedCluster, after: &HostedCluster) {
        let condition = |cluster: &HostedCluster, kind: &str| {
            conditions::find(&cluster.status.as_ref()?.conditions, kind).cloned()
        };
        let notable = [
            ("Available", "True", Severity::Normal),
            ("Degraded", "True", Severity::Warning),
            ("ValidReleaseImage", "False", Severity::Warning),
            ("ValidConfiguration", "False", Severity::Warning),
        ];
        for (kind, status, severity) in notable {
            if let Some(new) = condition(after, kind).filter(|new| new.status == status)
                && condition(before, kind).is_none_or(|old| old.status != status)
            {
                tracing::info!(
                    "HostedCluster {}: {kind}={status}: {}",
                    ObjectKey::of(after),
                    new.message
                );
                let reason = if status == "True" { kind } else { &new.reason };
                self.management.event(after, severity, reason, &new.message);
            }
        }
    }
}
