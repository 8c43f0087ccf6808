//! Follows one usage, and reports its growth.
//!
//! A leak is a minimum usage that keeps rising. At each reading, a [`Rise`] is looked for in every length of time from
//! half a minute to half a day, and the most accurate one gives the forecast.

use super::minima::Minima;
use super::rise::{MIN_PART_SECONDS, MIN_RATE_FRACTION, PAUSE_TOLERANCE_SECONDS, Rise};
use crate::model::Usage;

const MAX_PART_SECONDS: f64 = 4.0 * 3600.0;
/// The ratio between the lengths that are tried. Below 1.5, some length puts each of three steps in its own part.
const PART_RATIO: f64 = 1.19;
/// Short growth is often just a job starting. Growth that has lasted the first number of seconds is reported only if
/// at most the second number are left.
const HORIZONS: [(f64, f64); 3] = [(46.0, 30.0 * 86_400.0), (31.0, 180.0), (0.0, 45.0)];
/// Added to the error of an earlier rise. An accurate rise from a few seconds ago is better than a rough one from now.
const ERROR_PER_SECOND: f64 = 0.01;
/// An earlier rise is used for at most this long, which is enough to find a new one.
const MAX_RISE_AGE_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub per_second: f64,
    pub seconds_left: f64,
    /// The uptimes, in seconds, between which the rate was measured.
    pub measured: (f64, f64),
    /// The usage has risen this way before, and was then freed.
    pub is_repeat: bool,
    /// The usage has been still for longer than it usually is between two steps.
    pub has_paused: bool,
}

/// One period of growth, from when it was first found.
#[derive(Clone, Copy)]
struct Episode {
    latest: Rise,
    /// The minimum at which the growth began.
    base: f64,
    peak: f64,
    peak_at: f64,
}

impl Episode {
    fn height(&self) -> f64 {
        self.peak - self.base
    }

    fn has_similar_rate(&self, rise: &Rise) -> bool {
        (0.33..3.0).contains(&(rise.rate / self.latest.rate))
    }

    /// The same code that does the same work again is about as fast. A leak that follows it seldom is.
    fn is_repeated_by(&self, rise: &Rise) -> bool {
        (0.6..1.7).contains(&(rise.rate / self.latest.rate))
    }

    /// A repeat may go a quarter higher, but only half of the way to the limit.
    fn repeat_may_reach(&self, value: f64, limit: f64) -> bool {
        value <= (self.peak + 0.25 * self.height()).min(f64::midpoint(self.peak, limit))
    }

    fn is_recent(&self, now: f64) -> bool {
        now - self.latest.found_at < MAX_RISE_AGE_SECONDS + self.latest.pause
    }

    /// The dip between two epochs erases the latest minima. So growth also goes on while it reaches new peaks.
    fn has_new_peak(&self, now: f64) -> bool {
        now - self.peak_at < 1.5 * self.latest.pause + 8.0
    }
}

pub struct Trend {
    minima: Minima,
    /// Subtracted from each reading. See [`Self::change_limit`].
    offset: f64,
    current: Option<Episode>,
    /// The last growth that was freed before it reached the limit.
    freed: Option<Episode>,
    allows_repeats: bool,
}

impl Trend {
    /// Times are seconds of uptime.
    pub fn new(now: f64, used: u64) -> Self {
        Self { minima: Minima::new(now, used as f64), offset: 0.0, current: None, freed: None, allows_repeats: true }
    }

