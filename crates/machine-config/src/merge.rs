//! Merging a pool's documents and its cluster's settings.

use std::collections::BTreeMap;

use hostel_api::{platform::NodeSystem, version::KubeVersion};

use crate::{
    config::NodeConfig,
    document::{Fragment, KERNEL_TYPE, Kind, NO_FIPS, Source},
    error::{Error, Result},
    fields::canonical_json,
    ignition::{Budget, FirstBoot},
    kubelet,
    limits::{
        MAX_CONTENT_BYTES, MAX_DOCUMENTS, MAX_ENTRIES, MAX_KERNEL_ARGUMENT_BYTES, MAX_WEIGHT,
    },
    mirrors::{self, Mirror, Rule},
    paths,
    proxy::Proxy,
    system::{Entry, EntryKind, User},
    units,
};

/// The user who gets the cluster's SSH key.
const SSH_USER: &str = "core";

/// What a HostedCluster adds to the configuration of all its pools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterSettings {
    /// In the format of `authorized_keys`.
    pub ssh_keys: String,
    /// Only the name counts, so rotating the credentials rolls no node.
    pub pull_secret_name: Option<String>,
    /// Likewise.
    pub trust_bundle_name: Option<String>,
    pub proxy: Proxy,
    pub image_content_sources: Vec<Mirror>,
    pub fips: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merged {
    pub config: NodeConfig,
    /// The fields that hostel does not act on, sorted, each with its ConfigMap and document.
    pub unsupported: Vec<String>,
    /// How messages refer to the pool's KubeletConfig, if it has one.
    kubelet_config: Option<String>,
}

impl Merged {
    /// Drops what nodes with this `system` cannot act on, and refuses what would stop their boot.
    /// Returns the fields that depend on the system and do take effect, which it takes out of `unsupported`.
    pub fn fit_to(&mut self, system: NodeSystem) -> Result<Vec<String>> {
        let config = &mut self.config;
        let mut paths = config.system.entries.keys();
        if let Some(path) = paths.find(|path| system.has_read_only_usr && paths::is_under_usr(path))
        {
            let problem = "lies in /usr, which is read-only in the pool's image; use /etc or /opt";
            return Err(Error::at(format!("path {path}"), problem));
        }
        config.real_time_kernel &= system.chooses_kernel;
        if !system.runs_ignition {
            config.system.first_boot = FirstBoot::default();
        }
        let takes_effect = |field: &mut String| match field.ends_with(KERNEL_TYPE) {
            true => config.real_time_kernel,
            false => system.runs_ignition && FirstBoot::has_field(field),
        };
        Ok(self.unsupported.extract_if(.., takes_effect).collect())
    }

    /// Checks the kubelet's settings as the kubelet of `version` would.
    pub fn checked_for(mut self, version: KubeVersion) -> Result<Self> {
        if let Some(label) = &self.kubelet_config {
            let unused = kubelet::check(&self.config.kubelet, version);
            let unused = unused.map_err(|error| error.within(label))?.into_iter();
            (self.unsupported).extend(unused.map(|field| format!("{label}, {field}")));
            self.unsupported.sort();
        }
        Ok(self)
    }
}

struct Layer {
    kind: Kind,
    name: String,
    label: String,
    fragment: Fragment,
}

/// Merges the cluster's settings and then the documents, by kind and `metadata.name`. The order
/// and the names of the sources make no difference.
pub fn merge(sources: &[Source], cluster: &ClusterSettings) -> Result<Merged> {
    let mut unsupported = Vec::new();
    let mut config =
        from_cluster(cluster, &mut unsupported).map_err(|e| e.within("HostedCluster"))?;
    let layers = layers(sources, &mut unsupported)?;
    check_conflicts(&layers)?;
    let kubelet_config = layers.iter().find(|it| it.kind == Kind::KubeletConfig);
    let kubelet_config = kubelet_config.map(|layer| layer.label.clone());
    for Layer {
        label, fragment, ..
    } in layers
    {
        overlay(&mut config, fragment).map_err(|error| error.within(&label))?;
    }
    check_whole(&config)?;
    unsupported.sort();
    unsupported.dedup();
    Ok(Merged {
        config,
        unsupported,
        kubelet_config,
    })
}

fn from_cluster(cluster: &ClusterSettings, unsupported: &mut Vec<String>) -> Result<NodeConfig> {
    let ClusterSettings {
        ssh_keys,
        pull_secret_name,
        trust_bundle_name,
        proxy,
        image_content_sources,
        fips,
    } = cluster;
    if *fips {
        return Err(Error::at("spec.fips", NO_FIPS));
    }
    let rules = image_content_sources
        .iter()
        .enumerate()
        .map(|(index, mirror)| Rule {
            place: format!("spec.imageContentSources[{index}]"),
            mirror: mirror.clone(),
            never_contact_source: false,
        });
    let mut unused = Vec::new();
    let mut config = NodeConfig {
        registries: mirrors::registries(rules.collect(), &mut unused)?,
        proxy: proxy.normalised()?,
        pull_secret_name: pull_secret_name.clone().filter(|name| !name.is_empty()),
        trust_bundle_name: trust_bundle_name.clone().filter(|name| !name.is_empty()),
        ..NodeConfig::default()
    };
    unsupported.extend(unused.iter().map(|field| format!("HostedCluster, {field}")));
    let mut user = User::default();
    user.authorize(ssh_keys);
    if !user.ssh_keys.is_empty() {
        config.system.users.insert(SSH_USER.to_owned(), user);
    }
    Ok(config)
}

