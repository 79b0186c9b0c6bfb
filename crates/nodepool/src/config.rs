//! From the user's ConfigMaps and the cluster's settings to a pool's revision.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::hosted_cluster::HostedCluster;
pub use hostel_api::keys::GENERATED_LABEL;
use hostel_api::node_pool::{LocalRef, NodePool};
use hostel_api::version::{Release, ReleaseError};
use hostel_machine_config::{ClusterSettings, Kind, Merged, Mirror, Proxy, Source, merge};
use hostel_reconcile::named;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;

use crate::mirror::{ConfigCopy, Role};
use crate::owner::label;
use crate::revision::{PackedRevision, Revision};

/// Label `true` on a ConfigMap that a control plane provides for all its pools.
pub const CORE_LABEL: &str = "hypershift.openshift.io/core-ignition-config";

/// Annotation on a pool with the names of the core ConfigMaps that it has used, separated by commas.
pub(crate) const CORE_ANNOTATION: &str = "hostel.dev/core-config";

const CONFIG_KEY: &str = "config";
pub const SSH_KEY: &str = "id_rsa.pub";
pub const PULL_SECRET_KEY: &str = ".dockerconfigjson";
pub const TRUST_BUNDLE_KEY: &str = "ca-bundle.crt";
/// What fits in a Secret, less room for the token's other keys.
const MAX_PACKED_BYTES: usize = 1000 * 1024;

/// The objects that a pool's configuration is read from. Those that it does not name are skipped.
#[derive(Clone, Default)]
pub struct Sources {
    /// From the pool's namespace.
    pub config_maps: Vec<Arc<ConfigMap>>,
    /// From the pool's namespace; of these, only the cluster's SSH key is in the revision.
    pub secrets: Vec<Arc<Secret>>,
    /// From the control plane namespace: the pool's generated and the cluster's core ConfigMaps.
    pub generated: Vec<Arc<ConfigMap>>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("spec.release.image: {0}")]
    Release(#[from] ReleaseError),
    #[error("{field} names ConfigMap {name}, which does not exist; create it or remove the entry")]
    NoConfigMap { field: &'static str, name: String },
    #[error(
        "ConfigMap {name} has no key {key:?}; put the documents under that key, or, to remove them \
         from the nodes, take the ConfigMap out of {list}"
    )]
    NoKey {
        name: String,
        key: &'static str,
        list: &'static str,
    },
    #[error(
        "the cluster's spec.sshKey names Secret {0}, which must exist and have a public key under \
         {SSH_KEY}; to remove the keys from the nodes, remove spec.sshKey"
    )]
    NoSshKey(String),
    #[error(
        "the cluster's spec.pullSecret names Secret {0}, which must exist and have contents under \
         {PULL_SECRET_KEY}"
    )]
    NoPullSecret(String),
    #[error(
        "the cluster's spec.additionalTrustBundle names ConfigMap {0}, which must exist and have \
         contents under {TRUST_BUNDLE_KEY}"
    )]
    NoTrustBundle(String),
    #[error(
        "core ConfigMap {0} is gone from the control plane's namespace, or has lost its label \
         {CORE_LABEL}; restore it, or, to remove its contents from the nodes, remove the pool's \
         annotation {CORE_ANNOTATION}"
    )]
    NoCoreConfigMap(String),
    #[error(transparent)]
    Document(#[from] hostel_machine_config::Error),
    #[error(
        "the merged configuration takes {0} bytes when compressed, and at most \
         {MAX_PACKED_BYTES} can be stored; ship large files in a container image"
    )]
    TooLarge(usize),
}

impl Sources {
    pub(crate) fn core_names(&self) -> BTreeSet<String> {
        let is_core = |map: &&Arc<ConfigMap>| label(&map.metadata, CORE_LABEL) == Some("true");
        let core = self.generated.iter().filter(is_core);
        core.map(|map| map.name_any()).collect()
    }
}

