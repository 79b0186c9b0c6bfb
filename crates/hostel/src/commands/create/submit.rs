//! Printing manifests, or creating them and waiting for the result.

use std::fmt;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys;
use hostel_api::node_pool::{NodePool, PlatformType};
use hostel_api::version::Release;
use hostel_reconcile::{Connection, Object, ObjectKey};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde_json::json;

use super::manifests::GOES_WITH_CLUSTER;
use crate::context::{Context, Intent};
use crate::local_plane::LocalPlane;
use crate::output::{self, Format, OutputArgs};
use crate::overview::{Feed, Look, Overview, Standing, State, one_line};

#[derive(clap::Args)]
pub struct Submit {
    /// Print the manifests, and change nothing
    #[arg(long, conflicts_with = "wait")]
    pub render: bool,
    /// With --render, print the Secrets too
    #[arg(long, requires = "render")]
    render_sensitive: bool,
    /// Wait until the cluster and its nodes are ready
    #[arg(long)]
    wait: bool,
    /// How long --wait waits
    #[arg(long, default_value = "15m", value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Default)]
pub struct Manifests {
    pub config_maps: Vec<ConfigMap>,
    pub secrets: Vec<Secret>,
    pub cluster: Option<HostedCluster>,
    pub pool: Option<NodePool>,
}

#[derive(Serialize)]
struct Created {
    namespace: String,
    cluster: Option<String>,
    pool: Option<String>,
    /// Known only with `--wait`.
    ready: bool,
}

impl Submit {
    pub async fn carry_out(&self, manifests: Manifests, context: &Context) -> Result<()> {
        if self.render {
            if !self.render_sensitive && !manifests.secrets.is_empty() {
                output::note(
                    "The cluster refers to Secrets that are left out; --render-sensitive prints them too.",
                );
            }
            return output::print(self.rendered(&manifests)?);
        }
        let management = context.management(Intent::Change).await?;
        if LocalPlane::behind(context, &management).await.is_some()
            && let Some(cluster) = &manifests.cluster
        {
            context
                .toolchain()?
                .check_version(cluster.spec.release.image.parse::<Release>()?.version)?;
        }
        manifests.create(&management).await?;
        let namespace = manifests.namespace();
        if self.wait {
            let feed = Feed::open(&management, Some(&namespace)).await?;
            feed.wait(self.timeout, |overview| manifests.progress(overview))
                .await?;
        }
        let (cluster, pool) = (
            manifests.cluster.as_ref().map(ResourceExt::name_any),
            manifests.pool.as_ref().map(ResourceExt::name_any),
        );
        self.output.print(&Created {
            namespace,
            cluster,
            pool,
            ready: self.wait,
        })
    }

    pub(super) fn rendered(&self, manifests: &Manifests) -> Result<String> {
        let mut items = Vec::new();
        items.extend(
            manifests
                .cluster
                .iter()
                .map(|_| json!(namespace_object(manifests.namespace()))),
        );
        items.extend(manifests.config_maps.iter().map(|map| json!(map)));
        items.extend(
            manifests
                .secrets
                .iter()
                .filter(|_| self.render_sensitive)
                .map(|secret| json!(secret)),
        );
        items.extend(manifests.cluster.iter().map(|cluster| json!(cluster)));
        items.extend(manifests.pool.iter().map(|pool| json!(pool)));
        Ok(match self.output.format {
            Format::Text => items
                .iter()
                .map(serde_saphyr::to_string)
                .collect::<Result<Vec<_>, _>>()?
                .join("---\n"),
            Format::Json => serde_json::to_string_pretty(
                &json!({"apiVersion": "v1", "kind": "List", "items": items}),
            )?,
        })
    }
}

impl Manifests {
    fn namespace(&self) -> String {
        let of_cluster = self.cluster.as_ref().and_then(ResourceExt::namespace);
        of_cluster
            .or_else(|| self.pool.as_ref()?.namespace())
            .unwrap_or_default()
    }

