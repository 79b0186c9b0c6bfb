//! The operators of an installation: the first, and one more for each name in `--shards`.
//!
//! One label says which of them has a cluster, so no two select the same, and none is left out.

use anyhow::{Result, ensure};
use hostel_api::name_syntax;
use hostel_reconcile::Filter;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Service};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    live::{Change, Installation, is_ours},
    parts::{self, OPERATOR},
    rollout,
    settings::Settings,
};

/// On HostedClusters, and on the objects of a shard's operator.
pub const LABEL: &str = "hostel.dev/shard";
/// What a Service's name has room for.
const LONGEST_NAME: usize = 63 - OPERATOR.len() - 1;

/// One Deployment, with its Lease.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operator<'a> {
    /// It also serves Ignition, for all clusters.
    First,
    Shard(&'a str),
}

impl<'a> Operator<'a> {
    pub fn all(settings: &'a Settings) -> impl Iterator<Item = Self> {
        let shards = settings.shards.iter().map(|name| Self::Shard(name));
        std::iter::once(Self::First).chain(shards)
    }

    /// Of its Deployment, Lease, budget and metrics Service.
    pub fn name(self) -> String {
        match self {
            Self::First => OPERATOR.to_owned(),
            Self::Shard(name) => format!("{OPERATOR}-{name}"),
        }
    }

    fn labels(self) -> Vec<(&'static str, &'a str)> {
        const COMPONENT: &str = "app.kubernetes.io/component";
        let hostel = ("app.kubernetes.io/name", "hostel");
        match self {
            Self::First => vec![hostel, (COMPONENT, "operator")],
            // A Deployment's selector cannot change, so the first one's must not match these.
            Self::Shard(name) => vec![hostel, (COMPONENT, "shard"), (LABEL, name)],
        }
    }

    pub fn pod_labels(self) -> Value {
        let labels = self.labels().into_iter();
        labels.map(|(key, value)| (key, json!(value))).collect()
    }

    pub fn pods(self, namespace: &str) -> Filter {
        let terms = self.labels().into_iter();
        let terms: Vec<_> = terms.map(|(key, value)| format!("{key}={value}")).collect();
        Filter::labels(terms.join(",")).in_namespace(namespace)
    }

    /// The flags of `hostel operator` that `settings` come to.
    pub fn flags(self, settings: &Settings) -> Result<Vec<String>> {
        let own = match self {
            Self::First if settings.shards.is_empty() => None,
            Self::First => Some(format!("{LABEL} notin ({})", settings.shards.join(","))),
            Self::Shard(name) => Some(format!("{LABEL}={name}")),
        };
        let mut options = settings.operator.clone();
        let terms = options.cluster_selector.take().into_iter().chain(own);
        options.cluster_selector = terms.reduce(|given, own| format!("{given},{own}"));
        let mut flags = options.to_args()?;
        flags.extend((self != Self::First).then(|| "--no-ignition-server".to_owned()));
        Ok(flags)
    }
}

pub fn name(text: &str) -> Result<String> {
    ensure!(
        name_syntax::is_subdomain(text) && !text.contains('.') && text.len() <= LONGEST_NAME,
        "a shard's name has at most {LONGEST_NAME} lower-case letters, digits and inner dashes"
    );
    Ok(text.to_owned())
}

/// Removes the installed shards that are not to be `kept`, and returns once their pods have stopped.
pub async fn remove_others(installation: &Installation, kept: &[String]) -> Result<Vec<Change>> {
    let (cluster, namespace) = (&installation.cluster, &installation.namespace);
    // A shard's Service is made first and removed last.
    let services = Filter::labels(LABEL).in_namespace(namespace);
    let services = cluster.list::<Service>(services).await?;
    let installed = services.iter().filter(|service| is_ours(*service));
    let installed: Vec<_> = installed.filter_map(|it| it.labels().get(LABEL)).collect();
    let mut changes = Vec::new();
    for name in installed.into_iter().filter(|name| !kept.contains(name)) {
        let shard = Operator::Shard(name);
        let mut parts = parts::workload(&Settings::default(), namespace, shard)?;
        if let Some(deployment) = parts.pop() {
            changes.extend(installation.delete(&deployment).await?);
        }
        rollout::wait_for_pods_to_go(installation, shard).await?;
        let lease = shard.name();
        let deleted = installation.delete_if::<Lease>(namespace, &lease, |_| true);
        changes.extend(deleted.await?);
        for part in parts.iter().rev() {
            changes.extend(installation.delete(part).await?);
        }
    }
    Ok(changes)
}
