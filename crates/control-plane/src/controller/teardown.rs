//! Deleting a cluster: pools first, since their machines need the control plane to leave it.

use std::time::Duration;

use hostel_api::{hosted_cluster::HostedCluster, keys};
use hostel_reconcile::{Next, ObjectKey, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use super::{Controller, objects};
use crate::status;

const RECHECK: Duration = Duration::from_secs(5);

impl Controller {
    pub(super) async fn tear_down(&self, cluster: &HostedCluster) -> Result<Next> {
        if !cluster
            .finalizers()
            .iter()
            .any(|finalizer| finalizer == keys::FINALIZER)
        {
            return Ok(Next::Idle);
        }
        let mut left = self.delete_pools(cluster).await;
        let in_cloud = |finalizer: &String| finalizer == keys::CLOUD_FINALIZER;
        if left.is_empty() && cluster.finalizers().iter().any(in_cloud) {
            left.push("its resources on AWS".to_owned());
        }
        if left.is_empty() {
            left = self.delete_plane(cluster).await?;
        }
        if left.is_empty() {
            self.management
                .remove_finalizer(cluster, keys::FINALIZER)
                .await?;
            tracing::info!("HostedCluster {} is deleted", ObjectKey::of(cluster));
            return Ok(Next::Idle);
        }
        let waits = format!("waiting for {}", left.join(", "));
        self.report(cluster, |cluster| {
            status::deleting(cluster, &waits, Timestamp::now())
        })
        .await?;
        Ok(Next::After(RECHECK))
    }

    /// Returns what is left.
    async fn delete_pools(&self, cluster: &HostedCluster) -> Vec<String> {
        let key = ObjectKey::of(cluster);
        let mut left = Vec::new();
        for pool in self.pools.of_cluster(&key) {
            left.push(match self.management.delete(pool.as_ref()).await {
                Ok(()) => format!("NodePool {}", pool.name_any()),
                Err(error) => format!("NodePool {} ({error})", pool.name_any()),
            });
        }
        left
    }

    /// Returns what is left.
    async fn delete_plane(&self, cluster: &HostedCluster) -> Result<Vec<String>> {
        let plane = objects::plane_name(cluster);
        let namespace = self.management.get::<Namespace>("", &plane).await?;
        // Two names can map to one namespace; then all that is in it is the other cluster's.
        if namespace
            .as_ref()
            .is_some_and(|namespace| !objects::belongs_to(namespace, cluster))
        {
            return Ok(Vec::new());
        }
        let mut left = Vec::new();
        let kubeconfig = self.secrets.get(
            &cluster.namespace().unwrap_or_default(),
            &status::kubeconfig_name(cluster),
        );
        if let Some(secret) =
            kubeconfig.filter(|secret| objects::belongs_to(secret.as_ref(), cluster))
        {
            left.extend(
                self.management
                    .delete(secret.as_ref())
                    .await
                    .err()
                    .map(|error| format!("the kubeconfig ({error})")),
            );
        }
        left.extend(
            self.runtime
                .remove(&plane)
                .await
                .err()
                .map(|error| format!("the control plane ({error})")),
        );
        if let Some(namespace) = namespace {
            left.push(match self.management.delete(&namespace).await {
                Ok(()) => format!("namespace {plane}"),
                Err(error) => format!("namespace {plane} ({error})"),
            });
        }
        Ok(left)
    }
}
