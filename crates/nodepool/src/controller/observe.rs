//! The controller's caches, and gathering one pool's data from them.

use std::sync::Arc;
use std::time::Duration;

use hostel_api::aws_machine::AWSMachineTemplate;
use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_api::cluster_policy::ClusterPolicy;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::infra::LocalMachineTemplate;
use hostel_api::keys;
use hostel_api::node_pool::{NodePool, PlatformType};
use hostel_packages::Toolchain;
use hostel_reconcile::{
    AnyObject, Cache, Connection, Filter, Index, Object, ObjectKey, OfCluster, Referenced,
};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use tokio::sync::OnceCell;

use super::waker::{Waker, config_map_names, secret_names};
use super::{Error, parsed::Parsed, programs::Fetcher};
use crate::config::{CORE_LABEL, GENERATED_LABEL, Sources};
use crate::owned::Owned;
use crate::owner::label;
use crate::planner::{Observed, control_plane_namespace};
use crate::tokens;

const LIST_TIME_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct View {
    management: Connection,
    pub waker: Waker,
    pub pools: Cache<NodePool>,
    pub clusters: Cache<HostedCluster>,
    policies: Cache<ClusterPolicy>,
    secrets: Index<Secret>,
    /// By control plane namespace and pool name: tuning controllers give a label, not an annotation.
    config_maps: Index<ConfigMap>,
    core_config_maps: Cache<ConfigMap>,
    deployments: Index<MachineDeployment>,
    sets: Index<MachineSet>,
    health_checks: Index<MachineHealthCheck>,
    pub machines: Index<Machine>,
    // Watched from the first pool that needs them, so that an unused platform needs no CRD.
    local_templates: OnceCell<Index<LocalMachineTemplate>>,
    aws_templates: OnceCell<Index<AWSMachineTemplate>>,
    user_config_maps: Referenced<ConfigMap>,
    user_secrets: Referenced<Secret>,
    parsed: Parsed,
    programs: Fetcher,
}

async fn by_owner<K: Object>(cache: Cache<K>, waker: &Waker) -> Index<K> {
    let queue = waker.queue.clone();
    let owner = |object: &K| Vec::from_iter(ObjectKey::annotated(object, keys::NODE_POOL));
    let index = cache.index("pool", owner);
    index.on_change(move |pool| queue.push(pool, K::kind(&())));
    index.cache.ready().await;
    index
}

impl View {
    /// Returns when every cache has its first list, so that a restart mistakes nothing for missing.
    pub async fn watch(management: Connection, toolchain: Option<Toolchain>) -> Self {
        let pools = management.cache::<NodePool>();
        let clusters = management.cache::<HostedCluster>();
        let policies = management.cache::<ClusterPolicy>();
        let waker = Waker::new(pools.clone(), clusters.clone());
        let core_config_maps = management.cache_where(Filter::labels(format!("{CORE_LABEL}=true")));
        let labelled = |map: &ConfigMap| {
            let place = map.namespace().zip(label(&map.metadata, keys::NODE_POOL));
            Vec::from_iter(place.map(|(plane, pool)| ObjectKey::new(plane, pool)))
        };
        let wake = waker.clone();
        let config_maps = management.cache_where(Filter::labels(keys::NODE_POOL));
        let config_maps = config_maps.index("pool label", labelled);
        config_maps.on_change(move |place| wake.place(&place));
        let (user_config_maps, user_secrets) = (management.referenced(), management.referenced());
        let secrets = management.cache_where(Filter::labels(tokens::SELECTOR));
        let (secrets, deployments, sets, health_checks, machines) = futures::join!(
            by_owner(secrets, &waker),
            by_owner(management.cache(), &waker),
            by_owner(management.cache(), &waker),
            by_owner(management.cache(), &waker),
            by_owner(management.cache(), &waker),
        );
        futures::join!(
            pools.ready(),
            clusters.ready(),
            policies.ready(),
            core_config_maps.ready(),
            config_maps.cache.ready()
        );
        // Their pools may have vanished while no operator ran.
        waker.pools(secrets.groups(), "start");
        let view = Self {
            programs: Fetcher::new(toolchain, waker.queue.clone()),
            management,
            waker,
            pools,
            clusters,
            policies,
            secrets,
            config_maps,
            core_config_maps,
            deployments,
            sets,
            health_checks,
            machines,
            local_templates: OnceCell::new(),
            aws_templates: OnceCell::new(),
            user_config_maps,
            user_secrets,
            parsed: Parsed::default(),
        };
        view.wake_on_inputs();
        view
    }

    fn wake_on_inputs(&self) {
        let wake = self.waker.clone();
        self.clusters.on_touch(move |cluster| wake.cluster(cluster));
        let wake = self.waker.clone();
        self.policies
            .on_touch(move |policy| wake.namespace(&policy.namespace().unwrap_or_default()));
        let wake = self.waker.clone();
        self.core_config_maps.on_touch(move |map| {
            wake.control_plane(&map.namespace().unwrap_or_default(), "ConfigMap")
        });
        let wake = self.waker.clone();
        self.user_config_maps
            .on_change(move |key| wake.config_map(key));
        let wake = self.waker.clone();
        self.user_secrets.on_change(move |key| wake.secret(key));
    }

