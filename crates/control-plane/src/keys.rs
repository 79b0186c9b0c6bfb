//! All keys of one control plane, as named PEM or base64 texts that fit in a Secret or a file.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_api::names;
use jiff::{SignedDuration, Timestamp};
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
/// New ones would lock out the nodes, the tokens in use and the Secrets in etcd.
const IRREPLACEABLE: [&str; 8] = [
    "cluster-ca.crt",
    "cluster-ca.key",
    "etcd-ca.crt",
    "etcd-ca.key",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    SERVICE_ACCOUNT_KEY,
    ENCRYPTION_KEY,
];

/// No `Debug`: these must not reach a log.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub(crate) entries: BTreeMap<String, String>,
}

impl Keys {
    /// Adds what is missing and renews certificates that are old or name other hosts. For a control
    /// plane that has run, check [`Self::missing`] first.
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
        for (name, hosts) in certificates(settings, site) {
            keys.issue_if_due(name, hosts, settings.certificate_lifetime, now)?;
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

    /// Issues old certificates again for the same names. It needs no spec, so it also works for a
    /// cluster whose spec must not be acted on.
    pub(crate) fn renewed(
        &self,
        lifetime: Option<SignedDuration>,
        now: Timestamp,
    ) -> Result<Self, PkiError> {
        let mut keys = self.clone();
        for name in self.entries.keys().filter_map(|it| it.strip_suffix(".crt")) {
            if let Some(hosts) = self.credential(name).hosts() {
                keys.issue_if_due(name, hosts, lifetime, now)?;
            }
        }
        Ok(keys)
    }

    fn issue_if_due(
        &mut self,
        name: &str,
        hosts: Vec<String>,
        lifetime: Option<SignedDuration>,
        now: Timestamp,
    ) -> Result<(), PkiError> {
        if let Some((authority, mut identity)) = identity(name, hosts) {
            identity.lifetime = identity.lifetime.or(lifetime);
            if !self.credential(name).still_serves(&identity, now) {
                self.store(name, self.credential(authority).issue(&identity, now)?);
            }
        }
        Ok(())
    }

    /// The entries that are absent or empty, and that only a backup can bring back.
    pub fn missing(&self) -> Vec<&'static str> {
        let lacks = |name: &&str| self.text(name).is_empty();
        IRREPLACEABLE.into_iter().filter(lacks).collect()
    }

    /// Takes the keys that are [missing](Self::missing), and the user's encryption keys, from `backup`.
    /// Lost certificates come back too, since new ones would restart the components.
    pub(crate) fn put_back(&mut self, backup: &Self) {
        for name in backup
            .entries
            .keys()
            .filter_map(|it| it.strip_suffix(".crt"))
        {
            let Credential { certificate, key } = self.credential(name);
            if certificate.is_empty() || key.is_empty() {
                self.store(name, backup.credential(name));
            }
        }
        let user_keys = backup.user_keys().map(|(name, _)| name.as_str());
        for name in self.missing().into_iter().chain(user_keys) {
            self.entries.insert(name.to_owned(), backup.text(name));
        }
    }

    /// `None` if they have no irreplaceable entry in common.
    pub fn are_of_same_cluster(&self, other: &Self) -> Option<bool> {
        let pairs = IRREPLACEABLE.map(|name| (self.text(name), other.text(name)));
        let mut shared = pairs.iter().filter(|(a, b)| !a.is_empty() && !b.is_empty());
        shared.next().map(|(a, b)| a == b)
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

/// The certificates that a control plane needs, each with the hosts that it serves under.
fn certificates(settings: &Settings, site: &Site) -> Vec<(&'static str, Vec<String>)> {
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
    let mut all = vec![("etcd", etcd_hosts), ("kube-apiserver", api_hosts)];
    let mut clients = vec![
        "etcd-client",
        "front-proxy-client",
        "kubelet-client",
        "kube-controller-manager",
        "kube-scheduler",
        "admin",
    ];
    if settings.pods.is_some() {
        all.push((
            "tunnel",
            vec![hostel_tunnel::SERVER_NAME, &site.tunnel.internal.host],
        ));
        clients.push("tunnel-client");
    }
    if settings.cloud.is_some() {
        clients.push("cloud-controller-manager");
    }
    all.extend(clients.into_iter().map(|name| (name, Vec::new())));
    let owned = |(name, mut hosts): (_, Vec<&str>)| {
        hosts.dedup();
        (name, hosts.into_iter().map(str::to_owned).collect())
    };
    all.into_iter().map(owned).collect()
}

/// The authority and the subject of a certificate. `None` for an authority's own.
fn identity(name: &str, hosts: Vec<String>) -> Option<(&'static str, Identity)> {
    let peer = |name, hosts| Identity {
        client: true,
        ..Identity::server(name, hosts)
    };
    let master = |name| Identity {
        group: Some("system:masters"),
        ..Identity::client(name)
    };
    let authority = match name {
        "etcd" | "etcd-client" => ETCD_CA,
        "front-proxy-client" => FRONT_PROXY_CA,
        _ => CLUSTER_CA,
    };
    let identity = match name {
        "etcd" => peer("etcd", hosts),
        "etcd-client" => Identity::client("kube-apiserver"),
        "front-proxy-client" => Identity::client(FRONT_PROXY_CLIENT),
        "kube-apiserver" => Identity::server("kube-apiserver", hosts),
        "kubelet-client" => Identity::client(KUBELET_CLIENT),
        "kube-controller-manager" => Identity::client("system:kube-controller-manager"),
        "kube-scheduler" => Identity::client("system:kube-scheduler"),
        "admin" => master("system:admin"),
        "cloud-controller-manager" => master("system:cloud-controller-manager"),
        "tunnel" => peer(hostel_tunnel::SERVER, hosts),
        // Renewing it restarts the API server, which holds longer-lived keys beside it anyway.
        "tunnel-client" => Identity {
            lifetime: Some(pki::AUTHORITY_LIFE),
            ..Identity::client(hostel_tunnel::CLIENT)
        },
        _ => return None,
    };
    Some((authority, identity))
}

#[cfg(test)]
mod tests {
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
    fn a_backup_fills_the_gaps_and_changes_nothing_else() {
        let new = || Keys::default().complete(&settings(), &site(), now());
        let (backup, stranger) = (new().unwrap(), new().unwrap());
        let later = now() + SignedDuration::from_hours(24 * 300);
        let whole = backup.renewed(None, later).unwrap();
        for name in IRREPLACEABLE {
            let mut keys = whole.clone();
            keys.entries.insert(name.to_owned(), String::new());
            assert_eq!(keys.missing(), [name]);
            assert_eq!(keys.are_of_same_cluster(&backup), Some(true));
            assert_eq!(keys.are_of_same_cluster(&stranger), Some(false));
            keys.put_back(&backup);
            assert!(keys == whole);
        }
        let mut none = Keys::default();
        assert_eq!(none.are_of_same_cluster(&backup), None);
        none.put_back(&backup);
        assert!(none == backup);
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
        for (name, hosts) in certificates(&settings(), &site()) {
            let (signer, _) = identity(name, hosts).unwrap();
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