    pub fn observe(&mut self, now: f64, usage: Usage) -> Option<Growth> {
        let (value, limit) = (usage.used as f64 - self.offset, usage.limit as f64 - self.offset);
        self.minima.add(now, value);
        self.update_episodes(now, value, limit);

        let history_seconds = now - self.minima.since(0.0)[0].at;
        let parts = std::iter::successors(Some(MIN_PART_SECONDS), |part| Some(part * PART_RATIO));
        let parts = parts.take_while(|&part| part <= MAX_PART_SECONDS && 2.0 * part < history_seconds);
        let recent = self.current.filter(|current| current.is_recent(now));
        let earlier = recent.filter(|current| current.has_new_peak(now)).map(|current| current.latest);
        let rises = parts.filter_map(|part| Rise::find(&self.minima, part)).chain(earlier);
        let found = rises.filter_map(|rise| Some((rise, self.growth(&rise, limit)?)));
        let (rise, growth) = most_reliable(found.collect(), now)?;

        let new = Episode { latest: rise, base: rise.start.value, peak: value, peak_at: now };
        let episode = recent.filter(|current| current.has_similar_rate(&rise)).unwrap_or(new);
        self.current = Some(Episode { latest: rise, ..episode });
        Some(growth)
    }

    fn growth(&self, rise: &Rise, limit: f64) -> Option<Growth> {
        let (now, (per_second, seconds_left)) = (self.minima.latest(), rise.extrapolate(&self.minima, limit));
        let (_, horizon) = HORIZONS.into_iter().find(|&(lasted, _)| now.at - rise.start.at >= lasted)?;
        let is_repeat =
            self.freed.is_some_and(|freed| freed.is_repeated_by(rise) && freed.repeat_may_reach(now.value, limit));
        let measured = (rise.start.at, rise.end.at);
        let has_paused = f64::from(now.pause) > rise.pause + PAUSE_TOLERANCE_SECONDS;
        (seconds_left <= horizon).then_some(Growth { per_second, seconds_left, measured, is_repeat, has_paused })
    }

    fn update_episodes(&mut self, now: f64, value: f64, limit: f64) {
        if let Some(current) = &mut self.current {
            if value > current.peak + MIN_RATE_FRACTION * current.latest.rate * (now - current.peak_at) {
                (current.peak, current.peak_at) = (value, now);
            } else if value < f64::midpoint(current.base, current.latest.end.value) {
                self.freed = self.current.take().filter(|_| self.allows_repeats);
            }
        }
        // A slow leak lifts each tooth of a sawtooth a little higher than the last.
        if let Some(freed) = &mut self.freed {
            let (peak, height) = (f64::from(self.minima.latest().peak), freed.height());
            if peak > freed.peak && freed.repeat_may_reach(peak, limit) && peak - value > height / 2.0 {
                (freed.base, freed.peak) = (peak - height, peak);
            }
        }
        // Growth that was freed only at the limit was a failure, and must be reported again.
        self.freed.take_if(|freed| limit - freed.peak < 0.05 * freed.height());
    }

    /// Sets whether later growth may count as a repeat of the growth so far.
    pub fn allow_repeats(&mut self, allowed: bool) {
        self.allows_repeats = allowed;
        self.freed.take_if(|_| !allowed);
    }

    /// Later readings are against another limit, which is larger by `by`. The free amount stays continuous.
    pub fn change_limit(&mut self, by: f64) {
        self.offset += by;
    }
}

/// The most accurate rise. If the usage also falls at times, any one rise can be off by chance, so the three most
/// accurate ones give the median.
fn most_reliable(mut found: Vec<(Rise, Growth)>, now: f64) -> Option<(Rise, Growth)> {
    if found.iter().any(|(_, growth)| !growth.is_repeat) {
        found.retain(|(_, growth)| !growth.is_repeat);
    }
    // Of equally accurate rises, the first is the shortest, and so the most up to date.
    let error = |rise: &Rise| rise.error + ERROR_PER_SECOND * (now - rise.found_at);
    found.sort_by(|(a, _), (b, _)| error(a).total_cmp(&error(b)));
    match found.as_mut_slice().first_chunk_mut::<3>() {
        Some(best) if !best[0].0.never_falls => {
            best.sort_by(|(_, a), (_, b)| a.seconds_left.total_cmp(&b.seconds_left));
            Some(best[1])
        }
        _ => found.first().copied(),
    }
}
