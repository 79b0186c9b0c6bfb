//! How things are before the input is applied.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::{
    hosted_cluster::HostedCluster,
    manifest::{self, Document},
    node_pool::NodePool,
    version::Release,
};
use hostel_packages::Toolchain;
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
}

/// How things are before the input is applied.
#[derive(Default)]
pub struct Baseline {
    pub(crate) objects: Objects,
    /// By pool. Empty offline.
    pub(crate) running: BTreeMap<ObjectKey, Running>,
    /// Live, an object that is not here does not exist. Offline, it may just not be in the files.
    pub(crate) is_live: bool,
    pub(crate) toolchain: Option<Toolchain>,
}

impl Baseline {
    /// Takes `from` to be what was applied last.
    pub fn offline(from: Input) -> Result<Self, manifest::Error> {
        let objects = Objects {
            pools: store(from.pools, Some(Admission::node_pools()))?,
            clusters: store(from.clusters, Some(Admission::hosted_clusters()))?,
            config_maps: store(from.config_maps, None)?,
            secrets: store(from.secrets, None)?,
        };
        Ok(Self {
            objects,
            ..Self::default()
        })
    }

    /// Takes the operator to have the programs that `toolchain` has. Without one it has every version.
    pub fn with_programs(self, toolchain: Toolchain) -> Self {
        Self {
            toolchain: Some(toolchain),
            ..self
        }
    }

    /// Why the operator could not get the programs of a release. It has those that a pool runs.
    pub(crate) fn lacks_programs(&self, image: &str) -> Option<String> {
        let version = image.parse::<Release>().ok()?.version;
        let problem = self.toolchain.as_ref()?.check_version(version).err()?;
        let runs_it = |pool: &NodePool| {
            pool.hardware().programs().is_the_operator()
                && pool
                    .status
                    .iter()
                    .any(|it| it.version == Some(version.to_string()))
        };
        (!self.objects.pools.values().any(|it| runs_it(&it.object))).then(|| problem.to_string())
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
