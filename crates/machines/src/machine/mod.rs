//! The Machine controller: links Nodes, writes status, and walks a deleted Machine through its stages.
//! Provider calls are left to [`crate::host`].

mod cause;
pub mod deletion;
pub mod node;
pub mod plan;
mod removal;
pub mod status;
mod volumes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hostel_api::keys;
use hostel_reconcile::node_problem::Reports;
use hostel_reconcile::{Controller, Guest, Next, ObjectKey, Result, plane_of};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::json;

use self::deletion::Stage;
use self::node::{NodeObservation, expected_name};
use self::removal::Remover;
use self::status::Observed;
use crate::csr::Obstacles;
use crate::host::Hosts;
use crate::objects::is_deleting;
use crate::set::plan::SUPERSEDED_ANNOTATION;
use crate::world::{A_WORKER_EACH, World, node_of, tenancy};

pub const FINALIZER: &str = "machine.cluster.x-k8s.io";

const DELETION_POLL: Duration = Duration::from_secs(2);

struct Reconciler<'a> {
    world: &'a World,
    hosts: &'a Hosts<'a>,
    obstacles: &'a Obstacles,
    remover: Remover<'a>,
}

pub async fn run(world: &World, hosts: &Hosts<'_>, obstacles: &Obstacles) {
    let (all, of_node) = (world.by_namespace(), world.by_node());
    let (on_set, on_cluster) = (all.clone(), all.clone());
    let queue = hosts.reported.clone();
    let wake = move |namespace: &str, node: Option<&str>| {
        let machines = match node {
            Some(node) => of_node.keys(&ObjectKey::new(namespace, node)),
            None => all(namespace),
        };
        machines
            .into_iter()
            .for_each(|machine| queue.push(machine, "Node"));
    };
    let on_report = wake.clone();
    let follow_reports = |guest: Guest| {
        let wake = on_report.clone();
        Reports::of(&guest.connection)
            .on_change(move |node| wake(&guest.control_plane_namespace, Some(node)));
        std::future::pending()
    };
    let reconciler = Reconciler {
        world,
        hosts,
        obstacles,
        remover: Remover::new(world),
    };
    let controller = Controller::on(hosts.reported.clone())
        .reconciles(&world.machines)
        .watches_changes(&world.sets, move |old, new| match old.zip(new) {
            Some((old, new))
                if old.annotations().get(SUPERSEDED_ANNOTATION)
                    != new.annotations().get(SUPERSEDED_ANNOTATION) =>
            {
                on_set(&new.namespace().unwrap_or_default())
            }
            _ => Vec::new(),
        })
        .watches(&world.clusters, move |cluster| {
            on_cluster(&plane_of(&ObjectKey::of(cluster)))
        })
        .sharded(world.shard(), tenancy(&world.machines))
        .rate_limited()
        .workers(A_WORKER_EACH);
    tokio::join!(
        world.follow_nodes(wake),
        world.guests.for_each(follow_reports),
        controller.run(|key| reconciler.reconcile(key))
    );
}

impl Reconciler<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        let Self { world, hosts, .. } = self;
        let Some(machine) = world.machines.find(&key) else {
            self.remover.forget(&key);
            self.obstacles.forget(&key);
            return Ok(Next::Idle);
        };
        let host = hosts.report(&machine);
        if let Some(plan) = plan::prepare(&machine, host.as_ref()) {
            return plan.apply(&world.management).await;
        }

        // A Node that cannot be read must not be taken for deleted, which would skip its drain.
        let own = ObjectKey::new("", expected_name(&machine).unwrap_or_default());
        let nodes = (world.live_nodes(&key.namespace)).filter(|it| it.malformed(&own).is_none());
        let node = nodes.as_ref().and_then(|nodes| node_of(&machine, nodes));
        let grace_period = if nodes.is_some() {
            None
        } else {
            world.grace_period(&key.namespace)
        };
        let set = world.set_of(&machine);
        let (cause, silent_in) = cause::find(world, self.obstacles, &machine, Timestamp::now());
        let observed = Observed {
            machine: &machine,
            host: host.as_ref(),
            node: match (&node, &nodes, grace_period) {
                (Some(node), ..) => NodeObservation::Present(node),
                (None, Some(_), _) => NodeObservation::Absent,
                (None, None, Some(_)) => NodeObservation::Awaited,
                (None, None, None) => NodeObservation::Unreachable,
            },
            cause: cause.as_deref(),
            superseded: set
                .is_some_and(|set| set.annotations().contains_key(SUPERSEDED_ANNOTATION)),
            cluster_is_going: is_deleting(&*machine) && world.cluster_is_going(&key.namespace),
        };
        let plan = plan::plan(&machine, &observed, &self.remover, Timestamp::now).await;
        let writes_status = plan.status.is_some();
        let next = plan.apply(&world.management).await?;
        let is_deleting = is_deleting(&*machine);
        if let Some(node) = node.filter(|_| !is_deleting) {
            self.annotate(&key, node).await?;
        }
        // Such a write holds nothing but what the Machine's cluster says.
        let quotes_cluster = match is_deleting {
            true => (world.machines.find(&key))
                .is_some_and(|it| Stage::reached(&it) == Stage::reached(&machine)),
            false => machine.node_name().is_some() || cause.is_some(),
        };
        if writes_status
            && quotes_cluster
            && let Some(guest) = world.guests.in_namespace(&key.namespace)
        {
            guest.throttle_status_writes().await;
        }
        let wait = is_deleting
            .then_some(DELETION_POLL)
            .or(grace_period)
            .or(silent_in);
        Ok(wait.map_or(next, Next::After))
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
}
