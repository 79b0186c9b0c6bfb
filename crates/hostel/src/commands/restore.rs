//! `hostel restore`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, ensure};
use futures::{StreamExt, stream};
use hostel_backup::{Identities, Options, Store, Stored, Verified};
use hostel_control_plane::store;
use jiff::Timestamp;

use super::{
    create::{dns_label, manifests::DEFAULT_NAMESPACE},
    each::Outcomes,
};
use crate::{
    confirm::Confirmation,
    context::{Context, Intent},
    local_plane::LocalPlane,
    output::{self, OutputArgs},
};

/// With --all.
const AT_ONCE: usize = 4;

/// Bring a hosted cluster back from a backup
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hostel restore -f demo.tar.gz                  # put back what is missing
  hostel restore -f demo.tar.gz --replace        # put its data back, and keep its nodes
  hostel restore -f demo.tar.gz --check          # only verify the file
  hostel restore --from s3://backups/hostel --name demo --identity key.txt --at 2027-01-02T03:00:00Z
  hostel restore --from s3://backups/hostel --all --identity key.txt --take-over

The whole file is verified before anything is changed. If a restore is interrupted, run it again.")]
pub struct Args {
    /// A file from `hostel backup`
    #[arg(
        short,
        long,
        value_name = "FILE",
        required_unless_present_any = ["seed_etcd", "from"], conflicts_with = "from"
    )]
    file: Option<PathBuf>,
    /// Read from this store, which is s3://BUCKET/PREFIX or a folder
    #[arg(long, value_name = "STORE", requires = "which")]
    from: Option<String>,

    /// The cluster to look for in the store
    #[arg(long, group = "which", requires = "from", value_parser = dns_label)]
    name: Option<String>,

    /// Every cluster of the store that was not deleted, and does not run here yet
    #[arg(long, group = "which", requires = "from", conflicts_with = "replace")]
    all: bool,

    /// Its namespace [default: clusters; with --all, every namespace]
    #[arg(short, long, requires = "from", value_parser = dns_label)]
    namespace: Option<String>,

    /// Take the newest backup up to this time, such as 2027-01-02T03:00:00Z [default: the newest]
    #[arg(long, value_name = "TIME", requires = "from")]
    at: Option<Timestamp>,

    /// Serve the cluster here from now on, and tell the management cluster that had it to stop
    #[arg(long, requires = "from", conflicts_with = "check")]
    take_over: bool,

    /// A file from age-keygen whose key opens the backup
    #[arg(short, long = "identity", value_name = "FILE")]
    identities: Vec<PathBuf>,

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
    let identities = Identities::read(&args.identities)?;
    let Some(destination) = &args.from else {
        let path = args.file.clone().unwrap_or_default();
        let verified = Verified::open(&path, &identities)
            .with_context(|| format!("cannot use {}", path.display()))?;
        if args.check {
            args.output.print(&verified.summary)?;
        } else {
            let place = Place::of(context, &args).await?;
            args.output.print(&place.restore(verified, None).await?)?;
        }
        return Ok(ExitCode::SUCCESS);
    };
    let store = Store::open(destination).await?;
    let namespace = args
        .namespace
        .as_deref()
        .or((!args.all).then_some(DEFAULT_NAMESPACE));
    let chosen = store
        .choose(namespace, args.name.as_deref(), args.at)
        .await?;
    if args.check {
        let check = async |stored: &Stored<'_>| {
            let verified = stored.open(&identities).await?;
            verified
                .remarks
                .iter()
                .for_each(|it| output::note(format_args!("warning: {it}")));
            Ok(Some(verified.summary))
        };
        return for_each(&args, &chosen, check).await;
    }
    let place = Place::of(context, &args).await?;
    for_each(&args, &chosen, async |stored| {
        let (verified, cluster) = (stored.open(&identities).await?, &stored.entry.cluster);
        if args.all && verified.is_served_by(&place.management).await? {
            output::note(format_args!("Cluster {cluster} runs here already, and is left as it is."));
            return Ok(None);
        }
        ensure!(
            args.take_over || !stored.is_anothers(&place.management).await?,
            "another management cluster has served cluster {cluster}; add --take-over to move it here"
        );
        place.restore(verified, Some(stored).filter(|_| args.take_over)).await.map(Some)
    })
    .await
}

async fn for_each<T: serde::Serialize + std::fmt::Display>(
    args: &Args,
    chosen: &[Stored<'_>],
    act: impl AsyncFn(&Stored<'_>) -> Result<Option<T>>,
) -> Result<ExitCode> {
    let mut outcomes = Outcomes::default();
    let mut each = stream::iter(chosen)
        .map(async |it| (it, act(it).await))
        .buffer_unordered(AT_ONCE);
    while let Some((stored, outcome)) = each.next().await {
        match outcome.transpose() {
            Some(outcome) if !args.all => {
                return args.output.print(&outcome?).map(|()| ExitCode::SUCCESS);
            }
            Some(outcome) => outcomes.add(&stored.entry.cluster, outcome),
            None => {}
        }
    }
    outcomes.finish(args.output)
}

/// The management cluster that is restored to.
struct Place<'a> {
    args: &'a Args,
    management: hostel_reconcile::Connection,
    home: Option<hostel_local::home::Home>,
}

impl<'a> Place<'a> {
    async fn of(context: &Context, args: &'a Args) -> Result<Self> {
        let management = context.management(Intent::Change).await?;
        let home = LocalPlane::behind(context, &management)
            .await
            .map(|local| local.home);
        Ok(Self {
            args,
            management,
            home,
        })
    }

    async fn restore(
        &self,
        verified: Verified,
        takes_over: Option<&Stored<'_>>,
    ) -> Result<hostel_backup::Restored> {
        let Args {
            replace,
            timeout,
            confirmation,
            ..
        } = *self.args;
        let options = Options {
            takes_over,
            home: self.home.clone(),
            replace,
            limit: timeout,
            say: output::note,
        };
        verified
            .restore(&self.management, options, |question| {
                confirmation.ask(question)
            })
            .await
    }
}
