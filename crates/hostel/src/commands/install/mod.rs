//! `hostel install`: puts the operator into a cluster, or upgrades it there.

mod render;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use hostel_install::{live::Installation, settings::Settings};

use crate::{
    context::Context,
    output::{self, OutputArgs},
};

/// Install hostel in a Kubernetes cluster, or upgrade it there
///
/// Flags that are not given keep the values of the last run.
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Examples:
  hostel install --image registry.example/hostel:0.1.0
  hostel install --image registry.example/hostel:0.1.0 --node-address 192.0.2.10    # without load balancers
  hostel install --image registry.example/hostel:0.1.0 --controllers scaler,numa    # beside HyperShift
  hostel install --shards east,west    # two more operators, for the clusters labelled hostel.dev/shard
  hostel install render --image registry.example/hostel:0.1.0 > hostel.yaml"
)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The operator's namespace [default: where it is installed, else hostel]
    #[arg(long, value_name = "NAME", value_parser = hostel_install::namespace)]
    namespace: Option<String>,
    /// Forget the flags of earlier runs
    #[arg(long)]
    reset: bool,
    /// Return without waiting for the operator's pods
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for them
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = hostel_api::duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Subcommand)]
enum Command {
    Render(Box<render::Args>),
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    if let Some(Command::Render(args)) = args.command {
        return render::run(*args);
    }
    let credentials = args.settings.read_credentials()?;
    #[cfg(feature = "aws")]
    check_bucket(&args.settings).await?;
    let installation = find(context, args.namespace).await?;
    let wait = (!args.no_wait).then_some(args.timeout);
    let installed = installation
        .install(args.settings, credentials, args.reset, wait)
        .await?;
    args.output.print(&installed)?;
    Ok(ExitCode::SUCCESS)
}

/// The installation in the cluster that the user has chosen.
pub async fn find(context: &Context, namespace: Option<String>) -> Result<Installation> {
    let (cluster, name) = context.connect().await?;
    output::note(format_args!("Using {name}"));
    Installation::find(cluster, namespace, output::note).await
}

#[cfg(feature = "aws")]
async fn check_bucket(settings: &Settings) -> Result<()> {
    let Some((name, region)) = settings
        .oidc_bucket
        .clone()
        .zip(settings.oidc_region.clone())
    else {
        return Ok(());
    };
    let aws =
        hostel_aws::Aws::from_environment(&region, settings.oidc_credentials.as_deref()).await;
    let outcome = hostel_aws::IssuerBucket { name, region }.check(&aws).await;
    super::create::aws::checks::unless_unknown("The bucket", outcome)
}
