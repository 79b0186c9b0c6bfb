//! All keys of one control plane, as named PEM or base64 texts that fit in a Secret or a file.

mod encryption;
mod recovery;
mod rotation;
mod token;

use std::collections::BTreeMap;

use hostel_trust::{hosts_of, is_issued_by};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

pub(crate) use self::rotation::{Phase, Rotation};
use crate::{
    Settings, Site,
    kubeconfig::{ADMIN_GROUP, ADMIN_USER},
    pki::{self, Credential, Identity, PkiError},
};

pub(crate) const CLUSTER_CA: &str = "cluster-ca";
pub(crate) const ETCD_CA: &str = "etcd-ca";
pub(crate) const FRONT_PROXY_CA: &str = "front-proxy-ca";
pub(crate) const SERVICE_ACCOUNT_KEY: &str = "service-account.key";
pub(crate) const ENCRYPTION_KEY: &str = "secretbox.key";
pub(crate) const KUBELET_CLIENT: &str = "system:kube-apiserver-kubelet-client";
pub(crate) const FRONT_PROXY_CLIENT: &str = "front-proxy-client";
/// It issues users' kubeconfigs and nothing else, so replacing it touches no node.
pub(crate) const KUBECONFIG_CA: &str = "kubeconfig-ca";
pub(crate) const OPERATOR_USER: &str = "system:hostel-operator";
const AUTHORITIES: [&str; 3] = [CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA];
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
        let is_hosted = settings.pods.is_some();
        for authority in AUTHORITIES
            .into_iter()
            .chain(is_hosted.then_some(KUBECONFIG_CA))
        {
            let Credential { certificate, key } = keys.credential(authority);
            if certificate.is_empty() || key.is_empty() {
                keys.store(authority, Credential::new_authority(authority, now)?);
            }
        }
        if !keys.entries.contains_key(SERVICE_ACCOUNT_KEY) {
            keys.entries
                .insert(SERVICE_ACCOUNT_KEY.to_owned(), pki::new_signing_key()?);
        }
        keys.complete_encryption(settings);
        if is_hosted {
            keys.begin_rotations(settings, self.entries.is_empty(), now)?;
        }
        for (name, hosts) in certificates(settings, site) {
            keys.issue_if_due(name, hosts, settings.certificate_lifetime, now)?;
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
            if let Some(hosts) = hosts_of(&self.credential(name).certificate) {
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
        let Some((authority, mut identity)) = self.identity(name, hosts) else {
            return Ok(());
        };
        identity.lifetime = identity.lifetime.or(lifetime);
        let (held, issuer) = (self.credential(name), self.credential(authority));
        if !held.still_serves(&identity, now)
            || !is_issued_by(&held.certificate, &issuer.certificate)
        {
            let mut issued = issuer.issue(&identity, now)?;
            issued.certificate += &self.cross_certificates(authority);
            self.store(name, issued);
        }
        Ok(())
    }

    /// The entries that are absent or empty, and that only a backup can bring back.
    pub fn missing(&self) -> Vec<&'static str> {
        let lacks = |name: &&str| self.text(name).is_empty();
        IRREPLACEABLE.into_iter().filter(lacks).collect()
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
    pub fn expiries(&self) -> impl Iterator<Item = (&str, i64)> {
        let names = self.entries.keys().filter_map(|it| it.strip_suffix(".crt"));
        names.filter_map(|name| Some((name, self.credential(name).expiry()?)))
    }

    /// The authority and the subject of a certificate. `None` for an authority's own.
    fn identity(&self, name: &str, hosts: Vec<String>) -> Option<(&'static str, Identity)> {
        if name == "admin" && !self.credential(KUBECONFIG_CA).key.is_empty() {
            let groups = vec![ADMIN_GROUP.to_owned()];
            return Some((
                KUBECONFIG_CA,
                Identity {
                    groups,
                    ..Identity::client(ADMIN_USER)
                },
            ));
        }
        identity(name, hosts)
    }
}

/// The certificates that a control plane needs, each with the hosts that it serves under.
fn certificates(settings: &Settings, site: &Site) -> Vec<(&'static str, Vec<String>)> {
    let service_address = settings.service_address(1).to_string();
    let mut api_hosts = vec![
        site.api_server.published.host.as_str(),
        &site.api_server.internal.host,
        &service_address,
        "localhost",
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ];
    api_hosts.extend(settings.options.dns_name.as_deref());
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
        all.push(("metrics-server", vec![crate::add_ons::METRICS_HOST]));
        clients.extend(["tunnel-client", "operator"]);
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

/// Of the certificates that are not for users.
fn identity(name: &str, hosts: Vec<String>) -> Option<(&'static str, Identity)> {
    let peer = |name, hosts| Identity {
        client: true,
        ..Identity::server(name, hosts)
    };
    let master = |name| Identity {
        groups: vec!["system:masters".to_owned()],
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
        "admin" => master(ADMIN_USER),
        "operator" => master(OPERATOR_USER),
        "metrics-server" => Identity::server("metrics-server", hosts),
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
        assert_eq!(renewed.len(), 22);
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
        assert_eq!([119, 120].map(renewed_after), [0, 22]);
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
            let (signer, _) = keys.identity(name, hosts).unwrap();
            for authority in [CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA, KUBECONFIG_CA] {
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
