//! A connection to every hosted cluster of this shard that has published a kubeconfig, and does not sleep.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroU32,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::OptionFuture};
use hostel_api::{
    hosted_cluster::{HostedCluster, sleep::SleepState},
    keys, names,
};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use tokio::{
    sync::{Semaphore, SemaphorePermit, watch},
    task::JoinSet,
};

use crate::{
    Cache, Connection, Controller, Next, ObjectKey, RateLimiter, Referenced, Result, Shard,
    plane_of, rate_limit,
};

const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(5);
/// Annotation on a HostedCluster with the memory that its watched objects may take.
const WATCH_LIMIT: &str = "hostel.dev/watch-limit-mib";
const DEFAULT_WATCH_MIB: u32 = 256;
/// CPU time a second, and the burst: half a core, after five seconds of a whole one.
const CPU_MICROSECONDS: (u32, u32) = (500_000, 2_500_000);
/// Status writes a second, and the burst.
const STATUS_WRITES: (u32, u32) = (20, 1000);
/// Drains at a time. Their evictions take half of the requests that may be open.
const DRAINS: usize = 4;

/// One hosted cluster. What comes from its `connection` is untrusted.
#[derive(Clone)]
pub struct Guest {
    /// The HostedCluster.
    pub key: ObjectKey,
    pub control_plane_namespace: String,
    pub connection: Connection,
    /// See [`HostedCluster::is_recovering`]. The connection is made anew when this changes, so
    /// that no cache or timer outlasts a restore.
    pub recovering: bool,
    /// Its nodes are being removed for sleep, so none may be bought or updated.
    is_draining: bool,
    /// Tells this connection from the one that replaces it.
    digest: String,
    allowance: Arc<Allowance>,
}

/// A cluster's part of what all of them share.
struct Allowance {
    cpu: Arc<RateLimiter>,
    status_writes: RateLimiter,
    drains: Semaphore,
}

impl Guest {
    fn new(key: ObjectKey, connection: Connection, digest: String) -> Self {
        Self {
            control_plane_namespace: plane_of(&key),
            key,
            connection,
            recovering: false,
            is_draining: false,
            digest,
            allowance: Arc::new(Allowance {
                cpu: Arc::new(RateLimiter::new(CPU_MICROSECONDS.0, CPU_MICROSECONDS.1)),
                status_writes: RateLimiter::new(STATUS_WRITES.0, STATUS_WRITES.1),
                drains: Semaphore::new(DRAINS),
            }),
        }
    }

    /// Counts a write to the management cluster that this cluster caused, and waits if there were many.
    pub async fn throttle_status_writes(&self) {
        self.allowance.status_writes.take(1).await;
    }

    /// Hold it during one attempt at a drain, so that evictions do not time out waiting for each other.
    pub async fn turn_to_drain(&self) -> Option<SemaphorePermit<'_>> {
        self.allowance.drains.acquire().await.ok()
    }
}

/// By control plane namespace and HostedCluster.
type Connected = BTreeMap<(String, ObjectKey), Guest>;

fn place(cluster: &ObjectKey) -> (String, ObjectKey) {
    (plane_of(cluster), cluster.clone())
}

/// Cheap to clone. It follows the HostedClusters until the last clone is dropped.
#[derive(Clone)]
pub struct Guests {
    connected: watch::Receiver<Connected>,
    /// Dropping the set ends the task in it.
    _task: Arc<JoinSet<()>>,
}

impl Guests {
    /// The entry of a kubeconfig Secret for pods of the management cluster, which a load
    /// balancer's allowed ranges may shut out.
    pub const INTERNAL_KUBECONFIG: &str = "internal-kubeconfig";

