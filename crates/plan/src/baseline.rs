//! How things are before the input is applied.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hostel_api::{
    cluster_policy::ClusterPolicy,
    hosted_cluster::HostedCluster,
    manifest::{self, Document},
    node_pool::NodePool,
    version::{KubeVersion, Release},
};
use hostel_packages::{Error, Toolchain};
use hostel_reconcile::ObjectKey;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use serde::de::DeserializeOwned;

use crate::{
    admission::Admission,
    input::{Documents, Input},
    running::Running,
};

/// An object as JSON, which is what applying edits, and as the type that planners read.
#[derive(Clone)]
pub(crate) struct Stored<K> {
    pub document: Arc<Document>,
    pub object: Arc<K>,
}

pub(crate) type Store<K> = BTreeMap<ObjectKey, Stored<K>>;

/// A kind that plans read.
pub(crate) trait Kind: DeserializeOwned + Clone {
    /// What the API server does to every object of the kind that it stores.
    fn normalize(&mut self) {}

    /// Whether the API server forbids the update to `new`, for kinds that have no CRD to say so.
    fn is_frozen_against(&self, _new: &Self) -> bool {
        false
    }
}

impl Kind for NodePool {}
impl Kind for ClusterPolicy {}

impl Kind for HostedCluster {}

impl Kind for ConfigMap {
    fn is_frozen_against(&self, new: &Self) -> bool {
        self.immutable == Some(true) && (new.immutable != self.immutable || new.data != self.data)
    }
}

impl Kind for Secret {
    fn normalize(&mut self) {
        for (key, text) in self.string_data.take().into_iter().flatten() {
            let data = self.data.get_or_insert_default();
            data.insert(key, ByteString(text.into_bytes()));
        }
    }

    fn is_frozen_against(&self, new: &Self) -> bool {
        self.immutable == Some(true) && (new.immutable != self.immutable || new.data != self.data)
    }
}

impl<K: Kind> Stored<K> {
    pub fn new(document: Document) -> Result<Self, manifest::Error> {
        let mut object: K = document.decode()?;
        object.normalize();
        Ok(Self {
            document: Arc::new(document),
            object: Arc::new(object),
        })
    }
}

/// The users' objects that pools are planned from.
#[derive(Clone, Default)]
pub(crate) struct Objects {
    pub pools: Store<NodePool>,
    pub clusters: Store<HostedCluster>,
    pub config_maps: Store<ConfigMap>,
    pub secrets: Store<Secret>,
    pub policies: Store<ClusterPolicy>,
}

/// How things are before the input is applied.
#[derive(Default)]
pub struct Baseline {
    pub(crate) objects: Objects,
    /// By pool. Empty offline.
    pub(crate) running: BTreeMap<ObjectKey, Running>,
    /// Live, an object that is not here does not exist. Offline, it may just not be in the files.
    pub(crate) is_live: bool,
    /// Why the ClusterPolicies are not known.
    pub(crate) unread_policies: Option<String>,
    /// Why the operator could not get the programs of a version.
    pub(crate) unavailable: BTreeMap<KubeVersion, String>,
}

impl Baseline {
    /// Takes `from` to be what was applied last.
    pub fn offline(from: Input) -> Result<Self, manifest::Error> {
        let objects = Objects {
            pools: store(from.pools, Some(Admission::node_pools()))?,
            clusters: store(from.clusters, Some(Admission::hosted_clusters()))?,
            config_maps: store(from.config_maps, None)?,
            secrets: store(from.secrets, None)?,
            policies: store(from.policies, Some(Admission::cluster_policies()))?,
        };
        Ok(Self {
            objects,
            ..Self::default()
        })
    }

    /// Finds the versions in `input` that `toolchain` certainly cannot get. A mirror that does not
    /// answer shows nothing, since the operator may well reach it.
    pub async fn with_programs(mut self, toolchain: &Toolchain, input: &Input) -> Self {
        let release_of = |document: &Document| {
            document.value["spec"]["release"]["image"]
                .as_str()?
                .parse::<Release>()
                .ok()
        };
        let releases = input.pools.values().filter_map(release_of);
        let mut versions = BTreeSet::from_iter(releases.map(|it| it.version));
        for known in self
            .objects
            .pools
            .values()
            .filter(|it| it.object.hardware().programs().is_the_operator())
        {
            let runs = known
                .object
                .status
                .as_ref()
                .and_then(|it| it.version.as_ref()?.parse().ok());
            versions.retain(|version| Some(*version) != runs);
        }
        for version in versions {
            match toolchain.check_version(version).await {
                Err(error @ Error::UnknownVersion { .. }) => {
                    drop(self.unavailable.insert(version, error.to_string()))
                }
                Err(_) => break,
                Ok(()) => {}
            }
        }
        self
    }

    /// Why the operator could not get the programs of a release. It has those that a pool runs.
    pub(crate) fn lacks_programs(&self, image: &str) -> Option<String> {
        let version = image.parse::<Release>().ok()?.version;
        self.unavailable.get(&version).cloned()
    }
}

fn store<K: Kind>(
    documents: Documents,
    admission: Option<&Admission>,
) -> Result<Store<K>, manifest::Error> {
    let stored = |(key, mut document): (ObjectKey, Document)| {
        if let Some(admission) = admission {
            admission.default(&mut document.value);
        }
        Ok((key, Stored::new(document)?))
    };
    documents.into_iter().map(stored).collect()
}
