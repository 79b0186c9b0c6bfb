//! Printing manifests, or creating them and waiting for the result.

use std::fmt;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys;
use hostel_api::node_pool::NodePool;
use hostel_api::version::Release;
use hostel_reconcile::one_line;
use hostel_reconcile::{Connection, Object, ObjectKey};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde_json::json;

use super::manifests::{FOR_INFRA, GOES_WITH_CLUSTER};
use crate::context::{Context, Intent};
use crate::local_plane::LocalPlane;
use crate::output::{self, Format, OutputArgs};
use hostel_fleet::{Feed, Look, Overview, Standing, State};

#[derive(clap::Args)]
pub struct Submit {
    /// Print the manifests, and change nothing
    #[arg(long, conflicts_with = "wait")]
    pub render: bool,
    /// With --render, print the Secrets too
    #[arg(long, requires = "render")]
    render_sensitive: bool,
    /// Make every check, list what would be created, and create nothing
    #[arg(long, conflicts_with_all = ["render", "wait"])]
    pub dry_run: bool,
    /// Wait until the cluster and its nodes are ready
    #[arg(long)]
    wait: bool,
    /// How long --wait waits
    #[arg(long, default_value = "15m", value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Clone, Default)]
pub struct Manifests {
    pub config_maps: Vec<ConfigMap>,
    pub secrets: Vec<Secret>,
    pub cluster: Option<HostedCluster>,
    pub pools: Vec<NodePool>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Created {
    namespace: String,
    cluster: Option<String>,
    pools: Vec<String>,
    /// Known only with `--wait`.
    ready: bool,
    dry_run: bool,
}

impl Submit {
    pub async fn carry_out(&self, manifests: Manifests, context: &Context) -> Result<()> {
        if self.render {
            return self.render(&manifests);
        }
        let management = self.connect(context).await?;
        self.admit(&manifests, &management, context).await?;
        if self.dry_run {
            return self.output.print(&self.result(&manifests));
        }
        self.send(&manifests, &management).await
    }

    pub fn render(&self, manifests: &Manifests) -> Result<()> {
        if !self.render_sensitive && !manifests.secrets.is_empty() {
            output::note(
                "The cluster refers to Secrets that are left out; --render-sensitive prints them too.",
            );
        }
        output::print(self.rendered(manifests)?)
    }

    pub async fn connect(&self, context: &Context) -> Result<Connection> {
        context
            .management(if self.dry_run {
                Intent::Read
            } else {
                Intent::Change
            })
            .await
    }

    /// Tries everything before anything is made, so that a refusal leaves no half of a cluster. That takes a namespace.
    pub async fn admit(
        &self,
        manifests: &Manifests,
        management: &Connection,
        context: &Context,
    ) -> Result<()> {
        if let Some(cluster) = &manifests.cluster {
            if LocalPlane::behind(context, management).await.is_some() {
                context
                    .toolchain()?
                    .check_version(cluster.spec.release.image.parse::<Release>()?.version)
                    .await?;
            }
            let namespace = manifests.namespace();
            if !self.dry_run {
                match management.create(&namespace_object(namespace)).await {
                    // A user who may not create namespaces may still have this one.
                    Err(error) if !error.is_conflict() && error.code != Some(403) => {
                        return Err(error.into());
                    }
                    _ => {}
                }
            } else if matches!(management.get::<Namespace>("", &namespace).await, Ok(None)) {
                output::note(format_args!(
                    "The API server cannot check the objects, as there is no namespace {namespace} yet."
                ));
                return Ok(());
            }
            rehearse(management, cluster).await?;
        }
        for pool in &manifests.pools {
            rehearse(management, pool).await?;
        }
        Ok(())
    }

    pub async fn send(&self, manifests: &Manifests, management: &Connection) -> Result<()> {
        manifests.create(management).await?;
        if self.wait {
            let feed = Feed::open(management, Some(&manifests.namespace())).await?;
            feed.wait(self.timeout, crate::output::note, |overview| {
                manifests.progress(overview)
            })
            .await?;
        }
        self.output.print(&self.result(manifests))
    }

    pub fn result(&self, manifests: &Manifests) -> Created {
        Created {
            namespace: manifests.namespace(),
            cluster: manifests.cluster.as_ref().map(ResourceExt::name_any),
            pools: manifests.pools.iter().map(ResourceExt::name_any).collect(),
            ready: self.wait,
            dry_run: self.dry_run,
        }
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
        items.extend(manifests.pools.iter().map(|pool| json!(pool)));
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
            .or_else(|| self.pools.first()?.namespace())
            .unwrap_or_default()
    }

    async fn create(&self, management: &Connection) -> Result<()> {
        let is_missing = |earlier: bool, what: &str, key: ObjectKey| {
            if earlier {
                output::note(format_args!(
                    "An earlier run made {what} {key}; it stays as it is."
                ));
            }
            !earlier
        };
        if let Some(cluster) = &self.cluster
            && is_missing(
                made_earlier(management, cluster).await?,
                "cluster",
                ObjectKey::of(cluster),
            )
        {
            for map in &self.config_maps {
                put_attachment(management, map).await?;
            }
            for secret in &self.secrets {
                put_attachment(management, secret).await?;
            }
            management.create(cluster).await?;
        }
        for pool in &self.pools {
            if is_missing(
                made_earlier(management, pool).await?,
                "pool",
                ObjectKey::of(pool),
            ) {
                management.create(pool).await?;
            }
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
            if let Some(why) = cluster
                .waiting_for
                .as_ref()
                .filter(|_| cluster.state != State::Asleep)
            {
                return Ok(Look::Waiting(format!("cluster {}: {why}", key.name)));
            }
        }
        // Machines that the user brings can be invited only once the command has ended.
        for key in self
            .pools
            .iter()
            .filter(|pool| pool.platform().makes_machines())
            .map(ObjectKey::of)
        {
            let pool = overview
                .pool(&key)
                .with_context(|| format!("pool {key} was deleted"))?;
            check("pool", &pool.standing)?;
            if let Some(why) = pool.explain() {
                return Ok(Look::Waiting(why));
            }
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

/// Whether an interrupted `create cluster aws` got as far as this object.
async fn made_earlier<K: Object>(management: &Connection, object: &K) -> Result<bool> {
    let (Some(infra_id), key) = (object.labels().get(FOR_INFRA), ObjectKey::of(object)) else {
        return Ok(false);
    };
    let live = management.get::<K>(&key.namespace, &key.name).await?;
    Ok(live.is_some_and(|live| {
        live.labels().get(FOR_INFRA) == Some(infra_id) && live.meta().deletion_timestamp.is_none()
    }))
}

async fn rehearse<K: Object + Resource<Scope = NamespaceResourceScope> + std::fmt::Debug>(
    management: &Connection,
    object: &K,
) -> Result<()> {
    if made_earlier(management, object).await? {
        return Ok(());
    }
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
        let verb = if self.dry_run {
            "Would create"
        } else {
            "Created"
        };
        for (kind, names) in [("cluster", self.cluster.as_slice()), ("pool", &self.pools)] {
            names
                .iter()
                .try_for_each(|name| writeln!(f, "{verb} {kind} {}/{name}.", self.namespace))?;
        }
        match &self.cluster {
            _ if self.dry_run => Ok(()),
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
