//! Observes one hosted cluster, plans, and applies.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{FutureExt, future::select_all};
use hostel_api::{
    capacity_policy,
    capi::{Machine, MachineDeployment, MachineSet},
    hosted_cluster::HostedCluster,
    node_pool::{NodePool, UpgradeType},
};
use hostel_reconcile::{
    Cache, Connection, Controller, Guest, Guests, Next, ObjectKey, Queue, Result, Severity,
};
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::ResourceExt;
use parking_lot::Mutex;

use super::{
    fleet::Fleet,
    plan::{MAX_NOTES, Memory, Note, Plan, World, plan},
    settings::Settings,
    writes::{Targets, writes},
};
use crate::{
    admission::Admission, demand::pods::denial, packing::PodShape, pool_nodes::PoolNodes,
    surroundings::Surroundings,
};

/// Before each reconcile, so that a job's pods are planned together and a busy cluster costs little.
const DEBOUNCE: Duration = Duration::from_millis(500);
const RECHECK_CONNECTION: Duration = Duration::from_secs(2);

/// Serves every hosted cluster, until dropped.
pub async fn run(management: Connection, guests: Guests) {
    (guests.for_each_intact(|guest| serve(management.clone(), guest))).await;
}

async fn serve(management: Connection, guest: Guest) {
    // A cluster's pods are not watched until it has a pool to scale.
    let pools = management.cache::<NodePool>();
    let mut changes = pools.changes_of(&guest.key);
    while autoscaled(&pools, &guest).is_empty() {
        changes.next().await;
    }
    Autoscaler::new(management, guest).run().await;
}

fn autoscaled(pools: &Cache<NodePool>, guest: &Guest) -> Vec<Arc<NodePool>> {
    let mut pools = pools.of_cluster(&guest.key);
    pools.retain(|pool| {
        pool.spec.auto_scaling.is_some()
            && pool.platform().makes_machines()
            && pool.metadata.deletion_timestamp.is_none()
            && !pool.labels().contains_key(capacity_policy::LABEL)
    });
    pools
}

struct Autoscaler {
    management: Connection,
    guest: Guest,
    pool_nodes: PoolNodes,
    clusters: Cache<HostedCluster>,
    pools: Cache<NodePool>,
    deployments: Cache<MachineDeployment>,
    sets: Cache<MachineSet>,
    machines: Cache<Machine>,
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    daemon_sets: Cache<DaemonSet>,
    budgets: Cache<PodDisruptionBudget>,
    admission: Admission,
    surroundings: Surroundings,
    queue: Queue,
    memory: Arc<Mutex<Memory>>,
    /// Pods' UIDs, with what they have been told.
    told: Mutex<HashSet<(Option<String>, String)>>,
}

impl Autoscaler {
    fn new(management: Connection, guest: Guest) -> Self {
        let queue = Queue::new("autoscaler");
        let (waker, key) = (queue.clone(), guest.key.clone());
        let wake = Arc::new(move || waker.push(key.clone(), "watched object"));
        Self {
            pool_nodes: PoolNodes::new(&management),
            admission: Admission::new(guest.connection.clone()),
            surroundings: Surroundings::new(guest.connection.clone(), wake),
            queue,
            clusters: management.cache(),
            pools: management.cache(),
            deployments: management.cache(),
            sets: management.cache(),
            machines: management.cache(),
            nodes: guest.connection.cache(),
            pods: guest.connection.cache(),
            daemon_sets: guest.connection.cache(),
            budgets: guest.connection.cache(),
            memory: Arc::default(),
            told: Mutex::default(),
            management,
            guest,
        }
    }

    async fn run(&self) {
        let (cluster, plane) = (&self.guest.key, &self.guest.control_plane_namespace);
        let mut changes = [
            self.clusters.changes_of(cluster),
            self.pools.changes_of(cluster),
            self.deployments.changes_in(plane),
            self.sets.changes_in(plane),
            self.machines.changes_in(plane),
            self.pool_nodes.changes_in(plane),
            self.nodes.changes(),
            self.pods.changes(),
            self.daemon_sets.changes(),
            self.budgets.changes(),
        ];
        self.pool_nodes.ready().await;
        let queue = &self.queue;
        let notice_changes = async {
            loop {
                queue.push(self.guest.key.clone(), "watched object");
                select_all(changes.iter_mut().map(|it| it.next().boxed())).await;
            }
        };
        tokio::select! {
            () = notice_changes => {}
            () = Controller::on(queue.clone()).run(|_| self.reconcile()) => {}
        }
    }

