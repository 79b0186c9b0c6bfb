//! `hostel node`: joining the user's own machines, and the stages of a local node's boot.

mod invite;

use std::{ffi::OsString, process::ExitCode};

use hostel_local::{home::Home, sandbox::Sandbox};

use crate::context::Context;

/// Join machines of your own to a NodePool of platform None
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel node invite rack --name rack-1 --address 192.0.2.21 > rack-1.json
  sudo hostel node join rack-1.json        # on that machine")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Invite(invite::Args),
    #[command(flatten)]
    OnNode(hostel_node::Command),
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::Invite(args) => invite::run(args, context).await,
        Command::OnNode(command) => command.run().await,
    }
}

/// Runs `node sandbox HOME NAME` and `node init HOME NAME`, which change namespaces and so must
/// start with a single thread. `None` for any other command line.
pub fn run_before_runtime(arguments: &[OsString]) -> Option<ExitCode> {
    let [_, command, stage, home, name] = arguments else {
        return None;
    };
    let stage = match (command.to_str()?, stage.to_str()?) {
        ("node", "sandbox") => Sandbox::run,
        ("node", "init") => Sandbox::init,
        _ => return None,
    };
    let outcome = Home::at(home)
        .map_err(Into::into)
        .and_then(|home| stage(&Sandbox::named(&home, &name.to_string_lossy())));
    Some(outcome.map_or_else(
        |error| {
            crate::output::note(format_args!("error: {error}"));
            ExitCode::FAILURE
        },
        ExitCode::from,
    ))
}
