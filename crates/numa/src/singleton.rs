//! Following a kind of which a cluster has one object, or none.

use std::{sync::Arc, time::Duration};

use crate::objects::Report;
use hostel_reconcile::{Cache, Connection, Next, Object, ObjectKey, Queue};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

/// Asks for another reconcile.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// Accounts and roles are not watched, so edits to them are undone this much later.
pub(crate) const RECHECK: Next = Next::After(Duration::from_secs(60));

pub(crate) struct Singleton<K> {
    pub objects: Cache<K>,
    pub queue: Queue,
    pub wake: Wake,
}

impl<K: Object> Singleton<K> {
    /// Returns once there is an object, so that a cluster without one costs this one watch.
    pub async fn appears(
        cluster: &Connection,
        controller: &'static str,
        name: &'static str,
    ) -> Self {
        let objects = cluster.cache::<K>();
        let mut changes = objects.changes();
        while objects.all().is_empty() {
            changes.next().await;
        }
        let queue = Queue::new(controller);
        queue.follow(&objects, |old, new| new.or(old).map(ObjectKey::of));
        let on_other = queue.clone();
        let wake =
            Arc::new(move || on_other.push(ObjectKey::new("", name), "an object that it reads"));
        Self {
            objects,
            queue,
            wake,
        }
    }

    /// One that is being deleted counts as gone: the garbage collector is taking its objects.
    pub fn find(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.objects
            .find(key)
            .filter(|it| it.meta().deletion_timestamp.is_none())
    }
}

/// Wakes for any change, and returns once the cache is filled.
pub(crate) async fn follow<K: Object>(cache: &Cache<K>, wake: &Wake) {
    let wake = Arc::clone(wake);
    cache.on_touch(move |_| wake());
    cache.ready().await;
}

/// Like [`follow`], but only for a report that is new or has another alignment.
pub(crate) async fn follow_reports(cache: &Cache<Report>, wake: &Wake) {
    let wake = Arc::clone(wake);
    cache.on_change(move |old, new| {
        if new.is_some() && old.map(Report::alignment) != new.map(Report::alignment) {
            wake();
        }
    });
    cache.ready().await;
}

/// Like [`follow`], but only for a node's labels, spec and version.
pub(crate) async fn follow_nodes(nodes: &Cache<Node>, wake: &Wake) {
    let wake = Arc::clone(wake);
    nodes.on_change(move |old, new| {
        if old.map(Node::labels) != new.map(Node::labels)
            || old.map(|it| &it.spec) != new.map(|it| &it.spec)
            || old.map(kubelet_version) != new.map(kubelet_version)
        {
            wake();
        }
    });
    nodes.ready().await;
}

pub(crate) fn kubelet_version(node: &Node) -> Option<&str> {
    Some(&node.status.as_ref()?.node_info.as_ref()?.kubelet_version)
}

pub(crate) fn label<'a>(object: &'a impl ResourceExt, key: &str) -> Option<&'a str> {
    object.labels().get(key).map(String::as_str)
}
