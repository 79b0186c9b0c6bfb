//! `hostel create kubeconfig`.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_api::conditions;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_control_plane::{ADMIN_GROUP, ADMIN_USER, Identity, store};
use hostel_reconcile::{Connection, Filter, ObjectKey, one_line, plane_of};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::{Value, json};

use super::dns_label;
use super::manifests::DEFAULT_NAMESPACE;
use crate::context::{Context, Intent, find_cluster};
use crate::output::{self, Format, OutputArgs};

const DEFAULT_TTL: Duration = Duration::from_hours(24);
const LONGEST_TTL: Duration = Duration::from_hours(24 * 365);

/// Print a kubeconfig for a hosted cluster: the administrator's, a user's, or one that signs in
#[derive(clap::Args)]
#[command(after_help = "Examples:
  (umask 077; hostel create kubeconfig --name demo > demo.kubeconfig)
  hostel create kubeconfig    # every cluster of the namespace, a context each
  hostel create kubeconfig --name demo --user alice --group team-a --ttl 8h
  hostel create kubeconfig --name demo --oidc

`hostel rotate kubeconfigs` revokes all but those that sign in.")]
pub struct Args {
    /// The cluster [default: all that are available]
    #[arg(long, value_parser = dns_label)]
    name: Option<String>,
    /// The cluster's namespace
    #[arg(short, long, default_value = DEFAULT_NAMESPACE, value_parser = dns_label)]
    namespace: String,
    /// Issue one for this user, who has only the rights that the cluster's RBAC gives
    #[arg(long, requires = "name", value_parser = subject)]
    user: Option<String>,
    /// A group of that user; may be repeated
    #[arg(long, requires = "user", value_parser = subject)]
    group: Vec<String>,
    /// Issue one that ends after this time [default with --user: 24h]
    #[arg(long, requires = "name", value_name = "DURATION", value_parser = lifetime)]
    ttl: Option<Duration>,
    /// Sign in at the cluster's OIDC provider, through the kubectl plug-in oidc-login
    #[arg(long, requires = "name", conflicts_with_all = ["user", "ttl"])]
    oidc: bool,
    #[command(flatten)]
    output: OutputArgs,
}

fn subject(text: &str) -> Result<String, &'static str> {
    match text {
        _ if text.starts_with("system:") => {
            Err("names that start with system: are Kubernetes' own")
        }
        _ if text.trim().is_empty() || text.len() > 256 || text.contains(char::is_control) => {
            Err("expected a name of up to 256 bytes")
        }
        _ => Ok(text.to_owned()),
    }
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let time = hostel_api::duration::parse(text).map_err(|error| error.to_string())?;
    let is_allowed = (Duration::from_secs(1)..=LONGEST_TTL).contains(&time);
    is_allowed
        .then_some(time)
        .ok_or_else(|| "expected between 1s and 8760h".to_owned())
}

pub async fn run(args: Args, context: &Context) -> Result<()> {
    let management = context.management(Intent::Read).await?;
    let namespace = &args.namespace;
    let kubeconfig = if let Some(name) = &args.name {
        let cluster = find_cluster(&management, namespace, name).await?;
        let mut kubeconfig = fetch(&management, &cluster).await?;
        let own = match (args.oidc, args.user.is_some() || args.ttl.is_some()) {
            (true, _) => Some(("oidc", sign_in(&management, &cluster).await?)),
            (_, true) => Some((
                args.user.as_deref().unwrap_or("admin"),
                issue(&management, &cluster, &args).await?,
            )),
            _ => None,
        };
        if let Some((user, credentials)) = own {
            let user = format!("{name}-{user}");
            kubeconfig = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": name,
                "clusters": [{"name": name, "cluster": kubeconfig["clusters"][0]["cluster"]}],
                "users": [{"name": user, "user": credentials}],
                "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
            });
        }
        kubeconfig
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
    fetch(
        management,
        &find_cluster(management, namespace, name).await?,
    )
    .await
}

async fn issue(management: &Connection, cluster: &HostedCluster, args: &Args) -> Result<Value> {
    let key = ObjectKey::of(cluster);
    let secret = management
        .get::<Secret>(&plane_of(&key), store::KEYS_SECRET)
        .await?;
    let keys = secret
        .filter(|it| store::belongs_to(it, cluster))
        .and_then(|it| store::stored_keys(&it));
    let (name, groups) = match &args.user {
        Some(user) => (user.as_str(), args.group.clone()),
        None => (ADMIN_USER, vec![ADMIN_GROUP.to_owned()]),
    };
    let lifetime = Some(args.ttl.unwrap_or(DEFAULT_TTL).try_into()?);
    let identity = Identity {
        groups,
        lifetime,
        ..Identity::client(name)
    };
    let issued = keys
        .unwrap_or_default()
        .issue_for_user(&identity, Timestamp::now())?;
    Ok(serde_json::to_value(issued.with_context(|| {
        format!("cluster {key} has no authority for kubeconfigs yet; upgrade the operator, and see `hostel status`")
    })?)?)
}

/// No client secret goes into it: it is for handing out, so the client must be a public one.
async fn sign_in(management: &Connection, cluster: &HostedCluster) -> Result<Value> {
    const FIELD: &str = "spec.configuration.authentication.oidcProviders";
    let key = ObjectKey::of(cluster);
    let configuration = cluster
        .spec
        .plane_configuration()
        .map_err(anyhow::Error::msg)?;
    let provider = configuration.authentication.providers().first();
    let provider = provider.with_context(|| {
        format!("cluster {key} has nowhere to sign in; add a provider to {FIELD}")
    })?;
    let client = provider
        .oidc_clients
        .iter()
        .find(|it| it.component_name == "cli");
    let id = client
        .map(|it| &it.client_id)
        .or(provider.issuer.audiences.first());
    ensure!(
        id.is_some(),
        "{FIELD}: give provider {} an audience",
        provider.name
    );
    let mut arguments = Vec::from(["oidc-login", "get-token"].map(str::to_owned));
    arguments.push(format!("--oidc-issuer-url={}", provider.issuer.url));
    arguments.extend(id.map(|id| format!("--oidc-client-id={id}")));
    arguments.extend(
        client
            .iter()
            .flat_map(|it| &it.extra_scopes)
            .map(|it| format!("--oidc-extra-scope={it}")),
    );
    if let Some(name) = hostel_api::common::referenced_name(&provider.issuer.authority) {
        let found = management.get::<ConfigMap>(&key.namespace, name).await?;
        let pem = found.and_then(|it| it.data?.remove("ca-bundle.crt"));
        let pem = pem.with_context(|| {
            format!(
                "{FIELD}: ConfigMap {}/{name} must hold \"ca-bundle.crt\"",
                key.namespace
            )
        })?;
        arguments.push(format!(
            "--certificate-authority-data={}",
            STANDARD.encode(pem)
        ));
    }
    Ok(json!({"exec": {
        "apiVersion": "client.authentication.k8s.io/v1", "command": "kubectl", "args": arguments,
        "interactiveMode": "IfAvailable",
    }}))
}

async fn fetch(management: &Connection, cluster: &HostedCluster) -> Result<Value> {
    let key = ObjectKey::of(cluster);
    let status = cluster.status.clone().unwrap_or_default();
    let Some(reference) = status.custom_kubeconfig.or(status.kubeconfig) else {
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
