//! Asks the node pool and tuning planners about a pool, on one side of a plan.

use std::{collections::HashMap, rc::Rc, sync::Arc};

use hostel_api::{
    hosted_cluster::{ClusterPlatform, HostedCluster, HostedClusterSpec, recovery},
    names,
    node_pool::NodePool,
    tuning_status::ROLE_LABEL,
};
use hostel_nodepool::{
    Owned,
    config::{PULL_SECRET_KEY, SSH_KEY, Sources, TRUST_BUNDLE_KEY},
    planner::{self, Inputs, Observed, Programs, Reasons},
    revision::{PackedRevision, Revision},
    tokens::Credential,
};
use hostel_reconcile::ObjectKey;
use hostel_tuning::Preview;
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

use crate::{baseline::Objects, proposal::Dependency};

/// A pool with all that it is planned from, before or after the input.
#[derive(Clone)]
pub(crate) struct Side {
    pub pool: NodePool,
    pub cluster: Arc<HostedCluster>,
    pub programs: Programs,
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
        for taint in &mut pool.spec.taints {
            taint.value.take_if(|value| value.is_empty());
        }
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
                Dependency::SshKey | Dependency::PullSecret => {
                    let found = objects.secrets.get(&key).map(|it| it.object.clone());
                    let secret =
                        found.or_else(|| assume(role, &key).then(|| stand_in_secret(name)));
                    sources.secrets.extend(secret);
                }
                Dependency::TrustBundle => {
                    let found = objects.config_maps.get(&key).map(|it| it.object.clone());
                    let stand_in = || config_map(name, TRUST_BUNDLE_KEY, "unknown");
                    sources
                        .config_maps
                        .extend(found.or_else(|| assume(role, &key).then(stand_in)));
                }
            }
        }
        Some(Self {
            pool,
            cluster: cluster?,
            programs: Programs::Available,
            sources,
        })
    }

    /// The same when all pauses have ended.
    pub fn resumed(&self) -> Self {
        let mut side = self.clone();
        let cluster = Arc::make_mut(&mut side.cluster);
        (side.pool.spec.paused_until, cluster.spec.paused_until) = (None, None);
        cluster.annotations_mut().remove(recovery::RESTORING);
        side
    }

    fn tuning(&self) -> Result<Preview, String> {
        if self.pool.spec.tuning_config.is_empty() {
            return Ok(Preview::default());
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
fn stand_in_secret(name: String) -> Arc<Secret> {
    let key = format!("ssh-ed25519 {}", names::digest(name.as_bytes(), 32));
    Arc::new(Secret {
        metadata: named(name),
        data: Some(
            [SSH_KEY, PULL_SECRET_KEY]
                .map(|entry| (entry.to_owned(), ByteString(key.clone().into_bytes())))
                .into(),
        ),
        ..Default::default()
    })
}

fn config_map(name: String, key: &str, text: &str) -> Arc<ConfigMap> {
    Arc::new(ConfigMap {
        metadata: named(name),
        data: Some([(key.to_owned(), text.to_owned())].into()),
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
    let own =
        (preview.generated.iter()).map(|(name, text)| config_map(name.clone(), "config", text));
    foreign.chain(own).collect()
}

pub(crate) fn is_from_tuning(map: &ConfigMap) -> bool {
    map.labels().contains_key(ROLE_LABEL)
}

/// The planners for one side of a plan. What they parse is kept, since pools tend to share it.
#[derive(Default)]
pub(crate) struct Planners {
    inputs: HashMap<String, Arc<Inputs>>,
    revisions: HashMap<String, Option<Rc<Revision>>>,
    previews: HashMap<String, Rc<Preview>>,
}

impl Planners {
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

    /// What the NodePool controller would decide.
    pub fn pool(
        &mut self,
        side: &Side,
        generated: &[Arc<ConfigMap>],
        owned: &Owned,
        now: Timestamp,
    ) -> Reasons {
        let Side {
            pool,
            cluster,
            programs,
            sources,
        } = side;
        let spec = &pool.spec;
        let texts = Vec::from_iter(generated.iter().map(|map| &map.data));
        // Copies of tuning documents are named after their pool.
        let tuned = (!spec.tuning_config.is_empty()).then(|| pool.name_any());
        let key = (
            pool.namespace(),
            &spec.cluster_name,
            &spec.release,
            &spec.config,
            texts,
            tuned,
            pool.refresh(),
            pool.node_system(),
        );
        let inputs = self.inputs.entry(format!("{key:?}")).or_insert_with(|| {
            let sources = Sources {
                generated: generated.to_vec(),
                ..sources.clone()
            };
            Arc::new(Inputs::read(cluster, pool, &sources))
        });
        let observed = Observed {
            pool: Arc::new(pool.clone()),
            cluster: cluster.clone(),
            ignition_ca: Some(String::new()),
            programs: programs.clone(),
            // A wave changes when a rollout begins, and not what it does.
            awaits_wave: false,
            inputs: inputs.clone(),
            owned: owned.clone(),
            taken_names: Default::default(),
        };
        let mut mint = || Credential {
            bearer: String::new(),
            bootstrap: String::new(),
        };
        planner::plan(&observed, now, &mut mint).reasons
    }

    /// `None` for one that a later release has stored.
    pub fn unpack(&mut self, packed: &PackedRevision) -> Option<Rc<Revision>> {
        let unpack = || packed.unpack().ok().map(Rc::new);
        self.revisions
            .entry(packed.id.clone())
            .or_insert_with(unpack)
            .clone()
    }
}
