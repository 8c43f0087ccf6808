//! Whether the lowest points of a few consecutive spans of time lie on a rising line.

/// Times are tenths of a second, and values are offsets, both from a series' first reading.
#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub at: u32,
    pub value: f32,
}

impl Point {
    pub fn seconds(self) -> f64 {
        f64::from(self.at) / 10.0
    }

    /// Where it would be at `now`, had it risen at `rate` since.
    pub fn carried_to(self, now: f64, rate: f64) -> f64 {
        f64::from(self.value) + rate * (now - self.seconds())
    }
}

/// What is kept of the readings in one span of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    /// The last of the lowest readings, which on a staircase is the corner before a step.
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

/// A rising floor.
#[derive(Clone, Copy, Debug)]
pub struct Floor {
    /// Its oldest point.
    pub start: Point,
    /// Per second.
    pub rate: f32,
    /// By how much the rate may be off.
    pub doubt: f32,
    /// The usual change from one reading to the next.
    pub jitter: f32,
    /// How long the series usually goes without a new high while it grows, in seconds.
    pub pause: f32,
}

impl Floor {
    /// Where an earlier estimate agrees, the two together are better than either.
    pub fn steadied_by(self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier.filter(|earlier| self.agrees_with(earlier)) else { return self };
        let weight = (self.doubt.powi(2) / (self.doubt.powi(2) + earlier.doubt.powi(2))).min(0.7);
        let blend = |new: f32, old: f32| new + weight * (old - new);
        Self { rate: blend(self.rate, earlier.rate), doubt: blend(self.doubt, earlier.doubt), ..self }
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        (self.rate - other.rate).abs() < 2.0 * self.doubt
    }
}

/// How far a low may lie from the line, as a part of the whole rise. A step leaves 0.3 or more.
const SCATTER: f64 = 0.15;
/// The same where the rise is small beside the teeth, and chance could more easily have made it.
const SCATTER_BENEATH_TEETH: f64 = 0.04;
const SCATTER_OF_MEANS: f64 = 0.1;

/// `spans` are five or six, oldest first.
pub fn rising(spans: &[Span]) -> Option<Floor> {
    let [first, second, .., before_last, last] = spans else { return None };
    // A leak lifts the peaks too. The lower of two is taken, so that one spike decides nothing.
    let peaks_rise = f64::from(last.high.value.min(before_last.high.value) - first.high.value.min(second.high.value));
    if last.low.value <= first.low.value || peaks_rise <= 0.0 {
        return None;
    }
    let [lows, means, highs] = [|span: &Span| span.low, |span: &Span| span.mean, |span: &Span| span.high]
        .map(|pick| Line::through(spans, pick));
    // A sawtooth whose period is nearly a multiple of the readings' seems to drift, but never by
    // more than it moves between two readings.
    let jitter = median(spans.iter().map(|span| span.jitter.into()));
    let teeth = median(spans.iter().map(|span| lows.distance_up_to(span.high)));
    let allowed = if lows.rise >= 1.5 * teeth { SCATTER } else { SCATTER_BENEATH_TEETH };
    let in_the_lows = lows.is_steady(allowed) && lows.rise >= 2.0 * jitter && peaks_rise >= 0.3 * lows.rise;
    // The readings may miss the troughs of fast teeth. Then the means show the rise, and the lows
    // and highs must follow as well as that lets them.
    let follows = |line: &Line| (0.5..1.5).contains(&(line.rate / means.rate)) && line.scatter <= jitter;
    let in_the_means =
        means.is_steady(SCATTER_OF_MEANS) && means.rise >= 1.5 * jitter && follows(&lows) && follows(&highs);
    if !in_the_lows && !in_the_means {
        return None;
    }
    // Teeth that grow are no part of the leak, so only lines that run with the floor are asked.
    let parallel = [&lows, &means, &highs]
        .into_iter()
        .filter(|line| (0.5..1.5).contains(&(line.rate / lows.rate)) || in_the_means);
    let weight = |line: &Line| (line.doubt() + 1e-4 * line.rate).powi(-2);
    let total: f64 = parallel.clone().map(weight).sum();
    let weighted = |figure: fn(&Line) -> f64| {
        (parallel.clone().map(|line| weight(line) * figure(line)).sum::<f64>() / total) as f32
    };
    Some(Floor {
        start: first.low,
        rate: weighted(|line| line.rate),
        doubt: weighted(Line::doubt).max((0.5 * jitter / lows.seconds) as f32),
        jitter: jitter as f32,
        pause: median(spans.iter().map(|span| span.pause.into())) as f32,
    })
}

/// The least-squares line through one point of each span.
struct Line {
    rate: f64,
    at_zero: f64,
    /// From the first point to the last.
    seconds: f64,
    rise: f64,
    /// How far the furthest point is off it.
    scatter: f64,
    /// The lowest rate between two neighbouring points.
    slowest: f64,
}

impl Line {
    fn through(spans: &[Span], pick: fn(&Span) -> Point) -> Self {
        let points = spans.iter().map(pick).map(|point| (point.seconds(), f64::from(point.value)));
        let mean_time = points.clone().map(|(time, _)| time).sum::<f64>() / spans.len() as f64;
        let mean_value = points.clone().map(|(_, value)| value).sum::<f64>() / spans.len() as f64;
        let rate = points.clone().map(|(time, value)| (time - mean_time) * (value - mean_value)).sum::<f64>()
            / points.clone().map(|(time, _)| (time - mean_time).powi(2)).sum::<f64>();
        let at_zero = mean_value - rate * mean_time;
        let steps = points.clone().zip(points.clone().skip(1)).map(|(from, to)| (to.0 - from.0, to.1 - from.1));
        let seconds: f64 = steps.clone().map(|(seconds, _)| seconds).sum();
        Self {
            rate,
            at_zero,
            seconds,
            rise: rate * seconds,
            scatter: points.map(|(time, value)| (value - at_zero - rate * time).abs()).fold(0.0, f64::max),
            slowest: steps.map(|(seconds, gain)| gain / seconds).fold(f64::INFINITY, f64::min),
        }
    }

    /// A few steps with plateaus between them can lie near a line too, but do not rise throughout.
    fn is_steady(&self, scatter: f64) -> bool {
        self.rate > 0.0 && self.slowest >= 0.2 * self.rate && self.scatter <= scatter * self.rise
    }

    fn doubt(&self) -> f64 {
        3.0 * self.scatter / self.seconds
    }

    fn distance_up_to(&self, point: Point) -> f64 {
        point.carried_to(0.0, self.rate) - self.at_zero
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
