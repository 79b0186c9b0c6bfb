//! The watches on a served cluster. Each starts when it is first needed.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use hostel_reconcile::{Cache, Connection, Filter, Object, ObjectKey};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{Node, Pod, PodTemplate},
};

use super::{definition::Definition, execute::Source, nodes, tolerations::Tolerations};
use crate::{
    Claim,
    backend::Pool,
    demand::{Workload, app_wrapper::AppWrapper, pods, provisioning_request::ProvisioningRequest},
};

type Wake = Arc<dyn Fn() + Send + Sync>;

pub(super) struct Cluster {
    pub connection: Connection,
    pub tolerations: Tolerations,
    wake: Wake,
    wrappers: OptionalKind<AppWrapper>,
    requests: OptionalKind<ProvisioningRequest>,
    templates: OnceLock<Cache<PodTemplate>>,
    contents: OnceLock<Contents>,
}

pub(super) struct Contents {
    pub nodes: Cache<Node>,
    pub pods: Cache<Pod>,
    pub jobs: Cache<Job>,
    pub daemon_sets: Cache<DaemonSet>,
}

impl Cluster {
    pub fn new(connection: Connection, wake: Wake) -> Self {
        Self {
            tolerations: Tolerations::new(connection.clone()),
            wrappers: OptionalKind::new(&connection, &wake),
            requests: OptionalKind::new(&connection, &wake),
            templates: OnceLock::new(),
            contents: OnceLock::new(),
            connection,
            wake,
        }
    }

    /// A cache that wakes the scaler when what `aspect` sees of an object changes.
    fn watch<K: Object, T: PartialEq + 'static>(&self, aspect: fn(&K) -> Option<T>) -> Cache<K> {
        let (cache, wake) = (self.connection.cache::<K>(), Arc::clone(&self.wake));
        cache.on_change(move |old, new| {
            if old.and_then(aspect) != new.and_then(aspect) {
                wake();
            }
        });
        cache
    }

    /// Whether every watch that has been started works. Until then the back end is not asked.
    pub fn is_watching(&self) -> bool {
        [self.wrappers.is_known(self), self.requests.is_known(self)] == [true; 2]
            && self.templates.get().is_none_or(Cache::is_live)
            && (self.contents.get().is_none() || self.contents().is_some())
    }

    pub fn can_have_workloads(&self) -> bool {
        self.wrappers.is_served() || self.requests.is_served()
    }

    /// The IDs of the holders of `pools` that are malformed, and so are not among the workloads.
    pub fn unreadable(&self, pools: &[Pool]) -> HashSet<String> {
        let malformed = |pool: &Pool| {
            let Claim::Held(holder) = pool.claim()? else {
                return None;
            };
            let key = ObjectKey::new(holder.namespace, holder.name);
            (self.wrappers.is_malformed(&key) || self.requests.is_malformed(&key))
                .then_some(holder.id)
        };
        pools.iter().filter_map(malformed).collect()
    }

    /// `None` while a workload's absence would prove nothing.
    ///
    /// Without a policy, only the workloads that hostel has begun on or that name it are taken:
    /// another autoscaler may be serving the rest.
    pub fn workloads(&self, has_policy: bool) -> Option<(Vec<Source>, Vec<Workload>)> {
        let is_ours = |it: &Workload| has_policy || it.record.is_some() || it.has_finalizer;
        let mut found = Vec::new();
        for wrapper in self.wrappers.all(self)? {
            if let Some(workload) = wrapper.workload().filter(is_ours) {
                found.push((Source::AppWrapper(wrapper), workload));
            }
        }
        for request in self.requests.all(self)? {
            let templates = self.templates.get_or_init(|| self.watch(version));
            let namespace = request.metadata.namespace.as_deref().unwrap_or_default();
            let workload =
                live(templates).map(|it| request.workload(|name| it.get(namespace, name)))?;
            if let Some(workload) = workload.filter(|it| request.has_our_class() || is_ours(it)) {
                found.push((Source::Request(request), workload));
            }
        }
        Some(found.into_iter().unzip())
    }

    /// `None` while a watch does not work.
    pub fn contents(&self) -> Option<&Contents> {
        let contents = self.contents.get_or_init(|| {
            self.tolerations.watch();
            Contents {
                nodes: self.watch(nodes::Member::of),
                pods: self.watch(pods::pod_usage),
                jobs: self.watch(pods::job_usage),
                daemon_sets: self.watch(|set: &DaemonSet| set.metadata.generation),
            }
        });
        live(&contents.nodes)?;
        live(&contents.pods)?;
        live(&contents.jobs)?;
        live(&contents.daemon_sets).map(|_| contents)
    }
}

fn live<K: Object>(cache: &Cache<K>) -> Option<&Cache<K>> {
    cache.is_live().then_some(cache)
}

fn version<K: Object>(object: &K) -> Option<String> {
    object.meta().resource_version.clone()
}

/// A kind whose definition may be installed, or removed, at any time.
struct OptionalKind<K> {
    definition: Cache<Definition>,
    objects: OnceLock<Cache<K>>,
}

impl<K: Object> OptionalKind<K> {
    fn new(connection: &Connection, wake: &Wake) -> Self {
        let name = format!("{}.{}", K::plural(&()), K::group(&()));
        let (definition, wake) = (
            connection.cache_where(Filter::name(&name)),
            Arc::clone(wake),
        );
        definition.on_touch(move |_: &Definition| wake());
        Self {
            definition,
            objects: OnceLock::new(),
        }
    }

    /// AppWrapper v1beta2 has the same definition's name, and asks through Kueue instead.
    fn is_served(&self) -> bool {
        let definitions = self.definition.all();
        definitions.iter().any(|it| it.serves(&K::version(&())))
    }

    fn objects(&self, cluster: &Cluster) -> &Cache<K> {
        self.objects.get_or_init(|| cluster.watch(version))
    }

    fn is_known(&self, cluster: &Cluster) -> bool {
        self.definition.is_live() && (!self.is_served() || self.objects(cluster).is_live())
    }

    fn is_malformed(&self, key: &ObjectKey) -> bool {
        self.is_served()
            && self
                .objects
                .get()
                .is_some_and(|it| it.malformed(key).is_some())
    }

    fn all(&self, cluster: &Cluster) -> Option<Vec<Arc<K>>> {
        live(&self.definition)?;
        if !self.is_served() {
            return Some(Vec::new());
        }
        live(self.objects(cluster)).map(Cache::all)
    }
}
