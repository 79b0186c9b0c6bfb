//! One hosted cluster: its caches, and the objects that it has once for all nodes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hostel_api::conditions::{AS_EXPECTED, Conditions};
use hostel_api::tuned::{NAMESPACE, Profile, Tuned, TunedStatus};
use hostel_api::{keys, names};
use hostel_reconcile::{
    Cache, Connection, Controller, Filter, Guest, Next, Object, ObjectKey, Queue,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::node::v1::{RuntimeClass, Scheduling};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use parking_lot::Mutex;

use super::{Context, Error, MANAGER, OWNER, WORKERS, access, label, pairs, profile};
use crate::catalog::{Candidate, Catalog, NamedTuned};
use crate::judge::Record;

/// Label on a Tuned: the pool whose nodes it is for.
const POOL_LABEL: &str = "hypershift.openshift.io/nodePoolName";
/// Label on a Node that runs a PerformanceProfile, with its name. Pools may share one.
pub(super) const PERFORMANCE_LABEL: &str = "hostel.dev/performance-profile";
const RUNTIME_HANDLER: &str = "high-performance";
/// The nodes' permissions are not watched, but looked at this often.
const ACCESS_CHECK: Duration = Duration::from_secs(600);
/// A watch has just been started, or has broken.
const WARM_UP: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Work {
    Access,
    Cluster,
    Node(String),
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Access => f.write_str("permissions"),
            Self::Cluster => f.write_str("Tuneds"),
            Self::Node(name) => write!(f, "node {name}"),
        }
    }
}

pub(super) struct Hosted {
    pub namespace: String,
    pub connection: Connection,
    pub queue: Queue<Work>,
    pub nodes: Cache<Node>,
    profiles: Cache<Profile>,
    tuneds: Cache<Tuned>,
    runtime_classes: Cache<RuntimeClass>,
    /// By label key. Only pods that some rule asks about are watched.
    pods: Mutex<HashMap<String, Cache<Pod>>>,
    /// Someone was told that the caches are not current, and needs to hear when they are.
    owes_answer: AtomicBool,
}

impl Hosted {
    fn new(guest: &Guest) -> Self {
        let connection = guest.connection.as_manager(MANAGER);
        let hosted = Self {
            namespace: guest.control_plane_namespace.clone(),
            queue: Queue::new("tuning-hosted"),
            nodes: connection.cache(),
            profiles: connection.cache_where(Filter::namespace(NAMESPACE)),
            tuneds: connection.cache_where(Filter::namespace(NAMESPACE)),
            runtime_classes: connection
                .cache_where(Filter::labels(format!("{}={OWNER}", keys::MANAGED_BY))),
            pods: Mutex::default(),
            owes_answer: AtomicBool::new(false),
            connection,
        };
        let queue = &hosted.queue;
        queue.follow(&hosted.nodes, |old, new| {
            // A node's status changes all the time, and says nothing about tuning.
            let matters = |node: &Node| {
                (
                    node.uid(),
                    node.labels().clone(),
                    node.annotations().clone(),
                    node.spec.clone(),
                )
            };
            let node = new.or(old).filter(|_| old.map(matters) != new.map(matters));
            node.map(|node| Work::Node(node.name_any()))
        });
        queue.follow(&hosted.profiles, |old, new| {
            new.or(old).map(|it| Work::Node(it.name_any()))
        });
        queue.follow(&hosted.tuneds, |_, _| [Work::Cluster]);
        queue.follow(&hosted.runtime_classes, |_, _| [Work::Cluster]);
        hosted
    }

    pub fn profile(&self, node: &str) -> Option<Arc<Profile>> {
        self.profiles.get(NAMESPACE, node)
    }

    fn pods_labelled(&self, key: &str) -> Cache<Pod> {
        let mut caches = self.pods.lock();
        let cache = caches.entry(key.to_owned()).or_insert_with(|| {
            let cache = self.connection.cache_where::<Pod>(Filter::labels(key));
            self.queue.follow(&cache, |old, new| {
                node_of(new.or(old)?).map(|node| Work::Node(node.to_owned()))
            });
            cache
        });
        cache.clone()
    }

    /// Whether an absence from the caches can be believed. If not, every pool and node gets another
    /// pass when it can.
    pub fn is_current(&self) -> bool {
        let is_current = self.nodes.is_live()
            && self.profiles.is_live()
            && self.pods.lock().values().all(Cache::is_live);
        if !is_current {
            self.owes_answer.store(true, Ordering::SeqCst);
            self.queue
                .push_after(Work::Cluster, WARM_UP, "caches not current");
        }
        is_current
    }

    /// [`Hosted::is_current`], also for the pods that `catalog` asks about.
    pub fn knows_pods_for(&self, catalog: &Catalog) -> bool {
        for key in catalog.pod_labels() {
            self.pods_labelled(key);
        }
        self.is_current()
    }

    /// By node name. It reads each pod once, however many nodes there are.
    pub fn candidates<'a>(
        &self,
        nodes: impl IntoIterator<Item = &'a Arc<Node>>,
        catalog: &Catalog,
    ) -> HashMap<String, Candidate> {
        let bare = |node: &Arc<Node>| {
            let candidate = Candidate {
                labels: node.labels().clone(),
                pod_labels: BTreeSet::new(),
            };
            (node.name_any(), candidate)
        };
        let mut candidates: HashMap<_, _> = nodes.into_iter().map(bare).collect();
        for key in catalog.pod_labels() {
            for pod in self.pods_labelled(key).all() {
                if let Some(candidate) = node_of(&pod).and_then(|node| candidates.get_mut(node))
                    && let Some(value) = pod.labels().get(key)
                {
                    (candidate.pod_labels).insert((key.to_owned(), value.clone()));
                }
            }
        }
        candidates
    }
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Takes a hosted cluster off the list when its task is dropped.
struct Listing<'a>(&'a Context, Arc<Hosted>);

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.0
            .hosted
            .lock()
            .retain(|_, listed| !Arc::ptr_eq(listed, &self.1));
    }
}

