//! `hostel backup`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result, ensure};
use hostel_api::{
    cluster_policy::{ClusterPolicy, governing},
    conditions::whole_seconds,
    hosted_cluster::HostedCluster,
};
use hostel_backup::{Request, Store, TIME_FORMAT, Target};
use hostel_reconcile::{Filter, ObjectKey};
use jiff::Timestamp;

use super::{
    create::{dns_label, manifests::DEFAULT_NAMESPACE},
    each::Outcomes,
};
use crate::{
    context::{Context, Intent, find_cluster},
    local_plane::LocalPlane,
    output::OutputArgs,
};

/// Save a hosted cluster's data, keys and pools in one file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel backup --name demo                      # to clusters-demo-<time>.tar.gz
  hostel backup --name demo -f demo.tar.gz --overwrite
  hostel backup --all --to s3://backups/hostel

The cluster keeps running. The file holds its private keys, and is encrypted only if there are recipients.")]
pub struct Args {
    /// The cluster to back up
    #[arg(long, required_unless_present = "all")]
    name: Option<String>,

    /// Every cluster, each to a file of its own
    #[arg(long, conflicts_with_all = ["name", "file"])]
    all: bool,

    /// Its namespace [default: clusters; with --all, every namespace]
    #[arg(short, long, value_parser = dns_label)]
    namespace: Option<String>,

    /// The file to write [default: <namespace>-<name>-<time>.tar.gz, with .age if it is encrypted]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,

    /// Write to this store, which is s3://BUCKET/PREFIX or a folder
    #[arg(long, value_name = "STORE", conflicts_with_all = ["file", "overwrite"])]
    to: Option<String>,

    /// Encrypt to this public key from age-keygen; give it once for each [default: those of the cluster's ClusterPolicy]
    #[arg(long = "recipient", value_name = "KEY")]
    recipients: Vec<String>,

    /// Replace the file if it exists, once the new backup is complete
    #[arg(long)]
    overwrite: bool,

    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    for text in &args.recipients {
        hostel_backup::recipient(text).context("--recipient")?;
    }
    let named = args
        .file
        .clone()
        .map(|path| Target::new(path, args.overwrite, true))
        .transpose()?;
    let management = context.management(Intent::Read).await?;
    let home = LocalPlane::behind(context, &management)
        .await
        .map(|local| local.home);
    let back_up = async |cluster: &HostedCluster| {
        let (key, created) = (ObjectKey::of(cluster), whole_seconds(Timestamp::now()));
        let mut recipients = args.recipients.clone();
        if recipients.is_empty() {
            let policies = match management
                .list::<ClusterPolicy>(Filter::namespace(&key.namespace))
                .await
            {
                // The operator has not been upgraded yet, which is a good moment for a backup.
                Err(error) if error.is_not_found() => Vec::new(),
                listed => listed?.into_iter().map(Into::into).collect(),
            };
            let target = governing(&policies, cluster, |it| &it.backup).map(|(_, it)| &it.target);
            recipients.extend(target.into_iter().flat_map(|it| it.recipients.clone()));
        }
        let request = Request {
            management: &management,
            home: home.clone(),
            cluster,
            created,
            recipients: &recipients,
        };
        match (&args.to, &named) {
            (Some(store), _) => {
                request
                    .write_to_store(&Store::open(store).await?, false)
                    .await
            }
            (None, Some(target)) => request.write_to_file(target).await,
            (None, None) => {
                let ending = if recipients.is_empty() { "" } else { ".age" };
                let path = format!(
                    "{}-{}-{}.tar.gz{ending}",
                    key.namespace,
                    key.name,
                    created.strftime(TIME_FORMAT)
                );
                request
                    .write_to_file(&Target::new(path.into(), args.overwrite, !args.all)?)
                    .await
            }
        }
    };
    if let Some(name) = &args.name {
        let cluster = find_cluster(
            &management,
            args.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE),
            name,
        )
        .await?;
        args.output.print(&back_up(&cluster).await?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let clusters = management
        .list::<HostedCluster>(
            args.namespace
                .as_ref()
                .map(Filter::namespace)
                .unwrap_or_default(),
        )
        .await?;
    ensure!(!clusters.is_empty(), "there are no clusters to back up");
    let mut outcomes = Outcomes::default();
    for cluster in &clusters {
        outcomes.add(&ObjectKey::of(cluster), back_up(cluster).await);
    }
    outcomes.finish(args.output)
}
