//! What one control plane is to be, checked and free of references.

use std::{collections::BTreeMap, net::Ipv4Addr};

use hostel_api::{
    common::referenced_name,
    hosted_cluster::{
        HostedCluster, HostedClusterSpec, UnmanagedEtcd,
        controls::{AddOn, Rotated, SIGNING_KEY_OVERLAP},
    },
    version::KubeVersion,
};
use ipnet::Ipv4Net;
use jiff::SignedDuration;

use kube::ResourceExt;

use crate::{Credential, add_ons::Ebs, checks, components::Cloud, options::Options, pki};

/// A kubelet replaces every pod's token within a day, and so do most other holders.
const DEFAULT_OVERLAP: SignedDuration = SignedDuration::from_hours(24);

/// No `Debug`: it can hold the user's keys.
#[derive(Clone)]
pub struct Settings {
    pub version: KubeVersion,
    pub service_network: Ipv4Net,
    pub issuer_url: String,
    /// `None` for a management plane, which has no nodes and runs no pods.
    pub pods: Option<PodNetwork>,
    /// The user's key for service account tokens, as PEM.
    pub signing_key: Option<String>,
    /// The user's AES keys for Secrets. The first one encrypts.
    pub encryption_keys: Vec<Vec<u8>>,
    /// Of all certificates but the authorities', if not the default.
    pub(crate) certificate_lifetime: Option<SignedDuration>,
    pub(crate) external_etcd: Option<ExternalEtcd>,
    pub(crate) cloud: Option<Cloud>,
    pub(crate) ebs: Option<Ebs>,
    pub(crate) options: Options,
    /// The values of the rotation annotations.
    pub(crate) rotations: BTreeMap<Rotated, String>,
    pub(crate) signing_key_overlap: SignedDuration,
    pub(crate) wants_dns: bool,
    /// `None` if it depends on whether nodes can pull.
    pub(crate) wants_metrics: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodNetwork {
    pub network: Ipv4Net,
    /// The prefix length of each node's share.
    pub host_prefix: u8,
}

/// An etcd that the user runs.
#[derive(Clone)]
pub(crate) struct ExternalEtcd {
    pub endpoint: String,
    /// Keeps clusters that share the etcd, and successive ones of one name, out of each other's keys.
    pub prefix: String,
    pub authority: String,
    pub client: Credential,
}

/// One entry of a Secret or ConfigMap beside the HostedCluster.
pub(crate) struct Reference<'a> {
    pub field: &'static str,
    pub name: &'a str,
    pub is_config_map: bool,
    pub entry: &'static str,
    /// What `fits` accepts, in words.
    pub wanted: &'static str,
    pub fits: fn(&[u8]) -> bool,
}

pub(crate) type Reader<'a> = dyn Fn(Reference) -> Result<Vec<u8>, String> + 'a;

impl Reference<'_> {
    pub fn text(self, read: &Reader) -> Result<String, String> {
        read(self).map(text)
    }
}

/// Stands in for what is referred to, for those who see only the HostedCluster.
pub(crate) fn unread(reference: Reference) -> Result<Vec<u8>, String> {
    Ok(hostel_api::names::digest(reference.name.as_bytes(), 32).into())
}

/// The Secrets that [`Settings::of`] may ask for.
pub(crate) fn secret_names(spec: &HostedClusterSpec) -> Vec<String> {
    let etcd = unmanaged(spec).map(|etcd| etcd.tls.client_secret.name.as_str());
    let configuration = spec.plane_configuration().unwrap_or_default();
    let named = [&spec.service_account_signing_key, &spec.audit_webhook]
        .into_iter()
        .filter_map(referenced_name);
    let all = named
        .chain(encryption_secrets(spec))
        .chain(etcd)
        .chain(configuration.secret_names());
    all.map(str::to_owned).collect()
}

pub(crate) fn config_map_names(spec: &HostedClusterSpec) -> Vec<String> {
    let configuration = spec.plane_configuration().unwrap_or_default();
    configuration
        .config_map_names()
        .map(str::to_owned)
        .collect()
}

pub(crate) fn rotation_request(cluster: &HostedCluster, credential: Rotated) -> Option<&String> {
    cluster
        .annotations()
        .get(&credential.annotation())
        .filter(|it| !it.is_empty())
}

