//! Drains and deletes the Node of a Machine that is being deleted.

use std::collections::HashMap;
use std::time::Duration;

use hostel_reconcile::drain::{self, Drain};
use hostel_reconcile::{Guest, ObjectKey, describe, quote};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::node::{NodeObservation, belongs_to, expected_name};
use super::plan::NodeRemoval;
use super::status::Observed;
use super::volumes;
use crate::objects::deadline;
use crate::world::World;

const ATTEMPT_LIMIT: Duration = Duration::from_secs(30);
const DEFAULT_NODE_DELETION_SECONDS: i32 = 10;
/// How long a cluster that answers may refuse to delete a Node. The timeout above counts from the
/// Machine's deletion, so after a slow drain it would leave the Node behind at the first error.
const REFUSALS_TOLERATED: Duration = Duration::from_secs(60);
const UNREACHABLE: &str = "the cluster cannot be reached";

pub(super) struct Remover<'a> {
    world: &'a World,
    /// The drains that are under way.
    drains: Mutex<HashMap<ObjectKey, Drain>>,
    /// When deleting each Machine's Node first failed.
    refused_since: Mutex<HashMap<ObjectKey, Instant>>,
}

impl<'a> Remover<'a> {
    pub fn new(world: &'a World) -> Self {
        Self {
            world,
            drains: Mutex::default(),
            refused_since: Mutex::default(),
        }
    }

    pub fn forget(&self, machine: &ObjectKey) {
        self.refused_since.lock().remove(machine);
        self.drains.lock().remove(machine);
    }

    fn reach<'n>(&self, observed: &Observed<'n>) -> Result<(&'n Node, Guest), String> {
        let namespace = observed.machine.namespace().unwrap_or_default();
        match (observed.node, self.world.guests.in_namespace(&namespace)) {
            (NodeObservation::Present(node), Some(guest)) => Ok((node, guest)),
            _ => Err(UNREACHABLE.to_owned()),
        }
    }
}

impl NodeRemoval for Remover<'_> {
    async fn drain(&self, observed: &Observed<'_>) -> Result<(), String> {
        let (node, guest) = self.reach(observed)?;
        if node.spec.as_ref().and_then(|spec| spec.unschedulable) != Some(true) {
            let cordon = json!({"spec": {"unschedulable": true}});
            guest
                .connection
                .patch(node, cordon)
                .await
                .map_err(|error| quote(&error.to_string()))?;
        }
        let key = &ObjectKey::of(observed.machine);
        let options = drain::Options {
            unreachable: observed.kubelet_is_dead(),
        };
        let name = node.name_any();
        let _turn = tokio::time::timeout(ATTEMPT_LIMIT, guest.turn_to_drain())
            .await
            .map_err(|_| "waiting for other Nodes of the cluster")?;
        let mut drain = self.drains.lock().remove(key).unwrap_or_default();
        let attempt = drain.attempt(guest.connection.client(), &name, &options);
        let outcome = tokio::time::timeout(ATTEMPT_LIMIT, attempt).await;
        self.drains.lock().insert(key.clone(), drain);
        match outcome {
            Ok(Ok(progress)) if progress.is_done() => Ok(()),
            Ok(Ok(progress)) => Err(progress.to_string()),
            Ok(Err(error)) => Err(quote(&describe(&error))),
            Err(_) => Err(UNREACHABLE.to_owned()),
        }
    }

    async fn detach_volumes(&self, observed: &Observed<'_>) -> Result<(), String> {
        let (node, guest) = self.reach(observed)?;
        let check = volumes::are_detached(&guest.connection, node);
        match tokio::time::timeout(ATTEMPT_LIMIT, check).await {
            Ok(outcome) => outcome.map_err(|left| quote(&left)),
            Err(_) => Err(UNREACHABLE.to_owned()),
        }
    }

    async fn delete_node(&self, observed: &Observed<'_>) -> Result<(), String> {
        let (machine, key) = (observed.machine, &ObjectKey::of(observed.machine));
        let Some(name) = expected_name(machine).filter(|_| !observed.cluster_is_going) else {
            return Ok(());
        };
        // Asks the server, because the Node may have registered a moment before its host went.
        let attempt = async {
            let guest = self
                .world
                .guests
                .in_namespace(&key.namespace)
                .ok_or(UNREACHABLE)?;
            let node = guest
                .connection
                .get::<Node>("", name)
                .await
                .map_err(|error| error.to_string())?;
            match node.filter(|node| belongs_to(node, machine)) {
                Some(node) => guest
                    .connection
                    .delete(&node)
                    .await
                    .map_err(|error| error.to_string()),
                None => Ok(()),
            }
        };
        attempt.await.or_else(|why| {
            let seconds = machine
                .spec
                .deletion
                .as_ref()
                .and_then(|timeouts| timeouts.node_deletion_timeout_seconds);
            let since = machine.metadata.deletion_timestamp.as_ref();
            let due = since.and_then(|since| {
                deadline(since.0, seconds.or(Some(DEFAULT_NODE_DELETION_SECONDS)))
            });
            let mut refused_since = self.refused_since.lock();
            let refused = refused_since
                .entry(key.clone())
                .or_insert_with(Instant::now);
            let may_pass = match observed.node {
                NodeObservation::Awaited => true,
                NodeObservation::Unreachable => false,
                NodeObservation::Present(_) | NodeObservation::Absent => {
                    refused.elapsed() < REFUSALS_TOLERATED
                }
            };
            if may_pass || due.is_none_or(|due| Timestamp::now() < due) {
                return Err(why);
            }
            tracing::warn!("Node {name} of Machine {key} is left behind: {why}");
            Ok(())
        })
    }
}
