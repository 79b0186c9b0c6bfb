//! From the flags of `create cluster` to a HostedCluster, its first pool, and the files that it refers to.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};
use hostel_api::hosted_cluster::{
    AvailabilityPolicy, ClusterNetworkEntry, HostedClusterSpec, ImageContentSource, LocalRef,
    NetworkEntry,
};
use hostel_api::keys;
use hostel_api::node_pool::{NodePool, NodePoolPlatform, PlatformType};
use hostel_api::version::IN_SUPPORT;
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::ObjectKey;
use ipnet::IpNet;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;

use super::manifests::{self, DEFAULT_NAMESPACE, GOES_WITH_CLUSTER};
use super::node_pool::{self, NodeFlags, as_in_manifest};
use super::submit::{Manifests, Submit};
use super::{dns_label, release_image};
use crate::context::{Context, Intent};
use crate::local_plane::LocalPlane;

/// What fits a Secret or a ConfigMap.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Flags {
    /// The cluster's name
    #[arg(long, value_parser = dns_label)]
    name: String,
    /// The namespace, which is created if it is missing
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    #[arg(long, value_parser = release_image, value_name = "RELEASE", help = format!(
        "A Kubernetes version, or an image repository tagged with one [default: {IN_SUPPORT}, and {DEFAULT_VERSION} in the local mode]"
    ))]
    release_image: Option<String>,
    /// Nodes in the first pool, or on AWS in the pool of each zone; -1 for no pool
    #[arg(
        long,
        default_value_t = 0,
        allow_negative_numbers = true,
        value_name = "N"
    )]
    node_pool_replicas: i32,
    /// The name that marks the cluster's infrastructure [default: derived from its name]
    #[arg(long, value_parser = dns_label, value_name = "ID")]
    pub infra_id: Option<String>,
    /// SingleReplica or HighlyAvailable
    #[arg(long, default_value = "SingleReplica", value_parser = as_in_manifest::<AvailabilityPolicy>, value_name = "POLICY")]
    control_plane_availability_policy: AvailabilityPolicy,
    /// The pods' network [default: 10.132.0.0/14]
    #[arg(long, value_name = "CIDR")]
    cluster_cidr: Option<IpNet>,
    /// The Services' network [default: 172.31.0.0/16]
    #[arg(long, value_name = "CIDR")]
    service_cidr: Option<IpNet>,
    /// A Docker config.json with which nodes pull images
    #[arg(long, value_name = "FILE")]
    pull_secret: Option<PathBuf>,
    /// A public SSH key for the nodes
    #[arg(long, value_name = "FILE")]
    ssh_key: Option<PathBuf>,
    /// PEM certificates for the nodes to trust
    #[arg(long, value_name = "FILE")]
    additional_trust_bundle: Option<PathBuf>,
    /// Registry mirrors: a YAML list of {source, mirrors}
    #[arg(long, value_name = "FILE")]
    image_content_sources: Option<PathBuf>,
    /// A label for the HostedCluster; may be repeated
    #[arg(long, value_parser = key_value, value_name = "KEY=VALUE")]
    labels: Vec<(String, String)>,
    /// An annotation for the HostedCluster; may be repeated
    #[arg(long, value_parser = key_value, value_name = "KEY=VALUE")]
    annotations: Vec<(String, String)>,
    /// Keep the operator from acting until an RFC 3339 time, or for good with `true`
    #[arg(long, alias = "pausedUntil", value_parser = pause, conflicts_with = "wait", value_name = "TIME")]
    paused_until: Option<String>,
    #[command(flatten)]
    nodes: NodeFlags,
    #[command(flatten)]
    pub submit: Submit,
}

