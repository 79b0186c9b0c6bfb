//! What an exporter may do: look up its Node, and write that node's report.

use hostel_reconcile::Connection;
use k8s_openapi::api::{
    admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRole, PolicyRule, Role, RoleBinding},
};
use serde_json::json;

use crate::{
    Error,
    objects::{Site, TOPOLOGIES, TOPOLOGY_GROUP, rule},
};

pub(super) const ACCOUNT: &str = "rte";
/// Of its roles, bindings and admission policy.
pub(crate) const NAME: &str = "hostel-numa-exporter";
/// The API server adds it to a pod's identity.
const NODE_OF_POD: &str = "authentication.kubernetes.io/node-name";

pub(crate) fn cluster_rules() -> Vec<PolicyRule> {
    vec![
        rule("", "nodes", "get", ""),
        rule(TOPOLOGY_GROUP, TOPOLOGIES, "list watch create patch", ""),
    ]
}

/// OpenShift admits no pod with host paths without it. Elsewhere it means nothing.
pub(crate) fn namespace_rules() -> Vec<PolicyRule> {
    vec![rule(
        "security.openshift.io",
        "securitycontextconstraints",
        "use",
        "privileged",
    )]
}

pub(super) async fn grant(cluster: &Connection, site: Site<'_>) -> Result<(), Error> {
    // A role cannot say "only the object that is named after the pod's node".
    let policy = json!({"spec": {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [
            {"apiGroups": [TOPOLOGY_GROUP], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": [TOPOLOGIES]},
        ]},
        "matchConditions": [{
            "name": "exporter",
            "expression": format!("request.userInfo.username == {}", json!(format!("system:serviceaccount:{}:{ACCOUNT}", site.namespace))),
        }],
        "validations": [{
            "expression": format!("object.metadata.name in request.userInfo.?extra[?'{NODE_OF_POD}'].orValue([])"),
            "message": "an exporter may report only on its own node",
            "reason": "Forbidden",
        }],
    }});
    let policy: ValidatingAdmissionPolicy = site.cluster_wide(NAME, policy)?;
    let enforcement = json!({"spec": {"policyName": NAME, "validationActions": ["Deny"]}});
    let enforcement: ValidatingAdmissionPolicyBinding = site.cluster_wide(NAME, enforcement)?;
    let account: ServiceAccount = site.namespaced(ACCOUNT, json!({}))?;
    let cluster_role: ClusterRole = site.cluster_wide(NAME, json!({"rules": cluster_rules()}))?;
    let role: Role = site.namespaced(NAME, json!({"rules": namespace_rules()}))?;
    let binding: RoleBinding = site.namespaced(NAME, site.binding("Role", NAME, ACCOUNT))?;

    cluster.ensure(&policy).await?;
    cluster.ensure(&enforcement).await?;
    cluster.ensure(&account).await?;
    cluster.ensure(&cluster_role).await?;
    cluster
        .ensure(&site.cluster_binding(NAME, NAME, ACCOUNT)?)
        .await?;
    cluster.ensure(&role).await?;
    cluster.ensure(&binding).await?;
    Ok(())
}
