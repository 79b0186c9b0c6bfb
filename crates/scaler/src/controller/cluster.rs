//! The watches on a served cluster. Each starts when it is first needed.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
};

use hostel_reconcile::{Cache, Connection, Object, ObjectKey};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{Node, Pod, PodTemplate},
};

use super::{execute::Source, nodes, tolerations::Tolerations};
use crate::{
    Claim,
    admission::Admission,
    backend::Pool,
    demand::{
        Workload, app_wrapper::AppWrapper, kueue::KueueWorkload, pods,
        provisioning_request::ProvisioningRequest,
    },
    optional_kind::{OptionalKind, Wake, waking},
    surroundings::Surroundings,
};

pub(super) struct Cluster {
    pub connection: Connection,
    pub tolerations: Tolerations,
    pub admission: Admission,
    pub surroundings: Surroundings,
    owners: OnceLock<OptionalKind<KueueWorkload>>,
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
            admission: Admission::new(connection.clone()),
            surroundings: Surroundings::new(connection.clone(), wake.clone()),
            owners: OnceLock::new(),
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
        [self.wrappers.is_known(), self.requests.is_known()] == [true; 2]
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
        for wrapper in self.wrappers.all()? {
            if let Some(workload) = wrapper.workload().filter(is_ours) {
                found.push((Source::AppWrapper(wrapper), workload));
            }
        }
        for request in self.requests.all()? {
            let templates = self
                .templates
                .get_or_init(|| waking(self.connection.cache(), &self.wake));
            let namespace = request.metadata.namespace.as_deref().unwrap_or_default();
            let workload =
                live(templates).map(|it| request.workload(|name| it.get(namespace, name)))?;
            if let Some(workload) = workload.filter(|it| request.has_our_class() || is_ours(it)) {
                found.push((Source::Request(request), workload));
            }
        }
        if found.iter().any(|it| it.1.owner.is_some()) {
            let owners = self
                .owners
                .get_or_init(|| OptionalKind::new(&self.connection, &self.wake))
                .all()?;
            let owners =
                HashMap::<_, _>::from_iter(owners.iter().map(|it| (ObjectKey::of(&**it), it)));
            for (_, workload) in &mut found {
                let key = workload
                    .owner
                    .as_ref()
                    .map(|it| ObjectKey::new(&workload.key.namespace, &it.name));
                key.and_then(|it| owners.get(&it))
                    .into_iter()
                    .for_each(|owner| workload.follow(owner));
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
                pods: self.watch(|pod| Some((pods::pod_usage(pod)?, pods::denial(pod).is_some()))),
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
