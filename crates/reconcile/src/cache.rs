//! A watched copy of one kind, which also sees this process's writes at once.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use kube::{api::ObjectMeta, runtime::watcher::Event};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::{Filter, Object, ObjectKey, object::Raw};

/// An object that the server holds but that does not fit our type.
#[derive(Clone, Debug)]
pub struct Malformed {
    pub metadata: ObjectMeta,
    pub problem: String,
}

type Subscriber<K> = Arc<dyn Fn(Option<&K>, Option<&K>) + Send + Sync>;

struct Entry<K> {
    revision: u64,
    object: Result<Arc<K>, Arc<Malformed>>,
}

struct Contents<K> {
    entries: BTreeMap<ObjectKey, Entry<K>>,
    /// The newest revision that the watch has delivered.
    watched: u64,
    relist: Option<Relist>,
}

#[derive(Default)]
struct Relist {
    listed: HashSet<ObjectKey>,
    /// Written by us since the list began, so possibly newer than it.
    written: HashSet<ObjectKey>,
}

#[derive(Clone, Copy, Default)]
struct Health {
    listed: bool,
    live_since: Option<Timestamp>,
}

pub(crate) struct Store<K> {
    filter: Filter,
    contents: RwLock<Contents<K>>,
    subscribers: Mutex<Vec<Subscriber<K>>>,
    health: watch::Sender<Health>,
}

/// Cheap to clone. Reads never wait; call [`Cache::ready`] before trusting an absence.
pub struct Cache<K>(pub(crate) Arc<Store<K>>);

impl<K> Clone for Cache<K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K: Object> Cache<K> {
    /// Waits for the first complete list.
    pub async fn ready(&self) {
        let _ = self
            .0
            .health
            .subscribe()
            .wait_for(|health| health.listed)
            .await;
    }

    pub fn is_ready(&self) -> bool {
        self.0.health.borrow().listed
    }

    /// False while the server cannot be reached and the contents may be stale.
    pub fn is_live(&self) -> bool {
        self.live_since().is_some()
    }

    /// Since when the watch has worked without a break.
    pub fn live_since(&self) -> Option<Timestamp> {
        self.0.health.borrow().live_since
    }

    /// `namespace` is empty for cluster-scoped kinds.
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.find(&ObjectKey::new(namespace, name))
    }

    pub fn find(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.0.contents.read().entries.get(key)?.object.clone().ok()
    }

    /// An object that exists but cannot be read. It must not be taken for deleted.
    pub fn malformed(&self, key: &ObjectKey) -> Option<Arc<Malformed>> {
        self.0
            .contents
            .read()
            .entries
            .get(key)?
            .object
            .clone()
            .err()
    }

    /// Sorted by name.
    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<K>> {
        let contents = self.0.contents.read();
        let entries = contents.entries.range(ObjectKey::new(namespace, "")..);
        let entries = entries.take_while(|(key, _)| key.namespace == namespace);
        entries
            .filter_map(|(_, entry)| entry.object.clone().ok())
            .collect()
    }

    /// Sorted by namespace and name.
    pub fn all(&self) -> Vec<Arc<K>> {
        let contents = self.0.contents.read();
        contents
            .entries
            .values()
            .filter_map(|entry| entry.object.clone().ok())
            .collect()
    }

    /// Calls `notify(old, new)` for what is there now and after every change, for as long as the
    /// connection lasts. It may read caches, and must not block.
    pub fn on_change(&self, notify: impl Fn(Option<&K>, Option<&K>) + Send + Sync + 'static) {
        let notify: Subscriber<K> = Arc::new(notify);
        self.0.subscribers.lock().push(Arc::clone(&notify));
        for object in self.all() {
            notify(None, Some(&object));
        }
    }

    /// Like [`Cache::on_change`], with the newest state of the object, or its last if it is gone.
    pub fn on_touch(&self, notify: impl Fn(&K) + Send + Sync + 'static) {
        self.on_change(move |old, new| new.or(old).into_iter().for_each(&notify));
    }

    /// For simple loops. Also wakes when the watch breaks or recovers.
    pub fn changes(&self) -> Changes {
        Changes(self.0.health.subscribe())
    }
}

