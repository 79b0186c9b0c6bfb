//! Finds one pool's objects in a cache without going through those of all the others.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use hostel_reconcile::{Cache, Object, ObjectKey};
use parking_lot::Mutex;

pub(super) struct Index<K> {
    pub cache: Cache<K>,
    groups: Arc<Mutex<HashMap<ObjectKey, BTreeSet<ObjectKey>>>>,
}

impl<K: Object> Index<K> {
    /// Waits for the cache, and from then on calls `touched` with each group that changes.
    pub async fn new(
        cache: Cache<K>,
        group_of: fn(&K) -> Option<ObjectKey>,
        touched: impl Fn(ObjectKey) + Send + Sync + 'static,
    ) -> Self {
        cache.ready().await;
        let groups = Arc::<Mutex<HashMap<_, BTreeSet<_>>>>::default();
        let (shared, current) = (Arc::clone(&groups), cache.clone());
        cache.on_change(move |old, new| {
            for object in [old, new].into_iter().flatten() {
                let Some(group) = group_of(object) else {
                    continue;
                };
                let key = ObjectKey::of(object);
                // Notices from two threads can cross, so the cache has the last word.
                let mut groups = shared.lock();
                let members = groups.entry(group.clone()).or_default();
                if current.find(&key).and_then(|it| group_of(&it)).as_ref() == Some(&group) {
                    members.insert(key);
                } else {
                    members.remove(&key);
                }
                if members.is_empty() {
                    groups.remove(&group);
                }
                drop(groups);
                touched(group);
            }
        });
        Self { cache, groups }
    }

    /// Sorted by namespace and name.
    pub fn get(&self, group: &ObjectKey) -> Vec<Arc<K>> {
        let groups = self.groups.lock();
        groups
            .get(group)
            .into_iter()
            .flatten()
            .filter_map(|key| self.cache.find(key))
            .collect()
    }

    pub fn in_namespace(&self, group: &ObjectKey, namespace: &str) -> Vec<Arc<K>> {
        let mut objects = self.get(group);
        objects.retain(|object| object.meta().namespace.as_deref() == Some(namespace));
        objects
    }
}
