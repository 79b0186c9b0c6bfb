//! `hostel operator`: chooses where the controllers run, and when.

mod controllers;
mod ignition;

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::controllers::{Operator, Place};
use crate::{
    context::{Context, Intent},
    service::ServiceArgs,
};
use hostel_install::{Controller, MachineControllers, Options, definitions, namespace};

/// Run the controllers in the foreground
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel up --no-operator && hostel operator
  hostel operator --controllers nodepool --kubeconfig management.kubeconfig
  hostel operator --controllers scaler --lease default/hostel-scaler
  hostel operator --cluster-selector tier=gold")]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    service: ServiceArgs,
    /// Run as `hostel install` does: control planes are pods, and nothing is kept in HOSTEL_HOME.
    /// The namespace holds the Ignition server's Service and CA
    #[arg(long, value_name = "NAMESPACE", requires = "image", value_parser = namespace)]
    installed_in: Option<String>,
    /// Where an installed operator's Ignition server listens
    #[arg(long, value_name = "IP:PORT", requires = "installed_in")]
    #[arg(default_value_t = SocketAddr::from(([0, 0, 0, 0], hostel_install::ignition::CONTAINER_PORT)))]
    ignition_listen: SocketAddr,
    /// Leave the Ignition server, which serves all clusters, to the operator of another shard
    #[arg(long, requires = "cluster_selector")]
    no_ignition_server: bool,
    /// How long a cluster whose labels come to match is left to the shard that had it
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 30,
        requires = "cluster_selector"
    )]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=3600))]
    handover_seconds: u16,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = match args.installed_in {
        // It may be the first to bring the CRDs.
        Some(_) => context.connect().await?.0,
        None => context.management(Intent::Change).await?,
    };
    // Every booting machine and simulated node holds sockets.
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    let options = &args.options;
    let start = async |service: &mut crate::service::Service| {
        let place = match args.installed_in {
            Some(namespace) => {
                let neighbours = definitions::survey(&management, options).await?;
                definitions::install(&management, options, neighbours).await?;
                let ignition = if options.runs(Controller::Ignition) {
                    let listen = (!args.no_ignition_server).then_some(args.ignition_listen);
                    ignition::start(service, &management, &namespace, listen, options).await?
                } else {
                    ignition::fixed(None)
                };
                Place::Installed {
                    namespace,
                    ignition,
                }
            }
            None => {
                options.refuse_what_needs_pods()?;
                Place::Local {
                    ignition_server: !args.no_ignition_server,
                }
            }
        };
        // Before the election, so that a new leader knows which handovers are under way.
        let management = match options.selector()? {
            Some(selector) => {
                tracing::info!("serving the HostedClusters that match {selector}");
                let handover = Duration::from_secs(args.handover_seconds.into());
                management.for_shard(selector, handover).await
            }
            None => management.clone(),
        };
        service.lead().await?;
        management.shard().publish_metrics();
        let locks = Operator::new(context, &management, options, place)
            .start(service)
            .await?;
        tracing::info!("the operator is running");
        Ok(locks)
    };
    args.service.run(&management, start).await
}
