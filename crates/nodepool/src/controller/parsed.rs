//! Keeps each pool's parsed configuration until it changes, once for all pools that have the same.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::{LocalRef, NodePool};
use hostel_api::platform::NodeSystem;
use hostel_reconcile::ObjectKey;
use kube::ResourceExt;
use parking_lot::Mutex;

use super::Error;
use crate::config::Sources;
use crate::planner::Inputs;

/// Changes whenever anything that [`Inputs::read`] looks at may have, the pool's name aside.
#[derive(PartialEq, Eq, Hash)]
struct Fingerprint {
    cluster: (Option<String>, Option<i64>),
    release: String,
    refresh: Option<String>,
    system: NodeSystem,
    lists: [Vec<String>; 2],
    sources: Vec<(Option<String>, Option<String>)>,
}

impl Fingerprint {
    fn of(cluster: &HostedCluster, pool: &NodePool, sources: &Sources) -> Self {
        let names = |list: &Vec<LocalRef>| list.iter().map(|it| it.name.clone()).collect();
        let maps = sources.config_maps.iter().chain(&sources.generated);
        let secrets = sources.secrets.iter().map(|it| &it.metadata);
        Self {
            cluster: (cluster.uid(), cluster.metadata.generation),
            release: pool.spec.release.image.clone(),
            refresh: pool.refresh().map(str::to_owned),
            system: pool.node_system(),
            lists: [&pool.spec.config, &pool.spec.tuning_config].map(names),
            sources: (maps.map(|it| &it.metadata).chain(secrets))
                .map(|meta| (meta.name.clone(), meta.resource_version.clone()))
                .collect(),
        }
    }
}

#[derive(Default)]
pub(super) struct Parsed(Mutex<Known>);

#[derive(Default)]
struct Known {
    by_pool: HashMap<ObjectKey, (Arc<Fingerprint>, Arc<Inputs>)>,
    /// Those in which no pool's name stands.
    shared: HashMap<Arc<Fingerprint>, Weak<Inputs>>,
}

impl Known {
    fn find(&mut self, pool: &ObjectKey, wanted: &Fingerprint) -> Option<Arc<Inputs>> {
        if let Some((_, inputs)) = self.by_pool.get(pool).filter(|it| *it.0 == *wanted) {
            return Some(inputs.clone());
        }
        let (fingerprint, inputs) = self.shared.get_key_value(wanted)?;
        let inputs = inputs.upgrade()?;
        (self.by_pool).insert(pool.clone(), (fingerprint.clone(), inputs.clone()));
        Some(inputs)
    }

    fn keep(&mut self, pool: ObjectKey, fingerprint: Arc<Fingerprint>, inputs: &Arc<Inputs>) {
        if inputs.config.is_ok() && inputs.tuning.is_ok() && inputs.copies().next().is_none() {
            (self.shared).insert(fingerprint.clone(), Arc::downgrade(inputs));
        }
        self.by_pool.insert(pool, (fingerprint, inputs.clone()));
        if self.shared.len() > 2 * self.by_pool.len() {
            self.shared.retain(|_, inputs| inputs.strong_count() > 0);
        }
    }
}

impl Parsed {
    pub async fn inputs(
        &self,
        cluster: &Arc<HostedCluster>,
        pool: &Arc<NodePool>,
        sources: Sources,
    ) -> Result<Arc<Inputs>, Error> {
        let key = ObjectKey::of(&**pool);
        let fingerprint = Fingerprint::of(cluster, pool, &sources);
        if let Some(inputs) = self.0.lock().find(&key, &fingerprint) {
            return Ok(inputs);
        }
        super::metrics::count_parse();
        // Ten ConfigMaps of a megabyte each must not hold up the other pools.
        let (cluster, pool) = (cluster.clone(), pool.clone());
        let read = tokio::task::spawn_blocking(move || Inputs::read(&cluster, &pool, &sources));
        let inputs = Arc::new(read.await?);
        self.0.lock().keep(key, Arc::new(fingerprint), &inputs);
        Ok(inputs)
    }

    pub fn forget(&self, pool: &ObjectKey) {
        self.0.lock().by_pool.remove(pool);
    }
}
