//! Removes what the operator keeps because it knows no object for it.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use hostel_api::capi::Machine;
use hostel_api::hosted_cluster::recovery::DESTROY_HOST;
use hostel_api::hosted_cluster::{HostedCluster, PlatformType};
use hostel_api::keys;
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::{Connection, Filter, ObjectKey, plane_of};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use serde_json::json;

use super::{Target, left_of_cluster};
use crate::commands::create::manifests;
use crate::context::Context;
use crate::local_plane::LocalPlane;
use crate::unknown;

/// Removes the control plane and hosts that a cluster without a HostedCluster has left. Returns
/// whether there were any.
pub async fn destroy_cluster(
    management: &Connection,
    context: &Context,
    key: &ObjectKey,
    limit: Duration,
) -> Result<bool> {
    let plane = plane_of(key);
    let home = (LocalPlane::behind(context, management).await).map(|local| local.home);
    let namespace = match management.get::<Namespace>("", &plane).await {
        // Whoever may only delete HostedClusters has done all that they can.
        Err(error) if error.code == Some(403) => return Ok(false),
        found => found?,
    };
    let is_anothers =
        |it: &Namespace| ObjectKey::annotated(it, keys::CLUSTER).as_ref() != Some(key);
    let find = || unknown::find(&namespace, home.as_ref(), |it| it != plane);
    if namespace.as_ref().is_some_and(is_anothers) || find().await?.is_empty() {
        return Ok(false);
    }
    let clusters = management.list::<HostedCluster>(Filter::default()).await?;
    if clusters
        .iter()
        .any(|it| plane_of(&ObjectKey::of(it)) == plane)
    {
        return Ok(false);
    }

    let machines = management
        .list::<Machine>(Filter::namespace(&plane))
        .await?;
    let in_cloud = PlatformType::all().find(|platform| {
        let kind = (platform.describe().machine_kind)().kind;
        platform.describe().cloud.is_some()
            && machines
                .iter()
                .any(|it| it.spec.infrastructure_ref.kind == kind)
    });
    if let Some(platform) = in_cloud {
        bail!(
            "cluster {key} has left machines on {platform}, which only its own roles can remove; \
         first bring back its HostedCluster, from its manifest or with `hostel restore`"
        );
    }

    // The operator destroys only on a deletion, so it is given a HostedCluster to delete. The pause
    // keeps it from starting anything meanwhile.
    let mut users = Namespace::default();
    users.metadata.name = Some(key.namespace.clone());
    if management
        .get::<Namespace>("", &key.namespace)
        .await?
        .is_none()
    {
        management.create(&users).await?;
    }
    let version = DEFAULT_VERSION.to_string();
    let mut stand_in = manifests::hosted_cluster(key, &version, PlatformType::None);
    stand_in.spec.paused_until = Some("true".to_owned());
    stand_in.finalizers_mut().push(keys::FINALIZER.to_owned());
    management.create(&stand_in).await?;
    super::destroy::<HostedCluster>(management, key, limit, left_of_cluster).await?;

    let hosts_are_gone = async {
        while find().await?.iter().any(|it| !it.hosts.is_empty()) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(true)
    };
    let waited = tokio::time::timeout(limit, hosts_are_gone).await;
    waited.context("its hosts are still there; see `hostel status`, and run this again")?
}

/// Removes a host that has no Machine. Returns whether its cluster reports such a host.
pub async fn destroy_host(management: &Connection, cluster: &str, host: &Target) -> Result<bool> {
    let (key, name) = (ObjectKey::new(&host.namespace, cluster), &host.name);
    let cluster = management.get::<HostedCluster>(&key.namespace, &key.name);
    let cluster = (cluster.await?).with_context(|| {
        format!("there is no cluster {key}; `hostel destroy cluster` removes all that it has left")
    })?;
    let is_kept = |it: &HostedCluster| it.status.iter().any(|it| it.unknown_hosts.contains(name));
    if !is_kept(&cluster) {
        let plane = plane_of(&key);
        ensure!(
            management.get::<Machine>(&plane, name).await?.is_none(),
            "host {name} has a Machine; `kubectl -n {plane} delete machine {name}` drains and replaces it"
        );
        return Ok(false);
    }
    (host.confirmation).ask(format_args!(
        "Destroy host {name} of cluster {key}, without a drain?"
    ))?;
    let order = |host: Option<&str>| json!({"metadata": {"annotations": {DESTROY_HOST: host}}});
    management.patch(&cluster, order(Some(name))).await?;
    let clusters = management
        .cache_where::<HostedCluster>(Filter::name(&key.name).in_namespace(&key.namespace));
    let removed = async {
        let mut changes = clusters.changes();
        clusters.ready().await;
        while clusters.find(&key).is_some_and(|it| is_kept(&it)) {
            changes.next().await;
        }
    };
    (tokio::time::timeout(host.timeout, removed).await).with_context(|| {
        format!("host {name} is still there; see `hostel status`, and run this again")
    })?;
    management.patch(&cluster, order(None)).await?;
    Ok(true)
}
