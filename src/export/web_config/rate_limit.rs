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

    pub(super) fn configured(file: &file::RateLimit, warn: &mut dyn FnMut(String)) -> Result<Option<Self>, String> {
        let burst = file.burst.map_or(0, |burst| burst.requests);
        if file.burst.is_some_and(|burst| burst.is_quoted) {
            warn(format!("burst is read as {burst}; write a number without quotes, which other exporters require"));
        }
        let Some(written) = &file.interval else {
            if burst > 0 {
                warn("burst has no effect without an interval".into());
            }
            return Ok(None);
        };
        let interval = match written.parse() {
            Ok(nanoseconds @ 1..) => {
                warn(format!("interval {written} has no unit, so it is in nanoseconds; for seconds, write {written}s"));
                Duration::from_nanos(nanoseconds)
            }
            _ => text::parse_duration(written).map_err(|error| format!("interval: {error}"))?,
        };
        if interval.is_zero() {
            return Ok(None);
        }
        if burst == 0 {
            warn("every request is refused, because burst is 0 or missing".into());
        }
        Ok(Some(Self::new(interval, burst)))
    }

    /// Counts a request, unless it is over the limit.
    pub fn allows(&self, now: Instant) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).try_take(now)
    }
}
