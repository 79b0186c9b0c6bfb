//! Merges what a watch delivers with the replies to our own writes, in whichever order they come.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use super::{
    Malformed,
    budget::{Budget, Share},
    followers::Followers,
    index::Groups,
};
use crate::{
    Object, ObjectKey,
    object::Raw,
    rate_limit::RateLimiter,
    watch::{Event, Full},
};

pub(super) type Change<K> = (Option<Arc<K>>, Option<Arc<K>>);

pub(super) struct Entry<K> {
    revision: u64,
    share: Option<Share>,
    pub object: Result<Arc<K>, Arc<Malformed>>,
}

pub(super) struct Contents<K> {
    pub entries: BTreeMap<ObjectKey, Entry<K>>,
    pub malformed: BTreeSet<ObjectKey>,
    pub indexes: BTreeMap<&'static str, Groups<K>>,
    pub followers: Followers,
    /// The newest revision that the watch has delivered.
    watched: u64,
    relist: Option<Relist>,
    budget: Option<Arc<Budget>>,
    warnings: RateLimiter,
}

#[derive(Default)]
struct Relist {
    listed: HashSet<ObjectKey>,
    /// Written by us since the list began, so possibly newer than it.
    written: HashSet<ObjectKey>,
    /// The list goes on all the same, since only its end frees the room of what is gone.
    overflowed: bool,
}

impl<K: Object> Contents<K> {
    pub fn new(budget: Option<Arc<Budget>>) -> Self {
        Self {
            entries: BTreeMap::new(),
            malformed: BTreeSet::new(),
            indexes: BTreeMap::new(),
            followers: Followers::default(),
            watched: 0,
            relist: None,
            budget,
            warnings: RateLimiter::new(1, 50),
        }
    }

    pub fn is_bounded(&self) -> bool {
        self.budget.is_some()
    }

    /// Unless there is one of that name.
    pub fn add_index(
        &mut self,
        name: &'static str,
        groups_of: fn(&K) -> Vec<ObjectKey>,
    ) -> &mut Groups<K> {
        self.indexes.entry(name).or_insert_with(|| {
            let mut groups = Groups::new(groups_of);
            for (key, entry) in &self.entries {
                groups.changed(key, None, entry.object.as_deref().ok());
            }
            groups
        })
    }

    pub fn wake_all(&self) {
        self.followers.wake_all();
        (self.indexes.values()).for_each(|groups| groups.followers.wake_all());
    }

    /// Brings all that is derived from the entries up to date, after the one of `key` replaced `old`.
    fn changed(
        &mut self,
        key: &ObjectKey,
        old: Option<Entry<K>>,
        new: Option<Arc<K>>,
    ) -> Change<K> {
        let old = old.and_then(|entry| entry.object.ok());
        for groups in self.indexes.values_mut() {
            groups.changed(key, old.as_deref(), new.as_deref());
        }
        self.followers.wake(&key.namespace);
        let was_malformed = self.malformed.remove(key);
        let is_malformed = new.is_none() && self.entries.contains_key(key);
        self.malformed.extend(is_malformed.then(|| key.clone()));
        // It cannot be told whose a malformed object is.
        if was_malformed || is_malformed {
            self.wake_all();
        }
        (old, new)
    }

    fn revision(&self, key: &ObjectKey) -> Option<u64> {
        self.entries.get(key).map(|entry| entry.revision)
    }

    fn share(&self, raw: &Raw) -> Option<Share> {
        self.budget.as_ref().map(|budget| budget.take(&raw.json))
    }

    fn admit(&mut self, key: ObjectKey, raw: &Raw) -> Result<Change<K>, Full> {
        let replaced = self.entries.get(&key).and_then(|it| it.share.as_ref());
        match self.share(raw) {
            Some(share) if !share.fits(replaced) => Err(Full),
            share => Ok(self.put(key, raw, share)),
        }
    }

