//! A work queue: each key is reconciled by one worker at a time, and again if it changed meanwhile.

mod schedule;

use std::{
    borrow::Cow,
    collections::HashMap,
    fmt::Display,
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use hostel_api::backoff::Backoff;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use self::schedule::{Group, Schedule};
use crate::{Cache, Object, ObjectKey, metrics, rate_limit::RateLimiter};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

/// When a key needs another reconcile although nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Idle,
    After(Duration),
}

impl Next {
    pub fn at(deadline: Option<Timestamp>) -> Self {
        deadline.map_or(Self::Idle, |deadline| {
            let wait = Timestamp::now().duration_until(deadline);
            Self::After(wait.try_into().unwrap_or_default())
        })
    }
}

/// What a queue holds.
pub trait QueueKey: Clone + Eq + Hash + Display + Send + Sync + 'static {}

impl<Key: Clone + Eq + Hash + Display + Send + Sync + 'static> QueueKey for Key {}

/// Why a key was queued, for the span of its reconcile: the kind of the object that changed, or a few words.
pub(crate) type Cause = Cow<'static, str>;
pub(crate) type Reconcile<'a> = BoxFuture<'a, Result<Next, String>>;
type Grouping<Key> = Arc<dyn Fn(&Key) -> Group + Send + Sync>;

/// Cheap to clone. A [`Controller`](crate::Controller) works it off; hold one only to wake that
/// controller from elsewhere. The name labels its logs and metrics.
#[derive(Clone)]
pub struct Queue<Key = ObjectKey> {
    pub(crate) name: &'static str,
    grouping: Option<Grouping<Key>>,
    pub(crate) longest_retry: Duration,
    shared: Arc<(Mutex<Schedule<Key>>, Notify)>,
}

/// The failures of one key since its last success.
struct Failures {
    count: u32,
    backoff: Backoff,
    logged: String,
}

