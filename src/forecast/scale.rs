//! A series seen at one scale of time: its last six spans, and the floor that they show.

use super::floor::{self, Floor, Point, Span};

const KEPT: usize = 6;
/// The spans that make a floor.
const NEEDED: usize = 5;
/// An epoch boundary spoils the fit until it has left the window. The last good floor stands
/// that long, as long as the growth goes on.
const MAX_MISSES: u8 = NEEDED as u8;

#[derive(Clone, Copy)]
pub struct Scale {
    /// The length of a span, in seconds.
    pub width: f32,
    pub floor: Option<Floor>,
    /// How many spans have closed since the floor was last confirmed.
    pub misses: u8,
    closed: [Span; KEPT],
    count: u8,
    open: Span,
    opened_at: u32,
    readings: u32,
    /// Of the open span's readings.
    sum: f64,
}

impl Scale {
    pub fn new(width: f32, first: Point) -> Self {
        let open = Span { low: first, high: first, ..Span::default() };
        let closed = [Span::default(); KEPT];
        Self { width, floor: None, misses: 0, closed, count: 0, open, opened_at: first.at, readings: 1, sum: 0.0 }
    }

    /// Returns whether a span closed, which calls for [`Self::refit`].
    pub fn add(&mut self, point: Point, change: f32) -> bool {
        let open = &mut self.open;
        let waited = (point.at - open.high.at) as f32 / 10.0;
        // Readings come a little early or late, which must not add a whole one to the span.
        let closes = (point.at - self.opened_at) as f32 >= self.width * 10.0 - 3.0;
        if closes {
            self.closed.rotate_left(1);
            let step = (point.at - self.opened_at) / self.readings;
            let mean = Point {
                at: self.opened_at.midpoint(point.at - step),
                value: (self.sum / f64::from(self.readings)) as f32,
            };
            self.closed[KEPT - 1] =
                Span { mean, pause: open.pause.max(waited), jitter: open.jitter / self.readings as f32, ..*open };
            self.count = (self.count + 1).min(KEPT as u8);
            *open = Span { low: point, high: point, ..Span::default() };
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

    /// `strict` asks for all six spans on one line. `stalled` says that the old floor rises no more.
    pub fn refit(&mut self, strict: bool, stalled: bool) {
        let spans = self.spans();
        let found = match spans.len() {
            KEPT if strict => floor::rising(spans),
            KEPT => floor::rising(&spans[1..]).or_else(|| (1..KEPT - 1).find_map(|odd| self.rising_without(odd))),
            NEEDED if !strict => floor::rising(spans),
            _ => None,
        };
        if let Some(found) = found {
            (self.floor, self.misses) = (Some(found.steadied_by(self.floor)), 0);
        } else if stalled || self.misses == MAX_MISSES {
            self.floor = None;
        } else {
            self.misses += 1;
        }
    }

    /// One span may have had an epoch boundary, or no trough.
    fn rising_without(&self, odd: usize) -> Option<Floor> {
        let spans: [Span; NEEDED] = std::array::from_fn(|index| self.closed[index + usize::from(index >= odd)]);
        // Five of six fit by chance more often than five of five, so they must fit better.
        floor::rising(&spans).filter(|floor| floor.doubt < 0.2 * floor.rate)
    }

    /// Whether neither the troughs, means nor peaks of the latest spans gained a quarter of `rate`.
    pub fn is_flat_beside(&self, rate: f32) -> bool {
        let [.., earlier, later] = self.spans() else { return false };
        let least = 0.25 * rate * self.width;
        later.low.value - earlier.low.value < least
            && later.mean.value - earlier.mean.value < least
            && self.latest_high() - earlier.high.value < least
    }

    /// How high the peaks reach by `now`, if they rise at `rate`. One spike does not count.
    pub fn ceiling(&self, now: f64, rate: f64) -> f64 {
        floor::median(self.closed[KEPT - 3..].iter().map(|span| span.high.carried_to(now, rate)))
    }

    /// The highest reading of the last span and the open one.
    pub fn latest_high(&self) -> f32 {
        self.closed[KEPT - 1].high.value.max(self.open.high.value)
    }

    fn spans(&self) -> &[Span] {
        &self.closed[KEPT - usize::from(self.count)..]
    }
}
