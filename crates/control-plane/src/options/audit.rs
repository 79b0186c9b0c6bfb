//! The audit policy behind each profile.

use hostel_api::hosted_cluster::configuration::{Audit, AuditProfile};
use serde_json::{Value, json};

use crate::keys::OPERATOR_USER;

/// They run on the control plane's own keys, and would make most of the log.
const COMPONENTS: [&str; 5] = [
    "system:apiserver",
    "system:kube-controller-manager",
    "system:kube-scheduler",
    hostel_tunnel::SERVER,
    OPERATOR_USER,
];

/// The first rule that matches a request decides.
pub(super) fn policy(audit: &Audit) -> Value {
    let leases = json!([{"group": "coordination.k8s.io", "resources": ["leases"]}]);
    let mut rules = vec![
        json!({"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version"]}),
        json!({"level": "None", "users": COMPONENTS, "verbs": ["get", "list", "watch"]}),
        json!({"level": "None", "users": COMPONENTS, "resources": leases}),
        json!({"level": "None", "userGroups": ["system:nodes"], "resources": leases}),
    ];
    for rule in &audit.custom_rules {
        rules.extend(rules_of(rule.profile).into_iter().map(|mut it| {
            it["userGroups"] = json!([rule.group]);
            it
        }));
    }
    rules.extend(rules_of(audit.profile));
    json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Policy",
        "omitStages": ["RequestReceived"], "omitManagedFields": true, "rules": rules,
    })
}

fn rules_of(profile: AuditProfile) -> Vec<Value> {
    let metadata = json!({"level": "Metadata"});
    // Their bodies hold credentials.
    let secret = json!({"level": "Metadata", "resources": [
        {"group": "", "resources": ["secrets", "configmaps", "serviceaccounts/token"]},
        {"group": "authentication.k8s.io", "resources": ["tokenreviews"]},
    ]});
    let writes = json!({"level": "RequestResponse", "verbs": ["create", "update", "patch", "delete", "deletecollection"]});
    match profile {
        AuditProfile::None => vec![json!({"level": "None"})],
        AuditProfile::Default => vec![metadata],
        AuditProfile::WriteRequestBodies => vec![secret, writes, metadata],
        AuditProfile::AllRequestBodies => vec![secret, json!({"level": "RequestResponse"})],
    }
}
