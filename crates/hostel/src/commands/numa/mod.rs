//! `hostel numa`: the operator on its own, the exporter, and a look at what exporters report.

mod exporter;
mod hosted;
mod operator;
mod show;

use std::process::ExitCode;

use anyhow::Result;

pub use self::hosted::{Image, serve_hosted};
use crate::context::Context;

/// Report what is free in each NUMA zone, for a topology-aware scheduler
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel numa show --cluster demo
  hostel numa operator --image registry.example/hostel:1 --render | kubectl apply -f -")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Show(show::Args),
    Operator(operator::Args),
    Exporter(exporter::Args),
}

impl Args {
    /// The exporter runs on every node, and one thread keeps it small.
    pub fn is_exporter(&self) -> bool {
        matches!(self.command, Command::Exporter(_))
    }
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    match args.command {
        Command::Show(args) => show::run(args, context).await,
        Command::Operator(args) => operator::run(args, context).await,
        Command::Exporter(args) => exporter::run(args, context).await,
    }
}
