//! `hostel destroy`.

mod abandoned;
mod aws;
mod protection;
mod unknown;

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use hostel_api::hosted_cluster::{HostedCluster, PlatformType};
use hostel_api::keys;
use hostel_api::node_pool::NodePool;
use hostel_reconcile::one_line;
use hostel_reconcile::{Connection, Filter, Object, ObjectKey};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde::Serialize;

use super::create::OnAws;
use super::create::manifests::{DEFAULT_NAMESPACE, GOES_WITH_CLUSTER};
use crate::confirm::Confirmation;
use crate::context::{Context, Intent};
use crate::output::{self, OutputArgs};
use hostel_fleet::{Feed, Look, Overview, PoolView};

/// Keeps a deleted cluster's object until `destroy cluster aws` has cleared AWS.
const HOLD: &str = "openshift.io/destroy-cluster";

/// Delete a cluster, a node pool or resources on AWS, and wait until they are gone
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel destroy nodepool --name extra
  hostel destroy cluster --name dev
  hostel destroy cluster aws --name prod --dry-run")]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Delete a hosted cluster with its pools, nodes and data
    Cluster(Box<ClusterArgs>),
    /// Drain and delete a pool's nodes, then the pool
    Nodepool {
        /// Accepted as `create` takes it; the pool itself says which platform it is on
        #[arg(value_parser = ["local", "none", "aws"])]
        platform: Option<String>,
        #[command(flatten)]
        target: Target,
    },
    /// Remove a host that `hostel status` reports as having no Machine
    #[command(after_help = "Examples:
  hostel destroy host --cluster-name dev --name dev-3f1c9-a07b2")]
    Host {
        /// The cluster that it was made for
        #[arg(long)]
        cluster_name: String,
        #[command(flatten)]
        target: Target,
    },
    /// Remove the network with an infra ID's tag, and the instances and load balancers with that tag
    Infra {
        #[command(subcommand)]
        on: Box<OnAws<aws::InfraFlags>>,
    },
    /// Remove the roles, the instance profile and the OIDC provider with an infra ID's tag
    Iam {
        #[command(subcommand)]
        on: Box<OnAws<aws::IamFlags>>,
    },
}

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    after_help = "Examples:
  hostel destroy cluster --name dev
  hostel destroy cluster aws --name prod --delete-volumes"
)]
struct ClusterArgs {
    #[command(subcommand)]
    on: Option<On>,
    #[command(flatten)]
    target: Option<Target>,
}

#[derive(clap::Subcommand)]
enum On {
    /// The same as without a platform
    #[command(visible_alias = "none")]
    Local(Target),
    /// Also remove everything on AWS that bears the cluster's tag
    #[command(after_help = "Examples:
  hostel destroy cluster aws --name prod --dry-run
  hostel destroy cluster aws --name prod --delete-volumes")]
    Aws {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        flags: Box<aws::ClusterFlags>,
    },
}

// The group names its member because clap leaves that of a struct with flattened fields empty.
#[derive(clap::Args)]
#[group(args = ["name"])]
struct Target {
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
    confirmation: Confirmation,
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

impl Target {
    fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, &self.name)
    }
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    match args.what {
        What::Cluster(args) => match (args.on, args.target) {
            (Some(On::Aws { target, flags }), _) => {
                aws::destroy_cluster((target, *flags), context).await
            }
            (Some(On::Local(target)), _) | (None, Some(target)) => {
                destroy_cluster(target, context).await
            }
            (None, None) => bail!("give --name"),
        },
        What::Nodepool { target, .. } => destroy_pool(target, context).await,
        What::Host {
            cluster_name,
            target,
        } => {
            let management = context.management(Intent::Change).await?;
            let found = unknown::destroy_host(&management, &cluster_name, &target).await?;
            report(&target, "host", found)
        }
        What::Infra { on } => aws::destroy_infra(on.flags(), context).await,
        What::Iam { on } => aws::destroy_iam(on.flags(), context).await,
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn destroy_pool(target: Target, context: &Context) -> Result<()> {
    let (management, key) = (context.management(Intent::Change).await?, target.key());
    let Some(pool) = management
        .get::<NodePool>(&key.namespace, &key.name)
        .await?
    else {
        let found = abandoned::destroy(&management, &key, target.confirmation, target.timeout);
        return report(&target, "pool", found.await?);
    };
    protection::check(&pool)?;
    (target.confirmation).ask(format_args!("Drain and destroy the nodes of pool {key}?"))?;
    let left = |overview: &Overview, key: &ObjectKey| overview.pool(key).map(left_of_pool);
    destroy::<NodePool>(&management, &key, target.timeout, left).await?;
    report(&target, "pool", true)
}

async fn destroy_cluster(target: Target, context: &Context) -> Result<()> {
    let (management, key) = (context.management(Intent::Change).await?, target.key());
    protection::check_cluster(&management, &key).await?;
    target.confirmation.ask(format_args!(
        "Destroy cluster {key} with its pools, nodes and data?"
    ))?;
    let cluster = release(&management, &key).await?;
    if let Some(spec) = cluster
        .as_ref()
        .map(|it| &it.spec)
        .filter(|spec| spec.platform.type_ == PlatformType::Aws)
        && let (Some(id), Some(aws)) = (&spec.infra_id, &spec.platform.aws)
    {
        output::note(format_args!(
            "Its network and roles stay. To remove them: hostel destroy cluster aws -n {} --name {} --infra-id {id} --region {}",
            key.namespace,
            key.name,
            one_line(&aws.region)
        ));
    }
    destroy::<HostedCluster>(&management, &key, target.timeout, left_of_cluster).await?;
    let left = unknown::destroy_cluster(&management, context, &key, target.timeout).await?;
    // Also without a cluster, since an earlier run may have stopped waiting before this point.
    let attachments = remove_all_attachments(&management, &key).await?;
    report(
        &target,
        "cluster",
        cluster.is_some() || left || attachments > 0,
    )
}

/// Takes [`HOLD`] off the cluster, and returns the cluster if there was one.
async fn release(management: &Connection, key: &ObjectKey) -> Result<Option<HostedCluster>> {
    while let Some(cluster) = management
        .get::<HostedCluster>(&key.namespace, &key.name)
        .await?
    {
        match management.remove_finalizer(&cluster, HOLD).await {
            Err(error) if error.is_conflict() => {}
            outcome => return Ok(outcome.map(|()| Some(cluster))?),
        }
    }
    Ok(None)
}

async fn remove_all_attachments(management: &Connection, key: &ObjectKey) -> Result<usize> {
    Ok(remove_attachments::<Secret>(management, key).await?
        + remove_attachments::<ConfigMap>(management, key).await?)
}

fn report(target: &Target, kind: &'static str, existed: bool) -> Result<()> {
    let key = target.key();
    if !existed && !target.ignore_not_found {
        bail!("there is no {kind} {key}; `hostel status` lists what there is");
    }
    target.output.print(&Destroyed {
        kind,
        namespace: key.namespace,
        name: key.name,
        existed,
    })
}

async fn destroy<K: Object>(
    management: &Connection,
    key: &ObjectKey,
    limit: Duration,
    what_is_left: impl Fn(&Overview, &ObjectKey) -> Option<String>,
) -> Result<()> {
    let Some(object) = management.get::<K>(&key.namespace, &key.name).await? else {
        return Ok(());
    };
    management.delete(&object).await?;
    let feed = Feed::open(management, Some(&key.namespace)).await?;
    feed.wait(limit, output::note, |overview| {
        Ok(what_is_left(overview, key).map_or(Look::Done, Look::Waiting))
    })
    .await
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
