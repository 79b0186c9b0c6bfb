//! Asks the node pool and tuning planners what a pool's nodes should run, on one side of a plan.

use std::{collections::HashMap, rc::Rc, sync::Arc};

use hostel_api::{
    hosted_cluster::{ClusterPlatform, HostedCluster, HostedClusterSpec},
    names,
    node_pool::NodePool,
    tuning_status::ROLE_LABEL,
};
use hostel_nodepool::{
    checks,
    config::{self, Sources},
    revision::Revision,
};
use hostel_reconcile::ObjectKey;
use hostel_tuning::Preview;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

use crate::{baseline::Objects, proposal::Dependency};

/// A pool with all that it is planned from, before or after the input.
pub(crate) struct Side {
    pub pool: NodePool,
    pub cluster: Arc<HostedCluster>,
    sources: Sources,
}

impl Side {
    /// Objects that are missing, and for which `assume` holds, get a stand-in that changes nothing.
    /// `None` if that leaves the pool without a cluster.
    pub fn new(
        pool: &NodePool,
        objects: &Objects,
        mut assume: impl FnMut(Dependency, &ObjectKey) -> bool,
    ) -> Option<Self> {
        let mut pool = pool.clone();
        // The order of taints means nothing.
        pool.spec
            .taints
            .sort_by(|a, b| (&a.key, a.effect.as_str()).cmp(&(&b.key, b.effect.as_str())));
        let (mut cluster, mut sources) = (None, Sources::default());
        for (role, key) in Dependency::of(&pool, objects) {
            let name = key.name.to_string();
            match role {
                Dependency::Cluster => {
                    let found = objects.clusters.get(&key).map(|it| it.object.clone());
                    cluster = found.or_else(|| assume(role, &key).then(|| stand_in_cluster(&pool)));
                }
                Dependency::Config | Dependency::Tuning => match objects.config_maps.get(&key) {
                    Some(found) => sources.config_maps.push(found.object.clone()),
                    None if assume(role, &key) => {
                        let list = match role {
                            Dependency::Config => &mut pool.spec.config,
                            _ => &mut pool.spec.tuning_config,
                        };
                        list.retain(|reference| reference.name != name);
                    }
                    None => {}
                },
                Dependency::SshKey => {
                    let found = objects.secrets.get(&key).map(|it| it.object.clone());
                    let secret = found.or_else(|| assume(role, &key).then(|| stand_in_key(name)));
                    sources.secrets.extend(secret);
                }
                Dependency::PullSecret => {
                    let found = objects.secrets.get(&key);
                    sources.secrets.extend(found.map(|it| it.object.clone()));
                }
                Dependency::TrustBundle => {
                    let found = objects.config_maps.get(&key);
                    sources
                        .config_maps
                        .extend(found.map(|it| it.object.clone()));
                }
            }
        }
        Some(Self {
            pool,
            cluster: cluster?,
            sources,
        })
    }

    /// What the cluster names for every payload, and is not there.
    pub fn payload_problem(&self) -> Option<String> {
        let Sources {
            secrets,
            config_maps,
            ..
        } = &self.sources;
        let error = config::check_payload_inputs(&self.cluster, secrets, config_maps).err()?;
        Some(error.to_string())
    }

    fn tuning(&self) -> Result<Preview, String> {
        if self.pool.spec.tuning_config.is_empty() {
            return Ok(Preview::default());
        }
        if let Some(problem) = checks::tuning_problem(&self.pool, &self.sources) {
            return Err(problem);
        }
        let listed = |map: &&Arc<ConfigMap>| {
            (self.pool.spec.tuning_config.iter()).any(|reference| reference.name == map.name_any())
        };
        let mut texts: Vec<&str> = (self.sources.config_maps.iter().filter(listed))
            .filter_map(|map| Some(map.data.as_ref()?.get("tuning")?.as_str()))
            .collect();
        texts.sort_unstable();
        texts.dedup();
        hostel_tuning::preview(&self.pool, &texts).map_err(|error| error.to_string())
    }
}

/// A cluster that suits the pool in every way.
fn stand_in_cluster(pool: &NodePool) -> Arc<HostedCluster> {
    let spec = HostedClusterSpec {
        platform: ClusterPlatform {
            type_: pool.spec.platform.type_,
            ..Default::default()
        },
        ..Default::default()
    };
    Arc::new(HostedCluster::new(&pool.spec.cluster_name, spec))
}

/// Secrets of different names are taken to hold different keys.
fn stand_in_key(name: String) -> Arc<Secret> {
    let key = format!("ssh-ed25519 {}", names::digest(name.as_bytes(), 32));
    Arc::new(Secret {
        metadata: named(name),
        data: Some([("id_rsa.pub".to_owned(), ByteString(key.into_bytes()))].into()),
        ..Default::default()
    })
}

fn named(name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        ..Default::default()
    }
}

/// The generated ConfigMaps once the tuning controller has replaced its own `live` ones.
pub(crate) fn generated(preview: &Preview, live: &[Arc<ConfigMap>]) -> Vec<Arc<ConfigMap>> {
    let foreign = live.iter().filter(|map| !is_from_tuning(map)).cloned();
    let own = preview.generated.iter().map(|(name, text)| {
        Arc::new(ConfigMap {
            metadata: named(name.clone()),
            data: Some([("config".to_owned(), text.clone())].into()),
            ..Default::default()
        })
    });
    foreign.chain(own).collect()
}

pub(crate) fn is_from_tuning(map: &ConfigMap) -> bool {
    map.labels().contains_key(ROLE_LABEL)
}

/// The planners' answers for one side of a plan. Pools tend to share them, and they are costly.
#[derive(Default)]
pub(crate) struct Answers {
    revisions: HashMap<String, Result<Rc<Revision>, String>>,
    previews: HashMap<String, Rc<Preview>>,
}

impl Answers {
    pub fn tuning(&mut self, side: &Side) -> Result<Rc<Preview>, String> {
        let spec = &side.pool.spec;
        let inputs = (
            side.pool.namespace(),
            &spec.tuning_config,
            &spec.platform,
            spec.arch,
        );
        let key = format!("{inputs:?}");
        if let Some(preview) = self.previews.get(&key) {
            return Ok(preview.clone());
        }
        let preview = Rc::new(side.tuning()?);
        // Generated documents are named after their pool, so no other pool can share them.
        if preview.generated.is_empty() {
            self.previews.insert(key, preview.clone());
        }
        Ok(preview)
    }

    pub fn revision(
        &mut self,
        side: &Side,
        generated: &[Arc<ConfigMap>],
    ) -> Result<Rc<Revision>, String> {
        let Side {
            pool,
            cluster,
            sources,
        } = side;
        let spec = &pool.spec;
        let texts = Vec::from_iter(generated.iter().map(|map| &map.data));
        let inputs = (
            pool.namespace(),
            &spec.cluster_name,
            &spec.release,
            &spec.config,
            texts,
        );
        let merge = || {
            let sources = Sources {
                generated: generated.to_vec(),
                ..sources.clone()
            };
            let revision = config::revision(cluster, pool, &sources);
            revision.map(Rc::new).map_err(|error| error.to_string())
        };
        self.revisions
            .entry(format!("{inputs:?}"))
            .or_insert_with(merge)
            .clone()
    }
}
