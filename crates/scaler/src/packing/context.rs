//! What the scheduler reads beside pods and nodes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hostel_api::numa::NodeResourceTopology;
use hostel_reconcile::ObjectKey;
use k8s_openapi::{
    api::{
        core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim, PodSpec},
        storage::v1::{CSINode, StorageClass},
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::ResourceExt;

use super::{selects, terms};

/// A part that no pod refers to may be left empty.
#[derive(Clone, Debug, Default)]
pub struct Context {
    pub namespaces: Vec<Arc<Namespace>>,
    pub claims: HashMap<ObjectKey, Arc<PersistentVolumeClaim>>,
    /// The claims of the pods that have a node.
    pub claims_in_use: HashSet<ObjectKey>,
    /// These four are by name.
    pub volumes: HashMap<String, Arc<PersistentVolume>>,
    pub classes: HashMap<String, Arc<StorageClass>>,
    pub drivers: HashMap<String, Arc<CSINode>>,
    pub reports: HashMap<String, Arc<NodeResourceTopology>>,
}

impl Context {
    pub(super) fn namespaces_of(&self, selector: &LabelSelector) -> impl Iterator<Item = String> {
        let selected = self
            .namespaces
            .iter()
            .filter(|it| selects(Some(selector), it.labels()));
        selected.map(|it| it.name_any())
    }

    pub(crate) fn needs_namespaces(spec: &PodSpec) -> bool {
        let mut all = terms::required(spec).into_iter().flatten();
        all.any(|term| {
            term.namespace_selector
                .as_ref()
                .is_some_and(|it| !terms::is_empty(it))
        })
    }

    pub(crate) fn needs_storage(spec: &PodSpec) -> bool {
        (spec.volumes.iter().flatten())
            .any(|it| it.persistent_volume_claim.is_some() || it.ephemeral.is_some())
    }
}