    /// The kubeconfig with which controllers reach `cluster` from where this process runs. `None`
    /// until it is published. A control plane that hostel does not run has only the administrator's.
    pub async fn kubeconfig(
        secrets: &Referenced<Secret>,
        cluster: &HostedCluster,
    ) -> Result<Option<Vec<u8>>> {
        let key = ObjectKey::of(cluster);
        let Some(admin) = cluster
            .status
            .as_ref()
            .and_then(|it| it.kubeconfig.as_ref())
        else {
            return Ok(None);
        };
        let own = secrets
            .get(&plane_of(&key), keys::OPERATOR_KUBECONFIG_SECRET)
            .await?;
        // Two names can map to one namespace.
        let secret = match own
            .filter(|it| ObjectKey::annotated(&**it, keys::CLUSTER).as_ref() == Some(&key))
        {
            None => secrets.get(&key.namespace, &admin.name).await?,
            own => own,
        };
        let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        Ok(secret.and_then(|secret| {
            let data = secret.data.as_ref()?;
            let internal = data.get(Self::INTERNAL_KUBECONFIG).filter(|_| in_pod);
            Some(internal.or(data.get("kubeconfig"))?.0.clone())
        }))
    }

    pub fn new(management: &Connection) -> Self {
        let (connected, receiver) = watch::channel(Connected::new());
        let tracker = Tracker {
            shard: management.shard().clone(),
            clusters: management.cache(),
            secrets: management.referenced(),
            connected,
        };
        let mut task = JoinSet::new();
        task.spawn(tracker.run());
        Self {
            connected: receiver,
            _task: Arc::new(task),
        }
    }

    /// `None` also just after start-up, and in another shard: only the HostedCluster's absence shows that a cluster is gone.
    pub fn get(&self, cluster: &ObjectKey) -> Option<Guest> {
        self.connected.borrow().get(&place(cluster)).cloned()
    }

    pub fn in_namespace(&self, control_plane_namespace: &str) -> Option<Guest> {
        let connected = self.connected.borrow();
        let first = (control_plane_namespace.to_owned(), ObjectKey::default());
        let (_, guest) = connected.range(first..).next()?;
        (guest.control_plane_namespace == control_plane_namespace).then(|| guest.clone())
    }

    /// [`Self::for_each`], for controllers that add, remove or disturb nodes. It leaves out a cluster
    /// while its data is lost or being restored, and while it falls asleep.
    pub async fn for_each_intact<Task>(&self, serve: impl Fn(Guest) -> Task)
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        let if_intact = |guest: Guest| {
            OptionFuture::from((!guest.recovering && !guest.is_draining).then(|| serve(guest)))
        };
        self.for_each(|guest| if_intact(guest).map(drop)).await;
    }

    /// Runs `serve` for every guest, each in a task of its own and within its share of
    /// the CPU. The task is dropped when its cluster goes, and started anew when its kubeconfig changes or it panics.
    pub async fn for_each<Task>(&self, serve: impl Fn(Guest) -> Task)
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        let mut connected = self.connected.clone();
        let (mut tasks, mut pauses) = (JoinSet::new(), JoinSet::new());
        // With the digest of the connection that each task has.
        let mut serving = HashMap::<_, (String, tokio::task::AbortHandle)>::new();
        loop {
            // Collected first, since `serve` may look guests up.
            let unserved: Vec<Guest> = {
                let guests = connected.borrow_and_update();
                serving.retain(|place, (digest, task)| {
                    let current = guests.get(place).is_some_and(|it| it.digest == *digest);
                    if !current {
                        task.abort();
                    }
                    current
                });
                let unserved = guests.iter().filter(|it| !serving.contains_key(it.0));
                unserved.map(|(_, guest)| guest.clone()).collect()
            };
            for guest in unserved {
                let (place, digest) = (place(&guest.key), guest.digest.clone());
                let cpu = Arc::clone(&guest.allowance.cpu);
                let task = tasks.spawn(rate_limit::within(cpu, serve(guest).boxed()));
                serving.insert(place, (digest, task));
            }
            tokio::select! {
                changed = connected.changed() => if changed.is_err() {
                    return;
                },
                Some(ended) = tasks.join_next() => if let Err(error) = ended && error.is_panic() {
                    // Its place is held by a pause, after which it is served anew.
                    for (_, task) in serving.values_mut().filter(|(_, task)| task.id() == error.id()) {
                        *task = pauses.spawn(tokio::time::sleep(PAUSE_AFTER_PANIC));
                    }
                },
                Some(Ok((id, ()))) = pauses.join_next_with_id() => serving.retain(|_, (_, task)| task.id() != id),
            }
        }
    }
}

