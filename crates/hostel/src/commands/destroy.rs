//! `hostel destroy`.

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys;
use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Connection, Filter, Object, ObjectKey};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde::Serialize;

use super::create::manifests::{DEFAULT_NAMESPACE, GOES_WITH_CLUSTER};
use crate::context::{Context, Intent};
use crate::output::OutputArgs;
use crate::overview::{Feed, Look, Overview, PoolView};

/// Delete a cluster or a node pool, and wait until it is gone
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel destroy nodepool --name extra
  hostel destroy cluster --name dev")]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Delete a hosted cluster with its pools, nodes and data
    Cluster(Target),
    /// Drain and delete a pool's nodes, then the pool
    Nodepool(Target),
}

#[derive(clap::Args)]
struct Target {
    /// Accepted as `create` takes it; the object itself says which platform it is on
    #[arg(value_parser = ["local", "none"])]
    platform: Option<String>,
    /// What to delete
    #[arg(long)]
    name: String,
    /// Its namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = super::create::dns_label)]
    namespace: String,
    /// Succeed if it does not exist
    #[arg(long)]
    ignore_not_found: bool,
    /// How long to wait. The deletion goes on afterwards
    #[arg(long, alias = "cluster-grace-period", default_value = "10m", value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Destroyed {
    kind: &'static str,
    namespace: String,
    name: String,
    existed: bool,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = context.management(Intent::Change).await?;
    let (What::Cluster(target) | What::Nodepool(target)) = &args.what;
    let key = ObjectKey::new(&target.namespace, &target.name);
    let (kind, existed) = match args.what {
        What::Cluster(_) => {
            let existed =
                destroy::<HostedCluster>(&management, &key, target.timeout, left_of_cluster)
                    .await?;
            // Also without a cluster, since an earlier run may have stopped waiting before this point.
            let attachments = remove_attachments::<Secret>(&management, &key).await?
                + remove_attachments::<ConfigMap>(&management, &key).await?;
            ("cluster", existed || attachments > 0)
        }
        What::Nodepool(_) => {
            let left = |overview: &Overview, key: &ObjectKey| overview.pool(key).map(left_of_pool);
            (
                "pool",
                destroy::<NodePool>(&management, &key, target.timeout, left).await?,
            )
        }
    };
    if !existed && !target.ignore_not_found {
        bail!("there is no {kind} {key}; `hostel status` lists what there is");
    }
    target.output.print(&Destroyed {
        kind,
        namespace: key.namespace,
        name: key.name,
        existed,
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Returns whether the object existed.
async fn destroy<K: Object>(
    management: &Connection,
    key: &ObjectKey,
    limit: Duration,
    what_is_left: impl Fn(&Overview, &ObjectKey) -> Option<String>,
) -> Result<bool> {
    let Some(object) = management.get::<K>(&key.namespace, &key.name).await? else {
        return Ok(false);
    };
    management.delete(&object).await?;
    let feed = Feed::open(management, Some(&key.namespace)).await?;
    feed.wait(limit, |overview| {
        Ok(what_is_left(overview, key).map_or(Look::Done, Look::Waiting))
    })
    .await?;
    Ok(true)
}

fn left_of_cluster(overview: &Overview, key: &ObjectKey) -> Option<String> {
    let cluster = overview.cluster(key)?;
    let itself = format!(
        "cluster {}: {}",
        key.name,
        cluster
            .standing
            .waiting_for
            .as_deref()
            .unwrap_or("not deleted yet")
    );
    let parts: Vec<String> = [itself]
        .into_iter()
        .chain(cluster.pools.iter().map(left_of_pool))
        .collect();
    Some(parts.join("; "))
}

fn left_of_pool(pool: &PoolView) -> String {
    pool.explain()
        .unwrap_or_else(|| format!("pool {}: not deleted yet", pool.standing.name))
}

/// Deletes what `create cluster` made for this cluster, and counts it.
async fn remove_attachments<K: Object>(
    management: &Connection,
    cluster: &ObjectKey,
) -> Result<usize> {
    let mut attachments = management
        .list::<K>(Filter::labels(GOES_WITH_CLUSTER).in_namespace(&cluster.namespace))
        .await?;
    attachments
        .retain(|object| ObjectKey::annotated(object, keys::CLUSTER).as_ref() == Some(cluster));
    for object in &attachments {
        management.delete(object).await?;
    }
    Ok(attachments.len())
}

impl fmt::Display for Destroyed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = if self.existed {
            "Destroyed"
        } else {
            "There is no"
        };
        write!(
            f,
            "{outcome} {} {}/{}.",
            self.kind, self.namespace, self.name
        )
    }
}
