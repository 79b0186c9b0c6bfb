//! Users' Secrets and ConfigMaps, by name. Only those that were asked for take memory.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};

use crate::{Connection, Object, ObjectKey, Result, object::revision, watch::Event};

type Subscriber = Arc<dyn Fn(&ObjectKey) + Send + Sync>;

enum Slot<K> {
    /// A request is under way, for all who ask. A change removes the slot, so that its answer is not kept.
    Fetching(Arc<OnceCell<Option<Arc<K>>>>),
    Known {
        object: Option<Arc<K>>,
        listed: bool,
    },
}

pub(crate) struct Slots<K> {
    slots: Mutex<HashMap<ObjectKey, Slot<K>>>,
    subscribers: Mutex<Vec<Subscriber>>,
    listed: watch::Sender<bool>,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Referenced<K> {
    pub(crate) connection: Connection,
    pub(crate) shared: Arc<Slots<K>>,
}

impl<K: Object> Referenced<K> {
    /// Asks the server the first time and after each change; absence is remembered too.
    pub async fn get(&self, namespace: &str, name: &str) -> Result<Option<Arc<K>>> {
        let _ = self
            .shared
            .listed
            .subscribe()
            .wait_for(|listed| *listed)
            .await;
        let key = ObjectKey::new(namespace, name);
        let ticket = match self
            .shared
            .slots
            .lock()
            .entry(key.clone())
            .or_insert_with(|| Slot::Fetching(Arc::default()))
        {
            Slot::Known { object, .. } => return Ok(object.clone()),
            Slot::Fetching(ticket) => Arc::clone(ticket),
        };
        let fetch = || async {
            let object = self.connection.get::<K>(namespace, name).await;
            object.map(|object| object.map(Arc::new))
        };
        let object = ticket.get_or_try_init(fetch).await?.clone();
        if let Some(slot) = self.shared.slots.lock().get_mut(&key)
            && matches!(slot, Slot::Fetching(current) if Arc::ptr_eq(current, &ticket))
        {
            *slot = Slot::Known {
                object: object.clone(),
                listed: true,
            };
        }
        Ok(object)
    }

    /// Calls `notify` when an object that was asked for is made, changed or deleted. Later
    /// changes are announced only once it has been asked for again.
    pub fn on_change(&self, notify: impl Fn(&ObjectKey) + Send + Sync + 'static) {
        self.shared.subscribers.lock().push(Arc::new(notify));
    }
}

impl<K: Object> Slots<K> {
    pub fn new() -> Self {
        Self {
            slots: Mutex::default(),
            subscribers: Mutex::default(),
            listed: watch::Sender::new(false),
        }
    }

    pub fn watched(&self, event: Event) {
        let mut slots = self.slots.lock();
        let stale: Vec<ObjectKey> = match event {
            Event::Init => {
                for slot in slots.values_mut() {
                    if let Slot::Known { listed, .. } = slot {
                        *listed = false;
                    }
                }
                return;
            }
            Event::Resumed => return,
            Event::InitDone(_) => {
                self.listed.send_replace(true);
                let gone = |slot: &Slot<K>| {
                    matches!(
                        slot,
                        Slot::Known {
                            object: Some(_),
                            listed: false
                        }
                    )
                };
                slots
                    .iter()
                    .filter(|(_, slot)| gone(slot))
                    .map(|(key, _)| key.clone())
                    .collect()
            }
            Event::InitApply(raw) | Event::Apply(raw) => {
                let key = ObjectKey::of(&raw);
                if let Some(Slot::Known {
                    object: Some(object),
                    listed,
                }) = slots.get_mut(&key)
                    && revision(object.meta()) == raw.revision()
                {
                    *listed = true;
                    return;
                }
                vec![key]
            }
            Event::Delete(raw) => vec![ObjectKey::of(&raw)],
        };
        let stale: Vec<_> = stale
            .into_iter()
            .filter(|key| slots.remove(key).is_some())
            .collect();
        drop(slots);
        for key in &stale {
            let subscribers = self.subscribers.lock().clone();
            subscribers.iter().for_each(|notify| notify(key));
        }
    }
}
