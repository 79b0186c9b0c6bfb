//! `hostel uninstall`: removes what `install` and the operator put into a cluster.

use std::{fmt, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, ensure};
use hostel_api::{crds, keys};
use hostel_reconcile::{Connection, Neighbours, ObjectKey, describe};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use serde::Serialize;

use crate::{confirm::Confirmation, context::Context, output::OutputArgs};
use hostel_install::{
    definitions::Crd,
    ignition,
    live::{Action, Change},
    parts::{self, OPERATOR},
    rollout,
    settings::Settings,
    shards::{self, Operator},
};

const NAMED: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Remove hostel from a cluster that has no hosted clusters left
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel uninstall
  hostel uninstall --namespace platform    # after `helm uninstall`, for the CRDs and the Ignition CA")]
pub struct Args {
    /// The operator's namespace [default: where it is installed, else hostel]
    #[arg(long, value_name = "NAME", value_parser = hostel_install::namespace)]
    namespace: Option<String>,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Removed {
    changes: Vec<Change>,
    #[serde(skip)]
    failures: Vec<String>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let installation = super::install::find(context, args.namespace).await?;
    let (cluster, namespace) = (&installation.cluster, &installation.namespace);
    ensure!(
        installation.deployment.is_some()
            || crate::local_plane::LocalPlane::behind(context, cluster)
                .await
                .is_none(),
        "this is the local management plane, and hostel is not installed in it; `hostel down --purge` removes it"
    );
    let definitions = own_definitions(cluster).await?;
    for crd in &definitions {
        refuse_if_in_use(cluster, crd).await?;
    }
    args.confirmation.ask(format_args!(
        "Remove hostel, its CRDs and its Ignition CA from namespace {namespace} of this cluster?"
    ))?;

    let mut removed = Removed {
        changes: shards::remove_others(&installation, &[]).await?,
        failures: Vec::new(),
    };
    let mut parts = parts::all(&Settings::default(), namespace, None)?;
    // The Deployment: an operator that is still running would put its Lease and its CA back.
    if let Some(deployment) = parts.pop() {
        removed
            .changes
            .extend(installation.delete(&deployment).await?);
        rollout::wait_for_pods_to_go(&installation, Operator::First).await?;
    }
    removed.note(
        installation
            .delete_if::<Lease>(namespace, OPERATOR, |_| true)
            .await,
    );
    let made_by_operator = |secret: &Secret| secret.labels().contains_key(keys::MANAGED_BY);
    removed.note(
        installation
            .delete_if(namespace, ignition::CA_SECRET, made_by_operator)
            .await,
    );
    for crd in &definitions {
        let deleted = cluster.delete_guarded(crd).await;
        let change = Change::new("CustomResourceDefinition", crd, Action::Deleted);
        removed.note(deleted.map(|()| Some(change)).map_err(Into::into));
    }
    removed.note(installation.delete(&parts::namespace(namespace)?).await);
    for part in parts.iter().rev() {
        removed.note(installation.delete(part).await);
    }
    args.output.print(&removed)?;
    ensure!(
        removed.failures.is_empty(),
        "run it again with --namespace {namespace} for what is left: {}",
        removed.failures.join("; ")
    );
    Ok(ExitCode::SUCCESS)
}

async fn own_definitions(cluster: &Connection) -> Result<Vec<Crd>> {
    let neighbours = Neighbours::find(cluster).await?;
    let mut own = Vec::new();
    for crd in crds::management() {
        let live = cluster.get::<Crd>("", &crd.name_any()).await?;
        own.extend(live.filter(|live| neighbours.leave_to_hostel(live)));
    }
    Ok(own)
}

/// Deleting a CRD deletes its objects, and without the operator nothing would clean up after them.
async fn refuse_if_in_use(cluster: &Connection, crd: &Crd) -> Result<()> {
    let (spec, names) = (&crd.spec, &crd.spec.names);
    let version = spec.versions.iter().find(|version| version.storage);
    let version = version.map_or("", |version| &version.name);
    let kind = GroupVersionKind::gvk(&spec.group, version, &names.kind);
    let kind = ApiResource::from_gvk_with_plural(&kind, &names.plural);
    let api = Api::<DynamicObject>::all_with(cluster.client().clone(), &kind);
    let listed = tokio::time::timeout(TIME_LIMIT, api.list_metadata(&ListParams::default())).await;
    let objects = match listed.context("the API server does not answer")? {
        Err(kube::Error::Api(status)) if status.is_not_found() => Vec::new(),
        listed => {
            listed
                .with_context(|| format!("cannot list {}", names.plural))?
                .items
        }
    };
    let mut keys: Vec<_> = objects
        .iter()
        .map(|it| ObjectKey::of(it).to_string())
        .collect();
    if keys.len() > NAMED {
        let more = keys.split_off(NAMED).len();
        keys.push(format!("{more} more"));
    }
    ensure!(
        keys.is_empty(),
        "nothing was removed, because a {} still exists: {}. Delete clusters with `hostel destroy cluster` and the rest with kubectl, and run this again",
        names.kind,
        keys.join(", ")
    );
    Ok(())
}

impl Removed {
    fn note(&mut self, outcome: Result<Option<Change>>) {
        match outcome {
            Ok(change) => self.changes.extend(change),
            Err(error) => self.failures.push(describe(error.as_ref())),
        }
    }
}

impl fmt::Display for Removed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.changes.is_empty() {
            return f.write_str("Nothing of hostel's was found");
        }
        self.changes
            .iter()
            .try_for_each(|change| writeln!(f, "{change}"))
    }
}
