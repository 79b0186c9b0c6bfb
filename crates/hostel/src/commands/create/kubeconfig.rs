//! `hostel create kubeconfig`.

use anyhow::{Context as _, Result, bail};
use hostel_api::conditions;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::one_line;
use hostel_reconcile::{Connection, Filter, ObjectKey};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::dns_label;
use super::manifests::DEFAULT_NAMESPACE;
use crate::context::{Context, Intent};
use crate::output::{self, Format, OutputArgs};

/// Print a hosted cluster's administrator kubeconfig
#[derive(clap::Args)]
#[command(after_help = "Examples:
  (umask 077; hostel create kubeconfig --name demo > demo.kubeconfig)
  hostel create kubeconfig    # every cluster of the namespace, a context each")]
pub struct Args {
    /// The cluster [default: all that are available]
    #[arg(long, value_parser = dns_label)]
    name: Option<String>,
    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args, context: &Context) -> Result<()> {
    let management = context.management(Intent::Read).await?;
    let namespace = &args.namespace;
    let kubeconfig = if let Some(name) = &args.name {
        of(&management, namespace, name).await?
    } else {
        let mut found = Vec::new();
        for cluster in management
            .list::<HostedCluster>(Filter::namespace(namespace))
            .await?
        {
            match fetch(&management, &cluster).await {
                Ok(kubeconfig) => found.push((ObjectKey::of(&cluster), kubeconfig)),
                Err(error) => output::note(format_args!("Left out: {error}")),
            }
        }
        merge(&found).with_context(|| format!("namespace {namespace} has no available cluster"))?
    };
    match args.output.format {
        Format::Text => output::print(serde_saphyr::to_string(&kubeconfig)?),
        Format::Json => output::print_json(&kubeconfig),
    }
}

pub async fn of(management: &Connection, namespace: &str, name: &str) -> Result<Value> {
    let cluster = management.get(namespace, name).await?;
    let cluster = cluster.with_context(|| {
        format!("there is no cluster {namespace}/{name}; `hostel status` lists them")
    })?;
    fetch(management, &cluster).await
}

async fn fetch(management: &Connection, cluster: &HostedCluster) -> Result<Value> {
    let key = ObjectKey::of(cluster);
    let status = cluster.status.clone().unwrap_or_default();
    let Some(reference) = status.kubeconfig else {
        let why = conditions::find(&status.conditions, "Available")
            .map_or("the operator has not seen it", |condition| {
                &condition.message
            });
        bail!("cluster {key} is not available yet: {}", one_line(why));
    };
    let secret = management
        .get::<Secret>(&key.namespace, &reference.name)
        .await?;
    let bytes = secret.and_then(|secret| secret.data?.remove("kubeconfig"));
    // A parser's error would quote the keys.
    let parsed = bytes
        .and_then(|bytes| serde_saphyr::from_slice::<Value>(&bytes.0).ok())
        .filter(Value::is_object);
    parsed.with_context(|| {
        format!(
            "Secret {}/{} holds no kubeconfig",
            key.namespace, reference.name
        )
    })
}

/// A context `<namespace>-<name>` for each cluster. `None` if there are none.
pub(super) fn merge(kubeconfigs: &[(ObjectKey, Value)]) -> Option<Value> {
    let (mut clusters, mut users, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
    for (key, kubeconfig) in kubeconfigs {
        let name = format!("{}-{}", key.namespace, key.name);
        let user = format!("{name}-admin");
        clusters.push(json!({"name": name, "cluster": kubeconfig["clusters"][0]["cluster"]}));
        users.push(json!({"name": user, "user": kubeconfig["users"][0]["user"]}));
        contexts.push(json!({"name": name, "context": {"cluster": name, "user": user, "namespace": "default"}}));
    }
    let current = &contexts.first()?["name"];
    Some(
        json!({"apiVersion": "v1", "kind": "Config", "current-context": current, "clusters": clusters, "users": users, "contexts": contexts}),
    )
}
