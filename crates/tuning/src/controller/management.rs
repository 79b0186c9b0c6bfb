//! What tuning reads in the management cluster.

use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::NodePool;
use hostel_api::tuning_status::VALID_TUNING_CONFIG;
use hostel_api::{conditions, keys};
use hostel_reconcile::{Cache, Connection, Filter, ObjectKey, OfCluster, Tenancy, plane_of};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use super::guest::Work;
use super::{Context, Error, label, stored};
use crate::judge::Record;

#[derive(Clone)]
pub(super) struct Management {
    pub connection: Connection,
    clusters: Cache<HostedCluster>,
    pools: Cache<NodePool>,
    config_maps: Cache<ConfigMap>,
    machines: Cache<Machine>,
}

impl Management {
    pub fn new(connection: &Connection) -> Self {
        Self {
            connection: connection.clone(),
            clusters: connection.cache(),
            pools: connection.cache(),
            config_maps: connection.cache_where(Filter::labels(keys::NODE_POOL)),
            machines: connection.cache(),
        }
    }

    pub async fn ready(&self) {
        tokio::join!(
            self.clusters.ready(),
            self.pools.ready(),
            self.config_maps.ready(),
            self.machines.ready()
        );
    }

    /// Pools of two tenants can have the same key. This is the one whose cluster has the namespace,
    /// and that the copies there are from.
    pub fn pool(&self, key: &ObjectKey) -> Option<Arc<NodePool>> {
        let copies = self.config_maps(key);
        let mut authors = copies.iter().filter_map(|map| author(map));
        let author = authors.next();
        self.pools.by_place().get(key).into_iter().find(|pool| {
            !self.clusters.is_shut_out(&pool.cluster())
                && author
                    .as_ref()
                    .is_none_or(|it| *it == ObjectKey::of(&**pool))
        })
    }

    pub fn pools_of(&self, namespace: &str) -> Vec<ObjectKey> {
        let mut pools = self.pools.of_plane(namespace);
        pools.retain(|pool| !self.clusters.is_shut_out(&pool.cluster()));
        pools.iter().map(|pool| key_of(pool)).collect()
    }

    /// Without copies that another tenant's pool has put there.
    pub fn config_maps(&self, pool: &ObjectKey) -> Vec<Arc<ConfigMap>> {
        let tenant = (self.clusters.owner_of_plane(&pool.namespace)).and_then(|it| it.namespace());
        let is_tenants = |it: ObjectKey| tenant.as_ref().is_none_or(|own| *own == it.namespace);
        let mut all = self.config_maps.in_namespace(&pool.namespace);
        all.retain(|map| {
            label(&map.metadata, keys::NODE_POOL) == Some(&pool.name)
                && author(map).is_none_or(is_tenants)
        });
        all
    }

    /// `None` for a pool without tuning. A pool's ConfigMaps are withdrawn even if its cluster is gone.
    pub fn tenancy(&self, pool: &ObjectKey) -> Option<Tenancy> {
        (!self.config_maps(pool).is_empty()).then(|| Tenancy::Plane {
            namespace: pool.namespace.clone(),
            ending: true,
        })
    }

    pub fn record(&self, pool: &ObjectKey) -> Result<Option<Record>, Error> {
        let map = self
            .config_maps
            .get(&pool.namespace, &stored::verdict_name(&pool.name));
        map.map_or(Ok(None), |map| stored::read_record(&map))
    }

    /// Those that are not on their way out.
    pub fn machines(&self, pool: &ObjectKey) -> Vec<Arc<Machine>> {
        let mut all = self.machines.in_namespace(&pool.namespace);
        all.retain(|machine| {
            machine.metadata.deletion_timestamp.is_none() && pool_of(machine).as_ref() == Some(pool)
        });
        all
    }

