//! A token bucket, for limiting the rate of requests, records and CPU time.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Holds up to `burst` tokens and gains one each `interval`. `Time` is an `Instant` or an uptime.
pub struct TokenBucket<Time> {
    interval: Duration,
    /// How long an empty bucket needs to fill.
    refill_time: Duration,
    full_at: Time,
}

impl<Time: Copy + Ord + Add<Duration, Output = Time> + Sub<Output = Duration>> TokenBucket<Time> {
    /// The bucket starts full.
    pub fn new(interval: Duration, burst: u32, now: Time) -> Self {
        Self { interval, refill_time: interval.saturating_mul(burst), full_at: now }
    }

    /// Takes one token if there is one.
    pub fn try_take(&mut self, now: Time) -> bool {
        let available = self.time_until_full(now) + self.interval <= self.refill_time;
        if available {
            self.full_at = self.full_at.max(now) + self.interval;
        }
        available
    }

    /// Takes tokens for work that is already done, which may overdraw the bucket.
    pub fn take(&mut self, tokens: f64, now: Time) {
        self.full_at = self.full_at.max(now) + self.interval.mul_f64(tokens);
    }

    /// How long the bucket stays overdrawn.
    pub fn overdrawn_for(&self, now: Time) -> Duration {
        self.time_until_full(now).saturating_sub(self.refill_time)
    }

    pub fn is_full(&self, now: Time) -> bool {
        self.full_at <= now
    }

    fn time_until_full(&self, now: Time) -> Duration {
        self.full_at.max(now) - now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bucket() -> TokenBucket<Duration> {
        TokenBucket::new(Duration::from_secs(10), 2, Duration::ZERO)
    }

    #[test]
    fn allows_a_burst_and_then_one_token_each_interval() {
        let mut bucket = bucket();
        let answers = [0, 0, 0, 9, 10, 11, 500, 500, 500].map(|second| bucket.try_take(Duration::from_secs(second)));
        assert_eq!(answers, [true, true, false, false, true, false, true, true, false]);
    }

    #[test]
    fn an_overdraft_is_paid_off_before_the_bucket_fills() {
        let mut bucket = bucket();
        bucket.take(3.5, Duration::ZERO);
        let times = [0, 15, 35].map(Duration::from_secs);
        assert_eq!(times.map(|now| bucket.overdrawn_for(now).as_secs()), [15, 0, 0]);
        assert_eq!(times.map(|now| bucket.is_full(now)), [false, false, true]);
    }
}
