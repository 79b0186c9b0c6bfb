//! Rates with room for a burst, and the two ways in which they hold back a controller's work.

use std::{collections::HashMap, hash::Hash, sync::Arc, task::Poll, time::Duration};

use futures::future::{BoxFuture, poll_fn};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// A longer step means that the process was stopped, which is not the task's doing.
const LONGEST_STEP: Duration = Duration::from_secs(1);
const SHORTEST_REST: Duration = Duration::from_millis(10);

/// So many units a second, of which a burst can be saved up.
pub struct RateLimiter {
    per_second: u32,
    burst: Duration,
    /// When all that was spent will have been earned.
    even_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(per_second: u32, burst: u32) -> Self {
        Self {
            per_second,
            burst: Duration::from_secs(burst.into()) / per_second,
            even_at: Mutex::new(Instant::now()),
        }
    }

    /// Returns how long the spender must wait to stay within the rate.
    fn spend(&self, units: u32) -> Duration {
        let (now, mut even_at) = (Instant::now(), self.even_at.lock());
        *even_at = now.max(*even_at) + Duration::from_secs(units.into()) / self.per_second;
        (*even_at - now).saturating_sub(self.burst)
    }

    /// Callers are served in the order in which they came.
    pub async fn take(&self, units: u32) {
        let wait = self.spend(units);
        if !wait.is_zero() {
            sleep(wait).await;
        }
    }

    /// Takes one unit, or says when to ask again.
    pub fn try_take(&self) -> Result<(), Duration> {
        self.try_spend(|| 1)
    }

    fn try_spend(&self, units: impl FnOnce() -> u32) -> Result<(), Duration> {
        match self.spend(0) {
            Duration::ZERO => {
                self.spend(units());
                Ok(())
            }
            wait => Err(wait),
        }
    }

    fn is_full(&self) -> bool {
        *self.even_at.lock() <= Instant::now()
    }
}

/// Runs `task`, which rests whenever it has used more `microseconds` of a thread than there are.
pub(crate) async fn within(microseconds: Arc<RateLimiter>, mut task: BoxFuture<'static, ()>) {
    loop {
        let until_tired = poll_fn(|context| {
            let began = std::time::Instant::now();
            if task.as_mut().poll(context).is_ready() {
                return Poll::Ready(None);
            }
            match microseconds.spend(began.elapsed().min(LONGEST_STEP).as_micros() as u32) {
                rest if rest < SHORTEST_REST => Poll::Pending,
                rest => Poll::Ready(Some(rest)),
            }
        });
        let Some(rest) = until_tired.await else {
            return;
        };
        sleep(rest).await;
    }
}

/// A rate limit for the reconciles of each key.
pub(crate) struct PerKeyLimiter<'a, Key> {
    per_second: u32,
    burst: u32,
    cost: Box<dyn Fn(&Key) -> u32 + Send + Sync + 'a>,
    recent: Mutex<Recent<Key>>,
}

struct Recent<Key> {
    reconciles: HashMap<Key, RateLimiter>,
    sweep_above: usize,
}

impl<'a, Key: Clone + Eq + Hash> PerKeyLimiter<'a, Key> {
    pub fn new(per_second: u32, burst: u32, cost: impl Fn(&Key) -> u32 + Send + Sync + 'a) -> Self {
        Self {
            per_second,
            burst,
            cost: Box::new(cost),
            recent: Mutex::new(Recent {
                reconciles: HashMap::new(),
                sweep_above: 0,
            }),
        }
    }

    /// The error says when to ask again.
    pub fn try_take(&self, key: &Key) -> Result<(), Duration> {
        let mut recent = self.recent.lock();
        if recent.reconciles.len() > recent.sweep_above {
            recent
                .reconciles
                .retain(|_, reconciles| !reconciles.is_full());
            recent.sweep_above = recent.reconciles.len() * 2;
        }
        let new = || RateLimiter::new(self.per_second, self.burst);
        let limiter = recent.reconciles.entry(key.clone()).or_insert_with(new);
        limiter.try_spend(|| (self.cost)(key))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::timeout;

    use super::*;
    use crate::{Controller, Next, Queue, controller::RECONCILES};

    #[tokio::test(start_paused = true)]
    async fn only_one_burst_is_saved_up() {
        let limiter = RateLimiter::new(10, 30);
        sleep(Duration::from_secs(3600)).await;
        let began = Instant::now();
        limiter.take(30).await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        limiter.take(50).await;
        assert_eq!(began.elapsed(), Duration::from_secs(5));
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_that_wakes_itself_is_slowed_and_no_other_is() {
        let (queue, reconciles) = (Queue::new("test"), Mutex::new([0, 0]));
        queue.push(0, "test");
        queue.push_after(1, Duration::from_millis(9900), "test");
        let (queue, reconciles) = (&queue, &reconciles);
        let reconcile = |key: usize| async move {
            sleep(Duration::from_millis(1)).await;
            reconciles.lock()[key] += 1;
            if key == 0 || reconciles.lock()[1] < 10 {
                queue.push(key, "test");
            }
            Ok::<_, &str>(Next::Idle)
        };
        let run = Controller::on(queue.clone()).rate_limited().run(reconcile);
        assert!(timeout(Duration::from_millis(10_100), run).await.is_err());
        let allowed = 1 + RECONCILES.1 + 10 * RECONCILES.0;
        assert_eq!(*reconciles.lock(), [allowed, 10]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_that_reads_ten_times_the_objects_gets_a_tenth_of_the_reconciles() {
        let (queue, reconciles) = (Queue::new("test"), Mutex::new([0, 0]));
        (0..2).for_each(|key| queue.push(key, "test"));
        let (queue, reconciles) = (&queue, &reconciles);
        let reconcile = |key: usize| async move {
            reconciles.lock()[key] += 1;
            queue.push(key, "test");
            Ok::<_, &str>(Next::Idle)
        };
        let controller = Controller::on(queue.clone()).debounced_by(|key| [50, 500][*key]);
        let run = timeout(Duration::from_millis(10_010), controller.run(reconcile));
        assert!(run.await.is_err());
        assert_eq!(*reconciles.lock(), [241, 25]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_task_rests_for_its_share() {
        let busy = async {
            for _ in 0..10 {
                std::thread::sleep(Duration::from_millis(2));
                tokio::task::yield_now().await;
            }
        };
        let began = Instant::now();
        within(Arc::new(RateLimiter::new(100_000, 0)), busy.boxed()).await;
        // Only the rests move this clock.
        assert!(began.elapsed() >= Duration::from_millis(200));
    }
}
