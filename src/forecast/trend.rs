//! Finds a leak in one series of readings, in constant memory.
//!
//! A leak is a rising floor. The series is cut into spans at a dozen scales, from seconds to hours.
//! Teeth shorter than a span vanish from its lowest point, so some scale sees beneath any sawtooth.
//! The finest scale that sees a rising floor gives the rate, being the most up to date.

use std::time::Duration;

use super::floor::{Floor, Point};
use super::habit::SawtoothFilter;
use super::scale::Scale;
use crate::model::Usage;

/// The spans' lengths in seconds. Five spans of 10 s make the minute in which a leak is found.
const WIDTHS: [f32; 12] = [5.0, 10.0, 15.0, 30.0, 60.0, 120.0, 240.0, 480.0, 960.0, 1920.0, 3840.0, 7680.0];
/// Half a minute of growth is as often a job starting up. It is reported only if waiting is worse.
const URGENT_SECONDS: f64 = 60.0;
/// Spans of 10 s may speak of a day ahead, and longer ones in proportion.
const SPANS_AHEAD: f64 = 8640.0;
/// How long the effects of a process's end can linger in the finest spans.
const CLEARING: Duration = Duration::from_secs(15);
const FURTHEST_SECONDS: f64 = 30.0 * 86_400.0;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub per_second: f64,
    pub seconds_left: f64,
    /// The length of the spans in which it shows.
    pub span_seconds: f32,
}

/// Costs nothing until the value first changes, and most never do.
pub struct Trend {
    latest: (Duration, f64),
    moving: Option<Box<Moving>>,
}

impl Trend {
    pub fn new(now: Duration, used: u64) -> Self {
        Self { latest: (now, used as f64), moving: None }
    }

    pub fn observe(&mut self, now: Duration, usage: Usage) -> Option<Growth> {
        let (then, before) = self.latest;
        let (now, used) = (now.max(then), usage.used as f64);
        self.latest = (now, used);
        if self.moving.is_none() && used == before {
            return None;
        }
        let moving = self.moving.get_or_insert_with(|| Box::new(Moving::new(then, before)));
        moving.observe(now, usage, (used - before).abs() as f32)
    }

    /// Readings will be of another limit, which is larger `by` so much. The headroom carries on.
    pub fn change_limit(&mut self, by: f64) {
        self.latest.1 += by;
        if let Some(moving) = &mut self.moving {
            moving.first += by;
        }
    }

    /// The process that was growing has ended. Its habit ends with it, and so does its floor if
    /// what it had is freed.
    pub fn grower_ended(&mut self) {
        if let Some(moving) = &mut self.moving {
            moving.clearing_until = self.latest.0 + CLEARING;
        }
    }
}

struct Moving {
    began: Duration,
    first: f64,
    scales: [Scale; WIDTHS.len()],
    habit: SawtoothFilter,
    clearing_until: Duration,
}

impl Moving {
    fn new(began: Duration, first: f64) -> Self {
        let scales = WIDTHS.map(|width| Scale::new(width, Point::default()));
        Self { began, first, scales, habit: SawtoothFilter::default(), clearing_until: Duration::ZERO }
    }

    fn observe(&mut self, now: Duration, usage: Usage, change: f32) -> Option<Growth> {
        let (value, limit) = (usage.used as f64 - self.first, usage.limit as f64 - self.first);
        let point = Point { at: ((now - self.began).as_secs_f64() * 10.0).round() as u32, value: value as f32 };
        for index in 0..WIDTHS.len() {
            if self.scales[index].add(point, change) {
                let stalled = self.scales[index].floor.is_some_and(|floor| self.has_stalled(index, floor));
                self.scales[index].refit(index == 0, stalled);
            }
        }
        if now < self.clearing_until {
            self.habit = SawtoothFilter::default();
            let halfway = |floor: &Floor| floor.start.carried_to(point.seconds(), f64::from(floor.rate) / 2.0);
            for scale in &mut self.scales {
                scale.floor.take_if(|floor| value < halfway(floor));
            }
        }
        let now = point.seconds();
        self.habit.observe(now, value, limit);
        let mut rising: Vec<(Scale, Floor)> = (self.scales.iter().enumerate())
            .filter_map(|(index, scale)| Some((index, scale, scale.floor?)))
            .filter(|&(index, _, floor)| {
                self.scales[0].latest_high() > floor.start.value && !self.has_stalled(index, floor)
            })
            .map(|(_, scale, floor)| (*scale, floor))
            .collect();
        let (scale, finest) = rising.first()?;
        let rate = finest.rate.into();
        self.habit.climbing(
            now,
            rate,
            finest.start.value.into(),
            finest.start.carried_to(now, rate),
            scale.latest_high().into(),
        );
        let slowest = rising.iter().map(|(_, floor)| floor.rate).fold(f32::INFINITY, f32::min);
        rising.retain(|(_, floor)| !self.habit.explains(now, floor.rate.into(), value, slowest.into()));
        rising.sort_by_key(|(scale, _)| scale.misses > 0);
        (0..rising.len()).find_map(|index| {
            let (scale, floor) = steadiest(&rising[index..]);
            let per_second = f64::from(floor.rate);
            let seconds_left = (limit - scale.ceiling(now, per_second).max(value)).max(0.0) / per_second;
            let furthest = if scale.width == WIDTHS[0] { URGENT_SECONDS } else { f64::from(scale.width) * SPANS_AHEAD };
            (seconds_left <= furthest.min(FURTHEST_SECONDS)).then_some(Growth {
                per_second,
                seconds_left,
                span_seconds: scale.width,
            })
        })
    }

    /// Hours of growth leave a rising floor in the long spans well after it has stopped. Any finer
    /// scale can tell sooner, if its spans are long enough for the growth to show through its
    /// pauses and its noise.
    fn has_stalled(&self, index: usize, floor: Floor) -> bool {
        let finer = self.scales[..index]
            .iter()
            .filter(|scale| scale.width >= (2.0 * floor.pause).max(floor.jitter / floor.rate));
        finer.chain([&self.scales[index]]).any(|scale| scale.is_flat_beside(floor.rate))
    }
}

/// The first floor, or a longer one that agrees with it and so has the better rate.
fn steadiest(floors: &[(Scale, Floor)]) -> &(Scale, Floor) {
    let (_, first) = floors[0];
    floors
        .iter()
        .filter(|(_, floor)| first.agrees_with(floor))
        .min_by(|a, b| a.1.doubt.total_cmp(&b.1.doubt))
        .unwrap_or(&floors[0])
}
