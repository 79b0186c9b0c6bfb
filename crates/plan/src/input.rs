//! The documents of a user's files, sorted by kind and name.

use std::collections::BTreeMap;

use hostel_api::{
    cluster_policy::{BackupPolicy, ClusterPolicy},
    hosted_cluster::HostedCluster,
    manifest::{self, Document},
    node_pool::NodePool,
};
use hostel_reconcile::ObjectKey;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Resource;

const KINDS: [&str; 4] = ["NodePool", "HostedCluster", "ConfigMap", "Secret"];

pub(crate) type Documents = BTreeMap<ObjectKey, Document>;

/// The objects that bear on pools. Of two with one name, the later counts, as when applying them.
#[derive(Default)]
pub struct Input {
    pub(crate) pools: Documents,
    pub(crate) clusters: Documents,
    pub(crate) config_maps: Documents,
    pub(crate) secrets: Documents,
    pub(crate) policies: Documents,
    pub(crate) skipped: Vec<String>,
    pub(crate) prunes: bool,
}

impl Input {
    /// `namespace` is for the objects that name none.
    pub fn new(documents: Vec<Document>, namespace: &str) -> Result<Self, manifest::Error> {
        let mut input = Self::default();
        for mut document in documents {
            let (documents, api_version) = match document.kind() {
                "NodePool" => (&mut input.pools, NodePool::api_version(&())),
                "HostedCluster" => (&mut input.clusters, HostedCluster::api_version(&())),
                "ConfigMap" => (&mut input.config_maps, ConfigMap::api_version(&())),
                "Secret" => (&mut input.secrets, Secret::api_version(&())),
                // Other projects have a kind of this name too.
                "ClusterPolicy" if document.api_version().starts_with("hostel.dev/") => {
                    (&mut input.policies, ClusterPolicy::api_version(&()))
                }
                kind if kind.eq_ignore_ascii_case("ClusterPolicy")
                    && document.api_version().starts_with("hostel.dev/") =>
                {
                    return Err(document.error("no such kind; write ClusterPolicy"));
                }
                kind if is_misspelt(kind)
                    || document.api_version() == NodePool::api_version(&()) =>
                {
                    let kinds = KINDS.join(", ");
                    return Err(document.error(format_args!("no such kind; pools use {kinds}")));
                }
                kind => {
                    let name = document.name().unwrap_or("without a name");
                    input.skipped.push(format!("{kind} {name}"));
                    continue;
                }
            };
            if document.api_version() != api_version {
                return Err(document.error(format_args!("apiVersion must be {api_version}")));
            }
            let name = (document.name())
                .ok_or_else(|| document.error("metadata.name is required, and must be a string"))?;
            let key = ObjectKey::new(document.namespace().unwrap_or(namespace), name);
            let given = &mut document.value["metadata"]["namespace"];
            if given.is_null() || given == "" {
                *given = namespace.into();
            }
            documents.insert(key, document);
        }
        Ok(input)
    }

    /// Refuses a ClusterPolicy whose backups `check` finds fault with.
    pub fn checking_backups(
        self,
        check: fn(&BackupPolicy) -> Result<(), String>,
    ) -> Result<Self, manifest::Error> {
        for document in self.policies.values() {
            // What does not even decode is named by admission, in better words.
            let backup = document
                .decode()
                .ok()
                .and_then(|it: ClusterPolicy| it.spec.backup);
            backup
                .iter()
                .try_for_each(check)
                .map_err(|problem| document.error(problem))?;
        }
        Ok(self)
    }

    /// Whether what it lacks is to be deleted.
    pub fn pruning(self, prunes: bool) -> Self {
        Self { prunes, ..self }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        [
            &self.pools,
            &self.clusters,
            &self.config_maps,
            &self.secrets,
            &self.policies,
        ]
        .into_iter()
        .flat_map(BTreeMap::keys)
    }
}

/// Skipping `nodepool` as if it were some other kind would let a gate pass.
fn is_misspelt(kind: &str) -> bool {
    let singular = kind.trim_end_matches('s');
    !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        || KINDS
            .iter()
            .any(|known| known.eq_ignore_ascii_case(singular))
}
