//! Finds a value that rises again and again, as in a leak, within a run that may last only seconds.

use std::time::Instant;

use crate::diagnosis::SteadyRise;

/// One or two rises are a job that starts, or loads something.
const MIN_RISES: u32 = 4;

#[derive(Clone, Copy, Default)]
pub struct RiseTracker {
    start: Option<(Instant, u64)>,
    peak: u64,
    rises: u32,
    /// The highest steady rise so far, and when it ended.
    pub highest: Option<(SteadyRise, Instant)>,
}

impl RiseTracker {
    /// A gain below `min_step` is not yet a rise. Returns whether this reading extends the highest rise.
    pub fn record(&mut self, value: u64, min_step: u64, now: Instant) -> bool {
        let Some((began, from)) = self.start.filter(|_| self.peak > 0 && value > self.peak / 2) else {
            (self.start, self.peak, self.rises) = (Some((now, value)), value, 0);
            return false;
        };
        if value < self.peak + min_step {
            return false;
        }
        (self.peak, self.rises) = (value, self.rises + 1);
        let is_highest = self.rises >= MIN_RISES && self.highest.is_none_or(|(highest, _)| value > highest.to);
        if is_highest {
            self.highest = Some((SteadyRise { from, to: value, elapsed: now - began }, now));
        }
        is_highest
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_repeated_rises_without_a_fall_count() {
        for (readings, expected) in [
            (&[0, 0, 2, 4, 6, 8, 10, 0][..], Some((2, 10, 4))),
            (&[2, 4, 6, 8, 10, 2, 4], Some((2, 10, 4))),
            (&[0, 100, 100, 200, 200, 200], None),
            (&[2, 4, 6, 2, 4, 6, 8, 2, 4], None),
        ] {
            let (mut tracker, start) = (RiseTracker::default(), Instant::now());
            for (&value, second) in readings.iter().zip(0..) {
                tracker.record(value, 1, start + Duration::from_secs(second));
            }
            let found = tracker.highest.map(|(rise, _)| (rise.from, rise.to, rise.elapsed.as_secs()));
            assert_eq!(found, expected, "{readings:?}");
        }
    }
}
