//! The command line, and the wiring of traits to their implementations.

mod allocator;
mod commands;
mod confirm;
mod context;
mod local_plane;
mod metrics;
mod output;
mod overview;
mod service;
mod simulation;
mod unknown;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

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
    let cli = Cli::parse();
    if cli.parse_only {
        return ExitCode::SUCCESS;
    }
    // A plan is soon over, and is faster with the defaults.
    if !matches!(cli.command, Command::Plan(_)) {
        allocator::configure();
    }
    start_logging();
    let context = Context::new(cli.kubeconfig);
    // The exporter runs on every node, where worker threads would only cost memory.
    let mut runtime = match &cli.command {
        Command::Numa(args) if args.is_exporter() => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    let outcome = runtime
        .enable_all()
        .build()
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(cli.command.run(&context));
            // A download that was interrupted must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| {
        let error = hostel_reconcile::describe(error.as_ref());
        if logs_json() {
            tracing::error!("{error}");
        } else {
            output::note(format_args!("error: {error}"));
        }
        ExitCode::FAILURE
    })
}

fn logs_json() -> bool {
    std::env::var_os("HOSTEL_LOG_FORMAT").is_some_and(|format| format == "json")
}

fn start_logging() {
    // kube logs every refused connection, and queues report those that persist.
    let default = || {
        EnvFilter::new("warn,hostel=info,kube_client=off,kube_runtime=off,netlink_packet_route=off")
    };
    let logger = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("HOSTEL_LOG").unwrap_or_else(|_| default()))
        .with_writer(std::io::stderr)
        // A line that cannot be written, as on a full disk, would otherwise panic its task.
        .log_internal_errors(false)
        .with_target(false);
    if logs_json() {
        logger.json().flatten_event(true).init();
    } else {
        logger.with_ansi(console::colors_enabled_stderr()).init();
    }
}
