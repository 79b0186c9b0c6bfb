//! Brings the restored Nodes and the Machines that exist now into agreement.

use std::collections::{HashMap, HashSet};

use anyhow::{Context as _, Result, bail};
use hostel_api::{
    capi::{Machine, MachineSet, SKIP_DRAIN_ANNOTATION, condition},
    hosted_cluster::HostedCluster,
    keys::{self, handshake},
    node_pool::NodePool,
    node_update::NodeUpdate,
};
use hostel_reconcile::{Connection, Filter, ObjectKey, describe};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;
use serde_json::json;

use super::{
    Restore,
    objects::{UNCONFIRMED, resume_deployments},
};

fn is_unconfirmed(machine: &Machine) -> bool {
    machine.annotations().contains_key(UNCONFIRMED) && machine.spec.provider_id.is_some()
}

fn has_failed(machine: &Machine) -> bool {
    let phase = machine.status.as_ref().and_then(|it| it.phase.as_deref());
    phase == Some("Failed")
}

/// Whether its host runs, and its controller has looked for its Node.
fn is_accounted_for(machine: &Machine) -> bool {
    let node = machine.condition(condition::NODE_READY);
    machine.is(condition::INFRASTRUCTURE_READY)
        && node.is_some_and(|node| node.reason != "ConnectionDown")
}