    async fn create(&self, management: &Connection) -> Result<()> {
        if self.cluster.is_some() {
            match management.create(&namespace_object(self.namespace())).await {
                // A user who may not create namespaces may still have this one.
                Err(error) if !error.is_conflict() && error.code != Some(403) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        // Everything is tried before anything is made, so that a refusal leaves no half of a cluster.
        if let Some(cluster) = &self.cluster {
            rehearse(management, cluster).await?;
        }
        if let Some(pool) = &self.pool {
            rehearse(management, pool).await?;
        }
        for map in &self.config_maps {
            put_attachment(management, map).await?;
        }
        for secret in &self.secrets {
            put_attachment(management, secret).await?;
        }
        if let Some(cluster) = &self.cluster {
            management.create(cluster).await?;
        }
        if let Some(pool) = &self.pool {
            management.create(pool).await?;
        }
        Ok(())
    }

    fn progress(&self, overview: &Overview) -> Result<Look> {
        let check = |kind: &str, standing: &Standing| match (standing.state, &standing.waiting_for)
        {
            (State::Blocked, Some(why)) => bail!(
                "{kind} {} was created, but is blocked: {}",
                standing.key(),
                one_line(why)
            ),
            (State::Deleting, _) => bail!("{kind} {} is being deleted", standing.key()),
            _ => Ok(()),
        };
        if let Some(key) = self.cluster.as_ref().map(ObjectKey::of) {
            let cluster = &overview
                .cluster(&key)
                .with_context(|| format!("cluster {key} was deleted"))?
                .standing;
            check("cluster", cluster)?;
            if let Some(why) = &cluster.waiting_for {
                return Ok(Look::Waiting(format!("cluster {}: {why}", key.name)));
            }
        }
        // Machines that the user brings can be invited only once the command has ended.
        if let Some(key) = self
            .pool
            .as_ref()
            .filter(|pool| pool.spec.platform.type_ != PlatformType::None)
            .map(ObjectKey::of)
        {
            let pool = overview
                .pool(&key)
                .with_context(|| format!("pool {key} was deleted"))?;
            check("pool", &pool.standing)?;
            return Ok(pool.explain().map_or(Look::Done, Look::Waiting));
        }
        Ok(Look::Done)
    }
}

fn namespace_object(name: String) -> Namespace {
    Namespace {
        metadata: ObjectMeta {
            name: Some(name),
            ..ObjectMeta::default()
        },
        ..Namespace::default()
    }
}

async fn rehearse<K: Object + Resource<Scope = NamespaceResourceScope> + std::fmt::Debug>(
    management: &Connection,
    object: &K,
) -> Result<()> {
    let key = ObjectKey::of(object);
    let api = Api::<K>::namespaced(management.client().clone(), &key.namespace);
    match api
        .create(
            &PostParams {
                dry_run: true,
                ..PostParams::default()
            },
            object,
        )
        .await
    {
        Ok(_) => Ok(()),
        Err(kube::Error::Api(status)) if status.code == 409 => Err(anyhow!(
            "{} {key} exists already; choose another --name, or change it with kubectl",
            K::kind(&())
        )),
        Err(kube::Error::Api(status)) => Err(anyhow!(status.message)),
        Err(error) => Err(error.into()),
    }
}

/// Replaces one that an earlier cluster of this name left, but nothing of the user's.
async fn put_attachment<K: Object>(management: &Connection, object: &K) -> Result<()> {
    let key = ObjectKey::of(object);
    if let Some(live) = management.get::<K>(&key.namespace, &key.name).await? {
        let same_cluster = ObjectKey::annotated(&live, keys::CLUSTER)
            == ObjectKey::annotated(object, keys::CLUSTER);
        if !same_cluster || !live.labels().contains_key(GOES_WITH_CLUSTER) {
            bail!(
                "{} {key} exists and is not hostel's; delete it, or choose another --name",
                K::kind(&())
            );
        }
        management.delete(&live).await?;
    }
    management.create(object).await?;
    Ok(())
}

impl fmt::Display for Created {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, name) in [("cluster", &self.cluster), ("pool", &self.pool)] {
            name.iter()
                .try_for_each(|name| writeln!(f, "Created {kind} {}/{name}.", self.namespace))?;
        }
        match &self.cluster {
            Some(name) if self.ready => write!(
                f,
                "To use it: hostel create kubeconfig -n {} --name {name} > {name}.kubeconfig",
                self.namespace
            ),
            None if self.ready => Ok(()),
            _ => write!(f, "To follow it: hostel status --watch"),
        }
    }
}
