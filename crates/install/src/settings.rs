//! What an installation is made from, and how later runs remember it.

use std::{collections::BTreeMap, io::Read, path::PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use clap::ValueEnum;
use hostel_api::{name_syntax, node_spec::V1};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Controller, Options};

const MAX_CREDENTIALS: u64 = 64 << 10;
const AWS: &str = "AWS";
const MONITORING: &str = "Monitoring";

/// Serialised under the names of the flags. A flag that was not given is null, false or empty.
#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Settings {
    #[command(flatten)]
    #[serde(flatten)]
    pub operator: Options,
    /// When nodes pull hostel's image for the operator [default: IfNotPresent]
    #[arg(long, value_name = "POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    pub image_pull_policy: Option<String>,
    /// How many operators to run; one of them leads [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=9))]
    pub replicas: Option<u8>,
    /// Run one more operator for each of these names, for the clusters labelled hostel.dev/shard=NAME
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = super::shards::name)]
    pub shards: Vec<String>,
    /// A variable for the operator, such as HTTPS_PROXY or HOSTEL_LOG; can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// The type of the Ignition server's Service [default: NodePort with --node-address, else LoadBalancer]
    #[arg(long, value_enum, value_name = "TYPE")]
    pub ignition_service_type: Option<ServiceType>,
    /// An annotation for that Service, as load balancers are configured by; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = annotation)]
    pub ignition_service_annotation: Vec<(String, String)>,

    /// Add a ServiceMonitor for the Prometheus Operator
    #[arg(long, help_heading = MONITORING)]
    pub service_monitor: bool,
    /// Add alert rules, as a PrometheusRule
    #[arg(long, help_heading = MONITORING)]
    pub alerts: bool,
    /// Add a Grafana dashboard, as a ConfigMap labelled grafana_dashboard
    #[arg(long, help_heading = MONITORING)]
    pub dashboard: bool,

    /// The bucket in which the operator publishes clusters' OIDC documents
    #[arg(long = "oidc-storage-provider-s3-bucket-name", value_name = "NAME", value_parser = name, help_heading = AWS)]
    pub oidc_bucket: Option<String>,
    /// That bucket's region
    #[arg(long = "oidc-storage-provider-s3-region", value_name = "REGION", value_parser = name, help_heading = AWS)]
    pub oidc_region: Option<String>,
    /// An AWS credentials file that may write to that bucket; it is stored in a Secret
    #[arg(long = "oidc-storage-provider-s3-credentials", value_name = "FILE", help_heading = AWS)]
    pub oidc_credentials: Option<PathBuf>,
    /// A Secret of yours that holds such a file, in hostel's namespace
    #[arg(long = "oidc-storage-provider-s3-secret", value_name = "NAME", value_parser = name, help_heading = AWS)]
    #[arg(conflicts_with = "oidc_credentials")]
    pub oidc_secret: Option<String>,
    /// The file's key in that Secret [default: credentials]
    #[arg(long = "oidc-storage-provider-s3-secret-key", value_name = "KEY", help_heading = AWS)]
    pub oidc_secret_key: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "verbatim")]
pub enum ServiceType {
    LoadBalancer,
    NodePort,
    #[serde(rename = "ClusterIP")]
    #[value(name = "ClusterIP")]
    ClusterIp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: V1,
    settings: Map<String, Value>,
}

impl Settings {
    pub fn service_type(&self) -> ServiceType {
        let default = match self.operator.node_address {
            Some(_) => ServiceType::NodePort,
            None => ServiceType::LoadBalancer,
        };
        self.ignition_service_type.unwrap_or(default)
    }

