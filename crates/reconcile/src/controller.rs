//! The builder that every controller is wired with.

use std::fmt::Display;

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    Cache, Next, Object, ObjectKey, Queue, QueueKey, Referenced, Shard, Tenancy, metrics,
    queue::{Cause, Reconcile},
    rate_limit::PerKeyLimiter,
    shard::Sharding,
};

/// Reconciles of one key a second, and the burst, which is more than any key takes to settle.
pub(crate) const RECONCILES: (u32, u32) = (2, 50);
/// Objects that the reconciles of one key may read a second, and the burst.
const OBJECTS_READ: (u32, u32) = (1000, 2000);

/// Says what wakes a controller, and how its keys are worked off.
///
/// No key is reconciled before every cache named here has its first list, so that a start
/// mistakes nothing for missing. Each reconcile gets a span with its key and what woke it, is
/// counted and timed, and is retried with back-off if it fails.
pub struct Controller<'a, Key = ObjectKey> {
    queue: Queue<Key>,
    caches: Vec<BoxFuture<'static, ()>>,
    workers: usize,
    limiter: Option<PerKeyLimiter<'a, Key>>,
    sharding: Sharding<'a, Key>,
}

impl Controller<'_> {
    /// Reconciles each object of `cache` when it changes.
    pub fn reconciles<K: Object>(self, cache: &Cache<K>) -> Self {
        self.watches(cache, |object| [ObjectKey::of(object)])
    }

    /// Reconciles the owner that each object of `cache` names in its `annotation`.
    pub fn owns<K: Object>(self, cache: &Cache<K>, annotation: &'static str) -> Self {
        self.watches(cache, move |object| {
            ObjectKey::annotated(object, annotation)
        })
    }
}

impl<'a, Key: QueueKey> Controller<'a, Key> {
    /// The name labels its logs and metrics. It has one worker, and serves every shard.
    pub fn new(name: &'static str) -> Self {
        Self::on(Queue::new(name))
    }

    /// For a queue that others push to as well.
    pub fn on(queue: Queue<Key>) -> Self {
        Self {
            queue,
            caches: Vec::new(),
            workers: 1,
            limiter: None,
            sharding: Sharding::default(),
        }
    }

    /// Waits for a cache that is read, but whose changes wake nothing.
    pub fn reads<K: Object>(mut self, cache: &Cache<K>) -> Self {
        let cache = cache.clone();
        self.caches.push(async move { cache.ready().await }.boxed());
        self
    }

    /// Reconciles the keys that a changed object concerns. A deleted one is given as it last was.
    pub fn watches<K: Object, Keys: IntoIterator<Item = Key>>(
        self,
        cache: &Cache<K>,
        keys_of: impl Fn(&K) -> Keys + Send + Sync + 'static,
    ) -> Self {
        self.watches_changes(cache, move |old, new| {
            new.or(old).map(&keys_of).into_iter().flatten()
        })
    }

    /// [`Self::watches`], where the keys depend on how the object has changed: `keys_of(old, new)`.
    pub fn watches_changes<K: Object, Keys: IntoIterator<Item = Key>>(
        self,
        cache: &Cache<K>,
        keys_of: impl Fn(Option<&K>, Option<&K>) -> Keys + Send + Sync + 'static,
    ) -> Self {
        self.queue.follow(cache, keys_of);
        self.reads(cache)
    }

    /// [`Self::watches`], for the Secrets or ConfigMaps that reconciles have asked for by name.
    pub fn references<K: Object, Keys: IntoIterator<Item = Key>>(
        self,
        objects: &Referenced<K>,
        keys_of: impl Fn(&ObjectKey) -> Keys + Send + Sync + 'static,
    ) -> Self {
        let queue = self.queue.clone();
        objects.on_change(move |changed| {
            (keys_of(changed).into_iter()).for_each(|key| queue.push(key, K::kind(&())));
        });
        self
    }

    /// Reconciles `key` at the start, whether or not anything has changed.
    pub fn starts_with(self, key: Key) -> Self {
        self.queue.push(key, "start");
        self
    }

    /// How many keys may be reconciled at a time.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// For reconciles that also check health, which a lasting failure must not make rarer.
    pub fn retrying_within(mut self, longest: std::time::Duration) -> Self {
        self.queue.longest_retry = longest;
        self
    }