/// No spec lists the core ConfigMaps, so only the pool's own record shows that one was lost.
pub(crate) fn check_core(pool: &NodePool, present: &BTreeSet<String>) -> Result<(), ConfigError> {
    let recorded = pool.annotations().get(CORE_ANNOTATION);
    let mut names = recorded.iter().flat_map(|it| it.split_terminator(','));
    match names.find(|name| !present.contains(*name)) {
        Some(name) => Err(ConfigError::NoCoreConfigMap(name.to_owned())),
        None => Ok(()),
    }
}

/// All that the planner needs of a valid configuration.
pub(crate) struct Config {
    /// `None` if the release is not a version. The configuration is judged all the same.
    pub revision: Option<PackedRevision>,
    pub unsupported: Vec<String>,
    pub not_applied_locally: Vec<String>,
    /// The revision that the first release gave the same inputs, if that is another.
    pub earlier: Option<PackedRevision>,
    pub copies: Vec<ConfigCopy>,
}

impl Config {
    pub fn read(
        cluster: &HostedCluster,
        pool: &NodePool,
        sources: &Sources,
    ) -> Result<Self, ConfigError> {
        let documents = documents(pool, sources)?;
        let release = pool.spec.release.image.parse::<Release>().ok();
        let mut merged = merged(cluster, &documents, sources)?;
        if let Some(release) = &release {
            merged = merged.checked_for(release.version)?;
        }
        check_payload_inputs(cluster, &sources.secrets, &sources.config_maps)?;
        let newly_applied = merged.fit_to(pool.node_system())?;
        let (mut config, unsupported) = (merged.config, merged.unsupported);
        config.refresh = pool.refresh().map(str::to_owned);
        let not_applied_locally = config.not_applied_locally();
        let packed = |config| {
            let pack_for = |it: &Release| {
                pack(&Revision {
                    kubernetes_version: it.version,
                    config,
                })
            };
            release.as_ref().map(pack_for).transpose()
        };
        let earlier = match newly_applied.is_empty() {
            true => None,
            false => packed(config.without_disks_and_kernel())?,
        };
        Ok(Self {
            revision: packed(config)?,
            earlier,
            unsupported,
            not_applied_locally,
            copies: copies(pool, documents)?,
        })
    }
}

/// Whether the cluster's pull secret and trust bundle are among these objects. Their contents are
/// outside the revision, but a rollout without them would give up nodes for ones that cannot boot.
pub(crate) fn check_payload_inputs(
    cluster: &HostedCluster,
    secrets: &[Arc<Secret>],
    config_maps: &[Arc<ConfigMap>],
) -> Result<(), ConfigError> {
    if let Some(name) = cluster.spec.pull_secret_name() {
        named(secrets, name)
            .and_then(|it| it.data.as_ref()?.get(PULL_SECRET_KEY))
            .filter(|it| !it.0.trim_ascii().is_empty())
            .ok_or_else(|| ConfigError::NoPullSecret(name.to_owned()))?;
    }
    if let Some(name) = cluster.spec.trust_bundle_name() {
        named(config_maps, name)
            .and_then(|it| text(it, TRUST_BUNDLE_KEY).ok())
            .filter(|it| !it.trim().is_empty())
            .ok_or_else(|| ConfigError::NoTrustBundle(name.to_owned()))?;
    }
    Ok(())
}

fn pack(revision: &Revision) -> Result<PackedRevision, ConfigError> {
    let packed = revision.pack();
    match packed.config.len() {
        ..=MAX_PACKED_BYTES => Ok(packed),
        bytes => Err(ConfigError::TooLarge(bytes)),
    }
}

/// The ConfigMaps that a list in the spec names, each once.
pub(crate) fn listed<'a>(
    field: &'static str,
    references: &[LocalRef],
    sources: &'a Sources,
) -> Result<Vec<&'a Arc<ConfigMap>>, ConfigError> {
    let names: BTreeSet<&str> = references.iter().map(|it| it.name.as_str()).collect();
    let find = |name: &str| {
        named(&sources.config_maps, name).ok_or_else(|| ConfigError::NoConfigMap {
            field,
            name: name.to_owned(),
        })
    };
    names.into_iter().map(find).collect()
}

