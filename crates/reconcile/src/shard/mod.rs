//! The part of a fleet that one operator serves.
//!
//! Caches stay whole, so that another shard's cluster never looks deleted. Only reconciles are held back.

mod metrics;
mod roster;
mod selector;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{FutureExt, future::pending};
use hostel_api::{hosted_cluster::HostedCluster, node_pool::NodePool};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet, time::Instant};

use self::roster::Roster;
pub use self::selector::{LabelSelector, SelectorError};
use crate::{
    Cache, Connection, Next, ObjectKey, OfCluster, Queue, QueueKey, plane_of,
    queue::{Cause, Reconcile},
};

/// When to ask again whether a cluster that the cache lacks is really gone.
const RECHECK: Duration = Duration::from_secs(5);

/// The hosted cluster that some work is for.
#[derive(Clone, Debug)]
pub enum Tenancy {
    /// If there is no such cluster, every shard does the work.
    Cluster(ObjectKey),
    /// By control plane namespace. If that is no cluster's, every shard does work that is `ending`,
    /// so that deletions finish, and none does the rest, which two must not do at once.
    Plane { namespace: String, ending: bool },
}

impl Tenancy {
    pub fn of_cluster(cluster: &HostedCluster) -> Self {
        Self::Cluster(ObjectKey::of(cluster))
    }

    pub fn of_pool(pool: &NodePool) -> Self {
        Self::Cluster(pool.cluster())
    }

    /// Of an object in a control plane namespace.
    pub fn in_plane(object: &impl Resource) -> Self {
        Self::Plane {
            namespace: object.namespace().unwrap_or_default(),
            ending: object.meta().deletion_timestamp.is_some(),
        }
    }
}

/// Cheap to clone. The default serves every cluster.
#[derive(Clone, Default)]
pub struct Shard(Option<Arc<Part>>);

struct Part {
    selector: LabelSelector,
    management: Connection,
    clusters: Cache<HostedCluster>,
    roster: watch::Receiver<Roster>,
    /// Dropping the set ends the task in it.
    _clock: JoinSet<()>,
}

impl Connection {
    /// The same connection and caches, for controllers that serve only the HostedClusters that
    /// `selector` matches. One that comes to match is left alone for `handover` first.
    pub async fn for_shard(&self, selector: LabelSelector, handover: Duration) -> Self {
        let clusters = self.cache::<HostedCluster>();
        clusters.ready().await;
        let (sender, roster) = watch::channel(Roster::default());
        let (on_cluster, cache, wanted) = (sender.clone(), clusters.clone(), selector.clone());
        clusters.on_touch(move |cluster| {
            let key = ObjectKey::of(cluster);
            // Read anew, since the watch and our own writes may announce changes out of order.
            on_cluster.send_if_modified(|roster| {
                roster.note(&key, cache.find(&key).as_deref(), &wanted, handover)
            });
        });
        let mut clock = JoinSet::new();
        clock.spawn(take_over_when_due(sender));
        let mut sharded = self.clone();
        sharded.shard = Shard(Some(Arc::new(Part {
            selector,
            management: self.clone(),
            clusters,
            roster,
            _clock: clock,
        })));
        sharded
    }

    pub fn shard(&self) -> &Shard {
        &self.shard
    }
}

async fn take_over_when_due(roster: watch::Sender<Roster>) {
    let mut changes = roster.subscribe();
    loop {
        let due = changes.borrow_and_update().next_due();
        tokio::select! {
            _ = changes.changed() => {}
            () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                roster.send_modify(Roster::take_over_due);
            }
        }
    }
}

impl Shard {
    pub fn serves(&self, tenancy: &Tenancy) -> bool {
        self.0.as_ref().is_none_or(|part| part.serves(tenancy))
    }

    /// Adds `hostel_cluster_served` to the metrics. Call it once, when this process leads.
    pub fn publish_metrics(&self) {
        if let Some(part) = &self.0 {
            let served = metrics::Served(part.roster.clone());
            crate::metrics::registry().register_collector(Box::new(served));
        }
    }
}

type TenancyOf<'a, Key> = Box<dyn Fn(&Key) -> Option<Tenancy> + Send + Sync + 'a>;

