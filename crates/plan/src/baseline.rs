//! How things are before the input is applied.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::{
    hosted_cluster::HostedCluster,
    manifest::{self, Document},
    node_pool::NodePool,
};
use hostel_nodepool::revision::Revision;
use hostel_reconcile::ObjectKey;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use serde::de::DeserializeOwned;

use crate::{
    admission::Admission,
    input::{Documents, Input},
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

/// What the operator has made of a pool so far.
#[derive(Default)]
pub(crate) struct Running {
    /// The number of machines asked for, which an autoscaler may have chosen.
    pub replicas: Option<i32>,
    /// What new machines get.
    pub revision: Option<Revision>,
    pub template: Option<String>,
    /// For each machine, the user-data Secret that it booted from.
    pub machines: Vec<String>,
    /// The pool's generated ConfigMaps and its cluster's core ones.
    pub generated: Vec<Arc<ConfigMap>>,
}

/// How things are before the input is applied.
pub struct Baseline {
    pub(crate) objects: Objects,
    /// Empty offline.
    pub(crate) running: BTreeMap<ObjectKey, Running>,
    /// Live, an object that is not here does not exist. Offline, it may just not be in the files.
    pub(crate) is_live: bool,
    pub(crate) pool_admission: Admission,
    pub(crate) cluster_admission: Admission,
}

impl Baseline {
    pub(crate) fn empty(is_live: bool) -> Self {
        Self {
            objects: Objects::default(),
            running: BTreeMap::new(),
            is_live,
            pool_admission: Admission::node_pools(),
            cluster_admission: Admission::hosted_clusters(),
        }
    }

    /// Takes `from` to be what was applied last.
    pub fn offline(from: Input) -> Result<Self, manifest::Error> {
        let mut baseline = Self::empty(false);
        baseline.objects = Objects {
            pools: store(from.pools, Some(&baseline.pool_admission))?,
            clusters: store(from.clusters, Some(&baseline.cluster_admission))?,
            config_maps: store(from.config_maps, None)?,
            secrets: store(from.secrets, None)?,
        };
        Ok(baseline)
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
