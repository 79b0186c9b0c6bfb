//! A watched copy of one kind, which also sees this process's writes at once.

mod budget;
mod contents;
mod followers;
mod index;
mod of_cluster;

use std::sync::Arc;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

pub(crate) use self::budget::Budget;
use self::contents::{Change, Contents};
pub use self::{
    index::Index,
    of_cluster::{OfCluster, plane_of},
};
use crate::{
    Filter, Object, ObjectKey,
    object::Raw,
    watch::{Event, Full},
};

/// An object that the server holds but that does not fit our type.
#[derive(Clone, Debug)]
pub struct Malformed {
    pub metadata: ObjectMeta,
    pub problem: String,
}

type Subscriber<K> = Arc<dyn Fn(Option<&K>, Option<&K>) + Send + Sync>;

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
    changed: watch::Sender<()>,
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

    /// False while the contents may be stale: the server cannot be reached, or holds more than
    /// [`Connection::bounded`](crate::Connection::bounded) allows.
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
        let contents = self.0.contents.read();
        contents.entries.get(key)?.object.clone().ok()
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

    /// Every object that [`Cache::malformed`] would return.
    pub fn all_malformed(&self) -> Vec<Arc<Malformed>> {
        let contents = self.0.contents.read();
        (contents.malformed.iter())
            .filter_map(|key| contents.entries.get(key)?.object.clone().err())
            .collect()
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

    /// Whether it watches a server that is not trusted.
    pub(crate) fn is_bounded(&self) -> bool {
        self.0.contents.read().is_bounded()
    }

    /// Calls `notify(old, new)` for what is there now and after every change, for as long as the
    /// connection lasts. It may read caches, and must not block.
    pub fn on_change(&self, notify: impl Fn(Option<&K>, Option<&K>) + Send + Sync + 'static) {
        let notify = self.subscribe(notify);
        self.all().iter().for_each(|it| notify(None, Some(it)));
    }

    fn subscribe(
        &self,
        notify: impl Fn(Option<&K>, Option<&K>) + Send + Sync + 'static,
    ) -> Subscriber<K> {
        let notify: Subscriber<K> = Arc::new(notify);
        self.0.subscribers.lock().push(Arc::clone(&notify));
        notify
    }

    /// Like [`Cache::on_change`], with the newest state of the object, or its last if it is gone.
    pub fn on_touch(&self, notify: impl Fn(&K) + Send + Sync + 'static) {
        self.on_change(move |old, new| new.or(old).into_iter().for_each(&notify));
    }

    /// For simple loops. Also wakes when the watch breaks or recovers.
    pub fn changes(&self) -> Changes {
        Changes(self.0.changed.subscribe())
    }

    /// [`Cache::changes`] for one namespace, so that a loop for each cluster costs the others nothing.
    /// Also wakes when a malformed object of any namespace comes, changes or goes.
    pub fn changes_in(&self, namespace: &str) -> Changes {
        self.0.contents.write().followers.follow(namespace)
    }
}

/// Wakes for any change since it was made or last awaited.
pub struct Changes(watch::Receiver<()>);

impl Changes {
    pub async fn next(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// The part of a store that does not depend on its kind.
pub(crate) trait Sink: Send + Sync {
    fn watched(&self, event: Option<Event>) -> Result<(), Full>;
    fn written(&self, raw: &Raw);
    fn deleted(&self, key: &ObjectKey, uid: &str);
    fn close(&self);
}

impl<K: Object> Store<K> {
    pub fn new(filter: Filter, budget: Option<Arc<Budget>>) -> Self {
        Self {
            filter,
            contents: RwLock::new(Contents::new(budget)),
            subscribers: Mutex::default(),
            health: watch::Sender::default(),
            changed: watch::Sender::default(),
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
            self.changed.send_replace(());
        }
    }

    fn announce_health(&self) {
        self.changed.send_replace(());
        self.contents.read().wake_all();
    }
}

impl<K: Object> Sink for Store<K> {
    fn watched(&self, event: Option<Event>) -> Result<(), Full> {
        let Some(event) = event else {
            if (self.health).send_if_modified(|health| health.live_since.take().is_some()) {
                self.announce_health();
            }
            return Ok(());
        };
        let listed = matches!(event, Event::InitDone(_) | Event::Resumed);
        let (changes, outcome) = self.contents.write().watched(event);
        if outcome.is_err() {
            self.watched(None)?;
        } else if listed {
            self.health.send_modify(|health| {
                health.listed = true;
                health.live_since.get_or_insert_with(Timestamp::now);
            });
            self.announce_health();
        }
        self.announce(changes);
        outcome
    }

    fn written(&self, raw: &Raw) {
        let selected = self.filter.selects(&raw.metadata);
        let change = self.contents.write().written(raw, selected);
        self.announce(change);
    }

    fn deleted(&self, key: &ObjectKey, uid: &str) {
        let change = self.contents.write().deleted(key, uid);
        self.announce(change);
    }

    fn close(&self) {
        // Subscribers often hold the cache, which would keep both alive.
        self.subscribers.lock().clear();
        let _ = self.watched(None);
    }
}

#[cfg(test)]
mod tests;
