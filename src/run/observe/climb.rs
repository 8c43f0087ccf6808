use std::time::{Duration, Instant};

use crate::model::Usage;

/// Follows one figure toward its limit. Only new highs count, so a sawtooth is not growth.
#[derive(Clone, Copy, Debug, Default)]
pub struct Climb {
    pub peak: Option<Usage>,
    read_at: Option<Instant>,
    /// What the peak gained a second between the last two readings.
    latest_rate: f64,
    /// The first readings above a quarter and above half of the limit.
    milestones: [Option<(Instant, u64)>; 2],
}

impl Climb {
    /// Returns whether this is a new high.
    pub fn note(&mut self, usage: Usage, now: Instant) -> bool {
        let rank = |usage: Usage| (usage.ratio(), usage.used);
        let is_high = self.peak.is_none_or(|peak| rank(usage) > rank(peak));
        let gain = self.peak.map_or(0, |peak| usage.used.saturating_sub(peak.used));
        let elapsed = self.read_at.replace(now).map_or(Duration::MAX, |earlier| now - earlier);
        self.latest_rate = gain as f64 / elapsed.as_secs_f64().max(1e-6);
        // A process that has raised its limit is no longer near it.
        if is_high || self.peak.is_some_and(|peak| usage.limit > peak.limit && usage.used >= peak.used) {
            self.peak = Some(usage);
        }
        for (milestone, ratio) in self.milestones.iter_mut().zip([0.25, 0.5]) {
            if usage.ratio() >= ratio {
                milestone.get_or_insert((now, usage.used));
            }
        }
        is_high
    }

    pub fn ratio(&self) -> f64 {
        self.peak.map_or(0.0, Usage::ratio)
    }

    /// Until the peak reaches the limit, if it goes on as between the last two readings.
    pub fn time_left(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.peak?.free() as f64 / self.latest_rate).ok()
    }

    /// The gain a second over the climb's last stretch, if that was no single jump.
    pub fn steady_rate(&self) -> Option<f64> {
        let ([Some((_, first)), Some((since, from))], peak) = (self.milestones, self.peak?) else { return None };
        let elapsed = (self.read_at? - since).as_secs_f64();
        (first < from && from < peak.used && elapsed >= 1.0).then(|| (peak.used - from) as f64 / elapsed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn climb(readings: &[(u64, u64)]) -> Climb {
        let (mut climb, start) = (Climb::default(), Instant::now());
        for (second, &(used, limit)) in readings.iter().enumerate() {
            climb.note(Usage { used, limit }, start + Duration::from_secs(second as u64));
        }
        climb
    }

    #[test]
    fn a_leak_has_a_rate_and_a_sawtooth_has_none() {
        let leak = climb(&[10, 30, 50, 70].map(|used| (used, 100)));
        assert_eq!((leak.steady_rate(), leak.time_left()), (Some(20.0), Some(Duration::from_millis(1500))));
        let sawtooth = climb(&[10, 80, 10, 80].map(|used| (used, 100)));
        assert_eq!((sawtooth.steady_rate(), sawtooth.time_left(), sawtooth.ratio()), (None, None, 0.8));
    }

    #[test]
    fn a_raised_limit_replaces_the_old_one() {
        assert_eq!(climb(&[(50, 100), (60, 10_000)]).peak, Some(Usage { used: 60, limit: 10_000 }));
    }
}
