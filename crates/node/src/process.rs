//! How `hostel` and `hostel-node` both start and end.

use std::{fmt::Display, io::Write, process::ExitCode};

use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

/// Runs a command with logging, and prints its error.
pub fn run(
    mut runtime: Builder,
    command: impl Future<Output = anyhow::Result<ExitCode>>,
) -> ExitCode {
    start_logging();
    let outcome = runtime
        .enable_all()
        .build()
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(command);
            // A download that was interrupted must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| {
        let error = hostel_reconcile::describe(error.as_ref());
        if logs_json() {
            tracing::error!("{error}");
        } else {
            note(format_args!("error: {error}"));
        }
        ExitCode::FAILURE
    })
}

/// A line of progress.
pub fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr().lock(), "{text}");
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
        .with_writer(|| hostel_linux::log::Stderr)
        // A line that cannot be written, as on a full disk, would otherwise panic its task.
        .log_internal_errors(false)
        .with_target(false);
    if logs_json() {
        logger.json().flatten_event(true).init();
    } else {
        logger.with_ansi(console::colors_enabled_stderr()).init();
    }
}