impl Flags {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, &self.name)
    }

    /// The local mode defaults to its pinned packages, whatever the cluster's platform.
    pub async fn fitted_to(mut self, context: &Context) -> Self {
        if self.release_image.is_none()
            && !self.submit.render
            && LocalPlane::running(context).await.is_some()
            && let Ok(management) = context.management(Intent::Read).await
            && LocalPlane::behind(context, &management).await.is_some()
        {
            self.release_image = Some(DEFAULT_VERSION.to_string());
        }
        self
    }

    fn release(&self, platform: PlatformType) -> String {
        let is_local = platform == PlatformType::Local;
        let default = if is_local {
            DEFAULT_VERSION
        } else {
            IN_SUPPORT
        };
        (self.release_image.clone()).unwrap_or_else(|| default.to_string())
    }

    pub fn manifests(&self, nodes: NodePoolPlatform) -> Result<Manifests> {
        let mut all = self.without_pools(nodes.type_, None)?;
        if let Some((cluster, pool)) = all.cluster.as_ref().zip(self.pool(&self.name, nodes)) {
            node_pool::check(cluster, &pool)?;
            all.pools.push(pool);
        }
        Ok(all)
    }

    /// Nothing, if the user wants no pool.
    pub fn pool(&self, name: &str, nodes: NodePoolPlatform) -> Option<NodePool> {
        let pool = manifests::node_pool(
            &self.key(),
            name,
            &self.release(nodes.type_),
            self.node_pool_replicas,
            nodes,
        );
        let mut pool = self.nodes.applied_to(pool);
        pool.spec.paused_until.clone_from(&self.paused_until);
        (self.node_pool_replicas >= 0).then_some(pool)
    }

    pub fn without_pools(
        &self,
        platform: PlatformType,
        issuer_key: Option<&Path>,
    ) -> Result<Manifests> {
        let key = self.key();
        let mut cluster = manifests::hosted_cluster(&key, &self.release(platform), platform);
        cluster.metadata.labels =
            (!self.labels.is_empty()).then(|| self.labels.iter().cloned().collect());
        cluster.metadata.annotations =
            (!self.annotations.is_empty()).then(|| self.annotations.iter().cloned().collect());
        let spec = &mut cluster.spec;
        spec.infra_id.clone_from(&self.infra_id);
        spec.controller_availability_policy = Some(self.control_plane_availability_policy);
        spec.paused_until.clone_from(&self.paused_until);
        if let Some(cidr) = self.cluster_cidr {
            spec.networking.get_or_insert_default().cluster_network = vec![ClusterNetworkEntry {
                cidr: cidr.to_string(),
                host_prefix: None,
            }];
        }
        if let Some(cidr) = self.service_cidr {
            spec.networking.get_or_insert_default().service_network = vec![NetworkEntry {
                cidr: cidr.to_string(),
            }];
        }
        let mut all = self.attach_files(&key, spec, issuer_key)?;
        all.cluster = Some(cluster);
        Ok(all)
    }

    fn attach_files(
        &self,
        cluster: &ObjectKey,
        spec: &mut HostedClusterSpec,
        issuer_key: Option<&Path>,
    ) -> Result<Manifests> {
        let mut all = Manifests::default();
        let attach = |reference: &mut Option<LocalRef>, suffix: &str| {
            let name = format!("{}-{suffix}", cluster.name);
            *reference = Some(LocalRef::new(&name));
            ObjectMeta {
                namespace: Some(cluster.namespace.clone()),
                name: Some(name),
                labels: Some([(GOES_WITH_CLUSTER.to_owned(), "true".to_owned())].into()),
                annotations: Some([(keys::CLUSTER.to_owned(), cluster.to_string())].into()),
                ..ObjectMeta::default()
            }
        };
        let secret = |metadata, key: &str, text: String| Secret {
            metadata,
            data: Some([(key.to_owned(), ByteString(text.into_bytes()))].into()),
            ..Secret::default()
        };
        if let Some(path) = &self.pull_secret {
            let is_config = |text: &str| {
                serde_json::from_str::<serde_json::Value>(text)
                    .is_ok_and(|config| config.is_object())
            };
            let text = read("--pull-secret", path, "a Docker config.json", is_config)?;
            all.secrets.push(secret(
                attach(&mut spec.pull_secret, "pull-secret"),
                ".dockerconfigjson",
                text,
            ));
        }
        if let Some(path) = &self.ssh_key {
            let text = read("--ssh-key", path, "a public key", |text| {
                text.contains(" AAAA") && !text.contains("PRIVATE KEY")
            })?;
            all.secrets.push(secret(
                attach(&mut spec.ssh_key, "ssh-key"),
                "id_rsa.pub",
                text,
            ));
        }
        if let Some(path) = issuer_key {
            let text = read(
                "--sa-token-issuer-private-key-path",
                path,
                "a PEM private key",
                |text| text.contains("PRIVATE KEY-----"),
            )?;
            all.secrets.push(secret(
                attach(&mut spec.service_account_signing_key, "sa-token-issuer-key"),
                "key",
                text,
            ));
        }
        if let Some(path) = &self.additional_trust_bundle {
            let is_bundle =
                |text: &str| text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY");
            let text = read(
                "--additional-trust-bundle",
                path,
                "PEM certificates alone",
                is_bundle,
            )?;
            let metadata = attach(&mut spec.additional_trust_bundle, "user-ca-bundle");
            all.config_maps.push(ConfigMap {
                metadata,
                data: Some([("ca-bundle.crt".to_owned(), text)].into()),
                ..ConfigMap::default()
            });
        }
        if let Some(path) = &self.image_content_sources {
            let parse = |text: &str| serde_saphyr::from_str::<Vec<ImageContentSource>>(text);
            let is_list = |text: &str| {
                parse(text).is_ok_and(|list| list.iter().all(|entry| !entry.source.is_empty()))
            };
            spec.image_content_sources = parse(&read(
                "--image-content-sources",
                path,
                "a YAML list of {source, mirrors}",
                is_list,
            )?)?;
        }
        Ok(all)
    }
}

/// The error never quotes the file, which may hold secrets.
fn read(
    flag: &str,
    path: &Path,
    expected: &str,
    is_expected: impl Fn(&str) -> bool,
) -> Result<String> {
    let origin = format!("{flag} {}", path.display());
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .context(origin.clone())?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{origin}: the file is larger than 1 MiB"
    );
    hostel_api::manifest::decode_text(&bytes)
        .ok()
        .map(String::from)
        .filter(|text| is_expected(text))
        .ok_or_else(|| anyhow!("{origin}: the file must hold {expected}"))
}

pub fn key_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn pause(text: &str) -> Result<String, &'static str> {
    let is_valid = text.parse::<bool>().is_ok() || text.parse::<jiff::Timestamp>().is_ok();
    is_valid
        .then(|| text.to_owned())
        .ok_or("write true, or a time like 2030-01-31T08:00:00Z")
}
