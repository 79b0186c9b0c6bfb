//! Finds one pool's objects in a cache without going through those of all the others.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_reconcile::{Cache, Object, ObjectKey};
use parking_lot::Mutex;

#[derive(Clone)]
pub(super) struct Index<K> {
    pub cache: Cache<K>,
    /// Group and member. A set for each group would take twice the memory, as most have one member.
    members: Arc<Mutex<BTreeSet<(ObjectKey, ObjectKey)>>>,
}

impl<K: Object> Index<K> {
    /// Waits for the cache, and from then on calls `touched` with each group that changes.
    pub async fn new(
        cache: Cache<K>,
        group_of: fn(&K) -> Option<ObjectKey>,
        touched: impl Fn(ObjectKey) + Send + Sync + 'static,
    ) -> Self {
        cache.ready().await;
        let members = Arc::<Mutex<BTreeSet<_>>>::default();
        let (shared, current) = (Arc::clone(&members), cache.clone());
        cache.on_change(move |old, new| {
            for object in [old, new].into_iter().flatten() {
                let Some(group) = group_of(object) else {
                    continue;
                };
                let key = ObjectKey::of(object);
                // Notices from two threads can cross, so the cache has the last word.
                let mut members = shared.lock();
                if current.find(&key).and_then(|it| group_of(&it)).as_ref() == Some(&group) {
                    members.insert((group.clone(), key));
                } else {
                    members.remove(&(group.clone(), key));
                }
                drop(members);
                touched(group);
            }
        });
        Self { cache, members }
    }

    /// Sorted by namespace and name.
    pub fn get(&self, group: &ObjectKey) -> Vec<Arc<K>> {
        self.starting_at(group.clone(), |it| it == group)
    }

    /// The members of all groups of one namespace.
    pub fn of_groups_in(&self, namespace: &str) -> Vec<Arc<K>> {
        let first = ObjectKey::new(namespace, "");
        self.starting_at(first, |it| it.namespace == namespace)
    }

    fn starting_at(&self, first: ObjectKey, wanted: impl Fn(&ObjectKey) -> bool) -> Vec<Arc<K>> {
        let members = self.members.lock();
        (members.range((first, ObjectKey::default())..))
            .take_while(|(group, _)| wanted(group))
            .filter_map(|(_, key)| self.cache.find(key))
            .collect()
    }

    pub fn in_namespace(&self, group: &ObjectKey, namespace: &str) -> Vec<Arc<K>> {
        let mut objects = self.get(group);
        objects.retain(|object| object.meta().namespace.as_deref() == Some(namespace));
        objects
    }
}
