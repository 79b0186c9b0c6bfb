//! The controller's caches, and gathering one pool's data from them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hostel_api::aws_machine::AWSMachineTemplate;
use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::infra::LocalMachineTemplate;
use hostel_api::keys;
use hostel_api::node_pool::{LocalRef, NodePool, PlatformType};
use hostel_reconcile::{Cache, Connection, Filter, Object, ObjectKey, Queue, Referenced};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::waker::{Waker, config_map_names, secret_names};
use super::{Error, index::Index};
use crate::config::{CORE_LABEL, GENERATED_LABEL, Sources};
use crate::owned::{Owned, boots_from};
use crate::owner::label;
use crate::planner::{Inputs, Observed, control_plane_namespace};
use crate::tokens::{self, lifecycle};
use crate::write::Writes;

const LIST_TIME_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct View {
    management: Connection,
    queue: Queue,
    pub pools: Cache<NodePool>,
    pub clusters: Cache<HostedCluster>,
    secrets: Index<Secret>,
    /// By control plane namespace and pool name: tuning controllers give a label, not an annotation.
    config_maps: Index<ConfigMap>,
    core_config_maps: Cache<ConfigMap>,
    deployments: Index<MachineDeployment>,
    sets: Index<MachineSet>,
    health_checks: Index<MachineHealthCheck>,
    machines: Index<Machine>,
    // Watched from the first pool that needs them, so that an unused platform needs no CRD.
    local_templates: OnceCell<Index<LocalMachineTemplate>>,
    aws_templates: OnceCell<Index<AWSMachineTemplate>>,
    user_config_maps: Referenced<ConfigMap>,
    user_secrets: Referenced<Secret>,
    parsed: Mutex<HashMap<ObjectKey, (Fingerprint, Arc<Inputs>)>>,
}

/// Changes whenever anything that [`Inputs::read`] looks at may have.
#[derive(PartialEq)]
struct Fingerprint {
    cluster: (Option<String>, Option<i64>),
    release: String,
    lists: [Vec<LocalRef>; 2],
    sources: Vec<(String, Option<String>)>,
}

async fn by_owner<K: Object>(cache: Cache<K>, queue: &Queue) -> Index<K> {
    let queue = queue.clone();
    let owner = |object: &K| ObjectKey::annotated(object, keys::NODE_POOL);
    Index::new(cache, owner, move |pool| queue.push(pool)).await
}

impl View {
    /// Returns when every cache has its first list, so that a restart mistakes nothing for missing.
    pub async fn watch(management: Connection, queue: Queue) -> Self {
        let pools = management.cache::<NodePool>();
        let clusters = management.cache::<HostedCluster>();
        let core_config_maps = management.cache_where(Filter::labels(format!("{CORE_LABEL}=true")));
        let config_maps = management.cache_where(Filter::labels(keys::NODE_POOL));
        let (user_config_maps, user_secrets) = (management.referenced(), management.referenced());
        let (secrets, deployments, sets, health_checks, machines) = futures::join!(
            by_owner(
                management.cache_where(Filter::labels(tokens::SELECTOR)),
                &queue
            ),
            by_owner(management.cache(), &queue),
            by_owner(management.cache(), &queue),
            by_owner(management.cache(), &queue),
            by_owner(management.cache(), &queue),
        );
        futures::join!(clusters.ready(), core_config_maps.ready());

        let waker = Waker::new(pools.clone(), clusters.clone(), queue.clone()).await;
        let labelled = |map: &ConfigMap| {
            Some(ObjectKey::new(
                map.namespace()?,
                label(&map.metadata, keys::NODE_POOL)?,
            ))
        };
        let wake = waker.clone();
        let config_maps = Index::new(config_maps, labelled, move |place| wake.place(&place));
        let view = Self {
            config_maps: config_maps.await,
            management,
            queue,
            pools,
            clusters,
            secrets,
            core_config_maps,
            deployments,
            sets,
            health_checks,
            machines,
            local_templates: OnceCell::new(),
            aws_templates: OnceCell::new(),
            user_config_maps,
            user_secrets,
            parsed: Mutex::default(),
        };
        view.wake_on_inputs(waker);
        view
    }

    fn wake_on_inputs(&self, waker: Waker) {
        let wake = waker.clone();
        self.pools.on_touch(move |pool| wake.pool(pool));
        let wake = waker.clone();
        self.clusters.on_touch(move |cluster| wake.cluster(cluster));
        let wake = waker.clone();
        self.core_config_maps
            .on_touch(move |map| wake.control_plane(&map.namespace().unwrap_or_default()));
        let wake = waker.clone();
        self.user_config_maps
            .on_change(move |key| wake.config_map(key));
        self.user_secrets.on_change(move |key| waker.secret(key));
    }

