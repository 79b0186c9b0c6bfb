//! `hostel down`.

use std::{fmt, path::PathBuf, process::ExitCode};

use anyhow::Result;
use hostel_local::{NodeError, home, network::Network, supervisor};
use serde::Serialize;

use crate::{
    confirm::Confirmation,
    context::Context,
    output::{self, OutputArgs},
};

/// Stop the local management plane, its clusters and their nodes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel down            # `hostel up` resumes where this left off
  hostel down --purge    # also delete every cluster's data")]
pub struct Args {
    /// Also delete all data in HOSTEL_HOME. Downloads stay cached
    #[arg(long)]
    purge: bool,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Stopped {
    home: PathBuf,
    existed: bool,
    purged: bool,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let home = self.home.display();
        match (self.existed, self.purged) {
            (false, _) => write!(f, "There is nothing in {home} to stop."),
            (true, true) => write!(f, "Stopped everything and deleted {home}."),
            (true, false) => write!(
                f,
                "Stopped everything. The data stays in {home}; `hostel up` resumes."
            ),
        }
    }
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let home = context.home()?;
    let existed = home.try_exists()?;
    if existed {
        if args.purge {
            args.confirmation.ask(format_args!(
                "Delete {}, with the data and nodes of every cluster in it?",
                home.path().display()
            ))?;
        }
        let _lock = super::up::lock(&home)?;
        supervisor::stop(&home).await?;
        match Network::stop(&home).await {
            // The remedy for a damaged file is this very command.
            Err(NodeError::Home(home::Error::Damaged { path, .. })) if args.purge => {
                output::note(format_args!(
                    "{} is damaged, so the bridge hostel{} and its rules may stay until this machine restarts.",
                    path.display(),
                    home.id()
                ))
            }
            stopped => stopped?,
        }
        if args.purge {
            home.purge()?;
        }
    }
    args.output.print(&Stopped {
        home: home.path().to_owned(),
        existed,
        purged: existed && args.purge,
    })?;
    Ok(ExitCode::SUCCESS)
}