impl<Key: QueueKey> Queue<Key> {
    pub fn new(name: &'static str) -> Self {
        let schedule = Schedule::new(metrics::queue_depth(name));
        Self {
            name,
            grouping: None,
            longest_retry: LONGEST_RETRY,
            shared: Arc::new((Mutex::new(schedule), Notify::new())),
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

    pub fn push(&self, key: Key, cause: impl Into<Cause>) {
        let group = self.group(&key);
        self.shared.0.lock().push(key, group, cause.into());
        self.shared.1.notify_one();
    }

    pub fn push_after(&self, key: Key, delay: Duration, cause: impl Into<Cause>) {
        let group = self.group(&key);
        self.shared
            .0
            .lock()
            .push_after(key, group, delay, cause.into());
        self.shared.1.notify_one();
    }

    /// Queues the keys that `keys_of(old, new)` gives for each object of `cache`, now and after every change.
    pub fn follow<K: Object, Keys: IntoIterator<Item = Key>>(
        &self,
        cache: &Cache<K>,
        keys_of: impl Fn(Option<&K>, Option<&K>) -> Keys + Send + Sync + 'static,
    ) {
        let (queue, is_untrusted) = (self.clone(), cache.is_bounded());
        cache.on_change(move |old, new| {
            for key in keys_of(old, new) {
                if !is_untrusted || queue.has_room_for(&key) {
                    queue.push(key, K::kind(&()));
                }
            }
        });
    }

    /// How many keys want a reconcile.
    pub(crate) fn waiting(&self) -> usize {
        self.shared.0.lock().waiting()
    }

    /// Reconciles up to `workers` keys at a time, until dropped. A failed key is retried with back-off.
    pub(crate) async fn run<'a>(
        &self,
        workers: usize,
        reconcile: &(dyn Fn(Key, Cause) -> Reconcile<'a> + Sync),
    ) {
        let (state, wake) = &*self.shared;
        let share = match self.grouping {
            Some(_) => (workers / 4).max(1),
            None => usize::MAX,
        };
        let mut running = FuturesUnordered::new();
        let (mut failures, warnings) = (HashMap::new(), RateLimiter::new(1, 50));
        loop {
            let due = state.lock().fire_timers();
            while running.len() < workers.max(1) {
                let Some((key, cause)) = state.lock().start(share) else {
                    break;
                };
                let outcome = reconcile(key.clone(), cause);
                running.push(async move { (key, outcome.await) });
            }
            tokio::select! {
                Some((key, result)) = running.next() => {
                    let again = match result {
                        Ok(next) => {
                            failures.remove(&key);
                            match next {
                                Next::After(delay) => Some((delay, "timer".into())),
                                Next::Idle => None,
                            }
                        }
                        Err(message) => Some((self.failed(&key, message, &mut failures, &warnings), "retry".into())),
                    };
                    state.lock().finish(key, again);
                    // Reconciles that never wait would otherwise starve the watches.
                    tokio::task::consume_budget().await;
                }
                () = wake.notified() => {}
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    /// Returns when to try again.
    fn failed(
        &self,
        key: &Key,
        message: String,
        all: &mut HashMap<Key, Failures>,
        warnings: &RateLimiter,
    ) -> Duration {
        let failures = all.entry(key.clone()).or_insert(Failures {
            count: 0,
            backoff: Backoff::new(FIRST_RETRY, self.longest_retry),
            logged: String::new(),
        });
        failures.count = failures.count.saturating_add(1);
        // The first failures are mostly conflicts that the retry resolves.
        if failures.count >= 3 && failures.logged != message && warnings.try_take().is_ok() {
            tracing::warn!(controller = self.name, "{key}: {message:.1000}");
            failures.logged = message;
        }
        failures.backoff.next_delay()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Controller;

    /// The keys and virtual milliseconds of the reconciles of one minute.
    async fn reconciles(
        queue: &Queue<u8>,
        outcome: impl Fn(u8, usize) -> Result<Next, &'static str> + Sync,
    ) -> Vec<(u8, u128)> {
        let (log, began) = (Mutex::new(Vec::new()), Instant::now());
        let (log, outcome) = (&log, &outcome);
        let run = Controller::on(queue.clone())
            .workers(2)
            .run(|key| async move {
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
        queue.push(1, "test");
        queue.push(1, "test");
        let seen = reconciles(&queue, |key, reconcile| {
            if reconcile == 1 {
                queue.push(key, "test");
                queue.push(key, "test");
            }
            Ok(Next::Idle)
        });
        assert_eq!(seen.await, [(1, 0), (1, 10)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_group_that_floods_leaves_workers_for_the_others() {
        let queue = Queue::fair_by("test", |key: &u8| key / 100);
        (0..100).for_each(|key| queue.push(key, "test"));
        queue.push_after(100, Duration::from_millis(15), "test");
        let seen = reconciles(&queue, |_, _| Ok(Next::Idle)).await;
        assert_eq!(seen[..4], [(0, 0), (1, 10), (100, 15), (2, 20)]);
        assert_eq!(seen.len(), 101);
    }

    #[tokio::test(start_paused = true)]
    async fn groups_take_turns_when_all_workers_are_busy() {
        let queue = Queue::fair_by("test", |key: &u8| key / 10);
        for key in [0, 1, 10, 11, 20, 21] {
            queue.push(key, "test");
        }
        let seen = reconciles(&queue, |_, _| Ok(Next::Idle)).await;
        let order = Vec::from_iter(seen.iter().map(|(key, _)| *key));
        assert_eq!(order, [0, 10, 20, 1, 11, 21]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_back_off_and_huge_delays_do_not_overflow() {
        let queue = Queue::new("test");
        queue.push(1, "test");
        let seen = reconciles(&queue, |_, reconcile| {
            if reconcile < 3 {
                Err("no")
            } else {
                Ok(Next::After(Duration::MAX))
            }
        });
        let [(1, 0), (1, second), (1, third)] = seen.await[..] else {
            panic!("not three attempts");
        };
        assert!((22..=35).contains(&second) && (35..=60).contains(&(third - second)));
    }
}
