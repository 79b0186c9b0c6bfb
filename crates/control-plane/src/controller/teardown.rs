//! Deleting a cluster: pools first, since their machines need the control plane to leave it.

use std::time::Duration;

use hostel_api::{
    capi::{Machine, MachineDeployment, MachineSet},
    deletion::{PROTECTED, is_protected, leaves_orphans},
    hosted_cluster::HostedCluster,
    keys,
};
use hostel_reconcile::{Filter, Next, Object, ObjectKey, Result};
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
        // All that it has stays, as for any cluster whose object is lost.
        if leaves_orphans(cluster) {
            (self.management.remove_finalizer(cluster, keys::FINALIZER)).await?;
            return Ok(Next::Idle);
        }
        let mut left = self.delete_pools(cluster).await;
        if left.is_empty() {
            left = self.delete_machines(cluster).await?;
        }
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
        let pools = self.pools.of_cluster(&ObjectKey::of(cluster));
        // Admission refuses this deletion, unless the pool was protected a moment too late for that.
        if let Some(pool) = pools.iter().find(|pool| is_protected(pool.as_ref())) {
            return vec![format!(
                "protected NodePool {} to lose its annotation {PROTECTED}; until then nothing is removed",
                pool.name_any()
            )];
        }
        let mut left = Vec::new();
        for pool in pools {
            left.push(match self.management.delete(pool.as_ref()).await {
                Ok(()) => format!("NodePool {}", pool.name_any()),
                Err(error) => format!("NodePool {} ({error})", pool.name_any()),
            });
        }
        left
    }

    /// Deletes the machines of pools that were forced out, and returns what is left. They cannot wait
    /// for the namespace: a cloud's hosts are removed with credentials from the control plane.
    async fn delete_machines(&self, cluster: &HostedCluster) -> Result<Vec<String>> {
        let plane = objects::plane_name(cluster);
        let namespace = self.management.get::<Namespace>("", &plane).await?;
        if namespace.is_none_or(|namespace| !objects::belongs_to(&namespace, cluster)) {
            return Ok(Vec::new());
        }
        let mut left = self.delete_all::<MachineDeployment>(&plane, true).await?;
        left.extend(self.delete_all::<MachineSet>(&plane, true).await?);
        // A set would replace a Machine that it lost.
        if left.is_empty() {
            left = self.delete_all::<Machine>(&plane, false).await?;
        }
        Ok(left)
    }

    async fn delete_all<K: Object>(&self, plane: &str, guarded: bool) -> Result<Vec<String>> {
        let objects = match self.management.list::<K>(Filter::namespace(plane)).await {
            Err(error) if error.is_not_found() => Vec::new(),
            listed => listed?,
        };
        let mut left = Vec::new();
        for object in &objects {
            let deleted = match guarded {
                true => self.management.delete_guarded(object).await,
                false => self.management.delete(object).await,
            };
            let name = format!("{} {}", K::kind(&()), object.name_any());
            left.push(match deleted {
                Ok(()) => name,
                Err(error) => format!("{name} ({error})"),
            });
        }
        Ok(left)
    }

    /// Returns what is left.
    async fn delete_plane(&self, cluster: &HostedCluster) -> Result<Vec<String>> {
        let plane = objects::plane_name(cluster);
        let namespace = self.management.get::<Namespace>("", &plane).await?;
        // Two names can map to one namespace; then all that is in it is the other cluster's.
        let is_anothers = match &namespace {
            Some(namespace) => !objects::belongs_to(namespace, cluster),
            None => self.clusters.is_shut_out(&ObjectKey::of(cluster)),
        };
        if is_anothers {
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
            left.push(match self.management.delete_guarded(&namespace).await {
                Ok(()) => format!("namespace {plane}"),
                Err(error) => format!("namespace {plane} ({error})"),
            });
        }
        Ok(left)
    }
}