fn overlap(cluster: &HostedCluster) -> Result<SignedDuration, String> {
    let Some(text) = cluster.annotations().get(SIGNING_KEY_OVERLAP) else {
        return Ok(DEFAULT_OVERLAP);
    };
    let overlap = hostel_api::duration::parse(text.trim());
    let overlap = overlap.map_err(|error| format!("annotation {SIGNING_KEY_OVERLAP}: {error}"))?;
    Ok(overlap.try_into().unwrap_or(SignedDuration::MAX))
}

fn unmanaged(spec: &HostedClusterSpec) -> Option<&UnmanagedEtcd> {
    spec.etcd.as_ref()?.unmanaged.as_ref()
}

fn encryption_secrets(spec: &HostedClusterSpec) -> impl Iterator<Item = &str> {
    let keys = (spec.secret_encryption.iter()).filter_map(|it| it.aescbc.as_ref());
    keys.flat_map(|keys| {
        std::iter::once(keys.active_key.name.as_str()).chain(referenced_name(&keys.backup_key))
    })
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Settings {
    /// A plane that only stores objects and collects their garbage.
    pub fn management(version: KubeVersion) -> Self {
        Self {
            version,
            // Never routed: the API server insists on having a range.
            service_network: Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 24),
            issuer_url: hostel_api::hosted_cluster::DEFAULT_ISSUER_URL.to_owned(),
            pods: None,
            signing_key: None,
            encryption_keys: Vec::new(),
            certificate_lifetime: None,
            external_etcd: None,
            cloud: None,
            ebs: None,
            options: Options::default(),
            rotations: BTreeMap::new(),
            signing_key_overlap: DEFAULT_OVERLAP,
            wants_dns: true,
            wants_metrics: None,
        }
    }

    pub(crate) fn of(
        cluster: &HostedCluster,
        version: KubeVersion,
        read: &Reader,
    ) -> Result<Self, String> {
        let spec = &cluster.spec;
        cluster.check_add_ons()?;
        let (pods, service_network) = checks::networks(spec, None)?;
        let signing_key = referenced_name(&spec.service_account_signing_key).map(|secret| {
            read(Reference {
                field: "spec.serviceAccountSigningKey",
                name: secret,
                is_config_map: false,
                entry: "key",
                wanted: "an RSA or ECDSA private key in PEM",
                fits: |key| pki::public_key(&String::from_utf8_lossy(key)).is_some(),
            })
        });
        let encryption_keys = encryption_secrets(spec).map(|secret| {
            read(Reference {
                field: "spec.secretEncryption.aescbc",
                name: secret,
                is_config_map: false,
                entry: "key",
                wanted: "16, 24 or 32 bytes",
                fits: |key| matches!(key.len(), 16 | 24 | 32),
            })
        });
        let external_etcd = unmanaged(spec).map(|etcd| {
            let pem = |entry| {
                let reference = Reference {
                    field: "spec.etcd.unmanaged.tls.clientSecret",
                    name: &etcd.tls.client_secret.name,
                    is_config_map: false,
                    entry,
                    wanted: "PEM",
                    fits: |pem| x509_parser::pem::parse_x509_pem(pem).is_ok(),
                };
                reference.text(read)
            };
            Ok::<_, String>(ExternalEtcd {
                endpoint: etcd.endpoint.clone(),
                prefix: format!("/hostel/{}", spec.cluster_id.as_deref().unwrap_or_default()),
                authority: pem("etcd-client-ca.crt")?,
                client: Credential {
                    certificate: pem("etcd-client.crt")?,
                    key: pem("etcd-client.key")?,
                },
            })
        });
        Ok(Self {
            version,
            service_network,
            issuer_url: spec.issuer_url().to_owned(),
            pods: Some(pods),
            signing_key: signing_key.transpose()?.map(text),
            encryption_keys: encryption_keys.collect::<Result<_, _>>()?,
            certificate_lifetime: None,
            external_etcd: external_etcd.transpose()?,
            cloud: Cloud::of(cluster)?,
            ebs: Ebs::of(cluster),
            options: Options::of(cluster, read)?,
            rotations: BTreeMap::from_iter(
                Rotated::ALL
                    .into_iter()
                    .filter_map(|it| Some((it, rotation_request(cluster, it)?.clone()))),
            ),
            signing_key_overlap: overlap(cluster)?,
            wants_dns: cluster.wants(AddOn::Dns) != Some(false),
            wants_metrics: cluster.wants(AddOn::MetricsServer),
        })
    }

    pub(crate) fn service_address(&self, index: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(
            self.service_network
                .network()
                .to_bits()
                .saturating_add(index),
        )
    }
}
