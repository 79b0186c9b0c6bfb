//! The API server's certificates, client authorities and TLS profile.

use hostel_api::{
    common::referenced_name,
    hosted_cluster::configuration::{ApiServer, TlsProfile, TlsProfileType},
    name_syntax::is_subdomain,
};

use super::{NamedCertificate, Options, authorities, is_certificate};
use crate::{
    Credential, Role,
    settings::{Reader, Reference},
};

const CERTIFICATES: &str = "spec.configuration.apiServer.servingCerts.namedCertificates";
const CLIENT_CA: &str = "spec.configuration.apiServer.clientCA";
const PROFILE: &str = "spec.configuration.apiServer.tlsSecurityProfile";

/// OpenSSL's names, as profiles have them, and Go's after `TLS_`. The first six are Intermediate.
const CIPHERS: [(&str, &str); 18] = [
    (
        "ECDHE-ECDSA-AES128-GCM-SHA256",
        "ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    ),
    (
        "ECDHE-RSA-AES128-GCM-SHA256",
        "ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    ),
    (
        "ECDHE-ECDSA-AES256-GCM-SHA384",
        "ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    ),
    (
        "ECDHE-RSA-AES256-GCM-SHA384",
        "ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    ),
    (
        "ECDHE-ECDSA-CHACHA20-POLY1305",
        "ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
    ),
    (
        "ECDHE-RSA-CHACHA20-POLY1305",
        "ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
    ),
    (
        "ECDHE-ECDSA-AES128-SHA256",
        "ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    ),
    (
        "ECDHE-RSA-AES128-SHA256",
        "ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    ),
    ("ECDHE-ECDSA-AES128-SHA", "ECDHE_ECDSA_WITH_AES_128_CBC_SHA"),
    ("ECDHE-RSA-AES128-SHA", "ECDHE_RSA_WITH_AES_128_CBC_SHA"),
    ("ECDHE-ECDSA-AES256-SHA", "ECDHE_ECDSA_WITH_AES_256_CBC_SHA"),
    ("ECDHE-RSA-AES256-SHA", "ECDHE_RSA_WITH_AES_256_CBC_SHA"),
    ("AES128-GCM-SHA256", "RSA_WITH_AES_128_GCM_SHA256"),
    ("AES256-GCM-SHA384", "RSA_WITH_AES_256_GCM_SHA384"),
    ("AES128-SHA256", "RSA_WITH_AES_128_CBC_SHA256"),
    ("AES128-SHA", "RSA_WITH_AES_128_CBC_SHA"),
    ("AES256-SHA", "RSA_WITH_AES_256_CBC_SHA"),
    ("DES-CBC3-SHA", "RSA_WITH_3DES_EDE_CBC_SHA"),
];
const INTERMEDIATE: usize = 6;

impl Options {
    /// The oldest version and the cipher suites that the API server offers.
    pub fn tls(&self) -> (&str, String) {
        let (version, ciphers) = match &self.tls_profile {
            Some((version, ciphers)) => (version.as_str(), ciphers.clone()),
            None => (
                "VersionTLS12",
                Vec::from_iter(CIPHERS[..INTERMEDIATE].iter().map(|it| it.1)),
            ),
        };
        (
            version,
            Vec::from_iter(ciphers.iter().map(|it| format!("TLS_{it}"))).join(","),
        )
    }

    pub(super) fn add_tls(&mut self, api_server: &ApiServer, read: &Reader) -> Result<(), String> {
        self.tls_profile = profile(&api_server.tls_security_profile)?;
        if let Some(profile) = &self.tls_profile {
            self.note_for(Role::ApiServer, PROFILE, &format!("{profile:?}"));
        }
        if let Some(name) = referenced_name(&api_server.client_ca) {
            self.client_authorities = authorities(CLIENT_CA, name, read)?;
            self.note(CLIENT_CA, self.client_authorities.clone());
        }
        for named in &api_server.serving_certs.named_certificates {
            let is_name = |name: &&String| is_subdomain(name.strip_prefix("*.").unwrap_or(name));
            if let Some(name) = named.names.iter().find(|name| !is_name(name)) {
                return Err(format!(
                    "{CERTIFICATES}: {name:?} is not a DNS name in lower case"
                ));
            }
            let entry = |entry, wanted, fits| {
                let name = &named.serving_certificate.name;
                Reference {
                    field: CERTIFICATES,
                    name,
                    is_config_map: false,
                    entry,
                    wanted,
                    fits,
                }
                .text(read)
            };
            let pair = Credential {
                certificate: entry("tls.crt", "a certificate in PEM", is_certificate)?,
                key: entry("tls.key", "a private key in PEM", |key| {
                    pem::parse(key).is_ok()
                })?,
            };
            self.note(
                CERTIFICATES,
                format!("{:?}{}{}", named.names, pair.certificate, pair.key),
            );
            self.named_certificates.push(NamedCertificate {
                pair,
                names: named.names.clone(),
            });
        }
        Ok(())
    }

    /// Nodes and pods trust only the cluster's own authority under the `hosts` that they call.
    pub fn check_named_certificates(&self, hosts: &[&str]) -> Result<(), String> {
        let is_taken = |host: &&&str| self.named_certificates.iter().any(|it| it.serves(host));
        hosts.iter().find(is_taken).map_or(Ok(()), |host| {
            Err(format!(
                "{CERTIFICATES}: a certificate would be served for {host}, which nodes and pods call; \
                 give it other names, such as spec.kubeAPIServerDNSName"
            ))
        })
    }
}

/// `None` for the default, which is Intermediate.
fn profile(profile: &TlsProfile) -> Result<Option<(String, Vec<&'static str>)>, String> {
    let first = |count: usize| Vec::from_iter(CIPHERS[..count].iter().map(|it| it.1));
    Ok(Some(match (profile.type_, &profile.custom) {
        (None, None) | (Some(TlsProfileType::Intermediate), _) => return Ok(None),
        (Some(TlsProfileType::Old), _) => ("VersionTLS10".to_owned(), first(CIPHERS.len())),
        (Some(TlsProfileType::Modern), _) => ("VersionTLS13".to_owned(), first(INTERMEDIATE)),
        (Some(TlsProfileType::Custom), None) => {
            return Err(format!("{PROFILE}: type Custom needs custom"));
        }
        (Some(TlsProfileType::Custom) | None, Some(custom)) => {
            let mut ciphers = Vec::new();
            for name in &custom.ciphers {
                match CIPHERS.iter().find(|it| it.0 == name) {
                    Some(cipher) => ciphers.push(cipher.1),
                    // Go offers all of TLS 1.3's suites and none of these others, whatever it is told.
                    None if name.starts_with("TLS_AES_")
                        || name.starts_with("TLS_CHACHA20_")
                        || name.starts_with("DHE-") => {}
                    None => {
                        return Err(format!(
                            "{PROFILE}.custom.ciphers: the API server has no {name:?}; remove it"
                        ));
                    }
                }
            }
            let version = custom.min_version.as_deref().unwrap_or("VersionTLS12");
            (
                version.to_owned(),
                if ciphers.is_empty() {
                    first(INTERMEDIATE)
                } else {
                    ciphers
                },
            )
        }
    }))
}