    /// Limits the rate of each key's reconciles. Use it where a reconcile copies what a hosted
    /// cluster says to the management cluster: that write wakes the key again, so a cluster that
    /// never says the same twice would be written about as fast as the server can store it.
    pub fn rate_limited(mut self) -> Self {
        self.limiter = Some(PerKeyLimiter::new(RECONCILES.0, RECONCILES.1, |_| 1));
        self
    }

    /// Debounces the reconciles of a key that reads many objects, such as a pool's Machines.
    /// Each of those wakes the key when it changes, so the work would grow with the square of their number.
    pub fn debounced_by(mut self, objects: impl Fn(&Key) -> usize + Send + Sync + 'a) -> Self {
        let cost = move |key: &Key| u32::try_from(objects(key)).unwrap_or(u32::MAX);
        self.limiter = Some(PerKeyLimiter::new(OBJECTS_READ.0, OBJECTS_READ.1, cost));
        self
    }

    /// Reconciles only the keys of `shard`. A reconcile is dropped when its cluster leaves, and the
    /// keys of a cluster that arrives are queued. `tenancy` is `None` for a key whose object is
    /// gone: every shard reconciles that key, to forget it.
    pub fn sharded(
        mut self,
        shard: &Shard,
        tenancy: impl Fn(&Key) -> Option<Tenancy> + Send + Sync + 'a,
    ) -> Self {
        (self.sharding.shard, self.sharding.tenancy) = (shard.clone(), Box::new(tenancy));
        self
    }

    /// Calls `release` in place of each reconcile that is another shard's.
    pub fn releasing(mut self, release: impl Fn(&Key) + Send + Sync + 'a) -> Self {
        self.sharding.release = Box::new(release);
        self
    }

    /// Runs until dropped. The workers share the calling task, so `reconcile` may borrow and must not block.
    pub async fn run<Outcome, E>(self, reconcile: impl Fn(Key) -> Outcome + Send + Sync + 'a)
    where
        Outcome: Future<Output = Result<Next, E>> + Send + 'a,
        E: Display,
    {
        // Boxed, so that the machinery below is compiled once for each type of key.
        let erased = move |key| {
            let outcome = reconcile(key);
            async move { outcome.await.map_err(|error| error.to_string()) }.boxed()
        };
        self.run_erased(&erased).await;
    }

    async fn run_erased(self, reconcile: &(dyn Fn(Key) -> Reconcile<'a> + Sync)) {
        let Self {
            queue,
            caches,
            workers,
            limiter,
            sharding,
        } = self;
        join_all(caches).await;
        let (name, limiter) = (queue.name, &limiter);
        let observed = move |key: Key, cause: Cause| {
            async move {
                if let Some(Err(wait)) = limiter.as_ref().map(|it| it.try_take(&key)) {
                    return Ok(Next::After(wait));
                }
                let span = tracing::info_span!(
                    "reconcile",
                    controller = name,
                    key = key.to_string(),
                    cause = &*cause
                );
                let began = Instant::now();
                let outcome = reconcile(key).instrument(span.clone()).await;
                metrics::count_reconcile(name, outcome.is_ok(), began.elapsed());
                tracing::trace!(parent: &span, "{outcome:?}");
                outcome
            }
            .boxed()
        };
        sharding.run(&queue, workers, &observed).await;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn failures_times_and_waiting_keys_show_in_the_metrics() {
        let has = |line: &str| metrics::encode().lines().any(|it| it == line);
        let controller = Controller::new("metered").starts_with(1).starts_with(2);
        assert!(has(r#"hostel_queue_depth{controller="metered"} 2"#));
        let run = controller.starts_with(3).run(|key: u8| async move {
            tokio::time::sleep(Duration::from_secs(2)).await;
            if key == 1 { Err("no") } else { Ok(Next::Idle) }
        });
        assert!(
            tokio::time::timeout(Duration::from_secs(5), run)
                .await
                .is_err()
        );
        for line in [
            r#"hostel_reconciles_total{controller="metered",result="error"} 1"#,
            r#"hostel_reconciles_total{controller="metered",result="success"} 1"#,
            r#"hostel_reconcile_duration_seconds_sum{controller="metered"} 4.0"#,
            r#"hostel_queue_depth{controller="metered"} 0"#,
        ] {
            assert!(has(line), "{line} in {}", metrics::encode());
        }
    }
}
