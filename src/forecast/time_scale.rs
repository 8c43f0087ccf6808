//! Cuts a series into windows of one length, and keeps the last six and their rising minimum.

use super::rising_minimum::{self, Point, RisingMinimum, TimeWindow};

/// One more than a fit needs, so that an outlier can be left out.
const KEPT_WINDOWS: usize = 6;
/// Five windows of 10 s find a leak within a minute.
const WINDOWS_PER_FIT: usize = 5;
/// The dip between two epochs spoils this many fits. The last good fit is kept meanwhile, if the
/// growth continues.
const MAX_MISSES: u8 = WINDOWS_PER_FIT as u8;

#[derive(Clone, Copy)]
pub struct TimeScale {
    /// The length of a window.
    pub seconds: f32,
    pub minimum: Option<RisingMinimum>,
    /// How many windows have closed since the last successful fit.
    pub misses: u8,
    closed: [TimeWindow; KEPT_WINDOWS],
    count: u8,
    open: TimeWindow,
    opened_at: u32,
    readings: u32,
    /// The sum of the open window's readings.
    sum: f64,
}

impl TimeScale {
    pub fn new(seconds: f32, first: Point) -> Self {
        let open = TimeWindow { low: first, high: first, ..TimeWindow::default() };
        let closed = [TimeWindow::default(); KEPT_WINDOWS];
        Self { seconds, minimum: None, misses: 0, closed, count: 0, open, opened_at: first.at, readings: 1, sum: 0.0 }
    }

    /// Returns whether a window closed. The caller must then call [`Self::refit`].
    pub fn add(&mut self, point: Point, change: f32) -> bool {
        let open = &mut self.open;
        let waited = (point.at - open.high.at) as f32 / 10.0;
        // Allow 0.3 s, so that a slightly early reading does not lengthen the window by a whole reading.
        let closes = (point.at - self.opened_at) as f32 >= self.seconds * 10.0 - 3.0;
        if closes {
            self.closed.rotate_left(1);
            let step = (point.at - self.opened_at) / self.readings;
            let mean = Point {
                at: self.opened_at.midpoint(point.at - step),
                value: (self.sum / f64::from(self.readings)) as f32,
            };
            self.closed[KEPT_WINDOWS - 1] =
                TimeWindow { mean, pause: open.pause.max(waited), jitter: open.jitter / self.readings as f32, ..*open };
            self.count = (self.count + 1).min(KEPT_WINDOWS as u8);
            *open = TimeWindow { low: point, high: point, ..TimeWindow::default() };
            (self.opened_at, self.readings, self.sum) = (point.at, 0, 0.0);
        } else if point.value <= open.low.value {
            open.low = point;
        } else if point.value > open.high.value {
            (open.high, open.pause) = (point, open.pause.max(waited));
        }
        open.jitter += change;
        self.readings += 1;
        self.sum += f64::from(point.value);
        closes
    }

    /// With `strict`, all six windows must fit one line. `stalled` says that the previous rise has stopped.
    pub fn refit(&mut self, strict: bool, stalled: bool) {
        let windows = self.windows();
        let found = match windows.len() {
            KEPT_WINDOWS if strict => rising_minimum::fit(windows),
            KEPT_WINDOWS => rising_minimum::fit(&windows[1..])
                .or_else(|| (1..KEPT_WINDOWS - 1).find_map(|outlier| self.fit_without(outlier))),
            WINDOWS_PER_FIT if !strict => rising_minimum::fit(windows),
            _ => None,
        };
        if let Some(found) = found {
            (self.minimum, self.misses) = (Some(found.blended_with(self.minimum)), 0);
        } else if stalled || self.misses == MAX_MISSES {
            self.minimum = None;
        } else {
            self.misses += 1;
        }
    }

    /// Fits without one window, which may have had the dip between two epochs, or no trough.
    fn fit_without(&self, outlier: usize) -> Option<RisingMinimum> {
        let windows: [TimeWindow; WINDOWS_PER_FIT] =
            std::array::from_fn(|index| self.closed[index + usize::from(index >= outlier)]);
        // Five of six fit by chance more often than five of five, so they must fit better.
        rising_minimum::fit(&windows).filter(|minimum| minimum.uncertainty < 0.2 * minimum.rate)
    }

    /// Whether the lows, means and highs of the latest windows all rose at less than a quarter of `rate`.
    pub fn is_flat_compared_to(&self, rate: f32) -> bool {
        let [.., earlier, later] = self.windows() else { return false };
        let min_gain = 0.25 * rate * self.seconds;
        later.low.value - earlier.low.value < min_gain
            && later.mean.value - earlier.mean.value < min_gain
            && self.latest_high() - earlier.high.value < min_gain
    }

    /// How high the peaks reach by `now`, if they rise at `rate`. One spike does not count.
    pub fn expected_peak(&self, now: f64, rate: f64) -> f64 {
        rising_minimum::median(self.closed[KEPT_WINDOWS - 3..].iter().map(|window| window.high.extrapolate(now, rate)))
    }

    /// The highest reading of the last closed window and the open window.
    pub fn latest_high(&self) -> f32 {
        self.closed[KEPT_WINDOWS - 1].high.value.max(self.open.high.value)
    }

    fn windows(&self) -> &[TimeWindow] {
        &self.closed[KEPT_WINDOWS - usize::from(self.count)..]
    }
}
