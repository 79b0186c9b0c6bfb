//! A work queue for each hosted cluster, so that one that is slow delays no other.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use hostel_reconcile::{Queue, QueueKey};
use parking_lot::Mutex;

/// The queue of each cluster that is being served, by control plane namespace.
#[derive(Clone)]
pub(crate) struct Queues<Key> {
    name: &'static str,
    open: Arc<Mutex<HashMap<String, Weak<Queue<Key>>>>>,
}

impl<Key: QueueKey> Queues<Key> {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            open: Arc::default(),
        }
    }

    /// The queue receives work for as long as the returned handle lives.
    pub fn open(&self, namespace: &str) -> Arc<Queue<Key>> {
        let queue = Arc::new(Queue::new(self.name));
        let mut open = self.open.lock();
        open.retain(|_, queue| queue.strong_count() > 0);
        open.insert(namespace.to_owned(), Arc::downgrade(&queue));
        queue
    }

    pub fn push(&self, namespace: Option<&str>, key: Key, cause: &'static str) {
        if let Some(queue) = namespace.and_then(|name| self.open.lock().get(name)?.upgrade()) {
            queue.push(key, cause);
        }
    }
}