/// See [`Controller::sharded`](crate::Controller::sharded).
pub(crate) struct Sharding<'a, Key> {
    pub shard: Shard,
    pub tenancy: TenancyOf<'a, Key>,
    pub release: Box<dyn Fn(&Key) + Send + Sync + 'a>,
}

impl<Key> Default for Sharding<'_, Key> {
    fn default() -> Self {
        Self {
            shard: Shard::default(),
            tenancy: Box::new(|_| None),
            release: Box::new(|_| {}),
        }
    }
}

impl<Key: QueueKey> Sharding<'_, Key> {
    pub async fn run<'a>(
        &self,
        queue: &Queue<Key>,
        workers: usize,
        reconcile: &(dyn Fn(Key, Cause) -> Reconcile<'a> + Sync),
    ) {
        let Some(part) = &self.shard.0 else {
            return queue.run(workers, reconcile).await;
        };
        // Whether each key was served at its last reconcile.
        let seen = Mutex::new(HashMap::<Key, bool>::new());
        let (seen, tenancy, release) = (&seen, &self.tenancy, &self.release);
        let mut changes = part.roster.clone();
        let requeue = async {
            while changes.changed().await.is_ok() {
                seen.lock().retain(|key, served| {
                    let now = tenancy(key).map(|tenancy| part.serves(&tenancy));
                    if now != Some(*served) {
                        queue.push(key.clone(), "handover");
                    }
                    now.is_some()
                });
            }
        };
        let if_served = move |key: Key, cause| {
            async move {
                let Some(tenancy) = tenancy(&key) else {
                    seen.lock().remove(&key);
                    return reconcile(key, cause).await;
                };
                // Set first, so that a cluster that arrives from here on queues the key again.
                seen.lock().insert(key.clone(), false);
                if part.serves(&tenancy) && !part.is_certain(&tenancy).await {
                    return Ok(Next::After(RECHECK));
                }
                seen.lock().insert(key.clone(), true);
                tokio::select! {
                    biased;
                    () = part.lost(&tenancy) => {}
                    outcome = async { reconcile(key.clone(), cause).await } => return outcome,
                }
                seen.lock().insert(key.clone(), false);
                release(&key);
                Ok(Next::Idle)
            }
            .boxed()
        };
        tokio::join!(queue.run(workers, &if_served), requeue);
    }
}

impl Part {
    /// `None` where there seems to be no such cluster.
    fn selects(&self, tenancy: &Tenancy) -> Option<bool> {
        let (known, unreadable) = match tenancy {
            Tenancy::Cluster(key) => (
                self.roster.borrow().serves_cluster(key),
                self.clusters.malformed(key),
            ),
            Tenancy::Plane { namespace, .. } => {
                let known = self.roster.borrow().serves_plane(namespace);
                let unreadable = known.is_none().then(|| self.clusters.all_malformed());
                let mut unreadable = unreadable.into_iter().flatten();
                let found = unreadable
                    .find(|it| plane_of(&ObjectKey::from_meta(&it.metadata)) == *namespace);
                (known, found)
            }
        };
        known.or(unreadable.map(|it| self.selector.matches(it.metadata.labels.as_ref())))
    }

    fn serves(&self, tenancy: &Tenancy) -> bool {
        let orphans = !matches!(tenancy, Tenancy::Plane { ending: false, .. });
        self.selects(tenancy).unwrap_or(orphans)
    }

    /// False if the cluster seems gone but may only be late, and then another shard's.
    async fn is_certain(&self, tenancy: &Tenancy) -> bool {
        match tenancy {
            _ if self.selects(tenancy).is_some() => true,
            Tenancy::Cluster(ObjectKey { namespace, name }) => {
                let found = self.management.get::<HostedCluster>(namespace, name).await;
                matches!(found, Ok(None))
            }
            Tenancy::Plane { .. } => self.clusters.is_live(),
        }
    }

    async fn lost(&self, tenancy: &Tenancy) {
        let mut changes = self.roster.clone();
        while self.serves(tenancy) {
            if changes.changed().await.is_err() {
                pending::<()>().await;
            }
        }
    }
}