pub(crate) fn text<'a>(map: &'a ConfigMap, key: &'static str) -> Result<&'a str, ConfigError> {
    let text = map.data.as_ref().and_then(|data| data.get(key));
    text.map(String::as_str).ok_or_else(|| ConfigError::NoKey {
        name: map.name_any(),
        key,
        list: match key {
            CONFIG_KEY => "spec.config",
            _ => "spec.tuningConfig",
        },
    })
}

fn documents(pool: &NodePool, sources: &Sources) -> Result<Vec<Source>, ConfigError> {
    let own = listed("spec.config", &pool.spec.config, sources)?;
    let own = own.into_iter().map(|map| (map, false));
    let generated = sources.generated.iter().map(|map| (map, true));
    let source = |(map, generated): (&Arc<ConfigMap>, bool)| {
        let text = text(map, CONFIG_KEY)?.to_owned();
        Ok(Source {
            name: map.name_any(),
            text,
            generated,
        })
    };
    own.chain(generated).map(source).collect()
}

fn merged(
    cluster: &HostedCluster,
    documents: &[Source],
    sources: &Sources,
) -> Result<Merged, ConfigError> {
    let spec = &cluster.spec;
    let ssh_keys = |name: &str| {
        let key = named(&sources.secrets, name).and_then(|it| it.data.as_ref()?.get(SSH_KEY));
        let is_key = |line: &str| !line.is_empty() && !line.starts_with('#');
        key.map(|key| String::from_utf8_lossy(&key.0).into_owned())
            .filter(|text| text.lines().map(str::trim).any(is_key))
            .ok_or_else(|| ConfigError::NoSshKey(name.to_owned()))
    };
    let settings = ClusterSettings {
        ssh_keys: spec
            .ssh_key_name()
            .map(ssh_keys)
            .transpose()?
            .unwrap_or_default(),
        pull_secret_name: spec.pull_secret_name().map(str::to_owned),
        trust_bundle_name: spec.trust_bundle_name().map(str::to_owned),
        proxy: proxy(cluster),
        image_content_sources: (spec.image_content_sources.iter())
            .map(|it| Mirror {
                source: it.source.clone(),
                mirrors: it.mirrors.clone(),
            })
            .collect(),
        fips: spec.fips.unwrap_or_default(),
    };
    Ok(merge(documents, &settings)?)
}

pub(crate) fn proxy(cluster: &HostedCluster) -> Proxy {
    let Some(proxy) = cluster.spec.proxy() else {
        return Proxy::default();
    };
    let set = |url: &Option<String>| url.clone().filter(|url| !url.is_empty());
    let hosts = proxy
        .no_proxy
        .iter()
        .flat_map(|list| list.split(','))
        .map(str::trim);
    Proxy {
        http_proxy: set(&proxy.http_proxy),
        https_proxy: set(&proxy.https_proxy),
        no_proxy: hosts
            .filter(|host| !host.is_empty())
            .map(str::to_owned)
            .collect(),
    }
}

/// A tuning controller needs to see the user's kubelet and runtime settings.
fn copies(pool: &NodePool, documents: Vec<Source>) -> Result<Vec<ConfigCopy>, ConfigError> {
    let mut copies = Vec::new();
    for source in documents.into_iter().filter(|source| !source.generated) {
        let kinds = source.kinds()?;
        let role = if kinds.contains(&Kind::KubeletConfig) {
            Role::Kubelet
        } else if kinds.contains(&Kind::ContainerRuntimeConfig) {
            Role::ContainerRuntime
        } else {
            continue;
        };
        copies.push(ConfigCopy::new(
            role,
            &source.name,
            &pool.name_any(),
            source.text,
        ));
    }
    Ok(copies)
}
