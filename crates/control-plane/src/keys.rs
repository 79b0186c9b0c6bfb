//! All keys of one control plane, as named PEM or base64 texts that fit in a Secret or a file.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_api::names;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Settings, Site,
    pki::{self, Credential, Identity, PkiError},
};

pub(crate) const CLUSTER_CA: &str = "cluster-ca";
pub(crate) const ETCD_CA: &str = "etcd-ca";
pub(crate) const FRONT_PROXY_CA: &str = "front-proxy-ca";
pub(crate) const SERVICE_ACCOUNT_KEY: &str = "service-account.key";
pub(crate) const ENCRYPTION_KEY: &str = "secretbox.key";
pub(crate) const KUBELET_CLIENT: &str = "system:kube-apiserver-kubelet-client";
pub(crate) const FRONT_PROXY_CLIENT: &str = "front-proxy-client";
const USER_KEY_PREFIX: &str = "aescbc-";

/// No `Debug`: these must not reach a log.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub(crate) entries: BTreeMap<String, String>,
}

impl Keys {
    /// Adds what is missing and renews certificates that are old or name other hosts. Authorities
    /// and the keys that sign tokens or encrypt Secrets are never replaced.
    pub fn complete(
        &self,
        settings: &Settings,
        site: &Site,
        now: Timestamp,
    ) -> Result<Self, PkiError> {
        let mut keys = self.clone();
        for authority in [CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA] {
            if keys.credential(authority).key.is_empty() {
                keys.store(authority, Credential::new_authority(authority, now)?);
            }
        }
        for (name, authority, identity) in identities(settings, site) {
            if !keys.credential(name).still_serves(&identity, now) {
                keys.store(name, keys.credential(authority).issue(&identity, now)?);
            }
        }
        if !keys.entries.contains_key(SERVICE_ACCOUNT_KEY) {
            keys.entries
                .insert(SERVICE_ACCOUNT_KEY.to_owned(), pki::new_signing_key()?);
        }
        keys.entries
            .entry(ENCRYPTION_KEY.to_owned())
            .or_insert_with(|| STANDARD.encode(rand::random::<[u8; 32]>()));
        // A user's key is kept after it leaves the spec, because Secrets may still be encrypted with it.
        for key in &settings.encryption_keys {
            keys.entries
                .insert(user_key_name(key), STANDARD.encode(key));
        }
        Ok(keys)
    }

    fn store(&mut self, name: &str, credential: Credential) {
        self.entries
            .insert(format!("{name}.crt"), credential.certificate);
        self.entries.insert(format!("{name}.key"), credential.key);
    }

    /// Empty if it is missing.
    pub(crate) fn text(&self, entry: &str) -> String {
        self.entries.get(entry).cloned().unwrap_or_default()
    }

    pub(crate) fn credential(&self, name: &str) -> Credential {
        Credential {
            certificate: self.text(&format!("{name}.crt")),
            key: self.text(&format!("{name}.key")),
        }
    }

    /// Names and base64 values of every encryption key that the user ever gave.
    pub(crate) fn user_keys(&self) -> impl Iterator<Item = (&String, &String)> {
        self.entries
            .iter()
            .filter(|(name, _)| name.starts_with(USER_KEY_PREFIX))
    }
}

pub(crate) fn user_key_name(key: &[u8]) -> String {
    format!("{USER_KEY_PREFIX}{}", names::digest(key, 12))
}

fn identities(settings: &Settings, site: &Site) -> [(&'static str, &'static str, Identity); 8] {
    let in_cluster = [
        "localhost",
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ];
    let mut api_hosts = vec![
        site.api_server.ip().to_string(),
        settings.service_address(1).to_string(),
    ];
    api_hosts.extend(in_cluster.map(str::to_owned));
    let etcd_hosts = vec![site.etcd.ip().to_string()];
    [
        (
            "etcd",
            ETCD_CA,
            Identity {
                client: true,
                ..Identity::server("etcd", etcd_hosts)
            },
        ),
        ("etcd-client", ETCD_CA, Identity::client("kube-apiserver")),
        (
            "kube-apiserver",
            CLUSTER_CA,
            Identity::server("kube-apiserver", api_hosts),
        ),
        (
            "kubelet-client",
            CLUSTER_CA,
            Identity::client(KUBELET_CLIENT),
        ),
        (
            "front-proxy-client",
            FRONT_PROXY_CA,
            Identity::client(FRONT_PROXY_CLIENT),
        ),
        (
            "kube-controller-manager",
            CLUSTER_CA,
            Identity::client("system:kube-controller-manager"),
        ),
        (
            "kube-scheduler",
            CLUSTER_CA,
            Identity::client("system:kube-scheduler"),
        ),
        (
            "admin",
            CLUSTER_CA,
            Identity {
                group: Some("system:masters"),
                ..Identity::client("system:admin")
            },
        ),
    ]
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::fixtures::{now, settings, site};

    fn changed(old: &Keys, new: &Keys) -> Vec<String> {
        new.entries
            .iter()
            .filter(|(name, text)| old.entries.get(*name) != Some(text))
            .map(|(name, _)| name.clone())
            .collect()
    }

    #[test]
    fn only_what_is_outdated_is_replaced() {
        let keys = Keys::default()
            .complete(&settings(), &site(), now())
            .unwrap();
        let after = |days: i64, site: &Site| {
            let then = now() + SignedDuration::from_hours(24 * days);
            changed(&keys, &keys.complete(&settings(), site, then).unwrap())
        };
        assert_eq!(after(200, &site()), [""; 0]);

        let moved = Site {
            api_server: "10.0.0.9:6443".parse().unwrap(),
            ..site()
        };
        assert_eq!(
            after(0, &moved),
            ["kube-apiserver.crt", "kube-apiserver.key"]
        );

        let renewed = after(250, &site());
        assert_eq!(renewed.len(), 16);
        assert!(!renewed.iter().any(|name| name.contains("-ca.")
            || name == SERVICE_ACCOUNT_KEY
            || name == ENCRYPTION_KEY));
    }

    #[test]
    fn each_identity_is_signed_by_its_own_authority_alone() {
        let keys = Keys::default()
            .complete(&settings(), &site(), now())
            .unwrap();
        let pem = |name: &str| {
            x509_parser::pem::parse_x509_pem(keys.credential(name).certificate.as_bytes())
                .unwrap()
                .1
        };
        for (name, signer, _) in identities(&settings(), &site()) {
            for authority in [CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA] {
                let (leaf, root) = (pem(name), pem(authority));
                let verified = leaf
                    .parse_x509()
                    .unwrap()
                    .verify_signature(Some(root.parse_x509().unwrap().public_key()));
                assert_eq!(
                    verified.is_ok(),
                    authority == signer,
                    "{name} against {authority}"
                );
            }
        }
    }
}
