//! Self-contained kubeconfigs.

use std::fmt::Display;

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use kube::config::{
    AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext,
};

use crate::{Credential, Keys, Site, keys::CLUSTER_CA};

impl Keys {
    /// The administrator's kubeconfig, with one context named `cluster`.
    pub fn admin_kubeconfig(&self, cluster: &str, site: &Site) -> String {
        self.kubeconfig(cluster, "admin", &site.api_server.published)
    }

    /// The same, for use from beside the control plane.
    pub(crate) fn internal_kubeconfig(&self, cluster: &str, site: &Site) -> String {
        self.kubeconfig(cluster, "admin", &site.api_server.internal)
    }

    /// `old` with today's certificate of `identity`. `None` if hostel did not write it.
    pub(crate) fn renewed_kubeconfig(&self, old: &str, identity: &str) -> Option<String> {
        let NamedCluster { name, cluster, .. } = Kubeconfig::from_yaml(old).ok()?.clusters.pop()?;
        let server = cluster?.server?;
        Some(self.kubeconfig(&name, identity, server.strip_prefix("https://")?))
    }

    pub(crate) fn kubeconfig(&self, cluster: &str, identity: &str, server: impl Display) -> String {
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

/// When the client certificate of a kubeconfig ends.
pub(crate) fn expiry(kubeconfig: &str) -> Option<Timestamp> {
    let user = Kubeconfig::from_yaml(kubeconfig).ok()?.auth_infos.pop()?;
    let pem = STANDARD.decode(user.auth_info?.client_certificate_data?);
    let credential = Credential {
        certificate: String::from_utf8(pem.ok()?).ok()?,
        key: String::new(),
    };
    Timestamp::from_second(credential.expiry()?).ok()
}
