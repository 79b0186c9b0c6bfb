//! Looks for hosts that have no Machine. One whose Machine was deleted, as when someone took off
//! its finalizer, is removed. Any other may have lost it by accident, and is kept and reported.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use hostel_api::capi::Machine;
use hostel_api::conditions::Conditions;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::hosted_cluster::recovery::{DESTROY_HOST, UNKNOWN_HOSTS};
use hostel_api::keys;
use hostel_reconcile::{Controller, Next, ObjectKey, Queue, plane_of};
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Driver, Problem, WHILE_CHANGING, call, contract, id_of};
use crate::objects::{is_deleting, leaves_orphans};
use crate::provider::{MachineId, Provider, Providers, Removal};
use crate::set;
use crate::world::{A_WORKER_EACH, World, exists, has_finalizer};

const INTERVAL: Duration = Duration::from_secs(300);
/// How long a deletion is remembered, for a provider that does not answer at first.
const MEMORY: Duration = Duration::from_secs(3600);
const CONNECTING: Duration = Duration::from_secs(30);
const HOSTS_NAMED: usize = 20;

/// The deletions that this process has seen, and when.
#[derive(Default)]
struct Deletions {
    machines: HashMap<MachineId, Instant>,
    /// Of HostedClusters, by control plane namespace.
    clusters: HashMap<String, Instant>,
}

struct Sweep<'a> {
    world: &'a World,
    deletions: Arc<Mutex<Deletions>>,
    /// The hosts that are kept, by infrastructure kind. It is held during a report, so that a
    /// kind's older finding cannot be written after another's newer one.
    kept: tokio::sync::Mutex<HashMap<String, BTreeSet<MachineId>>>,
}

#[derive(PartialEq)]
enum Outcome {
    Settled,
    Removing,
    Kept,
}

pub async fn run(world: &World, providers: &Providers, driver: Driver) {
    let queue = Queue::<String>::new("host-sweep");
    let kinds: Vec<_> = providers.0.keys().map(|(_, kind)| kind.clone()).collect();
    kinds
        .iter()
        .for_each(|kind| queue.push(kind.clone(), "start"));
    let sweep = &Sweep {
        world,
        deletions: Arc::default(),
        kept: Default::default(),
    };
    sweep.subscribe(&queue, kinds);
    let sweep_kind = |kind: String| async move {
        let mut next = Next::After(INTERVAL);
        for registered in providers.0.values().filter(|it| it.machine.kind == kind) {
            if sweep.sweep(&kind, &registered.provider).await? == Removal::InProgress {
                next = Next::After(WHILE_CHANGING);
            } else if driver == Driver::ClusterApi {
                contract::release_orphans(world, &registered.machine).await?;
            }
        }
        Ok::<_, Problem>(next)
    };
    Controller::on(queue)
        .workers(A_WORKER_EACH)
        .run(sweep_kind)
        .await;
}

fn internal(error: hostel_reconcile::Error) -> Problem {
    Problem::new("InternalError", error)
}

/// A cluster without the finalizer never took over what is in its control plane namespace.
fn is_torn_down(cluster: &HostedCluster) -> bool {
    is_deleting(cluster) && has_finalizer(cluster, keys::FINALIZER) && !leaves_orphans(cluster)
}

