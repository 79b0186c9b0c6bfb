//! The HostedCluster controller: what it watches, and gathering one cluster's data from that.

mod environment;
mod expiry;
mod gauges;
mod guest;
mod rotation;

use std::{collections::HashMap, sync::Arc};

use hostel_api::{
    capi::{Machine, MachineDeployment, MachineSet},
    cluster_policy::ClusterPolicy,
    hosted_cluster::{HostedCluster, sleep::SleepState},
    keys,
    node_pool::NodePool,
    version::Release,
};
use hostel_reconcile::{
    Cache, Connection, Controller, Filter, Next, Object, ObjectKey, OfCluster, Queue, Referenced,
    Result, plane_of,
};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use parking_lot::Mutex;

use self::environment::OneCluster;
use crate::{
    CONTROLLER, IgnitionEndpoint, Runtime, objects,
    planner::{
        self, Observed,
        sleep::{idle_limit, is_asked, is_tired},
        status, teardown,
    },
    reconcile::{self, Environment, Error},
    settings,
    sleep::{self, IdleTimers, Wakers},
    store, waves,
};

/// Most of a reconcile is spent waiting for one cluster, which must not hold up the others.
const WORKERS: usize = 256;

struct Reconciler {
    management: Connection,
    runtime: Arc<dyn Runtime>,
    ignition: Option<IgnitionEndpoint>,
    certificate_lifetime: Option<SignedDuration>,
    upkeep: store::Upkeep,
    clusters: Cache<HostedCluster>,
    pools: Cache<NodePool>,
    policies: Cache<ClusterPolicy>,
    wakers: Wakers,
    idle_timers: IdleTimers,
    namespaces: Cache<Namespace>,
    secrets: Cache<Secret>,
    config_maps: Cache<ConfigMap>,
    user_secrets: Referenced<Secret>,
    user_config_maps: Referenced<ConfigMap>,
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
    let queue = Queue::new(CONTROLLER);
    let reconciler = Reconciler {
        wakers: Wakers::new(runtime.clone(), queue.clone()),
        idle_timers: IdleTimers::default(),
        runtime,
        ignition,
        certificate_lifetime,
        upkeep: store::Upkeep::default(),
        clusters: management.cache(),
        pools: management.cache(),
        policies: management.cache(),
        namespaces: management.cache_where(ours()),
        secrets: management.cache_where(ours()),
        config_maps: management.cache_where(ours()),
        user_secrets: management.referenced(),
        user_config_maps: management.referenced(),
        guests: Mutex::default(),
        management,
    };
    let (shard, clusters) = (reconciler.management.shard(), reconciler.clusters.clone());
    let _gauges = gauges::publish(clusters.clone(), shard.clone());
    let _expiry = expiry::publish(reconciler.secrets.clone(), shard.clone());
    let planes = Controller::on(queue)
        .reconciles(&reconciler.clusters)
        .watches_changes(&reconciler.pools, |old, new| {
            // A pool that grows wakes its cluster.
            let size =
                |it: Option<&NodePool>| it.map(|it| (it.spec.replicas, it.spec.auto_scaling));
            old.or(new)
                .filter(|_| size(old) != size(new))
                .map(NodePool::cluster)
        })
        .watches(&reconciler.policies, move |policy| {
            let selected = clusters.in_namespace(&ObjectKey::of(policy).namespace);
            Vec::from_iter(selected.iter().map(|it| ObjectKey::of(&**it)))
        })
        .owns(&reconciler.namespaces, keys::CLUSTER)
        .owns(&reconciler.secrets, keys::CLUSTER)
        .owns(&reconciler.config_maps, keys::CLUSTER)
        .sharded(shard, reconciler.clusters.tenancy())
        .releasing(|key| reconciler.forget(key))
        .rate_limited()
        .retrying_within(planner::HEALTH_INTERVAL)
        .workers(WORKERS)
        .run(|key| reconciler.reconcile(key));
    tokio::join!(planes, waves::run(&reconciler.management));
}

