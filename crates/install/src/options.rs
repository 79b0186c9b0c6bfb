//! The flags that `operator` takes, and that `install` passes on to it.

use std::fmt;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use hostel_api::name_syntax;
use hostel_control_plane::MIN_CERTIFICATE_LIFETIME;
use hostel_reconcile::LabelSelector;
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

/// Serialised under the names of the flags.
#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Options {
    /// The controllers to run, separated by commas [default: all]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "LIST")]
    pub controllers: Vec<Controller>,
    /// Serve only the HostedClusters whose labels match, such as tier=gold or 'zone in (a,b)' [default: all]
    #[arg(long, value_name = "SELECTOR", value_parser = checked_selector)]
    pub cluster_selector: Option<String>,
    /// hostel's own image, which you have built and pushed
    #[arg(long, value_name = "IMAGE", value_parser = image)]
    pub image: Option<String>,
    /// Publish API servers and the Ignition server on node ports of this address, not through load balancers
    #[arg(long, value_name = "HOST", value_parser = host)]
    pub node_address: Option<String>,
    /// Where machines reach the Ignition server [default: as its Service says]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = host_and_port)]
    pub ignition_address: Option<String>,
    /// Take the images of kube-apiserver, etcd and the rest from under this prefix [default: the Kubernetes project's registry]
    #[arg(long, value_name = "PREFIX", value_parser = image)]
    pub image_mirror: Option<String>,
    /// The CoreDNS image for hosted clusters [default: the official one]
    #[arg(long, value_name = "IMAGE", value_parser = image)]
    pub dns_image: Option<String>,
    /// How long new serving and client certificates last, such as 720h [default: a year]
    #[arg(long, value_name = "DURATION", value_parser = checked_lifetime)]
    pub certificate_lifetime: Option<String>,
    /// Whose controllers run Machines [default: Cluster API's while its CRDs are installed]
    #[arg(long, value_enum, value_name = "WHOSE")]
    pub machine_controllers: Option<MachineControllers>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Controller {
    /// HostedClusters: their keys, components and add-ons; sleep, backups and waves
    ControlPlane,
    /// NodePools: their revisions, tokens and Cluster API objects
    Nodepool,
    /// The Ignition server, and what pools do to Nodes: labels, taints, in-place updates
    Ignition,
    /// MachineDeployments, MachineSets, Machines, health checks and node certificates
    Machines,
    /// Tuneds and PerformanceProfiles: kernel arguments, kubelet settings and a Profile for each node
    Tuning,
    /// NUMAResourcesOperators and NUMAResourcesSchedulers: an exporter for each pool
    Numa,
    /// AppWrappers, ProvisioningRequests and pending pods: pools for the work that waits
    Scaler,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MachineControllers {
    BuiltIn,
    ClusterApi,
}

impl Controller {
    fn is_add_on(self) -> bool {
        matches!(self, Self::Tuning | Self::Numa | Self::Scaler)
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().ok_or(fmt::Error)?;
        f.write_str(value.get_name())
    }
}

impl Options {
    pub fn runs(&self, controller: Controller) -> bool {
        self.controllers.is_empty() || self.controllers.contains(&controller)
    }

    pub fn chosen(&self) -> impl Iterator<Item = Controller> {
        let all = Controller::value_variants().iter().copied();
        all.filter(|controller| self.runs(*controller))
    }

    pub fn add_ons_only(&self) -> bool {
        self.chosen().all(Controller::is_add_on)
    }

    pub fn lifetime(&self) -> Result<Option<SignedDuration>> {
        self.certificate_lifetime
            .as_deref()
            .map(lifetime)
            .transpose()
    }

    pub fn selector(&self) -> Result<Option<LabelSelector>> {
        let selector = self.cluster_selector.as_deref().map(str::parse);
        Ok(selector.transpose()?)
    }

    pub fn refuse_what_needs_pods(&self) -> Result<()> {
        let flags = [
            ("--node-address", &self.node_address),
            ("--ignition-address", &self.ignition_address),
            ("--image-mirror", &self.image_mirror),
            ("--dns-image", &self.dns_image),
        ];
        match flags.iter().find(|(_, value)| value.is_some()) {
            Some((flag, _)) => bail!("{flag} is for control planes in pods; add --installed-in"),
            None => Ok(()),
        }
    }

    /// These options as a command line, in the order of their names.
    pub fn to_args(&self) -> Result<Vec<String>> {
        let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
        let flags: std::collections::BTreeMap<String, serde_json::Value> =
            serde_json::from_value(serde_json::to_value(self)?)?;
        let args = flags.iter().filter_map(|(flag, value)| {
            let value = match value.as_array() {
                Some(list) => list.iter().map(text).collect::<Vec<_>>().join(","),
                None => text(value),
            };
            (!value.is_empty()).then(|| format!("--{flag}={value}"))
        });
        Ok(args.collect())
    }
}

fn image(text: &str) -> Result<String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    ensure!(
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(plain)
            && !text.contains("//"),
        "write a reference such as registry.example/team/name:tag"
    );
    Ok(text.to_owned())
}

fn host(text: &str) -> Result<String> {
    ensure!(
        name_syntax::is_subdomain(text),
        "write an IPv4 address or a DNS name in lower case"
    );
    Ok(text.to_owned())
}

fn host_and_port(text: &str) -> Result<String> {
    let (name, port) = text.split_once(':').unwrap_or((text, "443"));
    host(name)?;
    ensure!(
        port.parse::<std::num::NonZeroU16>().is_ok() && !port.starts_with('+'),
        "write a host, with a port from 1 to 65535 or without"
    );
    Ok(text.to_owned())
}

fn lifetime(text: &str) -> Result<SignedDuration> {
    let lifetime = SignedDuration::try_from(hostel_api::duration::parse(text)?)?;
    if !(MIN_CERTIFICATE_LIFETIME..=SignedDuration::from_hours(24 * 3650)).contains(&lifetime) {
        bail!("it must be between {MIN_CERTIFICATE_LIFETIME:#} and ten years");
    }
    Ok(lifetime)
}

fn checked_lifetime(text: &str) -> Result<String> {
    lifetime(text).map(|_| text.to_owned())
}

fn checked_selector(text: &str) -> Result<String> {
    text.parse::<LabelSelector>()?;
    Ok(text.to_owned())
}

pub fn namespace(text: &str) -> Result<String> {
    ensure!(
        name_syntax::is_dns_label(text),
        "a namespace has at most 63 lower-case letters, digits and inner dashes"
    );
    Ok(text.to_owned())
}
