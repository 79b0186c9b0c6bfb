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
    /// Calls `touched` with each group that changes after the cache's first list.
    pub fn new<Groups: IntoIterator<Item = ObjectKey> + 'static>(
        cache: Cache<K>,
        groups_of: fn(&K) -> Groups,
        touched: impl Fn(ObjectKey) + Send + Sync + 'static,
    ) -> Self {
        let members = Arc::<Mutex<BTreeSet<_>>>::default();
        let (shared, current) = (Arc::clone(&members), cache.clone());
        cache.on_change(move |old, new| {
            let Some(key) = new.or(old).map(ObjectKey::of) else {
                return;
            };
            let groups = BTreeSet::from_iter([old, new].into_iter().flatten().flat_map(groups_of));
            // Notices from two threads can cross, so the cache has the last word.
            let mut members = shared.lock();
            let now = Vec::from_iter(current.find(&key).iter().flat_map(|it| groups_of(it)));
            for group in &groups {
                let entry = (group.clone(), key.clone());
                if now.contains(group) {
                    members.insert(entry);
                } else {
                    members.remove(&entry);
                }
            }
            drop(members);
            if current.is_ready() {
                groups.into_iter().for_each(&touched);
            }
        });
        Self { cache, members }
    }

    pub fn groups(&self) -> BTreeSet<ObjectKey> {
        self.members.lock().iter().map(|it| it.0.clone()).collect()
    }

    pub fn keys(&self, group: &ObjectKey) -> Vec<ObjectKey> {
        self.starting_at(group.clone(), |it| it == group)
    }

    /// The members of all groups of one namespace.
    pub fn keys_of_groups_in(&self, namespace: &str) -> Vec<ObjectKey> {
        let first = ObjectKey::new(namespace, "");
        self.starting_at(first, |it| it.namespace == namespace)
    }

    fn starting_at(&self, first: ObjectKey, wanted: impl Fn(&ObjectKey) -> bool) -> Vec<ObjectKey> {
        let members = self.members.lock();
        (members.range((first, ObjectKey::default())..))
            .take_while(|(group, _)| wanted(group))
            .map(|(_, key)| key.clone())
            .collect()
    }

    /// Sorted by namespace and name.
    pub fn get(&self, group: &ObjectKey) -> Vec<Arc<K>> {
        self.get_where(group, |_| true)
    }

    pub fn in_namespace(&self, group: &ObjectKey, namespace: &str) -> Vec<Arc<K>> {
        self.get_where(group, |key| key.namespace == namespace)
    }

    pub fn get_where(&self, group: &ObjectKey, wanted: impl Fn(&ObjectKey) -> bool) -> Vec<Arc<K>> {
        let keys = self.keys(group).into_iter().filter(wanted);
        keys.filter_map(|key| self.cache.find(&key)).collect()
    }
}
