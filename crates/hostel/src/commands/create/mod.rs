//! `hostel create`.

pub mod aws;
mod cluster;
pub mod kubeconfig;
pub mod manifests;
mod node_pool;
mod submit;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use anyhow::Result;
use hostel_api::node_pool::{LocalPlatform, NodePoolPlatform, PlatformType};

use crate::context::Context;

/// Create a cluster, a node pool or resources on AWS, or print a cluster's kubeconfig
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Create a hosted cluster, and a node pool of the same name
    #[command(after_help = "Examples:
  hostel create cluster local --name dev --node-pool-replicas 2 --wait
  hostel create cluster local --name old --release-image 1.33.4 --simulated --node-pool-replicas 20
  hostel create cluster none --name edge --render > edge.yaml
  hostel create cluster aws --name prod --node-pool-replicas 2")]
    Cluster {
        #[command(subcommand)]
        on: Box<On<cluster::Flags, aws::ClusterFlags>>,
    },
    /// Add a node pool to a cluster
    #[command(after_help = "Examples:
  hostel create nodepool local --cluster-name demo --name extra --replicas 1 --wait
  hostel create nodepool local --cluster-name demo --name gpu --simulated --instance-type g4dn.xlarge
  hostel create nodepool aws --cluster-name prod --name big --instance-type m5.4xlarge")]
    Nodepool {
        #[command(subcommand)]
        on: Box<On<node_pool::Flags, aws::nodes::PoolFlags>>,
    },
    /// Create a cluster's network on AWS, and print its description
    Infra {
        #[command(subcommand)]
        on: Box<OnAws<aws::InfraFlags>>,
    },
    /// Create a cluster's OIDC provider, roles and instance profile on AWS, and print their description
    Iam {
        #[command(subcommand)]
        on: Box<OnAws<aws::IamFlags>>,
    },
    /// Create the S3 bucket in which the operator publishes the clusters' token issuers
    Bucket {
        #[command(subcommand)]
        on: Box<OnAws<aws::BucketFlags>>,
    },
    Kubeconfig(kubeconfig::Args),
}

/// For what only AWS has.
#[derive(clap::Subcommand)]
pub enum OnAws<Flags: clap::Args> {
    /// On Amazon Web Services
    Aws(Flags),
}

impl<Flags: clap::Args> OnAws<Flags> {
    pub fn flags(self) -> Flags {
        let Self::Aws(flags) = self;
        flags
    }
}

/// A platform with its own flags, around those that all platforms share.
#[derive(clap::Subcommand)]
enum On<Shared: clap::Args, Aws: clap::Args> {
    /// With nodes on the machine that runs hostel
    Local {
        #[command(flatten)]
        shared: Shared,
        /// Simulated nodes, which start no containers and need no root
        #[arg(long)]
        simulated: bool,
        /// The EC2 instance type whose capacity simulated nodes report
        #[arg(long, requires = "simulated", value_name = "TYPE")]
        instance_type: Option<String>,
        /// Nodes that are virtual machines, each with a kernel of its own
        #[arg(long, conflicts_with = "simulated")]
        vm: bool,
    },
    /// With machines that you bring, through `hostel node invite`
    None {
        #[command(flatten)]
        shared: Shared,
    },
    /// With nodes on EC2
    Aws {
        #[command(flatten)]
        shared: Shared,
        #[command(flatten)]
        aws: Box<Aws>,
    },
}

impl<Shared: clap::Args, Aws: clap::Args> On<Shared, Aws> {
    /// On AWS, the platform's options are still to be filled in from the third part.
    fn split(self) -> (Shared, NodePoolPlatform, Option<Aws>) {
        match self {
            Self::Local {
                shared,
                simulated,
                instance_type,
                vm,
            } => (
                shared,
                manifests::local_nodes(LocalPlatform {
                    simulated,
                    instance_type,
                    vm: vm.then(Default::default),
                }),
                None,
            ),
            Self::None { shared } => (shared, manifests::platform_alone(PlatformType::None), None),
            Self::Aws { shared, aws } => (
                shared,
                manifests::platform_alone(PlatformType::Aws),
                Some(*aws),
            ),
        }
    }
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    match args.what {
        What::Cluster { on } => {
            let (flags, nodes, aws) = on.split();
            let flags = flags.fitted_to(context).await;
            match aws {
                Some(aws) => Box::pin(aws::create_cluster(flags, aws, context)).await,
                None => (flags.submit.carry_out(flags.manifests(nodes)?, context)).await,
            }
        }
        What::Nodepool { on } => {
            let (flags, nodes, aws) = on.split();
            flags
                .submit
                .carry_out(flags.manifests(nodes, aws, context).await?, context)
                .await
        }
        What::Infra { on } => aws::create_infra(on.flags(), context).await,
        What::Iam { on } => aws::create_iam(on.flags(), context).await,
        What::Bucket { on } => aws::create_bucket(on.flags(), context).await,
        What::Kubeconfig(args) => kubeconfig::run(args, context).await,
    }?;
    Ok(ExitCode::SUCCESS)
}

/// A name of a namespace, a cluster or a pool.
pub fn dns_label(text: &str) -> Result<String, &'static str> {
    if hostel_api::name_syntax::is_dns_label(text) {
        Ok(text.to_owned())
    } else {
        Err("use up to 63 lowercase letters, digits and dashes, with no dash at either end")
    }
}

/// Checks a `release.image` and keeps its spelling.
fn release_image(text: &str) -> Result<String, hostel_api::version::ReleaseError> {
    text.parse::<hostel_api::version::Release>()
        .map(|_| text.to_owned())
}