fn layers(sources: &[Source], unsupported: &mut Vec<String>) -> Result<Vec<Layer>> {
    let mut budget = Budget::new(MAX_CONTENT_BYTES);
    let (mut layers, mut weight) = (Vec::new(), 0);
    for source in sources {
        for document in source.documents()? {
            let (kind, name, label) =
                (document.kind, document.name.clone(), document.label.clone());
            if layers.len() == MAX_DOCUMENTS {
                return Err(Error::at(
                    label,
                    format!("a pool may have {MAX_DOCUMENTS} documents"),
                ));
            }
            weight += document.weight;
            let (fragment, unused) = document.read(&mut budget)?;
            weight += unused.iter().map(String::len).sum::<usize>();
            if weight > MAX_WEIGHT {
                let problem = format!(
                    "a pool's documents expand to more than {} MiB; use fewer aliases",
                    MAX_WEIGHT >> 20
                );
                return Err(Error::at(label, problem));
            }
            unsupported.extend(unused);
            layers.push(Layer {
                kind,
                name,
                label,
                fragment,
            });
        }
    }
    layers.sort_by_cached_key(|l| (l.kind, l.name.clone(), canonical_json(&l.fragment)));
    layers.dedup_by(|a, b| (a.kind, &a.name, &a.fragment) == (b.kind, &b.name, &b.fragment));
    Ok(layers)
}

fn check_conflicts(layers: &[Layer]) -> Result<()> {
    let mut kubelet_configs = layers
        .iter()
        .filter(|layer| layer.kind == Kind::KubeletConfig);
    if let (Some(first), Some(second)) = (kubelet_configs.next(), kubelet_configs.next()) {
        let problem = format!(
            "a pool may have one KubeletConfig, and has one in {}",
            first.label
        );
        return Err(Error::at(&second.label, problem));
    }
    // The name decides which document wins, so under one name there is no telling.
    let mut seen: BTreeMap<(&str, &str), (&Entry, &str)> = BTreeMap::new();
    for layer in layers {
        for (path, entry) in &layer.fragment.system.entries {
            if let Some((earlier, label)) = seen.insert((&layer.name, path), (entry, &layer.label))
                && earlier != entry
            {
                let problem = format!("{path} differs in {label}; rename one of the documents");
                return Err(Error::at(&layer.label, problem));
            }
        }
    }
    Ok(())
}

fn overlay(config: &mut NodeConfig, fragment: Fragment) -> Result<()> {
    let Fragment {
        system,
        appends,
        kubelet,
        runtime_log_level,
        registries,
        real_time_kernel,
    } = fragment;
    config.real_time_kernel |= real_time_kernel;
    config.system.overlay(system);
    for (path, more) in appends {
        let Some(Entry {
            kind: EntryKind::File { contents, .. },
            ..
        }) = config.system.entries.get_mut(&path)
        else {
            let problem = "can be appended to only if an earlier MachineConfig gives its contents";
            return Err(Error::at(format!("path {path}"), problem));
        };
        *contents = [contents.as_ref(), more.as_ref()].concat().into();
    }
    config.kubelet.extend(kubelet);
    config.runtime_log_level = runtime_log_level.or(config.runtime_log_level.take());
    mirrors::overlay(&mut config.registries, registries);
    Ok(())
}

/// Checks what no single document shows.
fn check_whole(config: &NodeConfig) -> Result<()> {
    let too_many = || {
        let problem = format!("a pool may have {MAX_ENTRIES} files, directories and links");
        Error::at("storage", problem)
    };
    if units::count_links(&config.system.units) > MAX_ENTRIES {
        return Err(too_many());
    }
    let mut entries = config.system.entries.clone();
    let hosts = config.registries.keys();
    let hosts_files = hosts.map(|host| (mirrors::hosts_path(host), Entry::file("", 0)));
    for (path, entry) in units::entries(&config.system.units)
        .into_iter()
        .chain(hosts_files)
    {
        if entries.insert(path.clone(), entry).is_some() {
            let problem = "is also written for a unit or an image mirror; keep one of the two";
            return Err(Error::at(format!("path {path}"), problem));
        }
    }
    if entries.len() > MAX_ENTRIES {
        return Err(too_many());
    }
    if config.kernel_arguments().join(" ").len() > MAX_KERNEL_ARGUMENT_BYTES {
        let problem = format!("exceed {MAX_KERNEL_ARGUMENT_BYTES} bytes in all");
        return Err(Error::at("kernel arguments", problem));
    }
    paths::check_nesting(&entries)
}
