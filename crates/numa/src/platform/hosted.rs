//! Hosted clusters, whose pools are NodePools: seen from the management cluster, or from inside.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Weak},
};

use async_trait::async_trait;
use hostel_api::{
    keys::{KUBELET_CONFIG, NODE_POOL, SCALER_TEMPLATE},
    manifest,
    node_pool::NodePool,
    numa::NodeGroup,
};
use hostel_reconcile::{Cache, Connection, Filter, ObjectKey, OfCluster, plane_of};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use parking_lot::Mutex;

use super::{Platform, Pool, by_label, choices, invalid, labelled::Labelled};
use crate::{
    exporter::TopologyManager,
    progress::Fault,
    singleton::{Wake, follow, label},
};

/// Where HyperShift puts copies of the pools' KubeletConfigs in a hosted cluster.
const COPIES: &str = "openshift-config-managed";

/// By control plane namespace. Weak, because the management cluster's caches outlive its guests.
type Followers = Mutex<HashMap<String, Weak<dyn Fn() + Send + Sync>>>;

/// What the management cluster knows of all hosted clusters.
#[derive(Clone)]
pub(crate) struct Fleet {
    pools: Cache<NodePool>,
    config_maps: Cache<ConfigMap>,
    followers: Arc<Followers>,
}

impl Fleet {
    pub fn new(management: &Connection) -> Self {
        let fleet = Self {
            pools: management.cache(),
            config_maps: management.cache_where(Filter::labels(NODE_POOL)),
            followers: Arc::default(),
        };
        let followers = Arc::clone(&fleet.followers);
        let wake = move |namespace: &str| {
            let follower = followers.lock().get(namespace).and_then(Weak::upgrade);
            follower.into_iter().for_each(|wake| wake());
        };
        let on_pool = wake.clone();
        fleet.pools.on_change(move |old, new| {
            if let (Some(pool), None) | (None, Some(pool)) = (old, new) {
                on_pool(&plane_of(&pool.cluster()));
            }
        });
        fleet.config_maps.on_change(move |old, new| {
            if let Some(map) = old
                .into_iter()
                .chain(new)
                .find(|map| is_kubelet_config(map))
            {
                wake(&map.namespace().unwrap_or_default());
            }
        });
        fleet
    }

    pub fn platform(&self, cluster: &ObjectKey) -> Box<dyn Platform> {
        Box::new(Managed {
            fleet: self.clone(),
            cluster: cluster.clone(),
            namespace: plane_of(cluster),
        })
    }
}

struct Managed {
    fleet: Fleet,
    cluster: ObjectKey,
    namespace: String,
}

#[async_trait]
impl Platform for Managed {
    async fn follow(&self, wake: &Wake) {
        {
            let mut followers = self.fleet.followers.lock();
            followers.retain(|_, follower| follower.strong_count() > 0);
            followers.insert(self.namespace.clone(), Arc::downgrade(wake));
        }
        tokio::join!(self.fleet.pools.ready(), self.fleet.config_maps.ready());
    }

    fn resolve(&self, groups: &[NodeGroup], _: &BTreeSet<String>) -> Result<Vec<Pool>, Fault> {
        let mut pools = by_label(NODE_POOL, groups)?;
        let node_pools = self.fleet.pools.of_cluster(&self.cluster);
        let existing = BTreeSet::from_iter(node_pools.iter().map(|pool| pool.name_any()));
        if let Some(pool) = pools.iter().find(|pool| !existing.contains(&pool.name)) {
            let problem = format!(
                "names pool {:?}, which is no NodePool of this cluster; correct poolName ({}), or remove the group",
                pool.name,
                choices(&existing)
            );
            return Err(invalid(pool.group, problem));
        }
        // The scaler's pools come and go, so they follow the group of their template.
        let named: HashMap<_, _> = pools.iter().map(|it| (it.name.clone(), it.group)).collect();
        for made in node_pools
            .iter()
            .filter(|it| !named.contains_key(&it.name_any()))
        {
            let template = made.annotations().get(SCALER_TEMPLATE);
            if let Some(&group) = template.and_then(|name| named.get(name)) {
                pools.push(Pool::labelled(group, NODE_POOL, made.name_any()));
            }
        }
        // Another tenant's cluster can map to this namespace, and its pools can have the same names.
        let mut config_maps = self.fleet.config_maps.in_namespace(&self.namespace);
        config_maps.retain(|map| {
            ObjectKey::annotated(&**map, NODE_POOL)
                .is_none_or(|pool| pool.namespace == self.cluster.namespace)
        });
        configured(pools, &config_maps)
    }
}

/// From inside a hosted cluster, NodePools show only in their nodes' labels and their KubeletConfigs.
pub(super) struct Inside {
    nodes: Labelled,
    config_maps: Cache<ConfigMap>,
}

impl Inside {
    pub fn new(cluster: &Connection) -> Self {
        Self {
            nodes: Labelled::new(cluster, NODE_POOL.to_owned()),
            config_maps: cluster.cache_where(Filter::labels(KUBELET_CONFIG).in_namespace(COPIES)),
        }
    }
}

#[async_trait]
impl Platform for Inside {
    async fn follow(&self, wake: &Wake) {
        tokio::join!(self.nodes.follow(wake), follow(&self.config_maps, wake));
    }

    fn resolve(&self, groups: &[NodeGroup], served: &BTreeSet<String>) -> Result<Vec<Pool>, Fault> {
        let maps = self.config_maps.all();
        let mut known = served.clone();
        known.extend(
            maps.iter()
                .filter_map(|map| label(&**map, NODE_POOL))
                .map(str::to_owned),
        );
        configured(self.nodes.resolve(groups, &known)?, &maps)
    }
}

fn is_kubelet_config(map: &ConfigMap) -> bool {
    label(map, KUBELET_CONFIG) == Some("true")
}

/// Gives each pool the settings of its KubeletConfig, be that the user's or a PerformanceProfile's.
fn configured(mut pools: Vec<Pool>, maps: &[Arc<ConfigMap>]) -> Result<Vec<Pool>, Fault> {
    for pool in &mut pools {
        for map in maps
            .iter()
            .map(Arc::as_ref)
            .filter(|map| is_kubelet_config(map))
        {
            let text = map.data.as_ref().and_then(|data| data.get("config"));
            let Some(text) = text.filter(|_| label(map, NODE_POOL) == Some(&pool.name)) else {
                continue;
            };
            // The parser's words could quote the pool's configuration to the hosted cluster.
            let documents = manifest::parse("", text.as_bytes()).map_err(|_| {
                let name = map.name_any();
                invalid(pool.group, format_args!("has a KubeletConfig that cannot be read; correct the source of ConfigMap {name}"))
            })?;
            if let Some(config) = documents.iter().find(|it| it.kind() == "KubeletConfig") {
                pool.topology_manager = TopologyManager::of(&config.value["spec"]["kubeletConfig"]);
            }
        }
    }
    Ok(pools)
}
