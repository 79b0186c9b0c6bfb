//! What the API server and the nodes are told about the tunnel.

use std::path::Path;

use hostel_api::keys::MANAGED_BY;
use hostel_reconcile::{Connection, Result};
use k8s_openapi::api::{
    core::v1::ConfigMap,
    rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject},
};
use kube::api::ObjectMeta;
use serde_json::json;

pub(super) const NAMESPACE: &str = "kube-system";
pub(super) const CONFIG_MAP: &str = "hostel-tunnel";
pub(super) const ADDRESS: &str = "address";

/// The API server's `--egress-selector-config-file`. etcd and webhooks with a URL stay direct.
pub fn egress_configuration(address: &str, ca: &Path, certificate: &Path, key: &Path) -> String {
    let [ca, certificate, key] = [ca, certificate, key].map(Path::to_string_lossy);
    let tcp = json!({
        "url": format!("https://{address}"),
        "tlsConfig": {"caBundle": ca, "clientCert": certificate, "clientKey": key},
    });
    json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{
            "name": "cluster",
            "connection": {"proxyProtocol": "HTTPConnect", "transport": {"tcp": tcp}},
        }],
    })
    .to_string()
}

/// Tells the nodes of `guest` which `host:port` to dial. They watch it, so a change rolls nothing.
pub async fn announce(guest: &Connection, address: &str, manager: &str) -> Result<()> {
    let metadata = ObjectMeta {
        namespace: Some(NAMESPACE.to_owned()),
        name: Some(CONFIG_MAP.to_owned()),
        labels: Some([owned((MANAGED_BY, manager))].into()),
        ..ObjectMeta::default()
    };
    let rbac = "rbac.authorization.k8s.io";
    let config_map = ConfigMap {
        metadata: metadata.clone(),
        data: Some([("version", "1"), (ADDRESS, address)].map(owned).into()),
        ..ConfigMap::default()
    };
    let role = Role {
        metadata: metadata.clone(),
        rules: Some(vec![PolicyRule {
            api_groups: Some(vec![String::new()]),
            resources: Some(vec!["configmaps".to_owned()]),
            resource_names: Some(vec![CONFIG_MAP.to_owned()]),
            verbs: ["get", "list", "watch"].map(str::to_owned).into(),
            ..PolicyRule::default()
        }]),
    };
    let binding = RoleBinding {
        metadata,
        subjects: Some(vec![Subject {
            api_group: Some(rbac.to_owned()),
            kind: "Group".to_owned(),
            name: "system:nodes".to_owned(),
            namespace: None,
        }]),
        role_ref: RoleRef {
            api_group: rbac.to_owned(),
            kind: "Role".to_owned(),
            name: CONFIG_MAP.to_owned(),
        },
    };
    tokio::try_join!(
        guest.ensure(&config_map),
        guest.ensure(&role),
        guest.ensure(&binding)
    )?;
    Ok(())
}

fn owned((key, value): (&str, &str)) -> (String, String) {
    (key.to_owned(), value.to_owned())
}
