//! Building the objects that the operator writes.

use hostel_api::{
    keys::MANAGED_BY,
    names::digest,
    numa::{Attribute, NodeResourceTopology},
};
use hostel_reconcile::{Filter, Object};
use k8s_openapi::{
    api::{
        core::v1::ConfigMap,
        rbac::v1::{ClusterRoleBinding, PolicyRule},
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize, ser::Error as _};
use serde_json::{Value, json};

use crate::exporter::{POLICY_ATTRIBUTE, POOL_LABEL, SCOPE_ATTRIBUTE};

/// Value of the managed-by label.
pub(crate) const OWNER: &str = "numa";
pub(crate) const RBAC: &str = "rbac.authorization.k8s.io";
pub(crate) const TOPOLOGY_GROUP: &str = "topology.node.k8s.io";
pub(crate) const TOPOLOGIES: &str = "noderesourcetopologies";
pub(crate) const CONFIG_KEY: &str = "config.yaml";

/// A node's report, without its zones.
#[derive(Clone, Resource, Serialize, Deserialize)]
#[resource(inherit = NodeResourceTopology)]
pub(crate) struct Report {
    metadata: ObjectMeta,
    #[serde(default)]
    attributes: Vec<Attribute>,
}

impl Report {
    /// The topology manager's policy and scope.
    pub fn alignment(&self) -> String {
        let value = |name| self.attributes.iter().find(|it| it.name == name);
        let both = [POLICY_ATTRIBUTE, SCOPE_ATTRIBUTE].map(value);
        both.map(|it| it.map_or("", |it| &it.value)).join("/")
    }
}

/// Selects the exporters' DaemonSets, ConfigMaps and reports.
pub(crate) fn of_exporters() -> Filter {
    Filter::labels(format!("{MANAGED_BY}={OWNER},{POOL_LABEL}"))
}

/// Where objects go, and what they go with.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub namespace: &'a str,
    pub owner: Option<&'a OwnerReference>,
}

impl Site<'_> {
    pub fn namespaced<K: Object>(self, name: &str, fields: Value) -> serde_json::Result<K> {
        let mut object: K = self.cluster_wide(name, fields)?;
        object.meta_mut().namespace = Some(self.namespace.to_owned());
        Ok(object)
    }

    pub fn cluster_wide<K: Object>(self, name: &str, fields: Value) -> serde_json::Result<K> {
        let mut object: K = serde_json::from_value(fields)?;
        *object.meta_mut() = ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some([(MANAGED_BY.to_owned(), OWNER.to_owned())].into()),
            owner_references: self.owner.map(|owner| vec![owner.clone()]),
            ..ObjectMeta::default()
        };
        Ok(object)
    }

    /// Also returns the annotations that make pods follow its contents.
    pub fn config_map(
        self,
        name: &str,
        config: &impl Serialize,
    ) -> serde_json::Result<(ConfigMap, Value)> {
        let text = serde_saphyr::to_string(config).map_err(serde_json::Error::custom)?;
        let hash = format!("SHA256:{}", digest(text.as_bytes(), 64));
        let map = self.namespaced(name, json!({"data": {CONFIG_KEY: text}}))?;
        Ok((map, json!({"configmap.hash": hash})))
    }

    pub fn cluster_binding(
        self,
        name: &str,
        role: &str,
        account: &str,
    ) -> serde_json::Result<ClusterRoleBinding> {
        self.cluster_wide(name, self.binding("ClusterRole", role, account))
    }

    /// The fields of a binding to a service account of the namespace.
    pub fn binding(self, kind: &str, role: &str, account: &str) -> Value {
        json!({
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": role},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.namespace, "name": account}],
        })
    }
}

/// The last three are lists with spaces between their words. No `names` means any.
pub(crate) fn rule(group: &str, resources: &str, verbs: &str, names: &str) -> PolicyRule {
    let words = |text: &str| {
        text.split_whitespace()
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    PolicyRule {
        api_groups: Some(vec![group.to_owned()]),
        resources: Some(words(resources)),
        verbs: words(verbs),
        resource_names: (!names.is_empty()).then(|| words(names)),
        ..PolicyRule::default()
    }
}

/// The security context of a container that needs no privilege.
pub(crate) fn confined() -> Value {
    json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

/// The node affinity of pods that have to run for real, with further `terms`.
pub(crate) fn on_real_nodes(terms: impl IntoIterator<Item = Value>) -> Value {
    let real = json!({"key": hostel_api::keys::SIMULATED, "operator": "DoesNotExist"});
    let terms: Vec<Value> = terms.into_iter().chain([real]).collect();
    json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": terms}]}})
}

/// Whether a workload's controller has acted on its present spec.
pub(crate) fn is_observed(metadata: &ObjectMeta, observed: Option<i64>) -> bool {
    observed >= metadata.generation
}
