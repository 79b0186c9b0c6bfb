//! Which request to the management cluster is sent next.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// Hundreds at once would make a busy server miss the time limit of all, and then get them again.
pub(super) const MAX_UNDER_WAY: usize = 32;
/// A namespace with a backlog, or with a webhook that hangs, leaves the other half to the rest.
const MAX_OF_ONE_LINE: usize = MAX_UNDER_WAY / 2;
/// Events stand apart from what their namespace waits for. No namespace can have this name.
pub(super) const EVENTS: &str = "/events";

pub(crate) struct ConcurrencyLimit {
    all: Semaphore,
    lines: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl ConcurrencyLimit {
    pub fn new() -> Self {
        Self {
            all: Semaphore::new(MAX_UNDER_WAY),
            lines: Mutex::default(),
        }
    }

    /// The turn lasts until the result is dropped.
    pub async fn take(&self, line: &str) -> impl Sized + use<'_> {
        let in_line = self.line(line).acquire_owned().await;
        (self.all.acquire().await, in_line)
    }

    fn line(&self, name: &str) -> Arc<Semaphore> {
        let mut lines = self.lines.lock();
        lines.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            lines.retain(|_, line| line.strong_count() > 0);
            let line = Arc::new(Semaphore::new(MAX_OF_ONE_LINE));
            lines.insert(name.to_owned(), Arc::downgrade(&line));
            line
        })
    }
}
