//! Waiting for AWS to catch up with itself.

use std::time::Duration;

use futures::future::BoxFuture;
use hostel_api::backoff::Backoff;
use tokio::time::Instant;

use crate::error::{Class, Error, Result};
use crate::session::Aws;

/// How long a new resource may stay unseen.
pub(crate) const VISIBILITY: Duration = Duration::from_secs(180);

/// Growing pauses, up to a deadline.
pub(crate) struct Poller {
    backoff: Backoff,
    longest: Duration,
    started: Instant,
    limit: Duration,
}

impl Poller {
    pub fn new(first_pause: Duration, limit: Duration) -> Self {
        Self {
            backoff: Backoff::new(first_pause, first_pause * 25),
            longest: first_pause * 25,
            started: Instant::now(),
            limit,
        }
    }

    /// A fixed pause, for what was made a moment ago to show.
    pub async fn rest(&self) {
        tokio::time::sleep(self.longest / 3).await;
    }

    /// Returns false at once when the time is up.
    pub async fn pause(&mut self) -> bool {
        if self.started.elapsed() >= self.limit {
            return false;
        }
        tokio::time::sleep(self.backoff.next_delay()).await;
        true
    }
}

impl Aws {
    /// Repeats a call for as long as AWS does not know a resource that it has just made.
    pub(crate) async fn once_known<'a, T>(
        &self,
        attempt: impl Fn() -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let mut poller = self.poller(VISIBILITY);
        loop {
            let error = match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if !may_pass(&error) || !poller.pause().await {
                return Err(error);
            }
        }
    }
}

pub(crate) fn may_pass(error: &Error) -> bool {
    // Route 53 has its own word for a VPC that it does not know yet.
    matches!(error.class, Class::Gone | Class::Throttled) || error.code == "InvalidVPCId"
}
