//! Finds steady growth in one usage.
//!
//! A leak is a minimum usage that keeps rising. The recent past is cut into three equal parts, and the minimum must
//! have risen in each at a similar rate. Parts of every length are tried, from seconds to hours. Once a part is as
//! long as a step or a period of a sawtooth, neither can hide the leak.
//!
//! `tests/shapes.rs` has the usage patterns that the thresholds must accept and reject.

use super::minima::{Minima, Minimum};
use crate::model::Usage;

/// The shortest part. Growth is found after two parts, in time to report a leak that takes 40 s.
const MIN_PART_SECONDS: f64 = 11.5;
const MAX_PART_SECONDS: f64 = 4.0 * 3600.0;
/// The ratio between the lengths that are tried. Below 1.5, some length puts each of three steps in its own part.
const PART_RATIO: f64 = 1.19;
/// Short growth is often just a job starting. Growth that has lasted this many seconds is reported if at most that
/// many are left.
const HORIZONS: [(f64, f64); 3] = [(46.0, 30.0 * 86_400.0), (31.0, 180.0), (0.0, 45.0)];
/// A rate is accurate if the rise is this many times the usual change from one second to the next.
const ACCURATE_RISE: f64 = 10.0;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub per_second: f64,
    pub seconds_left: f64,
    /// The uptimes, in seconds, between which the rate was measured.
    pub measured: (f64, f64),
    /// The usage has risen this way before, and was then freed.
    pub is_repeat: bool,
}

/// Three parts in which the minimum rose.
#[derive(Clone, Copy)]
struct Rise {
    /// The minima at the start of the first part and of the third.
    start: Minimum,
    end: Minimum,
    rate: f64,
    /// How much the rate grows each second.
    acceleration: f64,
    /// How far the peaks are above the minimum.
    amplitude: f64,
    /// The usual change from one second to the next.
    noise: f64,
    /// The longest time in which the minimum did not rise.
    pause: f64,
}

impl Rise {
    fn find(minima: &Minima, part: f64) -> Option<Self> {
        let now = minima.latest();
        let [from_start, from_middle, from_end] = [3.0, 2.0, 1.0].map(|parts| minima.since(now.at - parts * part));
        let (start, middle, end) = (from_start[0], from_middle[0], from_end[0]);
        if start.at == middle.at || middle.at == end.at {
            return None;
        }
        let (first, second) = (start.rate_to(&middle), middle.rate_to(&end));
        // At the trough of a sawtooth, the third part has only one minimum.
        let third = if end.at < now.at { end.rate_to(&now) } else { second };
        let (rate, noise) = (start.rate_to(&end), (end.movement - start.movement) / (end.at - start.at));
        let parts = [
            &from_start[1..=from_start.len() - from_middle.len()],
            &from_middle[1..=from_middle.len() - from_end.len()],
        ];
        let highest =
            |of: fn(&Minimum) -> f32| parts.map(|part| f64::from(part.iter().map(of).fold(f32::MIN, f32::max)));
        let (peaks, pauses) = (highest(|minimum| minimum.peak), highest(|minimum| minimum.pause));
        let pause = pauses[0].max(pauses[1]);
        // A rate that falls quickly is a job that finishes loading. A rate that rises quickly is a single step.
        let is_steady = (0.45..4.5).contains(&(second / first)) && third >= 0.25 * rate;
        // The readings miss the troughs by chance, but by less than the noise. Chance does not also raise the peaks.
        let latest_peak = from_end.iter().map(|minimum| f64::from(minimum.peak)).fold(peaks[1], f64::max);
        let is_real =
            end.value - start.value >= 1.5 * noise && latest_peak - peaks[0] >= 0.3 * (end.value - start.value);
        // Without acceleration, a leak that speeds up would be reported too late.
        let speeds_up = second > 1.4 * first && third > 1.2 * second && noise < 1.5 * rate;
        let acceleration = if speeds_up { (third - second).min(2.0 * (second - first)) / part } else { 0.0 };
        let rate = if speeds_up { second } else { rate };
        let amplitude = (peaks[0] - middle.value).max(peaks[1] - end.value).max(0.0);
        let rise = Self { start, end, rate, acceleration, amplitude, noise, pause };
        (is_steady && is_real && !rise.has_stopped(minima)).then_some(rise)
    }

    /// Long parts still show a rise well after it has stopped. So check the shortest time that would show it.
    fn has_stopped(&self, minima: &Minima) -> bool {
        let (now, part) = (minima.latest(), (1.5 * self.pause).max(2.0 * self.noise / self.rate).max(MIN_PART_SECONDS));
        let [earlier, later] = [2.0, 1.0].map(|parts| minima.since(now.at - parts * part)[0]);
        let is_flat_since = |from: Minimum, to: Minimum| to.value - from.value < 0.15 * self.rate * part;
        let is_smooth = self.noise < 1.5 * self.rate;
        if is_smooth { is_flat_since(later, now) } else { is_flat_since(earlier, later) }
    }

