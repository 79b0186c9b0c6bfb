//! The command line, and the wiring of traits to their implementations.

mod commands;
mod context;
mod local_plane;
mod metrics;
mod output;
mod overview;
mod simulation;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::{commands::Command, context::Context};

/// Hosted Kubernetes control planes with tuned, self-scaling node pools
#[derive(Parser)]
#[command(
    name = "hostel",
    version,
    after_help = "Examples:
  hostel up                      # a cluster with two nodes, on this machine
  hostel status                  # what there is, and what it waits for
  hostel plan -f pool.yaml       # what applying a change would do
  hostel down --purge            # remove it all"
)]
pub struct Cli {
    /// The management cluster [default: $KUBECONFIG, then the local management plane, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    if let Some(code) = commands::node::run_before_runtime(&std::env::args_os().collect::<Vec<_>>())
    {
        return code;
    }
    let cli = Cli::parse();
    start_logging();
    let context = Context::new(cli.kubeconfig);
    let outcome = tokio::runtime::Runtime::new()
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(cli.command.run(&context));
            // A download that was interrupted must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| {
        output::note(format_args!(
            "error: {}",
            hostel_reconcile::describe(error.as_ref())
        ));
        ExitCode::FAILURE
    })
}

fn start_logging() {
    // kube logs every refused connection, and queues report those that persist.
    let default = || {
        EnvFilter::new("warn,hostel=info,kube_client=off,kube_runtime=off,netlink_packet_route=off")
    };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("HOSTEL_LOG").unwrap_or_else(|_| default()))
        .with_writer(std::io::stderr)
        .with_ansi(console::colors_enabled_stderr())
        .with_target(false)
        .init();
}
