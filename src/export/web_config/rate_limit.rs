use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::file;
use crate::text;

/// A token bucket that holds `burst` requests and gains one each `interval`.
pub struct RateLimit {
    interval: Duration,
    burst: u32,
    /// When the bucket is full again.
    full_at: Mutex<Instant>,
}

impl RateLimit {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, full_at: Mutex::new(Instant::now()) }
    }

    pub(super) fn configured(file: &file::RateLimit) -> Result<Option<Self>, String> {
        let interval = file.interval.as_deref().map(text::parse_duration).transpose();
        match (interval.map_err(|error| format!("interval: {error}"))?, file.burst.unwrap_or(0)) {
            (Some(Duration::ZERO), _) | (None, 0) => Ok(None),
            (None, _) => Err("burst has no effect without an interval".into()),
            (Some(_), 0) => Err("burst must be at least 1, or every request is refused".into()),
            (Some(interval), burst) => Ok(Some(Self::new(interval, burst))),
        }
    }

    /// Takes a token, if there is one.
    pub fn allows(&self, now: Instant) -> bool {
        let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
        let missing = full_at.saturating_duration_since(now) + self.interval;
        let allowed = missing <= self.interval.saturating_mul(self.burst);
        if allowed {
            *full_at = now + missing;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_a_burst_and_then_one_request_each_interval() {
        let limit = RateLimit::new(Duration::from_secs(10), 2);
        let start = Instant::now();
        let answers =
            [0, 0, 0, 9, 10, 11, 500, 500, 500].map(|second| limit.allows(start + Duration::from_secs(second)));
        assert_eq!(answers, [true, true, false, false, true, false, true, true, false]);
    }
}