    fn put(&mut self, key: ObjectKey, raw: &Raw, share: Option<Share>) -> Change<K> {
        let object = raw.decode().map(Arc::new).map_err(|problem| {
            if !self.malformed.contains(&key) && self.warnings.try_take().is_ok() {
                let (kind, key) = (K::kind(&()), key.to_string());
                tracing::warn!("{kind} {key:.600} is malformed and is left alone: {problem:.500}");
            }
            let metadata = raw.metadata.clone();
            Arc::new(Malformed { metadata, problem })
        });
        let new = object.clone().ok();
        let entry = Entry {
            revision: raw.revision(),
            share,
            object,
        };
        let old = self.entries.insert(key.clone(), entry);
        self.changed(&key, old, new)
    }

    fn remove(&mut self, key: &ObjectKey) -> Option<Change<K>> {
        let entry = self.entries.remove(key)?;
        Some(self.changed(key, Some(entry), None))
    }

    pub fn watched(&mut self, event: Event) -> (Vec<Change<K>>, Result<(), Full>) {
        let (mut changes, mut outcome) = (Vec::new(), Ok(()));
        match event {
            Event::Init => {
                // Revisions can go back, when etcd is restored.
                self.watched = 0;
                self.relist = Some(Relist::default());
            }
            Event::Resumed => {}
            Event::InitApply(raw) => changes.extend(self.listed(&raw)),
            Event::InitDone(revision) => {
                self.watched = self.watched.max(revision);
                let relist = self.relist.take().unwrap_or_default();
                let is_newer = |key: &ObjectKey| {
                    relist.written.contains(key) && self.revision(key) > Some(self.watched)
                };
                let keys = (self.entries.keys())
                    .filter(|key| !relist.listed.contains(key) && !is_newer(key));
                let gone: Vec<_> = keys.cloned().collect();
                changes.extend(gone.iter().filter_map(|key| self.remove(key)));
                if relist.overflowed {
                    outcome = Err(Full);
                }
            }
            Event::Apply(raw) => {
                let key = ObjectKey::of(&raw);
                self.watched = raw.revision();
                if self.revision(&key) < Some(raw.revision()) {
                    outcome = self.admit(key, &raw).map(|change| changes.push(change));
                }
            }
            Event::Delete(raw) => {
                let key = ObjectKey::of(&raw);
                self.watched = raw.revision();
                if self.revision(&key) <= Some(raw.revision()) {
                    changes.extend(self.remove(&key));
                }
            }
        }
        (changes, outcome)
    }

    fn listed(&mut self, raw: &Raw) -> Option<Change<K>> {
        let (key, revision) = (ObjectKey::of(raw), raw.revision());
        self.watched = self.watched.max(revision);
        let written = (self.relist.as_ref()).is_some_and(|it| it.written.contains(&key));
        let held = self.revision(&key);
        let news = held != Some(revision) && !(written && held > Some(revision));
        let change = news.then(|| self.admit(key.clone(), raw)).transpose();
        let relist = self.relist.get_or_insert_default();
        relist.overflowed |= change.is_err();
        if self.entries.contains_key(&key) {
            relist.listed.insert(key);
        }
        change.ok()?
    }

    /// `selected` is whether the cache's filter selects the object, if that can be told.
    pub fn written(&mut self, raw: &Raw, selected: Option<bool>) -> Option<Change<K>> {
        let key = ObjectKey::of(raw);
        let held = self.revision(&key);
        // Once the watch has passed this write, the object may have been deleted again.
        let news = raw.revision() > self.watched && held < Some(raw.revision());
        if !news || !selected.unwrap_or(held.is_some()) {
            return None;
        }
        if let Some(relist) = &mut self.relist {
            relist.written.insert(key.clone());
        }
        // Past the budget too: a reconcile must see its own writes.
        let share = self.share(raw);
        Some(self.put(key, raw, share))
    }

    pub fn deleted(&mut self, key: &ObjectKey, uid: &str) -> Option<Change<K>> {
        let entry = self.entries.get(key)?;
        let same = entry.object.as_ref().ok()?.meta().uid.as_deref() == Some(uid);
        // With our own write still ahead of the watch, removal would let its echo bring the object back.
        (same && entry.revision <= self.watched).then(|| self.remove(key))?
    }
}
