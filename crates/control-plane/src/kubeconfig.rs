//! Self-contained kubeconfigs.

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::config::{
    AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext,
};

use crate::{Address, Keys, Site, keys::CLUSTER_CA};

impl Keys {
    /// The administrator's kubeconfig, with one context named `cluster`.
    pub fn admin_kubeconfig(&self, cluster: &str, site: &Site) -> String {
        self.kubeconfig(cluster, "admin", &site.api_server.published)
    }

    /// The same, for use from beside the control plane.
    pub(crate) fn internal_kubeconfig(&self, cluster: &str, site: &Site) -> String {
        self.kubeconfig(cluster, "admin", &site.api_server.internal)
    }

    pub(crate) fn kubeconfig(&self, cluster: &str, identity: &str, server: &Address) -> String {
        let credential = self.credential(identity);
        let user = format!("{cluster}-{identity}");
        let kubeconfig = Kubeconfig {
            api_version: Some("v1".to_owned()),
            kind: Some("Config".to_owned()),
            clusters: vec![NamedCluster {
                name: cluster.to_owned(),
                cluster: Some(Cluster {
                    server: Some(format!("https://{server}")),
                    certificate_authority_data: Some(
                        STANDARD.encode(self.credential(CLUSTER_CA).certificate),
                    ),
                    ..Cluster::default()
                }),
                ..NamedCluster::default()
            }],
            auth_infos: vec![NamedAuthInfo {
                name: user.clone(),
                auth_info: Some(AuthInfo {
                    client_certificate_data: Some(STANDARD.encode(credential.certificate)),
                    client_key_data: Some(STANDARD.encode(credential.key).into()),
                    ..AuthInfo::default()
                }),
                ..NamedAuthInfo::default()
            }],
            contexts: vec![NamedContext {
                name: cluster.to_owned(),
                context: Some(Context {
                    cluster: cluster.to_owned(),
                    user: Some(user),
                    ..Context::default()
                }),
                ..NamedContext::default()
            }],
            current_context: Some(cluster.to_owned()),
            ..Kubeconfig::default()
        };
        // Strings, lists and maps with string keys always serialise.
        serde_saphyr::to_string(&kubeconfig).unwrap_or_default()
    }
}