    /// `None` if the pool's cluster is missing or being deleted.
    pub async fn observe(&self, pool: &Arc<NodePool>) -> Result<Option<Observed>, Error> {
        let key = ObjectKey::of(&**pool);
        let cluster = self.clusters.get(&key.namespace, &pool.spec.cluster_name);
        let Some(cluster) = cluster.filter(|it| it.metadata.deletion_timestamp.is_none()) else {
            return Ok(None);
        };
        let programs = self.programs.programs_of(pool).await;
        let home = control_plane_namespace(pool);
        let mut sources = Sources::default();
        for name in config_map_names(pool).chain(cluster.spec.trust_bundle_name()) {
            sources
                .config_maps
                .extend(self.user_config_maps.get(&key.namespace, name).await?);
        }
        for name in secret_names(&cluster.spec) {
            sources
                .secrets
                .extend(self.user_secrets.get(&key.namespace, name).await?);
        }
        let ca = self
            .user_secrets
            .get(&home, keys::IGNITION_CA_SECRET)
            .await?;
        let ca =
            ca.and_then(|ca| String::from_utf8(ca.data.as_ref()?.get("tls.crt")?.0.clone()).ok());

        // One reading serves both the revision and the verdict on it.
        let owned = self.owned(pool).await?;
        let generated =
            |map: &&Arc<ConfigMap>| label(&map.metadata, GENERATED_LABEL) == Some("true");
        sources.generated = self.core_config_maps.in_namespace(&home);
        sources
            .generated
            .extend(owned.config_maps.iter().filter(generated).cloned());
        let inputs = self.parsed.inputs(&cluster, pool, sources).await?;
        let taken_names = (inputs.copies().map(|copy| copy.name.clone()))
            .filter(|name| self.config_maps.cache.get(&home, name).is_some())
            .collect();
        let ignition_ca = ca.filter(|ca| !ca.is_empty());
        Ok(Some(Observed {
            pool: cluster.resized_for_sleep(pool),
            awaits_wave: cluster.holds_back(pool, &self.policies.in_namespace(&key.namespace)),
            cluster,
            ignition_ca,
            programs,
            inputs,
            owned,
            taken_names,
        }))
    }

    /// Whether the namespace that the pool's cluster maps to is another cluster's, as that of `a/b-c`
    /// may be `a-b/c`'s. The CA still says so while that cluster is missing or has lost its status.
    pub async fn is_shut_out(&self, pool: &NodePool) -> Result<bool, Error> {
        let (cluster, home) = (pool.cluster(), control_plane_namespace(pool));
        let ca = self.user_secrets.get(&home, keys::IGNITION_CA_SECRET);
        let owner = (ca.await?).and_then(|ca| ObjectKey::annotated(&*ca, keys::CLUSTER));
        Ok(owner.map_or_else(|| self.clusters.is_shut_out(&cluster), |it| it != cluster))
    }

    pub async fn owned(&self, pool: &NodePool) -> Result<Owned, Error> {
        let (key, home) = (&ObjectKey::of(pool), &control_plane_namespace(pool));
        let templates = match pool.spec.platform.type_ {
            PlatformType::Local => self.templates(&self.local_templates, key, home).await?,
            PlatformType::Aws => self.templates(&self.aws_templates, key, home).await?,
            PlatformType::None => Vec::new(),
        };
        let mut config_maps = self.config_maps.get(&ObjectKey::new(home, &key.name));
        // What tuning generates has only the pool's bare name, which another tenant's pool may have too.
        let is_shut_out = self.is_shut_out(pool).await?;
        config_maps.retain(|it| {
            ObjectKey::annotated(&**it, keys::NODE_POOL).map_or(!is_shut_out, |it| it == *key)
        });
        Ok(Owned {
            config_maps,
            secrets: self.secrets.in_namespace(key, home),
            deployments: self.deployments.in_namespace(key, home),
            sets: self.sets.in_namespace(key, home),
            health_checks: self.health_checks.in_namespace(key, home),
            machines: self.machines.in_namespace(key, home),
            templates,
        })
    }

    async fn templates<K: Object>(
        &self,
        cell: &OnceCell<Index<K>>,
        pool: &ObjectKey,
        home: &str,
    ) -> Result<Vec<AnyObject>, Error> {
        let start = || async {
            let cache = self.management.cache();
            // Not indexed yet: an attempt that is given up would leave its subscriber behind.
            cache.ready().await;
            by_owner(cache, &self.waker).await
        };
        let index = tokio::time::timeout(LIST_TIME_LIMIT, cell.get_or_init(start)).await;
        let index = index.map_err(|_| Error::NoKind(K::kind(&()).into_owned()))?;
        Ok(index
            .in_namespace(pool, home)
            .into_iter()
            .map(Into::into)
            .collect())
    }

    /// What `pool` has outside the namespace `home`, and all its Machines if that is anything.
    pub fn outside(&self, pool: &ObjectKey, home: Option<&str>) -> Owned {
        let is_outside = |key: &ObjectKey| Some(&*key.namespace) != home;
        let secrets = self.secrets.get_where(pool, is_outside);
        Owned {
            machines: self.machines.get_where(pool, |_| !secrets.is_empty()),
            health_checks: self.health_checks.get_where(pool, is_outside),
            secrets,
            ..Owned::default()
        }
    }

    /// Drops what was remembered about a pool that is gone.
    pub fn forget(&self, pool: &ObjectKey) {
        self.parsed.forget(pool);
    }
}