pub(super) async fn serve(context: Context, guest: Guest) {
    let hosted = Arc::new(Hosted::new(&guest));
    tokio::join!(
        hosted.nodes.ready(),
        hosted.profiles.ready(),
        hosted.tuneds.ready(),
        hosted.runtime_classes.ready()
    );
    let _listing = Listing(&context, Arc::clone(&hosted));
    context
        .hosted
        .lock()
        .insert(hosted.namespace.clone(), Arc::clone(&hosted));
    hosted.owes_answer.store(true, Ordering::SeqCst);
    let (context, hosted) = (&context, &*hosted);
    let reconcile_work = |work| async move {
        match work {
            Work::Access => access::grant(&hosted.connection)
                .await
                .map(|()| Next::After(ACCESS_CHECK)),
            Work::Cluster => reconcile(context, hosted).await,
            Work::Node(name) => profile::reconcile(context, hosted, &name).await,
        }
    };
    Controller::on(hosted.queue.clone())
        .starts_with(Work::Access)
        .starts_with(Work::Cluster)
        .workers(WORKERS)
        .run(reconcile_work)
        .await;
}

async fn reconcile(context: &Context, hosted: &Hosted) -> Result<Next, Error> {
    if !hosted.is_current() {
        return Ok(Next::Idle);
    }
    let pools = context.management.pools_of(&hosted.namespace);
    if hosted.owes_answer.swap(false, Ordering::SeqCst) {
        pools
            .iter()
            .for_each(|pool| context.pools.push(pool.clone(), "caches current"));
    }
    // Queued first, so that trouble with the objects below holds up no node.
    hosted
        .nodes
        .all()
        .iter()
        .for_each(|node| hosted.queue.push(Work::Node(node.name_any()), "Tuned"));
    let mut records = BTreeMap::new();
    for pool in pools {
        records.extend(
            context
                .management
                .record(&pool)?
                .map(|record| (pool.name, record)),
        );
    }
    let classes: BTreeSet<&str> = records
        .values()
        .filter_map(Record::performance_name)
        .collect();
    keep_only(
        hosted,
        &hosted.runtime_classes,
        classes.into_iter().map(runtime_class).collect(),
    )
    .await?;
    keep_only(hosted, &hosted.tuneds, tuneds(&records)).await?;
    for tuned in hosted.tuneds.all() {
        hosted
            .connection
            .patch_status(&*tuned, &tuned_status(&tuned))
            .await?;
    }
    Ok(Next::Idle)
}

async fn keep_only<K: Object>(
    hosted: &Hosted,
    cache: &Cache<K>,
    wanted: Vec<K>,
) -> Result<(), Error> {
    for live in cache.all().iter().filter(|live| is_ours(live.meta())) {
        if !wanted
            .iter()
            .any(|object| object.meta().name == live.meta().name)
        {
            hosted.connection.delete(&**live).await?;
        }
    }
    for object in &wanted {
        hosted
            .connection
            .apply(object, cache.find(&ObjectKey::of(object)).as_deref())
            .await?;
    }
    Ok(())
}

fn is_ours(metadata: &ObjectMeta) -> bool {
    label(metadata, keys::MANAGED_BY) == Some(OWNER)
}

pub(super) fn ours(namespace: Option<&str>, name: String) -> ObjectMeta {
    let labels = Some(pairs([(keys::MANAGED_BY, OWNER)]));
    ObjectMeta {
        name: Some(name),
        namespace: namespace.map(str::to_owned),
        labels,
        ..ObjectMeta::default()
    }
}

/// They show users of the hosted cluster what applies. Nothing is read back from them.
fn tuneds(records: &BTreeMap<String, Record>) -> Vec<Tuned> {
    let object = |name, tuned: &NamedTuned| Tuned {
        metadata: ours(Some(NAMESPACE), name),
        spec: tuned.spec.clone(),
        status: None,
    };
    let fallback = NamedTuned::fallback();
    let mut all = vec![object(fallback.name.clone(), &fallback)];
    for (pool, record) in records {
        for tuned in record.good.iter().flat_map(|good| &good.accepted.tuneds) {
            let mut copy = object(format!("{}-{}", tuned.name, names::fnv32(pool)), tuned);
            copy.labels_mut().extend(pairs([(POOL_LABEL, pool)]));
            all.push(copy);
        }
    }
    all
}

fn tuned_status(tuned: &Tuned) -> TunedStatus {
    let before = tuned.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(
        &before.conditions,
        tuned.metadata.generation,
        Timestamp::now(),
    );
    if is_ours(&tuned.metadata) {
        conditions.set("Valid", true, AS_EXPECTED, "");
    } else {
        let remedy = "A Tuned made in a hosted cluster has no effect. Put it in a ConfigMap and list that in the NodePool's spec.tuningConfig";
        conditions.set("Valid", false, "InvalidConfiguration", remedy);
    }
    TunedStatus {
        conditions: conditions.into_vec(),
    }
}

fn runtime_class(profile: &str) -> RuntimeClass {
    RuntimeClass {
        metadata: ours(None, format!("performance-{profile}")),
        handler: RUNTIME_HANDLER.to_owned(),
        scheduling: Some(Scheduling {
            node_selector: Some(pairs([(PERFORMANCE_LABEL, profile)])),
            tolerations: None,
        }),
        overhead: None,
    }
}