impl Restore<'_> {
    /// Keeps repair away from the Machines whose Nodes the backup does not have.
    pub(super) async fn mark_later_machines(&self) -> Result<()> {
        let saved = self.contents.others.iter().filter(|it| it.is::<Machine>());
        let joined = saved.filter(|it| !it.object.data["status"]["nodeRef"].is_null());
        let joined = HashSet::<String>::from_iter(joined.map(|it| it.object.name_any()));
        for machine in self.machines().await? {
            if machine.node_name().is_some() && !joined.contains(&machine.name_any()) {
                let patch =
                    json!({"metadata": {"annotations": {keys::JOINED_AFTER_BACKUP: "true"}}});
                self.plane.management.patch(&machine, patch).await?;
            }
        }
        Ok(())
    }

    /// Returns the Machines that it deleted.
    pub(super) async fn settle_machines(
        &self,
        cluster: &HostedCluster,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<String>> {
        let management = self.plane.management;
        let answered = self.wait("news of the machines", async || {
            let machines = self.machines().await?;
            let mut awaited = (machines.iter().filter(|it| is_unconfirmed(it)))
                .filter(|it| !has_failed(it) && !is_accounted_for(it));
            match awaited.next() {
                Some(machine) => bail!("nothing is known of Machine {}", machine.name_any()),
                None => Ok(()),
            }
        });
        warnings.extend(answered.await.err().map(|error| error.to_string()));

        // The cluster's address may be private, and the restore is complete without its Nodes.
        let uncompared = |error: anyhow::Error| {
            let cause = describe(error.as_ref());
            format!("its Nodes could not be compared with its Machines: {cause}")
        };
        let paused = self.pause_outdated_pools(cluster, warnings).await;
        warnings.extend(paused.err().map(uncompared));

        let mut deleted = Vec::new();
        for machine in self.machines().await? {
            if is_unconfirmed(&machine) && has_failed(&machine) {
                let annotations = json!({SKIP_DRAIN_ANNOTATION: "true"});
                let patch = json!({"metadata": {"annotations": annotations}});
                management
                    .delete(&management.patch(&machine, patch).await?)
                    .await?;
                deleted.push(machine.name_any());
            } else if machine.annotations().contains_key(UNCONFIRMED) {
                let patch = json!({"metadata": {"annotations": {UNCONFIRMED: null}}});
                management.patch(&machine, patch).await?;
            }
        }
        resume_deployments(&self.plane).await?;

        let matched = self.match_nodes(cluster, warnings).await;
        warnings.extend(matched.err().map(uncompared));
        warnings.dedup();
        Ok(deleted)
    }

    async fn machines(&self) -> Result<Vec<Machine>> {
        let filter = Filter::namespace(&self.plane.namespace);
        Ok(self.plane.management.list(filter).await?)
    }

    async fn match_nodes(&self, cluster: &HostedCluster, warnings: &mut Vec<String>) -> Result<()> {
        let guest = self.guest(cluster).await?;
        // A Machine exists before its Node does, so a Node that joins now is never taken for stale.
        let nodes = guest.list::<Node>(Filter::default()).await?;
        let machines = self.machines().await?;
        for node in &nodes {
            let is_gone = |name: &String| machines.iter().all(|it| it.name_any() != *name);
            if !(node.annotations().get(keys::NODE_MACHINE)).is_some_and(is_gone) {
                continue;
            }
            // Such a Node is from data that was kept, and its host may well be running.
            let created = node.creation_timestamp().map(|time| time.0);
            if created >= Some(self.backup.manifest.created) {
                warnings.push(format!(
                    "node {} joined after the backup and has no Machine; it is kept until `hostel destroy host`",
                    node.name_any()
                ));
            } else {
                guest.delete(node).await?;
            }
        }
        for machine in machines
            .iter()
            .filter(|it| it.metadata.deletion_timestamp.is_none())
        {
            if let Some(node) = machine.node_name()
                && nodes.iter().all(|it| it.name_any() != node)
                && guest.get::<Node>("", node).await?.is_none()
            {
                warnings.push(format!(
                    "node {node} joined after the backup; reboot it, or replace it with \
                     `kubectl -n {} delete machine {}`",
                    self.plane.namespace,
                    machine.name_any()
                ));
            }
        }
        Ok(())
    }

    /// An InPlace pool that was made again from the backup would take nodes that were updated
    /// since back to the backup's revision.
    async fn pause_outdated_pools(
        &self,
        cluster: &HostedCluster,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let (management, mut machines) = (self.plane.management, self.machines().await?);
        machines.retain(|machine| is_unconfirmed(machine) && !has_failed(machine));
        let nodes = self
            .guest(cluster)
            .await?
            .list::<Node>(Filter::default())
            .await?;
        let revisions: HashMap<_, _> = (nodes.iter())
            .filter_map(|node| Some((node.name_any(), NodeUpdate::of(node).current?)))
            .collect();
        let sets = management.list::<MachineSet>(Filter::namespace(&self.plane.namespace));
        for set in sets.await? {
            let known = [handshake::TARGET, handshake::CURRENT].map(|it| set.annotations().get(it));
            let Some(key) =
                ObjectKey::annotated(&set, keys::NODE_POOL).filter(|_| known[0].is_some())
            else {
                continue;
            };
            let restored = machines
                .iter()
                .filter(|it| ObjectKey::annotated(*it, keys::NODE_POOL).as_ref() == Some(&key));
            let mut running = restored.filter_map(|it| revisions.get(it.node_name()?));
            if running.any(|revision| !known.contains(&Some(revision)))
                && let Some(pool) = management
                    .get::<NodePool>(&key.namespace, &key.name)
                    .await?
            {
                management
                    .patch(&pool, json!({"spec": {"pausedUntil": "true"}}))
                    .await?;
                warnings.push(format!(
                    "the nodes of pool {key} were updated after the backup, so it is paused; \
                     apply its present manifests, then remove its spec.pausedUntil"
                ));
            }
        }
        Ok(())
    }

    async fn guest(&self, cluster: &HostedCluster) -> Result<Connection> {
        let name = cluster
            .status
            .as_ref()
            .and_then(|it| it.kubeconfig.as_ref());
        let name = &name.context("it has no kubeconfig")?.name;
        let namespace = cluster.namespace().unwrap_or_default();
        let secret = self
            .plane
            .management
            .get::<Secret>(&namespace, name)
            .await?;
        let text = secret.and_then(|secret| secret.data?.remove("kubeconfig"));
        let text = text.context("it has no kubeconfig")?;
        Ok(Connection::from_kubeconfig(&String::from_utf8_lossy(&text.0)).await?)
    }
}
