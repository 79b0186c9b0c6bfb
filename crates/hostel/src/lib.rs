//! The command line, and the wiring of traits to their implementations.

mod commands;
mod confirm;
mod context;
mod local_plane;
mod metrics;
mod output;
mod service;
mod simulation;
mod unknown;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use hostel_node::{allocator, process};
use tokio::runtime::Builder;

#[doc(hidden)]
pub use crate::commands::fuzzing;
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
struct Cli {
    /// The management cluster [default: $KUBECONFIG, then the local management plane, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Stop once the command line is accepted; for checking examples that cannot be run
    #[arg(long, hide = true)]
    parse_only: bool,
    #[command(subcommand)]
    command: Command,
}

pub fn main() -> ExitCode {
    if let Some(code) = commands::node::run_before_runtime(&std::env::args_os().collect::<Vec<_>>())
    {
        return code;
    }
    if let Some(code) = hostel_agent::node::run_as_cni_plugin() {
        return code;
    }
    let cli = Cli::parse();
    if cli.parse_only {
        return ExitCode::SUCCESS;
    }
    // A plan is soon over, and is faster with the defaults.
    if !matches!(cli.command, Command::Plan(_)) {
        allocator::configure();
    }
    let context = Context::new(cli.kubeconfig);
    // The exporter runs on every node, where worker threads would only cost memory.
    let runtime = match &cli.command {
        Command::Numa(args) if args.is_exporter() => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    process::run(runtime, cli.command.run(&context))
}
