//! `hostel install`: puts the operator into a cluster, or upgrades it there.

pub mod live;
pub mod parts;
pub mod policies;
mod render;
pub mod rollout;
pub mod settings;
pub mod shards;

use std::{fmt, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde::Serialize;

use self::{
    live::{Change, Installation, is_ours},
    parts::{Fate, MONITORING_GROUP, Part},
    settings::Settings,
    shards::Operator,
};
use super::operator::{self, Controller, definitions, ignition};
use crate::{
    context::Context,
    output::{self, OutputArgs},
};

/// Annotation on the Deployment with the flags that it was installed with.
const SETTINGS: &str = "hostel.dev/install-settings";

/// Install hostel in a Kubernetes cluster, or upgrade it there
///
/// Flags that are not given keep the values of the last run.
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Examples:
  hostel install --image registry.example/hostel:0.1.0
  hostel install --image registry.example/hostel:0.1.0 --node-address 192.0.2.10    # without load balancers
  hostel install --image registry.example/hostel:0.1.0 --controllers scaler,numa    # beside HyperShift
  hostel install --shards east,west    # two more operators, for the clusters labelled hostel.dev/shard
  hostel install render --image registry.example/hostel:0.1.0 > hostel.yaml"
)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The operator's namespace [default: where it is installed, else hostel]
    #[arg(long, value_name = "NAME", value_parser = operator::namespace)]
    namespace: Option<String>,
    /// Forget the flags of earlier runs
    #[arg(long)]
    reset: bool,
    /// Return without waiting for the operator's pods
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for them
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = hostel_api::duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Subcommand)]
enum Command {
    Render(Box<render::Args>),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Installed {
    namespace: String,
    image: Option<String>,
    controllers: Vec<Controller>,
    ignition_endpoint: Option<String>,
    changes: Vec<Change>,
    /// CRDs that are another project's, or a later release's.
    left_alone: Vec<String>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    if let Some(Command::Render(args)) = args.command {
        return render::run(*args);
    }
    let credentials = args.settings.read_credentials()?;
    let installation = Installation::find(context, args.namespace).await?;
    let (cluster, namespace) = (&installation.cluster, &installation.namespace);
    let stored = installation.deployment.as_ref().filter(|_| !args.reset);
    let settings = match stored.and_then(|deployment| deployment.annotations().get(SETTINGS)) {
        Some(stored) => args
            .settings
            .over(stored)
            .context("the flags of the last run cannot be read; give them all, with --reset")?,
        None => args.settings,
    };
    settings.check()?;
    let options = &settings.operator;
    let neighbours = definitions::survey(cluster, options).await?;
    if neighbours.hypershift && options.runs(Controller::Tuning) {
        output::note(
            "HyperShift tunes nodes too, except in clusters that disable the capability NodeTuning",
        );
    }

    let mut parts = parts::all(&settings, namespace, credentials.as_deref())?;
    if let Some(deployment) = parts.iter_mut().find(|part| part.kind.kind == "Deployment") {
        let annotations = deployment.object.annotations_mut();
        annotations.insert(SETTINGS.to_owned(), settings.stored()?);
    }
    let own_namespace = parts::namespace(namespace)?;
    // A namespace that was there before keeps its labels.
    if installation
        .get(&own_namespace)
        .await?
        .as_ref()
        .is_none_or(is_ours)
    {
        parts.insert(0, own_namespace);
    }
    let mut found = Vec::new();
    for part in &parts {
        found.push(check(&installation, part).await?);
    }

    let left_alone = definitions::install(cluster, options, neighbours).await?;
    // No cluster may have two operators: shards go before the first operator takes their clusters
    // back, and come only after it has let them go.
    let mut changes = shards::remove_others(&installation, &settings.shards).await?;
    let mut operators = Operator::all(&settings);
    for (part, live) in parts.iter().zip(found) {
        changes.extend(match part.fate {
            Fate::Applied => installation.apply(part, live.as_ref()).await?,
            Fate::Unwanted => installation.delete(part).await?,
            Fate::Kept => None,
        });
        if part.kind.kind == "Deployment"
            && let Some(operator) = operators.next().filter(|_| !args.no_wait)
        {
            rollout::wait(cluster, namespace, operator, args.timeout).await?;
        }
    }
    let service = cluster.get::<Service>(namespace, ignition::SERVICE).await?;
    args.output.print(&Installed {
        namespace: namespace.clone(),
        image: options.image.clone(),
        controllers: options.chosen().collect(),
        ignition_endpoint: service.and_then(|it| ignition::published_address(options, &it)),
        changes,
        left_alone,
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Finds what would stop `part` from being applied, before anything is. Returns the object as it is.
async fn check(
    installation: &Installation,
    part: &Part,
) -> Result<Option<kube::api::DynamicObject>> {
    if part.fate != Fate::Applied {
        return Ok(None);
    }
    let (kind, name) = (
        &part.kind.kind,
        hostel_reconcile::ObjectKey::of(&part.object),
    );
    if part.kind.group == MONITORING_GROUP {
        let definition = format!("{}.{MONITORING_GROUP}", part.kind.plural);
        let found = installation
            .cluster
            .get::<definitions::Crd>("", &definition)
            .await?;
        ensure!(
            found.is_some(),
            "this cluster has no kind {kind}; install the Prometheus Operator, or leave out --service-monitor and --alerts"
        );
    }
    if part.kind.kind == "ValidatingAdmissionPolicy" {
        let client = installation.cluster.client();
        let served = client.list_api_group_resources(&part.kind.api_version);
        let served = hostel_reconcile::within_limit(served).await?;
        ensure!(
            served.resources.iter().any(|it| it.kind == *kind),
            "this cluster has no kind {kind}; hostel needs Kubernetes 1.30 or later"
        );
    }
    let live = installation.get(part).await?;
    if let Some(live) = &live {
        ensure!(
            is_ours(live),
            "{kind} {name} exists, and hostel did not make it; remove it first"
        );
        ensure!(
            live.metadata.deletion_timestamp.is_none(),
            "{kind} {name} is being deleted; try again when it is gone"
        );
    }
    Ok(live)
}

impl fmt::Display for Installed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.changes
            .iter()
            .try_for_each(|change| writeln!(f, "{change}"))?;
        for name in &self.left_alone {
            writeln!(f, "Left alone: CustomResourceDefinition {name}")?;
        }
        let image = self.image.as_deref().unwrap_or_default();
        writeln!(
            f,
            "hostel is installed in namespace {}, from {image}",
            self.namespace
        )?;
        match &self.ignition_endpoint {
            Some(endpoint) => writeln!(f, "Machines boot from {endpoint}"),
            None if self.controllers.contains(&Controller::Ignition) => writeln!(
                f,
                "No machine can boot until Service {} has a load balancer; if none comes, install with --node-address",
                ignition::SERVICE
            ),
            None => Ok(()),
        }
    }
}