/// Wakes for any change since it was made or last awaited.
pub struct Changes(watch::Receiver<Health>);

impl Changes {
    pub async fn next(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// The part of a store that does not depend on its kind.
pub(crate) trait Sink: Send + Sync {
    fn watched(&self, event: Option<Event<Raw>>);
    fn written(&self, raw: &Raw);
    fn deleted(&self, key: &ObjectKey, uid: &str);
    fn close(&self);
}

type Change<K> = (Option<Arc<K>>, Option<Arc<K>>);

impl<K: Object> Contents<K> {
    fn revision(&self, key: &ObjectKey) -> Option<u64> {
        self.entries.get(key).map(|entry| entry.revision)
    }

    fn put(&mut self, key: ObjectKey, raw: &Raw) -> Change<K> {
        let object = raw.decode().map(Arc::new).map_err(|problem| {
            tracing::warn!(
                "{} {key} is malformed and is left alone: {problem}",
                K::kind(&())
            );
            Arc::new(Malformed {
                metadata: raw.metadata.clone(),
                problem,
            })
        });
        let new = object.clone().ok();
        let old = self.entries.insert(
            key,
            Entry {
                revision: raw.revision(),
                object,
            },
        );
        (old.and_then(|entry| entry.object.ok()), new)
    }

    fn remove(&mut self, key: &ObjectKey) -> Option<Change<K>> {
        self.entries
            .remove(key)
            .map(|entry| (entry.object.ok(), None))
    }

    fn watched(&mut self, event: Event<Raw>) -> Vec<Change<K>> {
        let mut changes = Vec::new();
        match event {
            Event::Init => {
                // Revisions can go back, when etcd is restored.
                self.watched = 0;
                self.relist = Some(Relist::default());
            }
            Event::InitApply(raw) => {
                let key = ObjectKey::of(&raw);
                self.watched = self.watched.max(raw.revision());
                let relist = self.relist.get_or_insert_default();
                relist.listed.insert(key.clone());
                let written = relist.written.contains(&key);
                let held = self.revision(&key);
                if held != Some(raw.revision()) && !(written && held > Some(raw.revision())) {
                    changes.push(self.put(key, &raw));
                }
            }
            Event::InitDone => {
                let Relist { listed, written } = self.relist.take().unwrap_or_default();
                let keys = self
                    .entries
                    .keys()
                    .filter(|key| !listed.contains(key) && !written.contains(key));
                let gone: Vec<_> = keys.cloned().collect();
                changes.extend(gone.iter().filter_map(|key| self.remove(key)));
            }
            Event::Apply(raw) => {
                let key = ObjectKey::of(&raw);
                self.watched = raw.revision();
                if self.revision(&key) < Some(raw.revision()) {
                    changes.push(self.put(key, &raw));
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
        changes
    }
}

impl<K: Object> Store<K> {
    pub fn new(filter: Filter) -> Self {
        Self {
            filter,
            contents: RwLock::new(Contents {
                entries: BTreeMap::new(),
                watched: 0,
                relist: None,
            }),
            subscribers: Mutex::default(),
            health: watch::Sender::default(),
        }
    }

    fn announce(&self, changes: impl IntoIterator<Item = Change<K>>) {
        for (old, new) in changes
            .into_iter()
            .filter(|(old, new)| old.is_some() || new.is_some())
        {
            let subscribers = self.subscribers.lock().clone();
            for notify in subscribers {
                notify(old.as_deref(), new.as_deref());
            }
            self.health.send_modify(|_| ());
        }
    }
}

impl<K: Object> Sink for Store<K> {
    fn watched(&self, event: Option<Event<Raw>>) {
        let Some(event) = event else {
            self.health
                .send_if_modified(|health| health.live_since.take().is_some());
            return;
        };
        let listed = matches!(event, Event::InitDone);
        let changes = self.contents.write().watched(event);
        if listed {
            self.health.send_modify(|health| {
                health.listed = true;
                health.live_since.get_or_insert_with(Timestamp::now);
            });
        }
        self.announce(changes);
    }

    fn written(&self, raw: &Raw) {
        let key = ObjectKey::of(raw);
        let mut contents = self.contents.write();
        let held = contents.revision(&key);
        // Once the watch has passed this write, the object may have been deleted again.
        let news = raw.revision() > contents.watched && held < Some(raw.revision());
        if !news || !self.filter.selects(&raw.metadata).unwrap_or(held.is_some()) {
            return;
        }
        if let Some(relist) = &mut contents.relist {
            relist.written.insert(key.clone());
        }
        let change = contents.put(key, raw);
        drop(contents);
        self.announce([change]);
    }

    fn deleted(&self, key: &ObjectKey, uid: &str) {
        let mut contents = self.contents.write();
        let same = |entry: &Entry<K>| {
            // With our own write still ahead of the watch, removal would let its echo bring the object back.
            entry.revision <= contents.watched
                && entry
                    .object
                    .as_ref()
                    .is_ok_and(|object| object.meta().uid.as_deref() == Some(uid))
        };
        let change = contents
            .entries
            .get(key)
            .is_some_and(same)
            .then(|| contents.remove(key))
            .flatten();
        drop(contents);
        self.announce(change);
    }

    fn close(&self) {
        // Subscribers often hold the cache, which would keep both alive.
        self.subscribers.lock().clear();
        self.watched(None);
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    fn raw(name: &str, revision: u64, data: serde_json::Value) -> Raw {
        let metadata =
            json!({"namespace": "n", "name": name, "resourceVersion": revision.to_string()});
        serde_json::from_str(&json!({"metadata": metadata, "data": data}).to_string()).unwrap()
    }

    fn plain(name: &str, revision: u64) -> Raw {
        raw(name, revision, json!({}))
    }

    fn listed(objects: Vec<Raw>) -> Cache<ConfigMap> {
        let cache = Cache(Arc::new(Store::new(Filter::default())));
        relist(&cache, objects);
        cache
    }

    fn relist(cache: &Cache<ConfigMap>, objects: Vec<Raw>) {
        let events = [Event::Init]
            .into_iter()
            .chain(objects.into_iter().map(Event::InitApply));
        events
            .chain([Event::InitDone])
            .for_each(|event| cache.0.watched(Some(event)));
    }

    fn held(cache: &Cache<ConfigMap>, name: &str) -> Option<String> {
        cache.get("n", name)?.metadata.resource_version.clone()
    }

    #[test]
    fn a_late_watch_does_not_undo_our_write() {
        let cache = listed(vec![plain("a", 1)]);
        cache.0.written(&plain("a", 5));
        cache.0.watched(Some(Event::Apply(plain("a", 2))));
        cache.0.watched(Some(Event::Delete(plain("a", 3))));
        assert_eq!(held(&cache, "a").as_deref(), Some("5"));
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let cache = listed(vec![plain("a", 1)]);
        cache.0.watched(Some(Event::Delete(plain("a", 3))));
        cache.0.written(&plain("a", 2));
        assert_eq!(held(&cache, "a"), None);
    }

    #[test]
    fn a_new_list_replaces_the_contents_even_if_revisions_went_back() {
        let cache = listed(vec![plain("a", 8), plain("b", 9)]);
        cache.0.watched(None);
        assert!(cache.is_ready() && !cache.is_live());
        relist(&cache, vec![plain("a", 2)]);
        assert_eq!(
            (held(&cache, "a").as_deref(), held(&cache, "b")),
            (Some("2"), None)
        );
        assert!(cache.is_live());
    }

    #[test]
    fn a_malformed_object_hides_no_other() {
        let cache = listed(vec![raw("a", 1, json!(7)), plain("b", 2)]);
        assert_eq!(cache.in_namespace("n").len(), 1);
        assert!(cache.malformed(&ObjectKey::new("n", "a")).is_some());
    }
}
