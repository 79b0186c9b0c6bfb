//! Short ways to write the RBAC objects that controllers keep in hosted clusters.

use hostel_api::keys::MANAGED_BY;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use kube::api::ObjectMeta;

const GROUP: &str = "rbac.authorization.k8s.io";

/// With the label that says which controller keeps the object.
pub fn metadata(manager: &str, namespace: Option<&str>, name: &str) -> ObjectMeta {
    ObjectMeta {
        namespace: namespace.map(str::to_owned),
        name: Some(name.to_owned()),
        labels: Some([(MANAGED_BY.to_owned(), manager.to_owned())].into()),
        ..ObjectMeta::default()
    }
}

/// `resources` and `verbs` are separated by spaces.
pub fn rule(group: &str, resources: &str, verbs: &str) -> PolicyRule {
    let words = |text: &str| Vec::from_iter(text.split(' ').map(str::to_owned));
    PolicyRule {
        api_groups: Some(vec![group.to_owned()]),
        resources: Some(words(resources)),
        verbs: words(verbs),
        ..PolicyRule::default()
    }
}

fn subject(kind: &str, name: &str) -> Subject {
    Subject {
        api_group: Some(GROUP.to_owned()),
        kind: kind.to_owned(),
        name: name.to_owned(),
        namespace: None,
    }
}

pub fn user(name: &str) -> Subject {
    subject("User", name)
}

pub fn group(name: &str) -> Subject {
    subject("Group", name)
}

fn reference(kind: &str, name: &str) -> RoleRef {
    RoleRef {
        api_group: GROUP.to_owned(),
        kind: kind.to_owned(),
        name: name.to_owned(),
    }
}

pub fn cluster_role(metadata: ObjectMeta, rules: Vec<PolicyRule>) -> ClusterRole {
    ClusterRole {
        metadata,
        rules: Some(rules),
        aggregation_rule: None,
    }
}

pub fn cluster_binding(
    metadata: ObjectMeta,
    role: &str,
    subjects: Vec<Subject>,
) -> ClusterRoleBinding {
    ClusterRoleBinding {
        metadata,
        role_ref: reference("ClusterRole", role),
        subjects: Some(subjects),
    }
}

pub fn binding(metadata: ObjectMeta, role: &str, subject: Subject) -> RoleBinding {
    RoleBinding {
        metadata,
        role_ref: reference("Role", role),
        subjects: Some(vec![subject]),
    }
}

/// A Role, and the binding of the same name that gives it to `subject`.
pub fn grant(metadata: ObjectMeta, rule: PolicyRule, subject: Subject) -> (Role, RoleBinding) {
    let name = metadata.name.clone().unwrap_or_default();
    let role = Role {
        metadata: metadata.clone(),
        rules: Some(vec![rule]),
    };
    (role, binding(metadata, &name, subject))
}

/// Lets nodes watch the ConfigMap that has `metadata`.
pub fn shown_to_nodes(metadata: ObjectMeta) -> (Role, RoleBinding) {
    let rule = PolicyRule {
        resource_names: Some(Vec::from_iter(metadata.name.clone())),
        ..rule("", "configmaps", "get list watch")
    };
    grant(metadata, rule, group("system:nodes"))
}
