//! From the flags of `create nodepool` to a NodePool.

use anyhow::{Context as _, Result, bail};
use hostel_api::duration::{self, DurationError};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::{Arch, NodePool, NodePoolPlatform, UpgradeType};
use hostel_reconcile::ObjectKey;
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::aws::nodes::PoolFlags;
use super::manifests::{self, DEFAULT_NAMESPACE};
use super::submit::{Manifests, Submit};
use super::{dns_label, release_image};
use crate::context::{Context, Intent};

#[derive(clap::Args)]
pub struct Flags {
    /// The pool's name
    #[arg(long, value_parser = dns_label)]
    name: String,
    /// The cluster that the nodes join
    #[arg(long, value_parser = dns_label, value_name = "NAME")]
    cluster_name: String,
    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// The number of nodes
    #[arg(long, alias = "node-count", default_value_t = 2, value_parser = clap::value_parser!(i32).range(0..), value_name = "N")]
    replicas: i32,
    /// A Kubernetes version, or an image repository tagged with one [default: the cluster's]
    #[arg(long, value_parser = release_image, value_name = "RELEASE")]
    release_image: Option<String>,
    #[command(flatten)]
    nodes: NodeFlags,
    #[command(flatten)]
    pub submit: Submit,
}

/// Shared with `create cluster`.
#[derive(clap::Args)]
pub struct NodeFlags {
    /// How nodes get a new version or configuration: Replace or InPlace [default: Replace; on none, InPlace]
    #[arg(long, value_parser = as_in_manifest::<UpgradeType>, value_name = "TYPE")]
    node_upgrade_type: Option<UpgradeType>,
    /// The nodes' architecture
    #[arg(long, default_value = "amd64", value_parser = as_in_manifest::<Arch>)]
    arch: Arch,
    /// Replace nodes that stay unhealthy
    #[arg(long)]
    auto_repair: bool,
    /// The longest wait for a node to drain [default: no limit]
    #[arg(long, value_parser = duration_text, value_name = "DURATION")]
    node_drain_timeout: Option<String>,
    /// The longest wait for a node's volumes to detach [default: no limit]
    #[arg(long, value_parser = duration_text, value_name = "DURATION")]
    node_volume_detach_timeout: Option<String>,
}

impl NodeFlags {
    pub fn applied_to(&self, mut pool: NodePool) -> NodePool {
        let spec = &mut pool.spec;
        spec.management.upgrade_type = self
            .node_upgrade_type
            .unwrap_or(spec.management.upgrade_type);
        spec.management.auto_repair = self.auto_repair;
        spec.arch = self.arch;
        spec.node_drain_timeout.clone_from(&self.node_drain_timeout);
        spec.node_volume_detach_timeout
            .clone_from(&self.node_volume_detach_timeout);
        pool
    }
}

impl Flags {
    pub async fn manifests(
        &self,
        platform: NodePoolPlatform,
        aws: Option<PoolFlags>,
        context: &Context,
    ) -> Result<Manifests> {
        let key = ObjectKey::new(&self.namespace, &self.cluster_name);
        let alone = |release: &str, cluster: Option<&HostedCluster>| {
            let mut pool = self.nodes.applied_to(manifests::node_pool(
                &key,
                &self.name,
                release,
                self.replicas,
                platform,
            ));
            aws.iter()
                .try_for_each(|aws| aws.place(&mut pool, cluster))?;
            cluster
                .iter()
                .try_for_each(|cluster| check(cluster, &pool))?;
            Ok(Manifests {
                pools: vec![pool],
                ..Manifests::default()
            })
        };
        let is_offline = self.submit.render && !aws.as_ref().is_some_and(PoolFlags::needs_cluster);
        if let Some(release) = self.release_image.as_ref().filter(|_| is_offline) {
            return alone(release, None);
        }
        let cluster = context
            .management(Intent::Read)
            .await?
            .get::<HostedCluster>(&key.namespace, &key.name)
            .await?;
        let cluster = cluster
            .with_context(|| format!("there is no cluster {key}; `hostel status` lists them"))?;
        if cluster.metadata.deletion_timestamp.is_some() {
            bail!("cluster {key} is being deleted");
        }
        alone(
            self.release_image
                .as_ref()
                .unwrap_or(&cluster.spec.release.image),
            Some(&cluster),
        )
    }
}

/// Refuses now what the operator would refuse later.
pub fn check(cluster: &HostedCluster, pool: &NodePool) -> Result<()> {
    match hostel_nodepool::checks::problems(cluster, pool).as_slice() {
        [] => Ok(()),
        problems => bail!(
            "pool {} could not work: {}",
            ObjectKey::of(pool),
            problems.join("; ")
        ),
    }
}

/// Parses a flag that is spelled as the manifest's field is.
pub fn as_in_manifest<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.into_deserializer())
}

fn duration_text(text: &str) -> Result<String, DurationError> {
    duration::parse(text).map(|_| text.to_owned())
}
