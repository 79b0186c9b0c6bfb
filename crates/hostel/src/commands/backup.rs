//! `hostel backup`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use hostel_api::conditions::whole_seconds;
use hostel_backup::{Target, back_up};
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;

use super::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::{
    context::{Context, Intent},
    local_plane::LocalPlane,
    output::OutputArgs,
};

/// Save a hosted cluster's data, keys and pools in one file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel backup --name demo                      # to clusters-demo-<time>.tar.gz
  hostel backup --name demo -f demo.tar.gz --overwrite

The cluster keeps running. The file holds its private keys and is not encrypted.")]
pub struct Args {
    /// The cluster to back up
    #[arg(long)]
    name: String,
    /// Its namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// The file to write [default: <namespace>-<name>-<time>.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Replace the file if it exists, once the new backup is complete
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let created = whole_seconds(Timestamp::now());
    let key = ObjectKey::new(&args.namespace, &args.name);
    let path = args.file.clone().unwrap_or_else(|| {
        let time = created.strftime("%Y%m%dT%H%M%SZ");
        format!("{}-{}-{time}.tar.gz", key.namespace, key.name).into()
    });
    let target = Target::new(path, args.overwrite)?;
    let management = context.management(Intent::Read).await?;
    let home = LocalPlane::behind(context, &management)
        .await
        .map(|local| local.home);
    args.output
        .print(&back_up(&management, home, key, created, &target).await?)?;
    Ok(ExitCode::SUCCESS)
}
