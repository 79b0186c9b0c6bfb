//! The delays between attempts at something that keeps failing.

use std::time::Duration;

/// Delays that double up to a limit. Each is shortened by a random part of up to half, so that
/// clients that failed at the same moment do not come back at the same moment.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            next: first,
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.mul_f64(rand::random_range(0.5..=1.0));
        self.next = self.next.saturating_mul(2).min(self.longest);
        delay
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    /// Starts over after an attempt that worked for longer than the longest delay.
    pub fn reset_if_steady(&mut self, worked_for: Duration) {
        if worked_for > self.longest {
            self.reset();
        }
    }

    /// Whether the failures have gone on for long enough to be worth a line in the log.
    pub fn is_at_limit(&self) -> bool {
        self.next >= self.longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_are_spread() {
        let new = || Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        let mut backoff = new();
        for most in [1, 2, 4, 5, 5].map(Duration::from_secs) {
            assert!((most / 2..=most).contains(&backoff.next_delay()));
        }
        backoff.reset_if_steady(Duration::from_secs(5));
        assert!(backoff.is_at_limit());
        backoff.reset_if_steady(Duration::from_secs(6));
        assert!(backoff.next_delay() <= Duration::from_secs(1));
        assert!((0..20).any(|_| new().next_delay() != new().next_delay()));
    }
}
