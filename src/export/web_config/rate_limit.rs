//! The web config's `rate_limit` section, and a rate limit that threads can share.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::file;
use crate::model::TokenBucket;
use crate::text;

/// Allows `burst` requests at once, and then one each `interval`.
pub struct RateLimit(Mutex<TokenBucket<Instant>>);

impl RateLimit {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self(Mutex::new(TokenBucket::new(interval, burst, Instant::now())))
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

    /// Counts a request, unless it is over the limit.
    pub fn allows(&self, now: Instant) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).try_take(now)
    }
}