    /// `None` if the pool's cluster is missing or being deleted.
    pub async fn observe(&self, pool: &Arc<NodePool>) -> Result<Option<Observed>, Error> {
        let key = ObjectKey::of(&**pool);
        let cluster = self.clusters.get(&key.namespace, &pool.spec.cluster_name);
        let Some(cluster) = cluster.filter(|it| it.metadata.deletion_timestamp.is_none()) else {
            return Ok(None);
        };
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
        let inputs = self.inputs(key, &cluster, pool, sources).await?;
        let taken_names = (inputs.copies().map(|copy| copy.name.clone()))
            .filter(|name| self.config_maps.cache.get(&home, name).is_some())
            .collect();
        let ignition_ca = ca.filter(|ca| !ca.is_empty());
        Ok(Some(Observed {
            pool: pool.clone(),
            cluster,
            ignition_ca,
            inputs,
            owned,
            taken_names,
        }))
    }

    async fn inputs(
        &self,
        key: ObjectKey,
        cluster: &Arc<HostedCluster>,
        pool: &Arc<NodePool>,
        sources: Sources,
    ) -> Result<Arc<Inputs>, Error> {
        let maps = sources
            .config_maps
            .iter()
            .chain(&sources.generated)
            .map(|it| &it.metadata);
        let fingerprint = Fingerprint {
            cluster: (cluster.uid(), cluster.metadata.generation),
            release: pool.spec.release.image.clone(),
            lists: [pool.spec.config.clone(), pool.spec.tuning_config.clone()],
            sources: (maps.chain(sources.secrets.iter().map(|it| &it.metadata)))
                .map(|meta| {
                    (
                        meta.name.clone().unwrap_or_default(),
                        meta.resource_version.clone(),
                    )
                })
                .collect(),
        };
        if let Some((known, inputs)) = self.parsed.lock().get(&key)
            && *known == fingerprint
        {
            return Ok(inputs.clone());
        }
        super::metrics::count_parse();
        // Ten ConfigMaps of a megabyte each must not hold up the other pools.
        let (cluster, pool) = (cluster.clone(), pool.clone());
        let read = tokio::task::spawn_blocking(move || Inputs::read(&cluster, &pool, &sources));
        let inputs = Arc::new(read.await?);
        self.parsed
            .lock()
            .insert(key, (fingerprint, inputs.clone()));
        Ok(inputs)
    }

    pub async fn owned(&self, pool: &NodePool) -> Result<Owned, Error> {
        let (key, home) = (&ObjectKey::of(pool), &control_plane_namespace(pool));
        let mut owned = Owned::default();
        match pool.spec.platform.type_ {
            PlatformType::Local => {
                let templates = self.on_demand(&self.local_templates).await?;
                owned.local_templates = templates.in_namespace(key, home);
            }
            PlatformType::Aws => {
                let templates = self.on_demand(&self.aws_templates).await?;
                owned.aws_templates = templates.in_namespace(key, home);
            }
            PlatformType::None => {}
        }
        let mut config_maps = self.config_maps.get(&ObjectKey::new(home, &key.name));
        // Clusters `a-b/c` and `a/b-c` have the same control plane namespace.
        config_maps
            .retain(|it| ObjectKey::annotated(&**it, keys::NODE_POOL).is_none_or(|it| it == *key));
        Ok(Owned {
            config_maps,
            secrets: self.secrets.in_namespace(key, home),
            deployments: self.deployments.in_namespace(key, home),
            sets: self.sets.in_namespace(key, home),
            health_checks: self.health_checks.in_namespace(key, home),
            machines: self.machines.in_namespace(key, home),
            ..owned
        })
    }

    async fn on_demand<'a, K: Object>(
        &self,
        cell: &'a OnceCell<Index<K>>,
    ) -> Result<&'a Index<K>, Error> {
        let index = cell.get_or_init(|| by_owner(self.management.cache(), &self.queue));
        let index = tokio::time::timeout(LIST_TIME_LIMIT, index).await;
        index.map_err(|_| Error::NoKind(K::kind(&()).into_owned()))
    }

    /// Revokes the Secrets of `pool` that are outside `home`: all of them, for a pool that
    /// vanished without its finalizer. Machines are left for a person to decide on.
    pub fn leftovers(&self, pool: &ObjectKey, home: Option<&str>) -> Writes {
        let mut secrets = self.secrets.get(pool);
        secrets.retain(|secret| secret.metadata.namespace.as_deref() != home);
        let mut writes = Writes::default();
        if !secrets.is_empty() {
            let machines = self.machines.get(pool);
            let in_use = machines
                .iter()
                .filter_map(|machine| boots_from(&machine.spec))
                .collect();
            lifecycle::revoke(&secrets, &in_use, &mut writes);
        }
        writes
    }

    /// Drops what was remembered about a pool that is gone.
    pub fn forget(&self, pool: &ObjectKey) {
        self.parsed.lock().remove(pool);
    }
}