    fn accuracy(&self) -> f64 {
        ((self.end.value - self.start.value) / self.noise).min(ACCURATE_RISE)
    }

    /// `None` if the limit is too far away for so short a rise. `peak` is the highest recent reading.
    fn growth(&self, now: Minimum, peak: f64, limit: f64, is_repeat: bool) -> Option<Growth> {
        let (since_end, duration) = (now.at - self.end.at, self.end.at - self.start.at);
        let per_second = self.rate + self.acceleration * (since_end + duration / 4.0);
        let expected_peak = (self.end.value + self.rate * since_end + self.amplitude).min(peak).max(now.value);
        let free = (limit - expected_peak).max(0.0);
        // Solves free = rate * t + acceleration * t^2 / 2.
        let seconds_left = 2.0 * free / (per_second + (per_second.powi(2) + 2.0 * self.acceleration * free).sqrt());
        let (_, horizon) = HORIZONS.into_iter().find(|&(lasted, _)| now.at - self.start.at >= lasted)?;
        let measured = (self.start.at, self.end.at);
        (seconds_left <= horizon).then_some(Growth { per_second, seconds_left, measured, is_repeat })
    }
}

/// The growth that is being reported.
#[derive(Clone, Copy)]
struct Current {
    rise: Rise,
    /// The minimum at which the growth began.
    base: f64,
    peak: f64,
    peak_at: f64,
}

pub struct Trend {
    minima: Minima,
    /// Subtracted from each reading. See [`Self::change_limit`].
    offset: f64,
    current: Option<Current>,
    /// The last growth that was freed before it reached the limit.
    freed: Option<Current>,
}

impl Trend {
    pub fn new(now: f64, used: u64) -> Self {
        Self { minima: Minima::new(now, used as f64), offset: 0.0, current: None, freed: None }
    }

    pub fn observe(&mut self, now: f64, usage: Usage) -> Option<Growth> {
        let (value, limit) = (usage.used as f64 - self.offset, usage.limit as f64 - self.offset);
        self.minima.add(now, value);
        self.update_current(now, value, limit);
        let (latest, oldest) = (self.minima.latest(), self.minima.since(0.0)[0]);
        let growth = |rise: Rise| {
            let peak =
                self.minima.since(rise.end.at).iter().map(|minimum| f64::from(minimum.peak)).fold(value, f64::max);
            Some((rise, rise.growth(latest, peak, limit, self.is_repeat(&rise, value))?))
        };
        let parts = std::iter::successors(Some(MIN_PART_SECONDS), |part| Some(part * PART_RATIO));
        let parts = parts.take_while(|&part| part <= MAX_PART_SECONDS && 2.0 * part < now - oldest.at);
        let found = parts.filter_map(|part| Rise::find(&self.minima, part)).filter_map(growth);
        // Of equally accurate rises, the first is the shortest, and so the most up to date.
        let rank = |(rise, growth): &(Rise, Growth)| (growth.is_repeat, -rise.accuracy());
        let best = found.reduce(|best, next| if rank(&next) < rank(&best) { next } else { best });
        let (rise, growth) = best.or_else(|| growth(self.current.filter(|current| current.continues(now))?.rise))?;
        let continued = self.current.filter(|current| is_similar(current.rise.rate, rise.rate));
        let new = Current { rise, base: rise.start.value, peak: value, peak_at: now };
        self.current = Some(Current { rise, ..continued.unwrap_or(new) });
        Some(growth)
    }

    fn update_current(&mut self, now: f64, value: f64, limit: f64) {
        let Some(current) = &mut self.current else { return };
        if value > current.peak {
            (current.peak, current.peak_at) = (value, now);
        } else if value < f64::midpoint(current.base, current.rise.end.value) {
            // Growth that was freed only at the limit was a failure, and must be reported again.
            let was_harmless = limit - current.peak > 0.05 * (current.peak - current.base);
            self.freed = self.current.take().filter(|_| was_harmless);
        }
    }

    fn is_repeat(&self, rise: &Rise, value: f64) -> bool {
        let margin = |freed: Current| 0.25 * (freed.peak - freed.base);
        self.freed.is_some_and(|freed| is_similar(freed.rise.rate, rise.rate) && value <= freed.peak + margin(freed))
    }

    /// No later growth counts as a repeat of any growth so far.
    pub fn forget_repeats(&mut self) {
        self.freed = None;
        self.current.iter_mut().for_each(|current| current.base = f64::NEG_INFINITY);
    }

    /// Later readings are against another limit, which is larger by `by`. The free amount stays continuous.
    pub fn change_limit(&mut self, by: f64) {
        self.offset += by;
    }
}

impl Current {
    /// The dip between two epochs erases the latest minima. The growth stays reported while it reaches new peaks.
    fn continues(&self, now: f64) -> bool {
        let Rise { start, end, pause, .. } = self.rise;
        now - self.peak_at < 1.5 * pause + 8.0 && now - end.at < 60.0 + (end.at - start.at) / 2.0
    }
}

fn is_similar(rate: f64, other: f64) -> bool {
    (0.33..3.0).contains(&(rate / other))
}