struct Tracker {
    shard: Shard,
    clusters: Cache<HostedCluster>,
    secrets: Referenced<Secret>,
    connected: watch::Sender<Connected>,
}

impl Tracker {
    async fn run(self) {
        let readers = self.clusters.by_kubeconfig();
        Controller::new("guests")
            .reconciles(&self.clusters)
            .references(&self.secrets, move |secret| readers.keys(secret))
            .sharded(&self.shard, self.clusters.tenancy())
            .releasing(|key| self.replace(key, None))
            .workers(4)
            .run(|key| self.connect(key))
            .await;
    }

    async fn connect(&self, key: ObjectKey) -> Result<Next> {
        let cluster = self
            .clusters
            .find(&key)
            .filter(|it| !it.is_down_on_purpose());
        let kubeconfig = match &cluster {
            Some(cluster) => Guests::kubeconfig(&self.secrets, cluster).await?,
            None => None,
        };
        let recovering = cluster.as_ref().is_some_and(|it| it.is_recovering());
        let is_draining = cluster
            .as_ref()
            .is_some_and(|it| it.sleep_state() == SleepState::Draining);
        let limit = cluster.and_then(|it| it.annotations().get(WATCH_LIMIT).cloned());
        let digest = kubeconfig.as_ref().map(|kubeconfig| {
            format!(
                "{} {limit:?} {recovering} {is_draining}",
                names::digest(kubeconfig, 32)
            )
        });
        if self
            .connected
            .borrow()
            .get(&place(&key))
            .map(|guest| &guest.digest)
            == digest.as_ref()
        {
            return Ok(Next::Idle);
        }
        let mut guest = None;
        if let Some((kubeconfig, digest)) = kubeconfig.zip(digest) {
            match Connection::multiplexed(&String::from_utf8_lossy(&kubeconfig)).await {
                Ok(connection) => {
                    let bytes = watch_bytes(&key, limit.as_deref());
                    let connection = connection.untrusted().bounded(bytes);
                    guest = Some(Guest {
                        recovering,
                        is_draining,
                        ..Guest::new(key.clone(), connection, digest)
                    });
                }
                Err(error) => {
                    tracing::warn!("the kubeconfig of HostedCluster {key} cannot be used: {error}")
                }
            }
        }
        self.replace(&key, guest);
        Ok(Next::Idle)
    }

    fn replace(&self, key: &ObjectKey, guest: Option<Guest>) {
        let mut replaced = None;
        self.connected.send_if_modified(|connected| {
            replaced = connected.remove(&place(key));
            let changed = replaced.is_some() || guest.is_some();
            connected.extend(guest.map(|guest| (place(key), guest)));
            changed
        });
        if let Some(old) = replaced {
            old.connection.close();
        }
    }
}

fn watch_bytes(cluster: &ObjectKey, annotation: Option<&str>) -> usize {
    let mebibytes = match annotation.map(str::parse::<NonZeroU32>) {
        Some(Ok(chosen)) => chosen.get(),
        Some(Err(_)) => {
            tracing::warn!(
                "HostedCluster {cluster}: annotation {WATCH_LIMIT} must be a whole number above 0; {DEFAULT_WATCH_MIB} is used"
            );
            DEFAULT_WATCH_MIB
        }
        None => DEFAULT_WATCH_MIB,
    };
    (mebibytes as usize).saturating_mul(1 << 20)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_started_again_and_one_that_ends_is_not() {
        let kubeconfig = r#"{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": "http://127.0.0.1:1"}}]}"#;
        let connection = Connection::from_kubeconfig(kubeconfig).await.unwrap();
        let guest = Guest::new(ObjectKey::new("n", "c"), connection, String::new());
        let (_sender, connected) = watch::channel(Connected::from([(place(&guest.key), guest)]));
        let guests = Guests {
            connected,
            _task: Arc::default(),
        };
        let starts = AtomicU32::new(0);
        let serving = guests.for_each(|_| {
            let earlier = starts.fetch_add(1, Ordering::Relaxed);
            async move { assert!(earlier >= 2) }
        });
        assert!(
            tokio::time::timeout(PAUSE_AFTER_PANIC * 10, serving)
                .await
                .is_err()
        );
        assert_eq!(starts.into_inner(), 3);
    }
}