impl Reconciler {
    fn forget(&self, cluster: &ObjectKey) {
        self.guests.lock().remove(cluster);
        self.upkeep.forget(cluster);
        self.wakers.forget(cluster);
        self.idle_timers.forget(cluster);
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Next, Error> {
        let Some(cluster) = self.clusters.find(&key) else {
            self.forget(&key);
            return Ok(Next::Idle);
        };
        let (mut observed, plane) = (self.observe(cluster).await?, plane_of(&key));
        let environment = OneCluster {
            reconciler: self,
            key: &key,
        };
        let cluster = &observed.cluster;
        if cluster.has_moved() {
            self.wakers.forget(&key);
        }
        // The final backup needs the control plane as it is.
        if cluster.metadata.deletion_timestamp.is_some() && !cluster.awaits_final_backup() {
            self.wakers.forget(&key);
            // The cache may still have a namespace that is gone, or lack one that is not.
            observed.namespace = self.management.get("", &plane).await?.map(Arc::new);
            let remains = self.remains(&observed, &key).await?;
            return reconcile::tear_down(&observed, remains, &self.management, &environment).await;
        }
        observed.keys = self
            .cached_or_stored(&self.secrets, &plane, objects::KEYS_SECRET)
            .await?;
        if planner::may_have_left_data(&observed) {
            observed.left_data = Some(environment.has_data(&plane).await);
        }
        let spec = &observed.cluster.spec;
        let pull_secret = spec.pull_secret_name().filter(|_| observed.is_orchestrated);
        for name in settings::secret_names(spec)
            .into_iter()
            .chain(pull_secret.map(str::to_owned))
        {
            observed
                .user_secrets
                .extend(self.user_secrets.get(&key.namespace, &name).await?);
        }
        for name in settings::config_map_names(spec) {
            observed
                .user_config_maps
                .extend(self.user_config_maps.get(&key.namespace, &name).await?);
        }
        self.read_signs(&mut observed, &key).await?;
        reconcile::reconcile(&observed, &self.management, &environment).await
    }

    async fn read_signs(&self, observed: &mut Observed, key: &ObjectKey) -> Result<()> {
        observed.signs.is_called = self.wakers.is_called(key);
        let guest = self.guests.lock().get(key).map(|it| it.connection.clone());
        match (idle_limit(observed), &guest, &observed.keys) {
            (Some(limit), Some(guest), Some(keys)) => {
                observed.signs.is_idle = self
                    .idle_timers
                    .has_run_out(key, limit, &*self.runtime, guest, keys)
                    .await;
            }
            _ => self.idle_timers.forget(key),
        }
        if let Some(guest) = guest.filter(|_| is_tired(observed)) {
            observed.signs.obstacles = Some(sleep::obstacles(&guest, is_asked(observed)).await);
        }
        if observed.signs.obstacles.is_some()
            || observed.cluster.sleep_state() == SleepState::Draining
        {
            let (deployments, sets) = (
                self.list::<MachineDeployment>(key).await?,
                self.list::<MachineSet>(key).await?,
            );
            let mut sizes = deployments
                .iter()
                .map(|it| it.spec.replicas)
                .chain(sets.iter().map(|it| it.spec.replicas));
            observed.signs.has_machines =
                sizes.any(|it| it > Some(0)) || !self.list::<Machine>(key).await?.is_empty();
        }
        Ok(())
    }

    /// All that a deletion needs too.
    async fn observe(&self, cluster: Arc<HostedCluster>) -> Result<Observed> {
        let key = ObjectKey::of(&*cluster);
        let (plane, release) = (
            plane_of(&key),
            cluster.spec.release.image.parse::<Release>(),
        );
        let refusal = match release {
            Ok(release) => self.runtime.supports(release.version).await.err(),
            Err(_) => None,
        };
        Ok(Observed {
            pools: self.pools.of_cluster(&key),
            policies: self.policies.in_namespace(&key.namespace),
            namespace: self.cached_or_stored(&self.namespaces, "", &plane).await?,
            kubeconfig: self
                .secrets
                .get(&key.namespace, &status::kubeconfig_name(&cluster)),
            custom_kubeconfig: self
                .secrets
                .get(&key.namespace, &status::custom_kubeconfig_name(&cluster)),
            operator_kubeconfig: (self.secrets.get(&plane, keys::OPERATOR_KUBECONFIG_SECRET))
                .filter(|it| objects::belongs_to(&**it, &cluster)),
            cluster_ca: self.config_maps.get(&plane, keys::CLUSTER_CA_CONFIG_MAP),
            ignition_ca: self.secrets.get(&plane, keys::IGNITION_CA_SECRET),
            unsupported_release: refusal.map(|error| error.to_string()),
            is_orchestrated: self.runtime.is_orchestrated(),
            own_network: self.runtime.own_network(),
            ignition: self.ignition.clone(),
            certificate_lifetime: self.certificate_lifetime,
            cluster,
            ..Observed::default()
        })
    }

    /// One that has lost its label, or that is not hostel's, is in no cache.
    async fn cached_or_stored<K: Object>(
        &self,
        cache: &Cache<K>,
        namespace: &str,
        name: &str,
    ) -> Result<Option<Arc<K>>> {
        match cache.get(namespace, name) {
            None => Ok(self.management.get(namespace, name).await?.map(Arc::new)),
            cached => Ok(cached),
        }
    }

    async fn remains(&self, observed: &Observed, key: &ObjectKey) -> Result<teardown::Remains> {
        let mut remains = teardown::Remains {
            is_shut_out: self.clusters.is_shut_out(key),
            ..Default::default()
        };
        if teardown::lists_machines(observed) {
            remains.deployments = self.list(key).await?;
            remains.sets = self.list(key).await?;
            remains.machines = self.list(key).await?;
        }
        Ok(remains)
    }

    async fn list<K: Object>(&self, cluster: &ObjectKey) -> Result<Vec<Arc<K>>> {
        match self
            .management
            .list(Filter::namespace(plane_of(cluster)))
            .await
        {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            listed => Ok(listed?.into_iter().map(Arc::new).collect()),
        }
    }
}
