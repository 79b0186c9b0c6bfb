//! How things are after the input is applied.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::{
    capacity_policy, deletion,
    hosted_cluster::HostedCluster,
    manifest::{self, Document},
    node_pool::NodePool,
};
use hostel_reconcile::ObjectKey;
use kube::{Resource, ResourceExt};

use crate::{
    admission::{self, Admission},
    apply,
    baseline::{Baseline, Kind, Objects, Store, Stored},
    input::{Documents, Input},
    report::{Action, Reason},
};

/// An object that a pool is planned from, apart from the pool itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Dependency {
    Cluster,
    Config,
    Tuning,
    SshKey,
    PullSecret,
    TrustBundle,
}

impl Dependency {
    pub fn kind(self) -> &'static str {
        match self {
            Self::Cluster => "HostedCluster",
            Self::Config | Self::Tuning | Self::TrustBundle => "ConfigMap",
            Self::SshKey | Self::PullSecret => "Secret",
        }
    }

    /// Everything that `pool` uses, directly or through its cluster.
    pub fn of(pool: &NodePool, objects: &Objects) -> BTreeSet<(Self, ObjectKey)> {
        let namespace = pool.namespace().unwrap_or_default();
        let key = |name: &str| ObjectKey::new(&namespace, name);
        let spec = &pool.spec;
        let mut names = vec![(Self::Cluster, spec.cluster_name.as_str())];
        names.extend(
            spec.config
                .iter()
                .map(|it| (Self::Config, it.name.as_str())),
        );
        names.extend(
            spec.tuning_config
                .iter()
                .map(|it| (Self::Tuning, it.name.as_str())),
        );
        if let Some(cluster) = objects.clusters.get(&key(&spec.cluster_name)) {
            let HostedCluster { spec, .. } = &*cluster.object;
            names.extend(spec.ssh_key_name().map(|name| (Self::SshKey, name)));
            names.extend(spec.pull_secret_name().map(|name| (Self::PullSecret, name)));
            names.extend(
                spec.trust_bundle_name()
                    .map(|name| (Self::TrustBundle, name)),
            );
        }
        names
            .into_iter()
            .map(|(role, name)| (role, key(name)))
            .collect()
    }

    fn documents(self, input: &Input) -> &Documents {
        match self {
            Self::Cluster => &input.clusters,
            Self::Config | Self::Tuning | Self::TrustBundle => &input.config_maps,
            Self::SshKey | Self::PullSecret => &input.secrets,
        }
    }

    pub fn exists(self, key: &ObjectKey, objects: &Objects) -> bool {
        match self {
            Self::Cluster => objects.clusters.contains_key(key),
            Self::Config | Self::Tuning | Self::TrustBundle => {
                objects.config_maps.contains_key(key)
            }
            Self::SshKey | Self::PullSecret => objects.secrets.contains_key(key),
        }
    }
}

