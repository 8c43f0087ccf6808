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
    /// How long the series usually goes without a new high while it grows, in seconds.
    pub pause: f32,
}

/// How far a low may lie from the line, as a part of the whole rise. A step leaves 0.3 or more.
const SCATTER: f64 = 0.15;
/// The same where the rise is small beside the teeth, and chance could more easily have made it.
const SCATTER_BENEATH_TEETH: f64 = 0.04;

/// `spans` are five or six, oldest first.
pub fn rising(spans: &[Span]) -> Option<Floor> {
    if !spans.is_sorted_by(|earlier, later| earlier.low.value < later.low.value) {
        return None;
    }
    let [first, second, .., before_last, last] = spans else { return None };
    let rise = f64::from(last.low.value - first.low.value);
    // A sawtooth whose period is nearly a multiple of the readings' seems to drift, but never by
    // more than it moves between two readings.
    if rise < 2.0 * median(spans.iter().map(|span| span.jitter.into())) {
        return None;
    }
    // A leak lifts the peaks too. The lower of two is taken, so that one spike decides nothing.
    let peaks_rise = last.high.value.min(before_last.high.value) - first.high.value.min(second.high.value);
    if f64::from(peaks_rise) < 0.3 * rise {
        return None;
    }
    let (rate, at_zero) = least_squares(spans.iter().map(|span| span.low));
    let above_line = |point: Point| point.carried_to(0.0, rate) - at_zero;
    let scatter = spans.iter().map(|span| above_line(span.low).abs()).fold(0.0, f64::max);
    let teeth = median(spans.iter().map(|span| above_line(span.high)));
    let allowed = if rise >= 1.5 * teeth { SCATTER } else { SCATTER_BENEATH_TEETH };
    (rate > 0.0 && scatter <= allowed * rise).then(|| Floor {
        start: first.low,
        rate: rate as f32,
        doubt: (rate * 3.0 * scatter / rise) as f32,
        pause: median(spans.iter().map(|span| span.pause.into())) as f32,
    })
}

/// The slope, and the value at time zero.
fn least_squares(points: impl ExactSizeIterator<Item = Point> + Clone) -> (f64, f64) {
    let count = points.len() as f64;
    let mean_time = points.clone().map(Point::seconds).sum::<f64>() / count;
    let mean_value = points.clone().map(|point| f64::from(point.value)).sum::<f64>() / count;
    let (mut together, mut spread) = (0.0, 0.0);
    for point in points {
        let time = point.seconds() - mean_time;
        together += time * (f64::from(point.value) - mean_value);
        spread += time * time;
    }
    let slope = together / spread;
    (slope, mean_value - slope * mean_time)
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
