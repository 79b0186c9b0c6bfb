//! Self-contained kubeconfigs.

use std::fmt::Display;

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use kube::config::{
    AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext,
};

use crate::{
    Credential, Identity, Keys, PkiError, Site,
    keys::{CLUSTER_CA, KUBECONFIG_CA},
};

pub const ADMIN_USER: &str = "system:admin";
/// It is bound to the role `cluster-admin`. `system:masters` would pass by every authorizer.
pub const ADMIN_GROUP: &str = "hostel:cluster-admins";

fn auth_info(credential: Credential) -> AuthInfo {
    AuthInfo {
        client_certificate_data: Some(STANDARD.encode(credential.certificate)),
        client_key_data: Some(STANDARD.encode(credential.key).into()),
        ..AuthInfo::default()
    }
}

impl Keys {
    /// The administrator's kubeconfig, with one context named `cluster`.
    pub fn admin_kubeconfig(&self, cluster: &str, site: &Site) -> String {
        self.kubeconfig(cluster, "admin", &site.api_server.published)
    }

    /// A user's credentials, which last until they expire or the kubeconfigs are rotated. `None` if
    /// the operator has not yet given the cluster an authority for them.
    pub fn issue_for_user(
        &self,
        identity: &Identity,
        now: Timestamp,
    ) -> Result<Option<AuthInfo>, PkiError> {
        let authority = Some(self.credential(KUBECONFIG_CA)).filter(|it| !it.key.is_empty());
        authority
            .map(|it| it.issue(identity, now).map(auth_info))
            .transpose()
    }

    /// Whose client certificates the API server accepts. The kubeconfigs' authority is the first.
    pub(crate) fn client_authorities(&self, users_own: &str) -> String {
        [
            &self.bundle(KUBECONFIG_CA),
            &self.bundle(CLUSTER_CA),
            users_own,
        ]
        .concat()
    }

    /// `old` with today's certificate of `identity`. `None` if hostel did not write it.
    pub(crate) fn renewed_kubeconfig(&self, old: &str, identity: &str) -> Option<String> {
        let mut kubeconfig = Kubeconfig::from_yaml(old).ok()?;
        kubeconfig.auth_infos.first_mut()?.auth_info = Some(auth_info(self.credential(identity)));
        serde_saphyr::to_string(&kubeconfig).ok()
    }

    pub(crate) fn kubeconfig(&self, cluster: &str, identity: &str, server: impl Display) -> String {
        self.kubeconfig_trusting("", cluster, identity, server)
    }

    /// It accepts the server under `also`, as well as under the cluster's authority.
    pub(crate) fn kubeconfig_trusting(
        &self,
        also: &str,
        cluster: &str,
        identity: &str,
        server: impl Display,
    ) -> String {
        let user = format!("{cluster}-{identity}");
        let kubeconfig = Kubeconfig {
            api_version: Some("v1".to_owned()),
            kind: Some("Config".to_owned()),
            clusters: vec![NamedCluster {
                name: cluster.to_owned(),
                cluster: Some(Cluster {
                    server: Some(format!("https://{server}")),
                    certificate_authority_data: Some(
                        STANDARD.encode(self.bundle(CLUSTER_CA) + also),
                    ),
                    ..Cluster::default()
                }),
                ..NamedCluster::default()
            }],
            auth_infos: vec![NamedAuthInfo {
                name: user.clone(),
                auth_info: Some(auth_info(self.credential(identity))),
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
