//! `hostel restore`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result};
use hostel_backup::{Options, Verified};
use hostel_control_plane::store;

use crate::{
    confirm::Confirmation,
    context::{Context, Intent},
    local_plane::LocalPlane,
    output::{self, OutputArgs},
};

/// Bring a hosted cluster back from a backup
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel restore -f demo.tar.gz                  # put back what is missing
  hostel restore -f demo.tar.gz --replace        # put its data back, and keep its nodes
  hostel restore -f demo.tar.gz --check          # only verify the file

The whole file is verified before anything is changed. If a restore is interrupted, run it again.")]
pub struct Args {
    /// A file from `hostel backup`
    #[arg(
        short,
        long,
        value_name = "FILE",
        required_unless_present = "seed_etcd"
    )]
    file: Option<PathBuf>,
    /// Discard the data that the cluster has, and load the backup's
    #[arg(long)]
    replace: bool,
    /// Verify the file and say what it holds; no cluster is needed
    #[arg(long, conflicts_with = "replace")]
    check: bool,
    /// How long to wait for each step of the operator
    #[arg(long, default_value = "10m", value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    output: OutputArgs,
    /// What the etcd pods of a restored cluster run first
    #[arg(long, hide = true, requires = "data_dir", conflicts_with = "file")]
    seed_etcd: Option<i64>,
    #[arg(hide = true, requires = "seed_etcd", conflicts_with = "file")]
    data_dir: Option<PathBuf>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    if let (Some(revision), Some(directory)) = (args.seed_etcd, &args.data_dir) {
        // Once the members have run together, their data is kept even if it has lost its mark.
        let formed = std::env::var("ETCD_INITIAL_CLUSTER_STATE").is_ok_and(|it| it == "existing");
        if !(formed && store::holds_data(directory)) {
            let seeded = store::seed(directory, revision);
            seeded.with_context(|| format!("cannot prepare {}", directory.display()))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let path = args.file.clone().unwrap_or_default();
    let verified =
        Verified::open(&path).with_context(|| format!("cannot use {}", path.display()))?;
    if args.check {
        args.output.print(&verified.summary)?;
        return Ok(ExitCode::SUCCESS);
    }

    let management = context.management(Intent::Change).await?;
    let options = Options {
        home: LocalPlane::behind(context, &management)
            .await
            .map(|local| local.home),
        replace: args.replace,
        limit: args.timeout,
        say: output::note,
    };
    let confirm = |question| args.confirmation.ask(question);
    args.output
        .print(&verified.restore(&management, options, confirm).await?)?;
    Ok(ExitCode::SUCCESS)
}
