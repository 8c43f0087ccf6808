//! Tracks the peak of one resource's usage, and how fast the peak rises.

use std::time::{Duration, Instant};

use crate::model::Usage;

/// Only new peaks count, so usage that rises and falls is not growth.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeakTracker {
    pub peak: Option<Usage>,
    read_at: Option<Instant>,
    /// How much the peak rose per second between the last two readings.
    latest_rate: f64,
    /// The first readings above a quarter and above half of the limit.
    milestones: [Option<(Instant, u64)>; 2],
}

impl PeakTracker {
    /// Returns whether this is a new peak.
    pub fn record(&mut self, usage: Usage, now: Instant) -> bool {
        let rank = |usage: Usage| (usage.ratio(), usage.used);
        let is_peak = self.peak.is_none_or(|peak| rank(usage) > rank(peak));
        let gain = self.peak.map_or(0, |peak| usage.used.saturating_sub(peak.used));
        let elapsed = self.read_at.replace(now).map_or(Duration::MAX, |earlier| now - earlier);
        self.latest_rate = gain as f64 / elapsed.as_secs_f64().max(1e-6);
        // A process that has raised its limit is no longer near it.
        let is_raised = self.peak.is_some_and(|peak| usage.limit > peak.limit && usage.used >= peak.used);
        if is_raised {
            self.milestones = [None; 2];
        }
        if is_peak || is_raised {
            self.peak = Some(usage);
        }
        for (milestone, ratio) in self.milestones.iter_mut().zip([0.25, 0.5]) {
            if usage.ratio() >= ratio {
                milestone.get_or_insert((now, usage.used));
            }
        }
        is_peak
    }

    pub fn ratio(&self) -> f64 {
        self.peak.map_or(0.0, Usage::ratio)
    }

    /// The time until the peak reaches the limit, at the rate between the last two readings.
    pub fn time_left(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.peak?.free() as f64 / self.latest_rate).ok()
    }

    /// The growth per second since usage passed half of the limit. `None` if usage got there in one jump.
    pub fn steady_rate(&self) -> Option<f64> {
        let ([Some((_, first)), Some((since, from))], peak) = (self.milestones, self.peak?) else { return None };
        let elapsed = (self.read_at? - since).as_secs_f64();
        (first < from && from < peak.used && elapsed >= 1.0).then(|| (peak.used - from) as f64 / elapsed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn track(readings: &[(u64, u64)]) -> PeakTracker {
        let (mut tracker, start) = (PeakTracker::default(), Instant::now());
        for (second, &(used, limit)) in readings.iter().enumerate() {
            tracker.record(Usage { used, limit }, start + Duration::from_secs(second as u64));
        }
        tracker
    }

    #[test]
    fn a_leak_has_a_rate_and_a_sawtooth_has_none() {
        let leak = track(&[10, 30, 50, 70].map(|used| (used, 100)));
        assert_eq!((leak.steady_rate(), leak.time_left()), (Some(20.0), Some(Duration::from_millis(1500))));
        let sawtooth = track(&[10, 80, 10, 80].map(|used| (used, 100)));
        assert_eq!((sawtooth.steady_rate(), sawtooth.time_left(), sawtooth.ratio()), (None, None, 0.8));
    }

    #[test]
    fn a_raised_limit_replaces_the_old_one() {
        assert_eq!(track(&[(50, 100), (60, 10_000)]).peak, Some(Usage { used: 60, limit: 10_000 }));
    }

    #[test]
    fn a_raised_limit_has_its_own_milestones() {
        let readings = [(30, 100), (50, 100), (60, 1000), (300, 1000), (500, 1000), (600, 1000)];
        assert_eq!(track(&readings[..3]).steady_rate(), None);
        assert_eq!(track(&readings).steady_rate(), Some(100.0));
    }
}