    /// The pool whose Machine is this node.
    pub fn pool_of_node(&self, namespace: &str, node: &str) -> Option<ObjectKey> {
        let machines = self.machines.in_namespace(namespace);
        pool_of(
            machines
                .iter()
                .find(|machine| machine.node_name() == Some(node))?,
        )
    }
}

/// Whether a verdict is to be expected. Tuning that the pool itself refuses never gets one.
pub(super) fn expects_verdict(pool: &NodePool) -> bool {
    let is_refused = (pool.status.iter())
        .filter_map(|status| conditions::find(&status.conditions, VALID_TUNING_CONFIG))
        .any(|condition| condition.status == "False");
    !pool.spec.tuning_config.is_empty() && !is_refused
}

/// The pool that copied a ConfigMap. HyperShift's copies may not say.
fn author(map: &ConfigMap) -> Option<ObjectKey> {
    ObjectKey::annotated(map, keys::NODE_POOL)
}

fn key_of(pool: &NodePool) -> ObjectKey {
    ObjectKey::new(plane_of(&pool.cluster()), pool.name_any())
}

fn pool_of(machine: &Machine) -> Option<ObjectKey> {
    Some(ObjectKey::new(
        machine.namespace()?,
        ObjectKey::annotated(machine, keys::NODE_POOL)?.name,
    ))
}

pub(super) fn subscribe(context: &Context) {
    // Not the whole context: a subscriber that held the connection would keep it open for ever.
    let (pools, hosted) = (context.pools.clone(), Arc::clone(&context.hosted));
    let wake = move |pool: ObjectKey, work: Option<Work>, kind: &'static str| {
        if let Some((hosted, work)) = hosted.lock().get(&pool.namespace).zip(work) {
            hosted.queue.push(work, kind);
        }
        pools.push(pool, kind);
    };
    let Management {
        pools,
        config_maps,
        machines,
        ..
    } = &context.management;

    let on_pool = wake.clone();
    pools.on_change(move |old, new| {
        let work = (old.map(expects_verdict) != new.map(expects_verdict)).then_some(Work::Cluster);
        new.or(old)
            .into_iter()
            .for_each(|pool| on_pool(key_of(pool), work.clone(), "NodePool"));
    });
    let on_config_map = wake.clone();
    config_maps.on_change(move |old, new| {
        let work = (old.and_then(stored::record_text) != new.and_then(stored::record_text))
            .then_some(Work::Cluster);
        for map in old.into_iter().chain(new) {
            let pool = label(&map.metadata, keys::NODE_POOL).unwrap_or_default();
            on_config_map(
                ObjectKey::new(map.namespace().unwrap_or_default(), pool),
                work.clone(),
                "ConfigMap",
            );
        }
    });
    machines.on_change(move |old, new| {
        let state = |machine: &Machine| {
            (
                machine.node_name().map(str::to_owned),
                machine.metadata.deletion_timestamp.is_some(),
            )
        };
        if old.map(state) != new.map(state)
            && let Some(machine) = new.or(old)
            && let Some(pool) = pool_of(machine)
        {
            wake(
                pool,
                machine.node_name().map(|node| Work::Node(node.to_owned())),
                "Machine",
            );
        }
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nodes_do_not_wait_for_a_verdict_on_tuning_that_their_pool_refuses() {
        let pool = |valid: &str| -> NodePool {
            serde_json::from_value(json!({
                "metadata": {"name": "p"},
                "spec": {
                    "clusterName": "c", "release": {"image": "1.34.3"}, "management": {"upgradeType": "Replace"},
                    "platform": {"type": "Local"}, "tuningConfig": [{"name": "t"}],
                },
                "status": {"conditions": [{
                    "type": VALID_TUNING_CONFIG, "status": valid, "reason": "R", "message": "",
                    "lastTransitionTime": "1970-01-01T00:00:00Z",
                }]},
            }))
            .unwrap()
        };
        assert!(expects_verdict(&pool("Unknown")));
        assert!(!expects_verdict(&pool("False")));
    }
}
