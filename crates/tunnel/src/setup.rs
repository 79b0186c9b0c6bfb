//! What the API server and the nodes are told about the tunnel.

use std::path::Path;

use hostel_reconcile::{Connection, Result, rbac};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

pub(super) const NAMESPACE: &str = "kube-system";
pub(super) const CONFIG_MAP: &str = "hostel-tunnel";
pub(super) const ADDRESS: &str = "address";
const OWN_ROLE: &str = "hostel:tunnel";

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
    let metadata = rbac::metadata(manager, Some(NAMESPACE), CONFIG_MAP);
    let config_map = ConfigMap {
        metadata: metadata.clone(),
        data: Some([("version", "1"), (ADDRESS, address)].map(owned).into()),
        ..ConfigMap::default()
    };
    let (role, binding) = rbac::shown_to_nodes(metadata);
    let own = rbac::metadata(manager, None, OWN_ROLE);
    let own_role = rbac::cluster_role(own.clone(), vec![rbac::rule("", "nodes", "list watch")]);
    let own_binding = rbac::cluster_binding(own, OWN_ROLE, vec![rbac::user(crate::SERVER)]);
    tokio::try_join!(
        guest.ensure(&config_map),
        guest.ensure(&role),
        guest.ensure(&binding),
        guest.ensure(&own_role),
        guest.ensure(&own_binding)
    )?;
    Ok(())
}

fn owned((key, value): (&str, &str)) -> (String, String) {
    (key.to_owned(), value.to_owned())
}
