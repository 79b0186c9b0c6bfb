//! `hostel dump`.

use std::{fmt, fs::File, os::unix::fs::OpenOptionsExt, path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result};
use hostel_fleet::Dump;
use serde::Serialize;

use super::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::{
    context::{Context, Intent, find_cluster},
    local_plane::LocalPlane,
    output::OutputArgs,
};

/// Save a hosted cluster's objects, events and logs in one archive, for a bug report
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel dump --name demo

It holds no Secret, no ConfigMap and no audit log. It does hold names and addresses.")]
pub struct Args {
    /// The cluster
    #[arg(long, value_parser = dns_label)]
    name: String,

    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,

    /// The file to write [default: <namespace>-<name>-dump-<time>.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Outcome {
    file: PathBuf,
    files: usize,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = context.management(Intent::Read).await?;
    let cluster = find_cluster(&management, &args.namespace, &args.name).await?;
    let home = LocalPlane::behind(context, &management)
        .await
        .map(|it| it.home);
    let dump = Dump::of(&management, &cluster, home).await;
    let time = jiff::Timestamp::now().strftime(hostel_backup::TIME_FORMAT);
    let stem = format!("{}-{}-dump-{time}", args.namespace, args.name);
    let file = args.file.unwrap_or_else(|| format!("{stem}.tar.gz").into());
    let opened = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&file);
    let files = opened
        .map_err(Into::into)
        .and_then(|it| dump.write(it, &stem));
    let files = files.with_context(|| format!("cannot write {}", file.display()))?;
    args.output.print(&Outcome { file, files })?;
    Ok(ExitCode::SUCCESS)
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} holds {} files.", self.file.display(), self.files)
    }
}
