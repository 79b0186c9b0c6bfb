//! A work queue: each key is reconciled by one worker at a time, and again if it changed meanwhile.

mod schedule;

use std::{
    collections::HashMap,
    fmt::Display,
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use self::schedule::{Group, Schedule};
use crate::{ObjectKey, metrics, ration::Ration};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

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

type Grouping<Key> = Arc<dyn Fn(&Key) -> Group + Send + Sync>;

/// Cheap to clone. The name labels its logs and metrics.
#[derive(Clone)]
pub struct Queue<Key = ObjectKey> {
    name: &'static str,
    grouping: Option<Grouping<Key>>,
    warnings: Arc<Ration>,
    shared: Arc<(Mutex<Schedule<Key>>, Notify)>,
}

impl<Key: Clone + Eq + Hash + Display> Queue<Key> {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            grouping: None,
            warnings: Arc::new(Ration::new(1, 50)),
            shared: Arc::new((Mutex::new(Schedule::new()), Notify::new())),
        }
    }

    /// A queue in which groups of keys, such as clusters, take turns. A group gets at most a
    /// quarter of the workers, so one that floods or hangs leaves the rest free for the others.
    /// `group_of` is called at each push, and may read caches.
    pub fn fair_by<G: Hash>(
        name: &'static str,
        group_of: impl Fn(&Key) -> G + Send + Sync + 'static,
    ) -> Self {
        let hasher = RandomState::new();
        Self {
            grouping: Some(Arc::new(move |key| hasher.hash_one(group_of(key)))),
            ..Self::new(name)
        }
    }

    fn group(&self, key: &Key) -> Group {
        self.grouping.as_ref().map_or(0, |group_of| group_of(key))
    }

    pub fn push(&self, key: Key) {
        let group = self.group(&key);
        self.shared.0.lock().push(key, group);
        self.shared.1.notify_one();
    }

    /// How many keys want a pass.
    pub fn waiting(&self) -> usize {
        self.shared.0.lock().waiting()
    }

    pub fn push_after(&self, key: Key, delay: Duration) {
        let group = self.group(&key);
        self.shared.0.lock().push_after(key, group, delay);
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
        let share = match self.grouping {
            Some(_) => (workers / 4).max(1),
            None => usize::MAX,
        };
        let mut running = FuturesUnordered::new();
        let mut failures: HashMap<Key, (u32, String)> = HashMap::new();
        loop {
            let due = state.lock().fire_timers();
            while running.len() < workers.max(1) {
                let Some(key) = state.lock().start(share) else {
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
        if *count >= 3 && *logged != message && self.warnings.try_take().is_ok() {
            tracing::warn!(controller = self.name, "{key}: {message:.1000}");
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
    async fn a_group_that_floods_leaves_workers_for_the_others() {
        let queue = Queue::fair_by("test", |key: &u8| key / 100);
        (0..100).for_each(|key| queue.push(key));
        queue.push_after(100, Duration::from_millis(15));
        let seen = passes(&queue, |_, _| Ok(Next::Idle)).await;
        assert_eq!(seen[..4], [(0, 0), (1, 10), (100, 15), (2, 20)]);
        assert_eq!(seen.len(), 101);
    }

    #[tokio::test(start_paused = true)]
    async fn groups_take_turns_when_all_workers_are_busy() {
        let queue = Queue::fair_by("test", |key: &u8| key / 10);
        for key in [0, 1, 10, 11, 20, 21] {
            queue.push(key);
        }
        let seen = passes(&queue, |_, _| Ok(Next::Idle)).await;
        let order = Vec::from_iter(seen.iter().map(|(key, _)| *key));
        assert_eq!(order, [0, 10, 20, 1, 11, 21]);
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
