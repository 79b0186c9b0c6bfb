//! The Machine controller: links Nodes, writes status, and walks a deleted Machine through its stages.
//! Provider calls are left to [`crate::host`].

mod cause;
pub mod deletion;
pub mod node;
pub mod status;
mod volumes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hostel_api::capi::condition;
use hostel_api::keys;
use hostel_reconcile::drain::{self, Drain};
use hostel_reconcile::node_problem::Reports;
use hostel_reconcile::{Guest, Next, ObjectKey, Pace, Result, Severity, describe, plane_of, quote};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use self::deletion::Stage;
use self::node::{Sighting, belongs_to, expected_name};
use self::status::{HostReport, Observed};
use crate::csr::Obstacles;
use crate::host::Hosts;
use crate::objects::{deadline, is_deleting};
use crate::set::plan::SUPERSEDED_ANNOTATION;
use crate::world::{A_WORKER_EACH, World, held, node_of, queue_changes, tenancy};

pub const FINALIZER: &str = "machine.cluster.x-k8s.io";
/// Annotation that names the template from which the Machine's infrastructure object is made.
pub const CLONED_FROM_ANNOTATION: &str = "cluster.x-k8s.io/cloned-from-name";

const DELETION_POLL: Duration = Duration::from_secs(2);
const DRAIN_PASS_LIMIT: Duration = Duration::from_secs(30);
const DEFAULT_NODE_DELETION_SECONDS: i32 = 10;
/// How long a cluster that answers may refuse to delete a Node. The timeout above counts from the
/// Machine's deletion, so after a slow drain it would leave the Node behind at the first error.
const REFUSALS_TOLERATED: Duration = Duration::from_secs(60);
const UNREACHABLE: &str = "the cluster cannot be reached";

struct Controller<'a> {
    world: &'a World,
    hosts: &'a Hosts<'a>,
    obstacles: &'a Obstacles,
    /// The drains that are under way.
    drains: Mutex<HashMap<ObjectKey, Drain>>,
    /// When deleting each Machine's Node first failed.
    refused_since: Mutex<HashMap<ObjectKey, Instant>>,
}

pub async fn run(world: &World, hosts: &Hosts<'_>, obstacles: &Obstacles) {
    let queue = &hosts.reported;
    queue_changes(&world.machines, queue);
    let wake = {
        let (queue, machines) = (queue.clone(), world.machines.clone());
        move |namespace: &str, node: Option<&str>| {
            let machines = machines.in_namespace(namespace);
            let concerned = machines
                .iter()
                .filter(|machine| node.is_none() || expected_name(machine) == node);
            concerned.for_each(|machine| queue.push(ObjectKey::of(&**machine)));
        }
    };
    let on_set = wake.clone();
    world.sets.on_change(move |old, new| {
        if let (Some(old), Some(new)) = (old, new)
            && old.annotations().get(SUPERSEDED_ANNOTATION)
                != new.annotations().get(SUPERSEDED_ANNOTATION)
        {
            on_set(&new.namespace().unwrap_or_default(), None);
        }
    });
    let on_cluster = wake.clone();
    world
        .clusters
        .on_touch(move |cluster| on_cluster(&plane_of(&ObjectKey::of(cluster)), None));

    let on_report = wake.clone();
    let follow_reports = |guest: Guest| {
        let wake = on_report.clone();
        Reports::of(&guest.connection)
            .on_change(move |node| wake(&guest.control_plane_namespace, Some(node)));
        std::future::pending()
    };

    let controller = Controller {
        world,
        hosts,
        obstacles,
        drains: Mutex::default(),
        refused_since: Mutex::default(),
    };
    let (tenancy, pace) = (tenancy(&world.machines), Pace::default());
    let pass = |key| pace.pass(key, |key| controller.reconcile(key));
    tokio::join!(
        world.follow_nodes(wake),
        world.guests.for_each(follow_reports),
        world.shard().run(queue, A_WORKER_EACH, tenancy, pass)
    );
}

