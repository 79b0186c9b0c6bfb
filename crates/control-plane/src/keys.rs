//! All keys of one control plane, as named PEM or base64 texts that fit in a Secret or a file.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_api::names;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Settings, Site,
    pki::{self, Credential, Identity, PkiError},
    tunnel,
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
        for (name, authority, mut identity) in identities(settings, site) {
            identity.lifetime = identity.lifetime.or(settings.certificate_lifetime);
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

    /// Each certificate's name, and its end in seconds since the epoch.
    pub(crate) fn expiries(&self) -> impl Iterator<Item = (&str, i64)> {
        let names = self.entries.keys().filter_map(|it| it.strip_suffix(".crt"));
        names.filter_map(|name| Some((name, self.credential(name).expiry()?)))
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

/// Names, authorities and subjects.
fn identities(settings: &Settings, site: &Site) -> Vec<(&'static str, &'static str, Identity)> {
    let service_address = settings.service_address(1).to_string();
    let api_hosts = vec![
        site.api_server.published.host.as_str(),
        &site.api_server.internal.host,
        &service_address,
        "localhost",
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ];
    // Backups reach a member through a forwarded port.
    let mut etcd_hosts = vec!["127.0.0.1"];
    etcd_hosts.extend(site.members.iter().map(|it| it.client.host.as_str()));
    let server = |name, mut hosts: Vec<&str>| {
        hosts.dedup();
        Identity::server(name, hosts.into_iter().map(str::to_owned).collect())
    };
    let peer = |name, hosts| Identity {
        client: true,
        ..server(name, hosts)
    };
    let master = |name| Identity {
        group: Some("system:masters"),
        ..Identity::client(name)
    };
    let mut identities = vec![
        ("etcd", ETCD_CA, peer("etcd", etcd_hosts)),
        ("etcd-client", ETCD_CA, Identity::client("kube-apiserver")),
        (
            "front-proxy-client",
            FRONT_PROXY_CA,
            Identity::client(FRONT_PROXY_CLIENT),
        ),
    ];
    let mut add = |name, identity| identities.push((name, CLUSTER_CA, identity));
    add("kube-apiserver", server("kube-apiserver", api_hosts));
    add("kubelet-client", Identity::client(KUBELET_CLIENT));
    add(
        "kube-controller-manager",
        Identity::client("system:kube-controller-manager"),
    );
    add("kube-scheduler", Identity::client("system:kube-scheduler"));
    add("admin", master("system:admin"));
    if settings.pods.is_some() {
        let hosts = vec![tunnel::SERVER_NAME, &site.tunnel.internal.host];
        add("tunnel", peer(tunnel::SERVER, hosts));
        // Renewing it restarts the API server, which holds longer-lived keys beside it anyway.
        let client = Identity {
            lifetime: Some(pki::AUTHORITY_LIFE),
            ..Identity::client(tunnel::CLIENT)
        };
        add("tunnel-client", client);
    }
    if settings.cloud.is_some() {
        add(
            "cloud-controller-manager",
            master("system:cloud-controller-manager"),
        );
    }
    identities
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

        let mut moved = site();
        moved.api_server.published.host = "2001:db8::9".to_owned();
        assert_eq!(
            after(0, &moved),
            ["kube-apiserver.crt", "kube-apiserver.key"]
        );

        let renewed = after(250, &site());
        assert_eq!(renewed.len(), 18);
        assert!(!renewed.iter().any(|name| name.contains("-ca.")
            || name == SERVICE_ACCOUNT_KEY
            || name == ENCRYPTION_KEY));
    }

    #[test]
    fn a_shorter_lifetime_takes_effect_at_once_and_renews_with_a_third_left() {
        let mut site = site();
        site.api_server.published.host = "2001:db8::9".to_owned();
        let brief = Settings {
            certificate_lifetime: Some(SignedDuration::from_mins(3)),
            ..settings()
        };
        let yearly = Keys::default().complete(&settings(), &site, now()).unwrap();
        let keys = yearly.complete(&brief, &site, now()).unwrap();
        for (name, expiry) in keys.expiries() {
            assert_eq!(
                expiry == now().as_second() + 180,
                !name.ends_with("-ca") && name != "tunnel-client",
                "{name}"
            );
        }
        let renewed_after = |seconds| {
            let then = now() + SignedDuration::from_secs(seconds);
            changed(&keys, &keys.complete(&brief, &site, then).unwrap()).len()
        };
        assert_eq!([119, 120].map(renewed_after), [0, 18]);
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
