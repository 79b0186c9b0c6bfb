//! What the operator has made of each pool so far.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::{
    capi::{Machine, MachineDeployment, MachineSet},
    keys,
};
use hostel_nodepool::{
    Owned, PoolRef,
    capi::is_open_invitation,
    config::{CORE_LABEL, GENERATED_LABEL},
};
use hostel_reconcile::ObjectKey;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Resource, ResourceExt};

/// What a control plane namespace holds for its pools.
#[derive(Default)]
pub struct PlaneObjects {
    pub secrets: Vec<Arc<Secret>>,
    pub config_maps: Vec<Arc<ConfigMap>>,
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub machines: Vec<Arc<Machine>>,
}

#[derive(Default)]
pub(crate) struct Running {
    pub owned: Owned,
    /// The pool's generated ConfigMaps and its cluster's core ones.
    pub generated: Vec<Arc<ConfigMap>>,
}

impl Running {
    /// Those that have a host and are not on their way out.
    pub fn machines(&self) -> impl Iterator<Item = &Arc<Machine>> {
        let machines = self.owned.machines.iter();
        machines.filter(|it| it.metadata.deletion_timestamp.is_none() && !is_open_invitation(it))
    }
}

type ByPool = BTreeMap<ObjectKey, Running>;

impl PlaneObjects {
    /// `namespace` is that of the cluster and its pools.
    pub(crate) fn by_pool(self, namespace: &str) -> ByPool {
        let mut pools = ByPool::new();
        let mut core = Vec::new();
        for map in &self.config_maps {
            let has = |label| map.labels().get(label).is_some_and(|value| value == "true");
            match map.labels().get(keys::NODE_POOL) {
                _ if has(CORE_LABEL) => core.push(map.clone()),
                Some(pool) if has(GENERATED_LABEL) => {
                    pools
                        .entry(ObjectKey::new(namespace, pool))
                        .or_default()
                        .generated
                        .push(map.clone());
                }
                _ => {}
            }
        }
        sort(self.secrets, &mut pools, |it| &mut it.secrets);
        sort(self.config_maps, &mut pools, |it| &mut it.config_maps);
        sort(self.deployments, &mut pools, |it| &mut it.deployments);
        sort(self.sets, &mut pools, |it| &mut it.sets);
        sort(self.machines, &mut pools, |it| &mut it.machines);
        for running in pools.values_mut() {
            running.generated.extend(core.iter().cloned());
        }
        pools
    }
}

fn sort<K: Resource>(
    objects: Vec<Arc<K>>,
    pools: &mut ByPool,
    list: fn(&mut Owned) -> &mut Vec<Arc<K>>,
) {
    for object in objects {
        if let Some(pool) = PoolRef::owner_of(object.meta()) {
            let running = pools
                .entry(ObjectKey::new(pool.namespace, pool.name))
                .or_default();
            list(&mut running.owned).push(object);
        }
    }
}
