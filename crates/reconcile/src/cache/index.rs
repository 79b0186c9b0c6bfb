//! Finds one group's objects in a cache without going through those of all the others.

use std::{collections::BTreeSet, sync::Arc};

use super::{Cache, Changes, followers::Followers};
use crate::{Object, ObjectKey};

type GroupsOf<K> = fn(&K) -> Vec<ObjectKey>;

/// The part of an index that is under the cache's lock, and so is never behind it.
pub(super) struct Groups<K> {
    groups_of: GroupsOf<K>,
    /// Group and member. A set for each group would take twice the memory, as most have one member.
    members: BTreeSet<(ObjectKey, ObjectKey)>,
    /// By the groups' namespace.
    pub followers: Followers,
}

impl<K> Groups<K> {
    pub fn new(groups_of: GroupsOf<K>) -> Self {
        Self {
            groups_of,
            members: BTreeSet::new(),
            followers: Followers::default(),
        }
    }

    pub fn changed(&mut self, key: &ObjectKey, old: Option<&K>, new: Option<&K>) {
        let [old, new] = [old, new].map(|it| it.map(self.groups_of).unwrap_or_default());
        for group in old.iter().chain(&new) {
            self.followers.wake(&group.namespace);
        }
        if old != new {
            for group in old {
                self.members.remove(&(group, key.clone()));
            }
            (self.members).extend(new.into_iter().map(|group| (group, key.clone())));
        }
    }
}

/// Cheap to clone. A malformed object is in no group.
#[derive(Clone)]
pub struct Index<K> {
    pub cache: Cache<K>,
    name: &'static str,
    groups_of: GroupsOf<K>,
}

impl<K: Object> Cache<K> {
    /// All who ask for one `name` share the index, and must mean the same groups.
    pub fn index(&self, name: &'static str, groups_of: GroupsOf<K>) -> Index<K> {
        let exists = self.0.contents.read().indexes.contains_key(name);
        if !exists {
            self.0.contents.write().add_index(name, groups_of);
        }
        Index {
            cache: self.clone(),
            name,
            groups_of,
        }
    }
}

impl<K: Object> Index<K> {
    /// Calls `notify` with each group that changes after the cache's first list.
    pub fn on_change(&self, notify: impl Fn(ObjectKey) + Send + Sync + 'static) {
        let (cache, groups_of) = (self.cache.clone(), self.groups_of);
        self.cache.subscribe(move |old, new| {
            if cache.is_ready() {
                let groups = [old, new].into_iter().flatten().flat_map(groups_of);
                BTreeSet::from_iter(groups).into_iter().for_each(&notify);
            }
        });
    }

    /// [`Cache::changes_in`], for the groups of one namespace.
    pub(super) fn changes_of_groups_in(&self, namespace: &str) -> Changes {
        let mut contents = self.cache.0.contents.write();
        let groups = contents.add_index(self.name, self.groups_of);
        groups.followers.follow(namespace)
    }

    pub fn groups(&self) -> BTreeSet<ObjectKey> {
        let all = self.starting_at(ObjectKey::default(), |_| true, |(group, _)| group);
        all.into_iter().collect()
    }

    pub fn keys(&self, group: &ObjectKey) -> Vec<ObjectKey> {
        self.starting_at(group.clone(), |it| it == group, |(_, member)| member)
    }

    /// The members of all groups of one namespace.
    pub fn keys_of_groups_in(&self, namespace: &str) -> Vec<ObjectKey> {
        let first = ObjectKey::new(namespace, "");
        self.starting_at(first, |it| it.namespace == namespace, |(_, member)| member)
    }

    fn starting_at(
        &self,
        first: ObjectKey,
        wanted: impl Fn(&ObjectKey) -> bool,
        part: fn(&(ObjectKey, ObjectKey)) -> &ObjectKey,
    ) -> Vec<ObjectKey> {
        let contents = self.cache.0.contents.read();
        let Some(groups) = contents.indexes.get(self.name) else {
            return Vec::new();
        };
        (groups.members.range((first, ObjectKey::default())..))
            .take_while(|(group, _)| wanted(group))
            .map(|entry| part(entry).clone())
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