type Refusals = BTreeMap<(&'static str, ObjectKey), Vec<String>>;

pub(crate) struct Proposal {
    /// An object whose edit is refused is here as it was before.
    pub objects: Objects,
    refusals: Refusals,
    /// What the baseline has and the input lacks, by kind. Live, only pools and clusters.
    pub unlisted: BTreeSet<(&'static str, ObjectKey)>,
    prunes: bool,
}

impl Proposal {
    pub fn new(input: &Input, baseline: &Baseline) -> Result<Self, manifest::Error> {
        let mut objects = baseline.objects.clone();
        let mut server = Server {
            is_live: baseline.is_live,
            refusals: Refusals::new(),
        };
        let (pools, clusters) = (Admission::node_pools(), Admission::hosted_clusters());
        server.apply("NodePool", &input.pools, &mut objects.pools, Some(pools))?;
        server.apply(
            "HostedCluster",
            &input.clusters,
            &mut objects.clusters,
            Some(clusters),
        )?;
        server.apply(
            "ConfigMap",
            &input.config_maps,
            &mut objects.config_maps,
            None,
        )?;
        server.apply("Secret", &input.secrets, &mut objects.secrets, None)?;
        server.apply(
            "ClusterPolicy",
            &input.policies,
            &mut objects.policies,
            Some(Admission::cluster_policies()),
        )?;
        for (key, document) in &input.policies {
            let windows = objects.policies.get(key).and_then(|it| {
                it.object
                    .spec
                    .upgrade
                    .as_ref()?
                    .next_opening(jiff::Timestamp::UNIX_EPOCH)
                    .err()
            });
            let refusal = server
                .refusals
                .get(&("ClusterPolicy", key.clone()))
                .map(|it| {
                    it.join("; ")
                        .replace(&format!(" ({})", document.origin), "")
                });
            if let Some(problem) = refusal.or(windows) {
                return Err(document.error(problem));
            }
        }
        let refusals = server.refusals;
        Ok(Self {
            objects,
            refusals,
            unlisted: unlisted(input, baseline),
            prunes: input.prunes,
        })
    }

    /// An object that is pruned is still among [`Self::objects`], so that a plan can say what goes with it.
    pub fn is_pruned(&self, kind: &'static str, key: &ObjectKey) -> bool {
        self.prunes && self.unlisted.contains(&(kind, key.clone()))
    }

    /// Why the API server would refuse the input's version of an object.
    pub fn refusal(&self, kind: &'static str, key: &ObjectKey) -> &[String] {
        (self.refusals.get(&(kind, key.clone()))).map_or(&[], Vec::as_slice)
    }

    /// The clusters that the input names or prunes, and those whose keys it does.
    pub fn concerned_clusters<'a>(&'a self, input: &'a Input) -> BTreeSet<&'a ObjectKey> {
        let is_touched =
            |key: ObjectKey| input.secrets.contains_key(&key) || self.is_pruned("Secret", &key);
        let touched = (self.objects.clusters.iter()).filter(|(key, it)| {
            self.is_pruned("HostedCluster", key)
                || key_secrets(&it.object).any(is_touched)
                || authority_config_maps(&it.object).any(|key| {
                    input.config_maps.contains_key(&key) || self.is_pruned("ConfigMap", &key)
                })
        });
        touched
            .map(|(key, _)| key)
            .chain(input.clusters.keys())
            .collect()
    }

    /// The pools that the input names, and those that use something that it names or prunes.
    pub fn concerned_pools<'a>(&'a self, input: &'a Input) -> BTreeSet<&'a ObjectKey> {
        let uses_input = |pool: &NodePool| {
            let mut used = Dependency::of(pool, &self.objects).into_iter();
            used.any(|(role, key)| {
                role.documents(input).contains_key(&key) || self.is_pruned(role.kind(), &key)
            })
        };
        let users = (self.objects.pools.iter())
            .filter(|(key, pool)| self.is_pruned("NodePool", key) || uses_input(&pool.object));
        users
            .map(|(key, _)| key)
            .chain(input.pools.keys())
            .collect()
    }
}

/// The Secrets that a cluster's control plane reads.
pub(crate) fn key_secrets(cluster: &HostedCluster) -> impl Iterator<Item = ObjectKey> {
    let namespace = cluster.namespace().unwrap_or_default();
    hostel_control_plane::planner::secret_names(cluster)
        .into_iter()
        .map(move |name| ObjectKey::new(&namespace, name))
}

/// The ConfigMaps with the authorities that its API server trusts.
pub(crate) fn authority_config_maps(cluster: &HostedCluster) -> impl Iterator<Item = ObjectKey> {
    let namespace = cluster.namespace().unwrap_or_default();
    hostel_control_plane::planner::config_map_names(cluster)
        .into_iter()
        .map(move |name| ObjectKey::new(&namespace, name))
}

/// The reason for deleting `object`, or why admission would refuse that.
pub(crate) fn pruned(object: &impl Resource, why: &str) -> Result<Reason, Vec<String>> {
    match deletion::is_protected(object) {
        true => Err(vec![format!(
            "it would be deleted, and is protected by its annotation {}",
            deletion::PROTECTED
        )]),
        false => Ok(Action::Delete.because(why)),
    }
}

fn unlisted(input: &Input, baseline: &Baseline) -> BTreeSet<(&'static str, ObjectKey)> {
    let objects = &baseline.objects;
    // The scaler's pools are in nobody's files.
    let pools = (objects.pools.iter())
        .filter(|(_, it)| !it.object.labels().contains_key(capacity_policy::LABEL));
    let mut kinds = vec![
        (
            "NodePool",
            &input.pools,
            Vec::from_iter(pools.map(|(key, _)| key)),
        ),
        (
            "HostedCluster",
            &input.clusters,
            objects.clusters.keys().collect(),
        ),
    ];
    if !baseline.is_live {
        kinds.push((
            "ConfigMap",
            &input.config_maps,
            objects.config_maps.keys().collect(),
        ));
        kinds.push(("Secret", &input.secrets, objects.secrets.keys().collect()));
    }
    let mut unlisted = BTreeSet::new();
    for (kind, given, keys) in kinds {
        let lacking = keys.into_iter().filter(|key| !given.contains_key(key));
        unlisted.extend(lacking.map(|key| (kind, key.clone())));
    }
    unlisted
}

/// Stands in for the API server.
struct Server {
    is_live: bool,
    refusals: Refusals,
}

impl Server {
    fn apply<K: Kind>(
        &mut self,
        kind: &'static str,
        documents: &Documents,
        store: &mut Store<K>,
        admission: Option<&Admission>,
    ) -> Result<(), manifest::Error> {
        for (key, file) in documents {
            let old = store.get(key);
            let old_value = old.map(|old| &old.document.value);
            let mut value = match old_value {
                Some(old) if self.is_live => apply::to_live(old, &file.value),
                Some(old) => apply::to_file(old, &file.value),
                None => file.value.clone(),
            };
            // Applying never writes a status.
            if let Some(fields) = value.as_object_mut() {
                fields.remove("status");
                fields.extend(
                    old_value.and_then(|old| Some(("status".into(), old.get("status")?.clone()))),
                );
            }
            let mut problems = Vec::new();
            if let Some(admission) = admission {
                admission.default(&mut value);
                problems = admission.problems(&value, old_value);
            } else {
                problems.extend(admission::core_problems(&value));
            }
            if problems.is_empty() {
                let origin = file.origin.clone();
                let new = Stored::<K>::new(Document { origin, value })?;
                if !old.is_some_and(|old| old.object.is_frozen_against(&new.object)) {
                    store.insert(key.clone(), new);
                    continue;
                }
                problems.push("it is immutable; give the new contents a new name".to_owned());
            }
            let located = (problems.iter()).map(|problem| format!("{problem} ({})", file.origin));
            self.refusals.insert((kind, key.clone()), located.collect());
        }
        Ok(())
    }
}
