//! One process's caches. They promise what the real ones do and no more: its own answered writes
//! show at once, and all else comes when the kind's watch delivers it.

use crate::kinds::{KINDS, Object};
use crate::store::{Store, Tables, Version};

pub struct View {
    pub objects: Tables,
    /// For each kind, how much of the store's log has been delivered.
    delivered: [usize; KINDS.len()],
    /// For each kind, the newest revision that has been delivered.
    watched: [u64; KINDS.len()],
}

/// An object as a view had it, and the version that replaced it.
pub type News = (Option<Object>, Version);

impl View {
    pub fn listed(store: &Store) -> Self {
        Self {
            objects: store.objects.clone(),
            delivered: store.logs.each_ref().map(Vec::len),
            watched: [store.revision; KINDS.len()],
        }
    }

    /// How many events the kind's watch has yet to deliver.
    pub fn lag(&self, store: &Store, kind: usize) -> usize {
        store.logs[kind].len() - self.delivered[kind]
    }

    /// Whether it lacks a write of any kind.
    pub fn is_stale(&self, store: &Store) -> bool {
        (store.logs.iter().zip(self.delivered))
            .any(|(log, delivered)| log[delivered..].iter().any(|it| self.lacks(it)))
    }

    pub fn deliver(&mut self, store: &Store, kind: usize) -> Option<News> {
        let version = &store.logs[kind][self.delivered[kind]];
        self.delivered[kind] += 1;
        self.watched[kind] = version.revision;
        self.take(version)
    }

    /// The reply to a write.
    pub fn written(&mut self, version: &Version) -> Option<News> {
        let is_ahead = version.revision > self.watched[version.object.index()];
        (is_ahead && !version.gone).then(|| self.take(version))?
    }

    /// The reply to a deletion that left nothing. An object that is ahead of the watch stays.
    pub fn deleted(&mut self, version: &Version) -> Option<News> {
        let held = self.held(version)?;
        (held.revision <= self.watched[version.object.index()]).then(|| self.take(version))?
    }

    fn held(&self, version: &Version) -> Option<&Version> {
        self.objects.0[version.object.index()].get(version.object.name())
    }

    fn lacks(&self, version: &Version) -> bool {
        (self.held(version)).map_or(!version.gone, |held| held.revision < version.revision)
    }

    fn take(&mut self, version: &Version) -> Option<News> {
        if !self.lacks(version) {
            return None;
        }
        let (table, name) = (
            &mut self.objects.0[version.object.index()],
            version.object.name(),
        );
        let old = match version.gone {
            true => table.remove(name),
            false => table.insert(name.to_owned(), version.clone()),
        };
        Some((old.map(|old| old.object), version.clone()))
    }
}
