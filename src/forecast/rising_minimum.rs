//! Tests whether the minima of a few consecutive time windows lie on a rising line.
//!
//! The thresholds are heuristics. `tests/shapes.rs` has the usage patterns that they must accept and reject.

/// A reading, relative to the first reading of its series. `at` is in tenths of a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub at: u32,
    pub value: f32,
}

impl Point {
    pub fn seconds(self) -> f64 {
        f64::from(self.at) / 10.0
    }

    /// The value at `now`, if it has risen at `rate` since this point.
    pub fn extrapolate(self, now: f64, rate: f64) -> f64 {
        f64::from(self.value) + rate * (now - self.seconds())
    }
}

/// A summary of the readings in one time window.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeWindow {
    /// The last of the lowest readings. If usage grows in steps, this is the point just before a step.
    pub low: Point,
    /// The first of the highest readings.
    pub high: Point,
    /// The mean of the readings, at the mean of their times.
    pub mean: Point,
    /// The longest wait for a new high, in seconds.
    pub pause: f32,
    /// The mean change from one reading to the next.
    pub jitter: f32,
}

/// A minimum usage that keeps rising.
#[derive(Clone, Copy, Debug)]
pub struct RisingMinimum {
    /// The oldest minimum.
    pub start: Point,
    /// Per second.
    pub rate: f32,
    /// The possible error of `rate`.
    pub uncertainty: f32,
    /// The usual change from one reading to the next.
    pub jitter: f32,
    /// How long the series usually goes without a new high while it grows, in seconds.
    pub pause: f32,
}

impl RisingMinimum {
    /// Averages this estimate with an earlier one that agrees, weighted by their uncertainties.
    pub fn blended_with(self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier.filter(|earlier| self.agrees_with(earlier)) else { return self };
        let weight = (self.uncertainty.powi(2) / (self.uncertainty.powi(2) + earlier.uncertainty.powi(2))).min(0.7);
        let blend = |new: f32, old: f32| new + weight * (old - new);
        Self { rate: blend(self.rate, earlier.rate), uncertainty: blend(self.uncertainty, earlier.uncertainty), ..self }
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        (self.rate - other.rate).abs() < 2.0 * self.uncertainty
    }
}

/// How far a minimum may lie from the line, as a fraction of the whole rise. A single step gives 0.3 or more.
const MAX_RESIDUAL: f64 = 0.15;
/// Stricter for a rise that is small compared with the oscillation, since chance can produce such a rise.
const MAX_RESIDUAL_OF_SMALL_RISE: f64 = 0.04;
/// The same bound for the line through the means.
const MAX_RESIDUAL_OF_MEANS: f64 = 0.1;

/// Fits a rising line to five or six `windows`, oldest first.
pub fn fit(windows: &[TimeWindow]) -> Option<RisingMinimum> {
    let [first, second, .., before_last, last] = windows else { return None };
    // A leak raises the peaks too. Use the lower of two peaks, so that one spike has no effect.
    let peaks_rise = f64::from(last.high.value.min(before_last.high.value) - first.high.value.min(second.high.value));
    if last.low.value <= first.low.value || peaks_rise <= 0.0 {
        return None;
    }
    let [lows, means, highs] =
        [|window: &TimeWindow| window.low, |window: &TimeWindow| window.mean, |window: &TimeWindow| window.high]
            .map(|pick| Line::through(windows, pick));
    // A sawtooth whose period is nearly a multiple of the readings' seems to drift, but never by
    // more than it moves between two readings.
    let jitter = median(windows.iter().map(|window| window.jitter.into()));
    let amplitude = median(windows.iter().map(|window| lows.distance_up_to(window.high)));
    let allowed = if lows.rise >= 1.5 * amplitude { MAX_RESIDUAL } else { MAX_RESIDUAL_OF_SMALL_RISE };
    let lows_rise = lows.is_steady(allowed) && lows.rise >= 2.0 * jitter && peaks_rise >= 0.3 * lows.rise;
    // The readings may miss the troughs of a fast oscillation. Then the means show the rise, and the
    // lows and highs need only follow them to within the jitter.
    let follows = |line: &Line| (0.5..1.5).contains(&(line.rate / means.rate)) && line.max_residual <= jitter;
    let means_rise =
        means.is_steady(MAX_RESIDUAL_OF_MEANS) && means.rise >= 1.5 * jitter && follows(&lows) && follows(&highs);
    if !lows_rise && !means_rise {
        return None;
    }
    // A growing amplitude is not part of the leak, so use only the lines that are parallel to the minima.
    let parallel =
        [&lows, &means, &highs].into_iter().filter(|line| (0.5..1.5).contains(&(line.rate / lows.rate)) || means_rise);
    let weight = |line: &Line| (line.uncertainty() + 1e-4 * line.rate).powi(-2);
    let total: f64 = parallel.clone().map(weight).sum();
    let weighted = |figure: fn(&Line) -> f64| {
        (parallel.clone().map(|line| weight(line) * figure(line)).sum::<f64>() / total) as f32
    };
    Some(RisingMinimum {
        start: first.low,
        rate: weighted(|line| line.rate),
        uncertainty: weighted(Line::uncertainty).max((0.5 * jitter / lows.seconds) as f32),
        jitter: jitter as f32,
        pause: median(windows.iter().map(|window| window.pause.into())) as f32,
    })
}

/// The least-squares line through one point of each window.
struct Line {
    rate: f64,
    intercept: f64,
    /// From the first point to the last.
    seconds: f64,
    rise: f64,
    /// The largest distance of a point from the line.
    max_residual: f64,
    /// The lowest rate between two neighbouring points.
    min_rate: f64,
}

impl Line {
    fn through(windows: &[TimeWindow], pick: fn(&TimeWindow) -> Point) -> Self {
        let points = windows.iter().map(pick).map(|point| (point.seconds(), f64::from(point.value)));
        let mean_time = points.clone().map(|(time, _)| time).sum::<f64>() / windows.len() as f64;
        let mean_value = points.clone().map(|(_, value)| value).sum::<f64>() / windows.len() as f64;
        let rate = points.clone().map(|(time, value)| (time - mean_time) * (value - mean_value)).sum::<f64>()
            / points.clone().map(|(time, _)| (time - mean_time).powi(2)).sum::<f64>();
        let intercept = mean_value - rate * mean_time;
        let steps = points.clone().zip(points.clone().skip(1)).map(|(from, to)| (to.0 - from.0, to.1 - from.1));
        let seconds: f64 = steps.clone().map(|(seconds, _)| seconds).sum();
        Self {
            rate,
            intercept,
            seconds,
            rise: rate * seconds,
            max_residual: points.map(|(time, value)| (value - intercept - rate * time).abs()).fold(0.0, f64::max),
            min_rate: steps.map(|(seconds, gain)| gain / seconds).fold(f64::INFINITY, f64::min),
        }
    }

    /// A few steps with plateaus between them can lie near a line too, but do not rise throughout.
    fn is_steady(&self, max_residual: f64) -> bool {
        self.rate > 0.0 && self.min_rate >= 0.2 * self.rate && self.max_residual <= max_residual * self.rise
    }

    fn uncertainty(&self) -> f64 {
        3.0 * self.max_residual / self.seconds
    }

    fn distance_up_to(&self, point: Point) -> f64 {
        point.extrapolate(0.0, self.rate) - self.intercept
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
