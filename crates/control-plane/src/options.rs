//! What the user has chosen for the components, beyond their keys and networks.

mod audit;
mod flags;
mod oidc;
mod tls;

use std::collections::BTreeMap;

use hostel_api::{
    common::referenced_name, hosted_cluster::HostedCluster, names, version::KubeVersion,
};
use hostel_reconcile::Connection;
use hostel_trust::{hosts_of, read_certificate};
use serde_json::{Value, json};

pub(crate) use self::flags::refuse_overrides;
use crate::{
    Address, Credential, Role,
    settings::{Reader, Reference},
};

const API_SERVER: &str = "spec.configuration.apiServer";

/// No `Debug`: it holds keys.
#[derive(Clone, Default)]
pub(crate) struct Options {
    chosen: BTreeMap<Role, Chosen>,
    pub api_server_env: BTreeMap<String, String>,
    /// The JWT authenticators of the API server's structured authentication.
    pub authenticators: Vec<Value>,
    pub audit_policy: Value,
    /// A kubeconfig.
    pub audit_webhook: Option<String>,
    pub named_certificates: Vec<NamedCertificate>,
    /// Further authorities for clients' certificates, as PEM.
    pub client_authorities: String,
    pub dns_name: Option<String>,
    tls_profile: Option<(String, Vec<&'static str>)>,
    /// The servers that these options make the API server call.
    pub endpoints: Vec<Address>,
}

/// The settings that one component might refuse.
#[derive(Clone, Default)]
struct Chosen {
    flags: Vec<String>,
    /// Each field or annotation, with a digest of what it gave.
    sources: BTreeMap<String, String>,
}

#[derive(Clone)]
pub(crate) struct NamedCertificate {
    pub pair: Credential,
    /// If there are none, the API server takes the certificate's own.
    pub names: Vec<String>,
}

impl NamedCertificate {
    pub fn serves(&self, host: &str) -> bool {
        let own = || hosts_of(&self.pair.certificate).unwrap_or_default();
        let names = if self.names.is_empty() {
            own()
        } else {
            self.names.clone()
        };
        let parent = host.split_once('.').map(|(_, parent)| parent);
        (names.iter()).any(|name| {
            name.eq_ignore_ascii_case(host)
                || name.strip_prefix("*.").is_some_and(|it| Some(it) == parent)
        })
    }
}

fn is_certificate(pem: &[u8]) -> bool {
    read_certificate(&String::from_utf8_lossy(pem), |_| ()).is_some()
}

fn authorities(field: &'static str, name: &str, read: &Reader) -> Result<String, String> {
    let reference = Reference {
        field,
        name,
        is_config_map: true,
        entry: "ca-bundle.crt",
        wanted: "certificates in PEM",
        fits: is_certificate,
    };
    reference.text(read)
}

impl Options {
    pub fn of(cluster: &HostedCluster, read: &Reader) -> Result<Self, String> {
        let configuration = cluster.spec.plane_configuration()?;
        let api_server = &configuration.api_server;
        let mut options = Self {
            dns_name: (cluster.spec.kube_api_server_dns_name.as_ref())
                .filter(|it| !it.is_empty())
                .map(|it| it.to_lowercase()),
            audit_policy: audit::policy(&api_server.audit),
            ..Self::default()
        };
        if !api_server.audit.custom_rules.is_empty() {
            options.note(
                &format!("{API_SERVER}.audit"),
                options.audit_policy.to_string(),
            );
        }
        options.add_audit_webhook(cluster, read)?;
        options.add_providers(configuration.authentication.providers(), read)?;
        options.add_tls(api_server, read)?;
        options.add_flags(cluster, &configuration)?;
        Ok(options)
    }

    /// Marks a setting of the API server that is not a flag.
    fn note(&mut self, source: &str, contents: String) {
        self.note_for(Role::ApiServer, source, &contents);
    }

    fn note_for(&mut self, role: Role, source: &str, contents: &str) {
        let digest = self
            .chosen
            .entry(role)
            .or_default()
            .sources
            .entry(source.to_owned())
            .or_default();
        *digest = names::digest(format!("{digest}{contents}").as_bytes(), 16);
    }

    fn flag(&mut self, role: Role, source: &str, flag: String) {
        self.note_for(role, source, &flag);
        self.chosen.entry(role).or_default().flags.push(flag);
    }

    pub fn flags(&self, role: Role) -> &[String] {
        self.chosen.get(&role).map_or(&[], |it| &it.flags)
    }

    /// The fields and annotations behind a component's settings, for a message.
    pub fn sources(&self, role: Role) -> String {
        let sources = self
            .chosen
            .get(&role)
            .into_iter()
            .flat_map(|it| it.sources.keys());
        Vec::from_iter(sources.map(String::as_str)).join(", ")
    }

    /// Changes with the settings, and with the program that is to take them. `None` if there are none.
    pub fn digest(&self, role: Role, version: KubeVersion) -> Option<String> {
        let version = (role != Role::Etcd).then_some(version);
        let all = json!([version, self.chosen.get(&role)?.sources]);
        Some(names::digest(all.to_string().as_bytes(), 16))
    }

    fn add_audit_webhook(&mut self, cluster: &HostedCluster, read: &Reader) -> Result<(), String> {
        const FIELD: &str = "spec.auditWebhook";
        let Some(name) = referenced_name(&cluster.spec.audit_webhook) else {
            return Ok(());
        };
        let reference = Reference {
            field: FIELD,
            name,
            is_config_map: false,
            entry: "webhook-kubeconfig",
            wanted: "a kubeconfig that names no file or command",
            fits: |text| Connection::parse_kubeconfig(&String::from_utf8_lossy(text)).is_ok(),
        };
        let text = reference.text(read)?;
        let clusters = Connection::parse_kubeconfig(&text)
            .unwrap_or_default()
            .clusters;
        let servers = clusters.into_iter().filter_map(|it| it.cluster?.server);
        self.endpoints
            .extend(servers.filter_map(|url| Address::of_url(&url)));
        self.note(FIELD, text.clone());
        self.audit_webhook = Some(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
