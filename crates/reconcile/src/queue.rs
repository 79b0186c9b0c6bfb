//! A work queue: each key is reconciled by one worker at a time, and again if it changed meanwhile.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    fmt::Display,
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{ObjectKey, metrics};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// Far-off deadlines come from users' specs; waking early is harmless, and overflow is not.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// When a key needs another pass although nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Idle,
    After(Duration),
}

impl Next {
    pub fn at(deadline: Option<Timestamp>) -> Self {
        deadline.map_or(Self::Idle, |deadline| {
            Self::After(
                Timestamp::now()
                    .duration_until(deadline)
                    .try_into()
                    .unwrap_or_default(),
            )
        })
    }
}

struct State<Key> {
    waiting: VecDeque<Key>,
    wanted: HashSet<Key>,
    active: HashSet<Key>,
    timers: BTreeMap<(Instant, u64), Key>,
    timer_of: HashMap<Key, (Instant, u64)>,
    timers_set: u64,
}

impl<Key: Clone + Eq + Hash> State<Key> {
    fn push(&mut self, key: Key) {
        if self.wanted.insert(key.clone()) && !self.active.contains(&key) {
            self.waiting.push_back(key);
        }
    }

    fn push_after(&mut self, key: Key, delay: Duration) {
        self.timers_set += 1;
        let timer = (Instant::now() + delay.min(LONGEST_WAIT), self.timers_set);
        if self
            .timer_of
            .get(&key)
            .is_none_or(|earlier| timer < *earlier)
        {
            self.cancel_timer(&key);
            self.timers.insert(timer, key.clone());
            self.timer_of.insert(key, timer);
        }
    }

    fn cancel_timer(&mut self, key: &Key) {
        if let Some(timer) = self.timer_of.remove(key) {
            self.timers.remove(&timer);
        }
    }

    /// Queues the keys that are due, and says when the next one is.
    fn fire_timers(&mut self) -> Option<Instant> {
        while let Some(timer) = self.timers.first_entry() {
            if timer.key().0 > Instant::now() {
                return Some(timer.key().0);
            }
            let key = timer.remove();
            self.timer_of.remove(&key);
            self.push(key);
        }
        None
    }

    fn start(&mut self) -> Option<Key> {
        let key = self.waiting.pop_front()?;
        self.wanted.remove(&key);
        self.cancel_timer(&key);
        self.active.insert(key.clone());
        Some(key)
    }

    fn finish(&mut self, key: Key, next: Next) {
        self.active.remove(&key);
        if self.wanted.contains(&key) {
            self.waiting.push_back(key);
        } else if let Next::After(delay) = next {
            self.push_after(key, delay);
        }
    }
}

/// Cheap to clone. The name labels its logs and metrics.
#[derive(Clone)]
pub struct Queue<Key = ObjectKey> {
    name: &'static str,
    shared: Arc<(Mutex<State<Key>>, Notify)>,
}

impl<Key: Clone + Eq + Hash + Display> Queue<Key> {
    pub fn new(name: &'static str) -> Self {
        let state = State {
            waiting: VecDeque::new(),
            wanted: HashSet::new(),
            active: HashSet::new(),
            timers: BTreeMap::new(),
            timer_of: HashMap::new(),
            timers_set: 0,
        };
        Self {
            name,
            shared: Arc::new((Mutex::new(state), Notify::new())),
        }
    }

    pub fn push(&self, key: Key) {
        self.shared.0.lock().push(key);
        self.shared.1.notify_one();
    }

    pub fn push_after(&self, key: Key, delay: Duration) {
        self.shared.0.lock().push_after(key, delay);
        self.shared.1.notify_one();
    }

    /// Reconciles up to `workers` keys at a time, until dropped. A failed key is retried with
    /// back-off. The workers share the calling task, so `reconcile` may borrow and must not block.
    pub async fn run<Pass, E>(&self, workers: usize, reconcile: impl Fn(Key) -> Pass)
    where
        Pass: Future<Output = Result<Next, E>>,
        E: Display,
    {
        let (state, wake) = &*self.shared;
        let mut running = FuturesUnordered::new();
        let mut failures: HashMap<Key, (u32, String)> = HashMap::new();
        loop {
            let due = state.lock().fire_timers();
            while running.len() < workers.max(1) {
                let Some(key) = state.lock().start() else {
                    break;
                };
                let pass = reconcile(key.clone());
                running.push(async move { (key, pass.await.map_err(|error| error.to_string())) });
            }
            tokio::select! {
                Some((key, result)) = running.next() => {
                    metrics::count_pass(self.name, result.is_ok());
                    let next = match result {
                        Ok(next) => {
                            failures.remove(&key);
                            next
                        }
                        Err(message) => self.retry(&key, message, failures.entry(key.clone()).or_default()),
                    };
                    state.lock().finish(key, next);
                    // Passes that never wait would otherwise starve the watches.
                    tokio::task::consume_budget().await;
                }
                () = wake.notified() => {}
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    fn retry(&self, key: &Key, message: String, (count, logged): &mut (u32, String)) -> Next {
        *count = count.saturating_add(1);
        // The first failures are mostly conflicts that the retry resolves.
        if *count >= 3 && *logged != message {
            tracing::warn!(controller = self.name, "{key}: {message}");
            *logged = message;
        }
        Next::After(
            FIRST_RETRY
                .saturating_mul(1 << (*count - 1).min(16))
                .min(LONGEST_RETRY),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The keys and virtual milliseconds of the passes of one minute.
    async fn passes(
        queue: &Queue<u8>,
        outcome: impl Fn(u8, usize) -> Result<Next, &'static str>,
    ) -> Vec<(u8, u128)> {
        let (log, began) = (Mutex::new(Vec::new()), Instant::now());
        let (log, outcome) = (&log, &outcome);
        let run = queue.run(2, |key| async move {
            log.lock().push((key, began.elapsed().as_millis()));
            let result = outcome(key, log.lock().len());
            tokio::time::sleep(Duration::from_millis(10)).await;
            result
        });
        assert!(
            tokio::time::timeout(Duration::from_secs(60), run)
                .await
                .is_err()
        );
        log.lock().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_pushed_during_its_pass_runs_once_more_afterwards() {
        let queue = Queue::new("test");
        queue.push(1);
        queue.push(1);
        let seen = passes(&queue, |key, pass| {
            if pass == 1 {
                queue.push(key);
                queue.push(key);
            }
            Ok(Next::Idle)
        });
        assert_eq!(seen.await, [(1, 0), (1, 10)]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_back_off_and_huge_delays_do_not_overflow() {
        let queue = Queue::new("test");
        queue.push(1);
        let seen = passes(&queue, |_, pass| {
            if pass < 3 {
                Err("no")
            } else {
                Ok(Next::After(Duration::MAX))
            }
        });
        assert_eq!(seen.await, [(1, 0), (1, 35), (1, 95)]);
    }
}
