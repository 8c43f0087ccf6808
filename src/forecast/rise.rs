//! Tests whether the minimum usage rose steadily over three equal parts of the recent past.
//!
//! Once a part is as long as a step or as the period of a sawtooth, neither can hide a leak. The thresholds were
//! chosen so that the usage patterns in `tests/shapes.rs` get the right result.

use super::minima::{Minima, Minimum};

/// The shortest part. A rise is found after just over two parts, in time to report a leak that takes 40 s.
pub const MIN_PART_SECONDS: f64 = 10.8;
/// Growth has stopped once it is slower than this fraction of its rate.
pub const MIN_RATE_FRACTION: f64 = 0.4;
/// Readings are a second apart, and not exactly so.
pub const PAUSE_TOLERANCE_SECONDS: f64 = 2.5;
/// Any smaller relative error counts as this one, so that a longer rise is not preferred for a small gain in accuracy.
const GOOD_ERROR: f64 = 0.08;

#[derive(Clone, Copy)]
pub struct Rise {
    pub found_at: f64,
    /// The minima at the start of the first part and of the third.
    pub start: Minimum,
    pub end: Minimum,
    pub rate: f64,
    /// How far `rate` may be off, as a fraction.
    pub error: f64,
    /// The longest time in which the minimum did not rise.
    pub pause: f64,
    pub never_falls: bool,
    /// How much the rate grows each second.
    acceleration: f64,
    /// How far the peaks are above the minimum.
    amplitude: f64,
    /// The usual change from one second to the next.
    noise: f64,
}

impl Rise {
    pub fn find(minima: &Minima, part_seconds: f64) -> Option<Self> {
        let parts = split_in_three(minima, part_seconds)?;
        let ([start, middle, end], now) = (parts.map(|part| part[0]), minima.latest());
        let [first, second, third] = [start.rate_to(&middle), middle.rate_to(&end), end.rate_to(&now)];
        let [first_peak, second_peak, third_peak] = parts.map(|part| highest_peak(&part[1..]));
        let (gain, rate) = (end.value - start.value, start.rate_to(&end));
        let noise = (end.movement - start.movement) / (end.at - start.at);
        let amplitude = (first_peak - middle.value).max(second_peak - end.value).max(0.0);

        // A rate that falls quickly is a job that finishes loading. A rate that rises quickly is a single step.
        let usual_gain = rate * part_seconds;
        let is_steady = (0.45..4.5).contains(&(second / first))
            && (0.3 * usual_gain..6.0 * usual_gain + 1.5 * amplitude).contains(&(now.value - end.value));
        let never_falls = noise < 1.5 * rate;
        // The readings miss the troughs by chance, but by less than the noise. Chance does not also raise the peaks.
        let is_above_noise = gain >= 1.7 * noise
            && second_peak.max(third_peak) - first_peak >= 0.45 * gain
            && middle.at - start.at >= 0.5 * part_seconds;
        if !is_steady || !(never_falls || is_above_noise) {
            return None;
        }

        // The means are less noisy than the minima, but they also rise if only the amplitude does.
        let by_means = rate_of_means(start, middle, end);
        let spread = [first, second, by_means].map(|other| (other / rate - 1.0).abs()).into_iter().fold(0.0, f64::max);
        let [first_pause, second_pause, _] = parts.map(longest_pause);
        let mut rise = Self {
            found_at: now.at,
            start,
            end,
            rate: by_means.max(rate / 1.5).min(rate * 1.5),
            error: (noise / gain / 4.0 + spread).max(GOOD_ERROR),
            pause: first_pause.min(second_pause),
            never_falls,
            acceleration: 0.0,
            amplitude,
            noise,
        };
        let has_sped_up = second > 1.25 * first;
        if has_sped_up && never_falls && third > (1.1 * second).max(1.7 * first) {
            // Just after a step, the third rate is far too high.
            let acceleration = (third - second).min(2.0 * (second - first)) / part_seconds;
            rise = Self { rate: second, acceleration, error: GOOD_ERROR, ..rise };
        } else if has_sped_up {
            // The leak probably began within the first part.
            rise.rate = rate_of_means(middle, end, now).max(rise.rate).min(1.5 * second);
        }
        (!rise.has_stopped(minima)).then_some(rise)
    }

