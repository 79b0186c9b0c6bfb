//! The admission policies that refuse deletions which would cost a cluster its data or its nodes.
//!
//! Whoever installs hostel applies them. The operator has no right to, since a policy can refuse
//! any request in the cluster.

use std::collections::BTreeMap;

use anyhow::Result;
use hostel_reconcile::Connection;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use serde_json::{Value, json};

use super::{
    live::Installation,
    parts::{Part, kind},
};

const POLICIES: &str = include_str!("../../../charts/hostel/files/policies.yaml");

/// Each policy, and then its binding.
pub fn parts() -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for (name, spec) in serde_saphyr::from_str::<BTreeMap<String, Value>>(POLICIES)? {
        let mut binding = json!({"policyName": name, "validationActions": ["Deny"]});
        if spec.get("paramKind").is_some() {
            binding["paramRef"] = json!({"selector": {}, "parameterNotFoundAction": "Allow"});
        }
        for (kind, spec) in [
            (kind::<ValidatingAdmissionPolicy>(), spec),
            (kind::<ValidatingAdmissionPolicyBinding>(), binding),
        ] {
            parts.push(Part::new(kind, None, &name, json!({"spec": spec}))?);
        }
    }
    Ok(parts)
}

/// For the local management plane, where nothing else is installed.
pub async fn apply(management: &Connection) -> Result<()> {
    let installation = Installation {
        say: drop,
        cluster: management.clone(),
        namespace: String::new(),
        deployment: None,
    };
    for part in parts()? {
        installation.apply(&part, None).await?;
    }
    Ok(())
}