impl Sweep<'_> {
    fn subscribe(&self, queue: &Queue<String>, kinds: Vec<String>) {
        let (on_machine, deletions, known) = (queue.clone(), self.deletions.clone(), kinds.clone());
        self.world.machines.on_change(move |old, new| {
            // After an orderly deletion there is nothing to find, but one look covers a burst of them.
            if let (Some(gone), None) = (old, new)
                && known.contains(&gone.spec.infrastructure_ref.kind)
            {
                if is_deleting(gone) {
                    (deletions.lock().machines).insert(id_of(gone), Instant::now());
                }
                on_machine.push_after(
                    gone.spec.infrastructure_ref.kind.clone(),
                    WHILE_CHANGING,
                    "Machine",
                );
            }
        });
        let (on_cluster, deletions) = (queue.clone(), self.deletions.clone());
        self.world.clusters.on_change(move |old, new| {
            if let Some(cluster) = new {
                let (plane, clusters) = (
                    plane_of(&ObjectKey::of(cluster)),
                    &mut deletions.lock().clusters,
                );
                if is_torn_down(cluster) {
                    clusters.insert(plane, Instant::now());
                } else if !is_deleting(cluster) {
                    clusters.remove(&plane);
                }
            }
            let relevant = |cluster: Option<&HostedCluster>| {
                let order = cluster.and_then(|it| it.annotations().get(DESTROY_HOST).cloned());
                let restoring = cluster.is_some_and(HostedCluster::is_restoring);
                (cluster.is_some_and(is_torn_down), restoring, order)
            };
            if relevant(old) != relevant(new) {
                kinds
                    .iter()
                    .for_each(|kind| on_cluster.push(kind.clone(), "HostedCluster"));
            }
        });
    }

    async fn sweep(&self, kind: &str, provider: &Arc<dyn Provider>) -> Result<Removal, Problem> {
        let lister = Arc::clone(provider);
        let mut hosts = call(async move { lister.list().await }).await?;
        hosts.retain(|id| self.world.sweeps(&id.namespace));
        let outcomes = join_all(hosts.iter().map(|id| self.judge(provider, id))).await;
        let outcomes = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
        {
            let Deletions { machines, clusters } = &mut *self.deletions.lock();
            machines.retain(|_, seen| seen.elapsed() < MEMORY);
            clusters.retain(|_, seen| seen.elapsed() < MEMORY);
        }
        let kept = std::iter::zip(hosts, &outcomes).filter(|it| *it.1 == Outcome::Kept);
        self.report(kind, kept.map(|it| it.0).collect()).await?;
        Ok(if outcomes.contains(&Outcome::Removing) {
            Removal::InProgress
        } else {
            Removal::Gone
        })
    }

    fn has_machine(&self, id: &MachineId) -> bool {
        let machine = self.world.machines.get(&id.namespace, &id.name);
        machine.is_some_and(|machine| id_of(&machine).uid == id.uid)
    }

    async fn judge(
        &self,
        provider: &Arc<dyn Provider>,
        id: &MachineId,
    ) -> Result<Outcome, Problem> {
        let world = self.world;
        let owns = |machine: &Machine| id_of(machine).uid == id.uid;
        if self.has_machine(id) {
            return Ok(Outcome::Settled);
        }
        // The cache may be behind, so the server is asked.
        let stored = world.management.get(&id.namespace, &id.name).await;
        if stored.map_err(internal)?.is_some_and(|it| owns(&it)) {
            return Ok(Outcome::Settled);
        }
        let Some(why) = self.reason_to_remove(id) else {
            return Ok(Outcome::Kept);
        };
        let (provider, host) = (Arc::clone(provider), id.clone());
        if call(async move { provider.delete(&host).await }).await? == Removal::InProgress {
            return Ok(Outcome::Removing);
        }
        tracing::info!("removed the host of {id}: {why}");
        self.delete_node(id).await;
        Ok(Outcome::Settled)
    }

    fn reason_to_remove(&self, id: &MachineId) -> Option<&'static str> {
        let clusters = self.world.clusters_of(&id.namespace);
        let mut staying = clusters.iter().filter(|it| !is_deleting(&***it)).peekable();
        let sets = self.world.sets.in_namespace(&id.namespace);
        let deletions = self.deletions.lock();
        if deletions.machines.contains_key(id) {
            Some("its Machine was deleted")
        } else if staying.peek().is_none() {
            let deleted = deletions.clusters.contains_key(&id.namespace);
            deleted.then_some("its cluster was deleted")
        } else if staying.any(|it| it.annotations().get(DESTROY_HOST) == Some(&id.name)) {
            Some("`hostel destroy host` asked for it")
        } else {
            // A set that was restored or made anew has another UID, and so has given out other names.
            // One whose data was rolled back gives a name out twice, so a host that was kept stays so.
            let is_reported = |cluster: &Arc<HostedCluster>| {
                (cluster.status.iter()).any(|status| status.unknown_hosts.contains(&id.name))
            };
            let made = sets.iter().any(|it| set::plan::has_made(it, &id.name))
                && !exists(&self.world.machines, &id.namespace, &id.name)
                && !clusters.iter().any(is_reported);
            made.then_some("its MachineSet is there, and its Machine no longer")
        }
    }

    /// A Node that stays is only untidy, so a failure is not retried.
    async fn delete_node(&self, id: &MachineId) {
        let world = self.world;
        // Just after a start, the operator has yet to connect.
        let connected = async {
            while !world.cluster_is_going(&id.namespace) {
                let guest = world.guests.in_namespace(&id.namespace);
                match guest.zip(world.live_nodes(&id.namespace)) {
                    None => tokio::time::sleep(WHILE_CHANGING).await,
                    found => return found,
                }
            }
            None
        };
        let Ok(Some((guest, nodes))) = tokio::time::timeout(CONNECTING, connected).await else {
            return;
        };
        for node in nodes.all() {
            if node.annotations().get(keys::NODE_MACHINE) == Some(&id.name)
                && !exists(&world.machines, &id.namespace, &id.name)
                && let Err(error) = guest.connection.delete(&*node).await
            {
                tracing::warn!("the Node of {id} stays: {error}");
            }
        }
    }

    /// Names the hosts that are kept in the log, and in a condition of their cluster if they have one.
    async fn report(&self, kind: &str, hosts: BTreeSet<MachineId>) -> Result<(), Problem> {
        let mut by_plane = BTreeMap::<String, BTreeSet<String>>::new();
        let mut kept = self.kept.lock().await;
        let before = kept.insert(kind.to_owned(), hosts.clone());
        for id in hosts.difference(&before.unwrap_or_default()) {
            tracing::warn!("host {id} has no Machine, and is kept; see `hostel status`");
        }
        // A restore may have brought Machines back since another kind's last sweep.
        for id in kept.values().flatten().filter(|id| !self.has_machine(id)) {
            (by_plane.entry(id.namespace.clone()).or_default()).insert(id.name.clone());
        }
        for cluster in self.world.clusters.all() {
            let key = ObjectKey::of(&*cluster);
            let (plane, status) = (plane_of(&key), cluster.status.as_ref());
            // One that is not published may only share the namespace's name.
            let Some(status) = status.filter(|it| it.kubeconfig.is_some()) else {
                continue;
            };
            let hosts = by_plane.remove(&plane).unwrap_or_default();
            if hosts.iter().eq(&status.unknown_hosts) || !self.world.sweeps(&plane) {
                continue;
            }
            let mut list = Conditions::new(
                &status.conditions,
                cluster.metadata.generation,
                Timestamp::now(),
            );
            match hosts.is_empty() {
                true => list.remove(UNKNOWN_HOSTS),
                false => list.set(UNKNOWN_HOSTS, true, "NoMachine", message(&key, &hosts)),
            }
            let mut status = status.clone();
            status.unknown_hosts = hosts.into_iter().collect();
            status.conditions = list.into_vec();
            let written = self.world.management.patch_status(&*cluster, &status);
            written.await.map_err(internal)?;
        }
        Ok(())
    }
}

fn message(cluster: &ObjectKey, hosts: &BTreeSet<String>) -> String {
    let mut names = Vec::from_iter(hosts.iter().take(HOSTS_NAMED).cloned());
    if hosts.len() > HOSTS_NAMED {
        names.push(format!("and {} more", hosts.len() - HOSTS_NAMED));
    }
    format!(
        "these hosts have no Machine, and are kept: {}; drain each one's node, and remove it with \
         `hostel destroy host -n {} --cluster-name {} --name HOST`",
        names.join(", "),
        cluster.namespace,
        cluster.name
    )
}