    async fn reconcile(&self) -> Result<Next> {
        tokio::time::sleep(DEBOUNCE).await;

        // A removal must not be called off when its set has in fact been shrunk.
        (self
            .management
            .catch_up(&self.guest.control_plane_namespace))
        .await?;
        self.guest.connection.catch_up("").await?;
        let Some((world, targets)) = self.observe().await else {
            // What happened meanwhile is unknown, so no node has been unneeded all along.
            self.memory.lock().unneeded.clear();
            return Ok(Next::After(RECHECK_CONNECTION));
        };
        // Planning a large cluster takes long enough to hold up the other clusters' tasks.
        let memory = Arc::clone(&self.memory);
        let planning = tokio::task::spawn_blocking(move || {
            let plan = plan(&world, &mut memory.lock());
            (plan, world)
        });
        let Ok((plan, world)) = planning.await else {
            return Ok(Next::After(RECHECK_CONNECTION));
        };
        self.explain(&plan);
        (writes(&plan, &world, &targets)
            .apply_across(&self.management, Some(&self.guest.connection)))
        .await
    }

    /// `None` unless all that a decision rests on is up to date.
    async fn observe(&self) -> Option<(World, Targets)> {
        let is_live = self.pools.is_live()
            && self.deployments.is_live()
            && self.sets.is_live()
            && self.machines.is_live()
            && self.nodes.is_live()
            && self.pods.is_live()
            && self.daemon_sets.is_live()
            && self.budgets.is_live();
        let cluster = (self.clusters.find(&self.guest.key))
            .filter(|cluster| is_live && cluster.metadata.deletion_timestamp.is_none())?;
        let namespace = &self.guest.control_plane_namespace;
        let mut world = World {
            now: Timestamp::now(),
            settings: Settings::of(&cluster.spec),
            pools: Vec::new(),
            machines: self.machines.in_namespace(namespace),
            nodes: self.nodes.all(),
            pods: self.pods.all(),
            daemons: Vec::new(),
            context: Default::default(),
            budgets: self.budgets.all(),
        };
        let mut targets = Targets::new();
        for pool in autoscaled(&self.pools, &self.guest) {
            let (key, spec) = (ObjectKey::of(&*pool), &pool.spec);
            let fleet = match spec.management.upgrade_type {
                UpgradeType::Replace => {
                    (self.deployments.get(namespace, &key.name)).map(Fleet::Replace)
                }
                UpgradeType::InPlace => self.sets.get(namespace, &key.name).map(Fleet::InPlace),
            };
            let state = fleet
                .as_ref()
                .and_then(|it| it.state(&pool, &cluster, &world));
            let (Some(fleet), Some(mut state)) = (fleet, state) else {
                continue;
            };
            state.predicted = self.pool_nodes.predict(&pool, None, None);
            world.pools.push(state);
            targets.insert(key.name, (pool, fleet));
        }
        // A cluster in which no pod waits is asked nothing.
        let any_waits = world.pods.iter().any(|pod| denial(pod).is_some());
        let daemons = self
            .admission
            .of_daemons(if any_waits {
                self.daemon_sets.all()
            } else {
                Vec::new()
            })
            .await;
        let has_zones = world
            .pools
            .iter()
            .any(|it| it.predicted.as_ref().is_some_and(|it| it.zones.is_some()));
        world.context = self
            .surroundings
            .context(world.pods.iter().chain(&daemons), has_zones)?;
        world.daemons = daemons
            .iter()
            .filter_map(|it| PodShape::of_pod(it, &world.context).ok())
            .map(Arc::new)
            .collect();
        Some((world, targets))
    }

    /// Tells each pod once.
    fn explain(&self, plan: &Plan) {
        let mut told = self.told.lock();
        let before = std::mem::take(&mut *told);
        for Note {
            pod,
            reason,
            message,
        } in plan.notes.iter().take(MAX_NOTES)
        {
            let note = (pod.uid(), message.clone());
            if !before.contains(&note) {
                (self.guest.connection).event(&**pod, Severity::Normal, reason, message);
            }
            told.insert(note);
        }
    }
}
