//! Suppresses forecasts for usage that rises for minutes and is then freed, again and again.
//!
//! The first rise looks like a leak. Once it has been freed, a similar rise gets no forecast unless
//! it goes higher.

/// How long a freed rise is remembered: long enough for a job that validates a few times a day.
const REMEMBER_SECONDS: f64 = 6.0 * 3600.0;
/// Usage must stay low this long to count as freed. The dip between two epochs is shorter.
const MIN_LOW_SECONDS: f64 = 10.0;

#[derive(Clone, Copy)]
struct Rise {
    rate: f64,
    base: f64,
    /// The highest value of the rising minimum.
    minimum: f64,
    /// The highest reading.
    peak: f64,
    /// When usage was last above the midpoint of the rise.
    last_high_at: f64,
}

impl Rise {
    fn has_similar_rate(&self, rate: f64) -> bool {
        (0.33..3.0).contains(&(rate / self.rate))
    }
}

#[derive(Default)]
pub struct SawtoothFilter {
    current: Option<Rise>,
    freed: Option<Rise>,
}

impl SawtoothFilter {
    /// Notes that the minimum has risen at `rate` from `base` to `minimum`, with peaks up to `peak`.
    pub fn add_rise(&mut self, now: f64, rate: f64, base: f64, minimum: f64, peak: f64) {
        let minimum = minimum.min(peak);
        match &mut self.current {
            Some(rise) if rise.has_similar_rate(rate) => rise.minimum = rise.minimum.max(minimum),
            // A slow leak under the sawtooth must not replace the faster rise.
            Some(rise) if rate < rise.rate => {}
            _ => self.current = Some(Rise { rate, base, minimum, peak, last_high_at: now }),
        }
    }

    pub fn observe(&mut self, now: f64, value: f64, limit: f64) {
        self.freed.take_if(|earlier| now - earlier.last_high_at > REMEMBER_SECONDS);
        let Some(rise) = &mut self.current else { return };
        rise.peak = rise.peak.max(value);
        if value > f64::midpoint(rise.base, rise.minimum) {
            rise.last_high_at = now;
        } else if now - rise.last_high_at >= MIN_LOW_SECONDS.min(0.2 * (rise.minimum - rise.base) / rise.rate) {
            // A rise that was freed only at the limit was a failure, so the next one needs a forecast.
            let harmless = limit - rise.peak > 0.05 * (rise.peak - rise.base);
            let higher = self.freed.filter(|earlier| earlier.has_similar_rate(rise.rate) && earlier.peak > rise.peak);
            self.freed = harmless.then(|| Rise { last_high_at: now, ..higher.unwrap_or(*rise) });
            self.current = None;
        }
    }

    /// Whether a rise at `rate` up to `value` has happened before and was freed. A slower leak at
    /// `slowest_rate` may have raised the whole sawtooth since.
    pub fn explains(&self, now: f64, rate: f64, value: f64, slowest_rate: f64) -> bool {
        self.freed.filter(|earlier| earlier.has_similar_rate(rate)).is_some_and(|earlier| {
            let leaked_since =
                if earlier.has_similar_rate(slowest_rate) { 0.0 } else { slowest_rate * (now - earlier.last_high_at) };
            value <= earlier.peak + leaked_since + 0.25 * (earlier.peak - earlier.base)
        })
    }
}
