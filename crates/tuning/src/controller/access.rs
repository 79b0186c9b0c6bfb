//! What a node's identity may do about tuning: read Profiles, and report in its own.

use hostel_api::tuned::NAMESPACE;
use hostel_reconcile::{Connection, Object};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use serde_json::{Value, json};

use super::Error;
use super::guest::ours;

const NAME: &str = "hostel-tuning-node";
const GROUP: &str = "tuned.openshift.io";
const NODES: &str = "system:nodes";

pub(super) async fn grant(guest: &Connection) -> Result<(), Error> {
    // A role cannot say "only the Profile of its own name".
    let policy = json!({"spec": {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [
            {"apiGroups": [GROUP], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["profiles/status"]},
        ]},
        "validations": [{
            "expression": format!("!('{NODES}' in request.userInfo.groups) || request.userInfo.username == 'system:node:' + request.name"),
            "message": "a node may report only in its own Profile",
            "reason": "Forbidden",
        }],
    }});
    ensure::<ValidatingAdmissionPolicy>(guest, None, policy).await?;
    let binding = json!({"spec": {"policyName": NAME, "validationActions": ["Deny"]}});
    ensure::<ValidatingAdmissionPolicyBinding>(guest, None, binding).await?;

    let role = json!({"rules": [
        {"apiGroups": [GROUP], "resources": ["profiles"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [GROUP], "resources": ["profiles/status"], "verbs": ["patch"]},
    ]});
    ensure::<Role>(guest, Some(NAMESPACE), role).await?;
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": NAME},
        "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": NODES}],
    });
    ensure::<RoleBinding>(guest, Some(NAMESPACE), binding).await
}

async fn ensure<K: Object>(
    guest: &Connection,
    namespace: Option<&str>,
    fields: Value,
) -> Result<(), Error> {
    let mut object: K = serde_json::from_value(fields)?;
    *object.meta_mut() = ours(namespace, NAME.to_owned());
    guest.ensure(&object).await?;
    Ok(())
}