    /// Long parts still show a rise well after it has stopped. So compare the latest minimum with every earlier one.
    fn has_stopped(&self, minima: &Minima) -> bool {
        let latest = minima.since(minima.latest().at - MIN_PART_SECONDS.max(1.5 * self.pause))[0];
        let tolerance = 0.5 * self.noise + self.rate * (self.pause + 1.5);
        let mut earlier = minima.since(self.start.at).iter().take_while(|minimum| minimum.at < latest.at);
        earlier
            .any(|from| latest.value - from.value + tolerance < MIN_RATE_FRACTION * self.rate * (latest.at - from.at))
    }

    /// The current rate, and the seconds until the peaks reach `limit`.
    pub fn extrapolate(&self, minima: &Minima, limit: f64) -> (f64, f64) {
        let now = minima.latest();
        let since_end = now.at - self.end.at;
        // With acceleration, `rate` is that in the middle of the second part.
        let rate = self.rate + self.acceleration * (since_end + (self.end.at - self.start.at) / 4.0);
        let expected_peak = self.end.value + self.rate * (since_end + self.pause) + self.amplitude;
        // The readings miss the tips of a fast sawtooth.
        let missed = (self.noise - self.rate).max(0.0) / 2.5;
        let peak = (expected_peak.min(highest_peak(minima.since(self.end.at))) + missed).max(now.value);
        // Solves free = rate * t + acceleration * t^2 / 2.
        let free = (limit - peak).max(0.0);
        let seconds_left = 2.0 * free / (rate + (rate.powi(2) + 2.0 * self.acceleration * free).sqrt());
        // If the next step does not fit, the failure comes with that step.
        let is_last_step = self.never_falls && self.pause > PAUSE_TOLERANCE_SECONDS && seconds_left < 1.25 * self.pause;
        let until_next_step = (self.pause - f64::from(now.pause)).max(0.0);
        (rate, if is_last_step { seconds_left.min(until_next_step) } else { seconds_left })
    }
}

/// Each part ends with the minimum that begins the next. `None` if the minimum did not rise in a part.
fn split_in_three(minima: &Minima, part_seconds: f64) -> Option<[&[Minimum]; 3]> {
    let now = minima.latest();
    let all = minima.since(now.at - 3.0 * part_seconds);
    // A part must not begin within a step or a tooth, so go back to where that steep rise began.
    let steep = 2.0 * all[0].rate_to(&now);
    let [middle, end] = [2.0, 1.0].map(|parts| {
        let index = all.len() - minima.since(now.at - parts * part_seconds).len();
        all[..=index].windows(2).rposition(|pair| pair[0].rate_to(&pair[1]) <= steep).map_or(0, |before| before + 1)
    });
    let shortest = (all[middle].at - all[0].at).min(all[end].at - all[middle].at);
    (shortest >= 0.25 * part_seconds && end + 1 < all.len()).then(|| [&all[..=middle], &all[middle..=end], &all[end..]])
}

fn rate_of_means(start: Minimum, middle: Minimum, end: Minimum) -> f64 {
    (middle.mean_to(&end) - start.mean_to(&middle)) / ((end.at - start.at) / 2.0)
}

fn highest_peak(minima: &[Minimum]) -> f64 {
    minima.iter().map(|minimum| f64::from(minimum.peak)).fold(f64::MIN, f64::max)
}

fn longest_pause(part: &[Minimum]) -> f64 {
    part[1..].iter().map(|minimum| f64::from(minimum.pause)).fold(0.0, f64::max)
}