    pub fn check(&self) -> Result<()> {
        let operator = &self.operator;
        ensure!(
            operator.image.is_some(),
            "--image is missing: hostel has no published image, so build one from its Containerfile, push it, and name it"
        );
        for (position, shard) in self.shards.iter().enumerate() {
            ensure!(
                !self.shards[..position].contains(shard),
                "--shards names {shard} twice"
            );
        }
        let has_address = match self.service_type() {
            _ if operator.ignition_address.is_some() => true,
            ServiceType::LoadBalancer => true,
            ServiceType::NodePort => operator.node_address.is_some(),
            ServiceType::ClusterIp => false,
        };
        ensure!(
            has_address || !operator.runs(Controller::Ignition),
            "without a load balancer, machines need to be told where the Ignition server is; add --ignition-address"
        );
        ensure!(
            self.oidc_bucket.is_some() == self.oidc_region.is_some(),
            "give --oidc-storage-provider-s3-bucket-name and --oidc-storage-provider-s3-region together"
        );
        if self.oidc_bucket.is_some() {
            ensure!(cfg!(feature = "aws"), "this hostel was built without AWS");
            ensure!(
                operator.runs(Controller::ControlPlane),
                "the OIDC bucket is written by the controller control-plane, which --controllers leaves out"
            );
        } else if self.oidc_credentials.is_some() || self.oidc_secret.is_some() {
            bail!("the credentials are for a bucket; add --oidc-storage-provider-s3-bucket-name");
        }
        Ok(())
    }

    pub fn read_credentials(&self) -> Result<Option<String>> {
        let Some(path) = &self.oidc_credentials else {
            return Ok(None);
        };
        let read = || {
            let mut bytes = Vec::new();
            let file = std::fs::File::open(path)?;
            file.take(MAX_CREDENTIALS + 1).read_to_end(&mut bytes)?;
            ensure!(
                bytes.len() as u64 <= MAX_CREDENTIALS,
                "it is larger than 64 KiB"
            );
            let text = hostel_api::manifest::decode_text(&bytes)
                .map_err(anyhow::Error::msg)?
                .replace("\r\n", "\n");
            ensure!(
                text.lines()
                    .any(|line| line.trim_start().starts_with("[default]")),
                "it has no profile [default]; give a file like ~/.aws/credentials"
            );
            Ok(Some(text))
        };
        read().with_context(|| format!("--oidc-storage-provider-s3-credentials {}", path.display()))
    }

    /// The flags that were given, as the text that [`Self::over`] reads.
    pub fn stored(&self) -> Result<String> {
        let mut settings = self.given()?;
        // That there was a file is all that matters later.
        if let Some(path) = settings.get_mut("oidc-credentials") {
            *path = "stored".into();
        }
        Ok(serde_json::to_string(&Stored {
            version: V1,
            settings,
        })?)
    }

    /// These settings, with those of an earlier run for the flags that were not given.
    pub fn over(&self, stored: &str) -> Result<Self> {
        let Stored { mut settings, .. } = serde_json::from_str(stored)?;
        if self.oidc_credentials.is_some() || self.oidc_secret.is_some() {
            settings.remove("oidc-credentials");
            settings.remove("oidc-secret");
        }
        settings.extend(self.given()?);
        Ok(serde_json::from_value(settings.into())?)
    }

    fn given(&self) -> Result<Map<String, Value>> {
        let mut flags: Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        flags.retain(|_, value| {
            !value.is_null() && *value != false && !value.as_array().is_some_and(Vec::is_empty)
        });
        Ok(flags)
    }
}

/// The last value of each key.
pub fn as_map(pairs: &[(String, String)]) -> BTreeMap<&str, &str> {
    pairs
        .iter()
        .map(|(key, value)| (key.as_str(), value.as_str()))
        .collect()
}

fn pair(text: &str, is_key: impl Fn(&str) -> bool) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| is_key(key));
    let (key, value) = pair.context("write a name, an equals sign and the value")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn variable(text: &str) -> Result<(String, String)> {
    pair(text, |name| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

fn annotation(text: &str) -> Result<(String, String)> {
    pair(text, name_syntax::is_qualified_name)
}

fn name(text: &str) -> Result<String> {
    ensure!(
        name_syntax::is_subdomain(text),
        "write lower-case letters, digits, dashes and dots"
    );
    Ok(text.to_owned())
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{assert_keeps, later, text};

    use super::*;

    #[test]
    fn stored_flags_open_whole_and_later_ones_are_refused() {
        let frozen = text("install/settings.json");
        let written = Settings::default().over(&frozen).unwrap().stored().unwrap();
        let [written, read] = [&written, &frozen].map(|it| serde_json::from_str(it).unwrap());
        assert_keeps(&written, &read);
        assert!(Settings::default().over(&later(&frozen)).is_err());
    }
}