impl Controller<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        let Self { world, hosts, .. } = self;
        let Some(mut machine) = held(world, world.machines.find(&key), FINALIZER).await? else {
            self.refused_since.lock().remove(&key);
            self.drains.lock().remove(&key);
            self.obstacles.forget(&key);
            return Ok(Next::Idle);
        };
        let host = hosts.report(&machine);
        if let (Some(HostReport::Found(instance)), None) = (&host, &machine.spec.provider_id) {
            let patch = json!({"spec": {"providerID": instance.provider_id}});
            machine = world.management.patch_unchanged(&machine, patch).await?;
        }

        // A Node that cannot be read must not pass for deleted, which would skip its drain.
        let own = ObjectKey::new("", expected_name(&machine).unwrap_or_default());
        let nodes = (world.live_nodes(&key.namespace)).filter(|it| it.malformed(&own).is_none());
        let node = nodes.as_ref().and_then(|nodes| node_of(&machine, nodes));
        let patience = if nodes.is_some() {
            None
        } else {
            world.patience(&key.namespace)
        };
        let set = world.set_of(&machine);
        let (cause, silent_in) = cause::find(world, self.obstacles, &machine, Timestamp::now());
        let observed = Observed {
            machine: &machine,
            host: host.as_ref(),
            node: match (&node, &nodes, patience) {
                (Some(node), ..) => Sighting::Present(node),
                (None, Some(_), _) => Sighting::Absent,
                (None, None, Some(_)) => Sighting::Awaited,
                (None, None, None) => Sighting::Unreachable,
            },
            cause: cause.as_deref(),
            superseded: set
                .is_some_and(|set| set.annotations().contains_key(SUPERSEDED_ANNOTATION)),
            cluster_is_going: is_deleting(&machine) && world.cluster_is_going(&key.namespace),
        };
        if is_deleting(&machine) {
            return self.delete(&key, &observed).await;
        }

        let (status, changes_at) = status::status(&observed, None, Timestamp::now());
        let written = world.management.patch_status(&machine, &status).await?;
        if let Some(node) = node {
            self.annotate(&key, node).await?;
        }
        if written.is_some() && (machine.node_name().is_some() || cause.is_some()) {
            self.made_news(&key).await;
        }
        Ok((patience.or(silent_in)).map_or(Next::at(changes_at), Next::After))
    }

    /// After a write of nothing but what the Machine's cluster says.
    async fn made_news(&self, machine: &ObjectKey) {
        if let Some(guest) = self.world.guests.in_namespace(&machine.namespace) {
            guest.made_news().await;
        }
    }

    async fn annotate(&self, machine: &ObjectKey, node: Arc<Node>) -> Result<()> {
        let wanted = [
            (keys::NODE_MACHINE, &machine.name),
            (keys::NODE_MACHINE_NAMESPACE, &machine.namespace),
        ];
        if wanted
            .iter()
            .any(|(key, value)| node.annotations().get(*key) != Some(value))
            && let Some(guest) = self.world.guests.in_namespace(&machine.namespace)
        {
            let patch = json!({"metadata": {"annotations": HashMap::from(wanted)}});
            guest.connection.patch(&*node, patch).await?;
        }
        Ok(())
    }

    async fn delete(&self, key: &ObjectKey, observed: &Observed<'_>) -> Result<Next> {
        let (management, machine) = (&self.world.management, observed.machine);
        let reached = Stage::reached(machine);
        let mut stage = Stage::pending(reached.unwrap_or(Stage::Drain), observed, Timestamp::now());
        let gave_up_draining = reached == Some(Stage::Drain) && stage > Stage::Drain;
        let waiting_for = loop {
            match stage {
                Stage::Drain => match self.drain(key, observed).await {
                    Ok(()) => {
                        stage = Stage::pending(Stage::DetachVolumes, observed, Timestamp::now())
                    }
                    Err(left) => break format!("draining: {left}"),
                },
                Stage::DetachVolumes => match self.detach(key, observed).await {
                    Ok(()) => stage = Stage::pending(Stage::DeleteHost, observed, Timestamp::now()),
                    Err(left) => {
                        break format!("waiting for the Node's volumes to be detached: {left}");
                    }
                },
                Stage::DeleteHost => match observed.host {
                    Some(HostReport::Problem { message, .. }) => {
                        break format!("cannot remove the host: {message}");
                    }
                    _ => break "removing the host".to_owned(),
                },
                Stage::DeleteNode => match self.delete_node(key, observed).await {
                    Ok(()) => {
                        management.remove_finalizer(machine, FINALIZER).await?;
                        return Ok(Next::Idle);
                    }
                    Err(why) => break format!("cannot delete the Node: {}", quote(&why)),
                },
            }
        };
        let (status, _) = status::status(observed, Some((stage, &waiting_for)), Timestamp::now());
        let written = management.patch_status(machine, &status).await?;
        if written.is_some() && reached == Some(stage) {
            self.made_news(key).await;
        }
        if let Some(last) = machine
            .condition(condition::DELETING)
            .filter(|_| gave_up_draining)
        {
            let message = format!("went on without finishing {}", last.message);
            management.event(machine, Severity::Warning, "DrainAbandoned", message);
        }
        Ok(Next::After(DELETION_POLL))
    }

    /// One pass. The error says what is left.
    async fn drain(&self, key: &ObjectKey, observed: &Observed<'_>) -> Result<(), String> {
        let (Sighting::Present(node), Some(guest)) = (
            observed.node,
            self.world.guests.in_namespace(&key.namespace),
        ) else {
            return Err(UNREACHABLE.to_owned());
        };
        if node.spec.as_ref().and_then(|spec| spec.unschedulable) != Some(true) {
            let cordon = json!({"spec": {"unschedulable": true}});
            guest
                .connection
                .patch(node, cordon)
                .await
                .map_err(|error| quote(&error.to_string()))?;
        }
        let options = drain::Options {
            unreachable: observed.kubelet_is_dead(),
        };
        let name = node.name_any();
        let _turn = tokio::time::timeout(DRAIN_PASS_LIMIT, guest.turn_to_drain())
            .await
            .map_err(|_| "waiting for other Nodes of the cluster")?;
        let mut drain = self.drains.lock().remove(key).unwrap_or_default();
        let pass = drain.pass(guest.connection.client(), &name, &options);
        let outcome = tokio::time::timeout(DRAIN_PASS_LIMIT, pass).await;
        self.drains.lock().insert(key.clone(), drain);
        match outcome {
            Ok(Ok(progress)) if progress.is_done() => Ok(()),
            Ok(Ok(progress)) => Err(progress.to_string()),
            Ok(Err(error)) => Err(quote(&describe(&error))),
            Err(_) => Err(UNREACHABLE.to_owned()),
        }
    }

    /// The error says what is left.
    async fn detach(&self, key: &ObjectKey, observed: &Observed<'_>) -> Result<(), String> {
        let (Sighting::Present(node), Some(guest)) = (
            observed.node,
            self.world.guests.in_namespace(&key.namespace),
        ) else {
            return Err(UNREACHABLE.to_owned());
        };
        let check = volumes::are_detached(&guest.connection, node);
        match tokio::time::timeout(DRAIN_PASS_LIMIT, check).await {
            Ok(outcome) => outcome.map_err(|left| quote(&left)),
            Err(_) => Err(UNREACHABLE.to_owned()),
        }
    }

    async fn delete_node(&self, key: &ObjectKey, observed: &Observed<'_>) -> Result<(), String> {
        let machine = observed.machine;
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
                Sighting::Awaited => true,
                Sighting::Unreachable => false,
                Sighting::Present(_) | Sighting::Absent => refused.elapsed() < REFUSALS_TOLERATED,
            };
            if may_pass || due.is_none_or(|due| Timestamp::now() < due) {
                return Err(why);
            }
            tracing::warn!("Node {name} of Machine {key} is left behind: {why}");
            Ok(())
        })
    }
}
