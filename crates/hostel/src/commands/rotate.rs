//! `hostel rotate`: sets the annotation that asks for a rotation, and follows it.

use std::{fmt, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, bail};
use hostel_api::{
    conditions, duration,
    hosted_cluster::{
        HostedCluster,
        controls::{OVERLAP, ROTATING, Rotated, SIGNING_KEY_OVERLAP},
    },
};
use hostel_reconcile::{Connection, Filter, ObjectKey, one_line};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::create::{dns_label, manifests::DEFAULT_NAMESPACE};
use crate::{
    confirm::Confirmation,
    context::{Context, Intent, find_cluster},
    output::{self, OutputArgs},
};

/// Replace one of a hosted cluster's credentials
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel rotate kubeconfigs --name demo    # revokes every kubeconfig that hostel issued
  hostel rotate authorities --name demo
  hostel rotate signing-key --name demo --overlap 1h")]
pub struct Args {
    credential: Credential,
    /// The cluster
    #[arg(long, value_parser = dns_label)]
    name: String,
    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// For signing-key: how long tokens of the old key are still accepted [default: as last given, or 24h]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    overlap: Option<Duration>,
    /// How long to follow the rotation, which goes on without this command
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Credential {
    /// The authority of users' kubeconfigs. They all stop working
    Kubeconfigs,
    /// The authorities of the components, the nodes and etcd
    Authorities,
    /// The key that signs service account tokens
    SigningKey,
    /// The key that encrypts Secrets in etcd
    EncryptionKey,
}

#[derive(Serialize)]
struct Outcome {
    credential: Rotated,
    name: String,
    /// What is left to happen by itself.
    pending: Option<String>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let (credential, effect) = match args.credential {
        Credential::Kubeconfigs => (
            Rotated::Kubeconfigs,
            "Every kubeconfig that hostel issued for it stops working.",
        ),
        Credential::Authorities => (Rotated::Authorities, "Its components and kubelets restart."),
        Credential::SigningKey => (
            Rotated::SigningKey,
            "Its API servers and kubelets restart, and its tokens end after the overlap.",
        ),
        Credential::EncryptionKey => (Rotated::EncryptionKey, "Its API servers restart."),
    };
    if args.overlap.is_some() && credential != Rotated::SigningKey {
        bail!("--overlap is for signing-key only");
    }
    let management = context.management(Intent::Change).await?;
    let cluster = find_cluster(&management, &args.namespace, &args.name).await?;
    let key = ObjectKey::of(&cluster);
    if let Some(field) = cluster.own_key_field(credential) {
        bail!(
            "cluster {key} uses a key of yours; to rotate it, name a Secret with a new key in {field}"
        );
    }
    (args.confirmation).ask(format_args!(
        "Rotate the {credential} of cluster {key}? {effect}"
    ))?;
    let request = Timestamp::now().to_string();
    let mut annotations = json!({credential.annotation(): request});
    if let Some(overlap) = args.overlap {
        annotations[SIGNING_KEY_OVERLAP] = format!("{}s", overlap.as_secs()).into();
    }
    let asked = management
        .patch(&cluster, json!({"metadata": {"annotations": annotations}}))
        .await?;
    let overlap = asked
        .metadata
        .annotations
        .unwrap_or_default()
        .remove(SIGNING_KEY_OVERLAP);
    let outlasts = overlap
        .and_then(|it| duration::parse(&it).ok())
        .is_none_or(|it| it >= args.timeout / 2);

    let mut last = "the operator has not begun".to_owned();
    let followed = follow(&management, &key, credential, &request, outlasts, &mut last);
    let Ok(pending) = tokio::time::timeout(args.timeout, followed).await else {
        bail!(
            "the rotation is not over, and goes on; `hostel status` follows it. Last seen: {last}"
        );
    };
    args.output.print(&Outcome {
        credential,
        name: args.name,
        pending: pending?,
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Returns when the request is carried out, or with what is left if that is a `long_overlap`.
async fn follow(
    management: &Connection,
    key: &ObjectKey,
    credential: Rotated,
    request: &str,
    long_overlap: bool,
    last: &mut String,
) -> Result<Option<String>> {
    let clusters = management
        .cache_where::<HostedCluster>(Filter::name(&key.name).in_namespace(&key.namespace));
    let mut changes = clusters.changes();
    clusters.ready().await;
    let mut was_busy = false;
    loop {
        let status = clusters
            .find(key)
            .context("the cluster is gone")?
            .status
            .clone()
            .unwrap_or_default();
        if status
            .rotated
            .get(&credential.to_string())
            .is_some_and(|done| done == request)
        {
            return Ok(None);
        }
        let find = |kind, wanted: &str| {
            conditions::find(&status.conditions, kind).filter(|it| it.status == wanted)
        };
        let rotating = find(ROTATING, "True");
        // An overlap that was there from the start is an earlier rotation's.
        if let Some(it) = rotating.filter(|it| {
            credential == Rotated::SigningKey && it.reason == OVERLAP && long_overlap && was_busy
        }) {
            return Ok(Some(it.message.clone()));
        }
        was_busy |= rotating.is_some_and(|it| it.reason != OVERLAP);
        let held = || {
            find("ValidConfiguration", "False").or_else(|| find("ReconciliationActive", "False"))
        };
        if let Some(news) = held()
            .or(rotating)
            .map(|it| one_line(&it.message))
            .filter(|it| it != last)
        {
            output::note(format_args!("  {news}"));
            *last = news;
        }
        changes.next().await;
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            credential,
            name,
            pending,
        } = self;
        match pending {
            Some(pending) => writeln!(f, "The rest happens by itself: {pending}.")?,
            None => writeln!(f, "Rotated the {credential} of cluster {name}.")?,
        }
        match credential {
            Rotated::Kubeconfigs => writeln!(
                f,
                "`hostel create kubeconfig` gives new ones, and `hostel up` renews the file that it wrote. Those in system:masters, from the first release, end only with `hostel rotate authorities`."
            )?,
            Rotated::Authorities => writeln!(
                f,
                "Users' kubeconfigs still work; `hostel rotate kubeconfigs` ends those."
            )?,
            Rotated::SigningKey | Rotated::EncryptionKey => {}
        }
        write!(
            f,
            "Earlier backups hold the old keys, so take one with `hostel backup --name {name}`."
        )
    }
}
