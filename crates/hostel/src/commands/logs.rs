//! `hostel logs`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use hostel_fleet::{AUDIT, PlaneLogs, logs::Extent};
use hostel_reconcile::one_line;

use super::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::{
    context::{Context, Intent, find_cluster},
    local_plane::LocalPlane,
};

/// Print the log of a hosted cluster's component or machine, or its audit log
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel logs --name demo                   # the last lines of every component
  hostel logs --name demo kube-apiserver -f
  hostel logs --name demo audit --tail 100
  hostel logs --name demo demo-3f1c9-a07b2  # a machine")]
pub struct Args {
    /// `audit`, a component such as `etcd`, or a Machine [default: every component]
    #[arg(value_name = "COMPONENT|MACHINE")]
    what: Option<String>,
    /// The cluster
    #[arg(long, value_parser = dns_label)]
    name: String,
    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// Go on printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Begin this many lines before the end [default: all of one log, 10 of every component]
    #[arg(long, value_name = "LINES")]
    tail: Option<usize>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = context.management(Intent::Read).await?;
    let cluster = find_cluster(&management, &args.namespace, &args.name).await?;
    let home = LocalPlane::behind(context, &management)
        .await
        .map(|it| it.home);
    let sources = PlaneLogs::of(&management, &cluster, home)
        .await?
        .sources(args.what.as_deref())
        .await?;
    ensure!(
        !sources.is_empty(),
        "there is no such log yet; for a local cluster, set HOSTEL_HOME to its home"
    );
    let extent = Extent {
        tail: args.tail.or(args.what.is_none().then_some(10)),
        follows: args.follow,
    };
    // Audit events stay JSON.
    let has_prefix = sources.len() > 1 && args.what.as_deref() != Some(AUDIT);
    let readings = sources.iter().map(async |(name, source)| {
        let prefix = if has_prefix {
            format!("{name}: ")
        } else {
            String::new()
        };
        // A log holds what the cluster's users chose, which must not steer the terminal.
        source
            .read(extent, &|line| {
                writeln!(io::stdout().lock(), "{prefix}{}", one_line(line))
            })
            .await
    });
    // One pod that has no log yet does not hide the others'.
    let outcome = futures::future::join_all(readings)
        .await
        .into_iter()
        .collect::<Result<()>>();
    match outcome {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|it| it.kind() != io::ErrorKind::BrokenPipe) =>
        {
            Err(error)
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}
