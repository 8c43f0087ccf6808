//! Finds a leak in one series of readings, in constant memory.
//!
//! A leak is a minimum usage that keeps rising. The series is cut into windows at twelve time scales,
//! from seconds to hours. An oscillation that is shorter than a window does not change that window's
//! minimum, so some scale can always see the leak. The finest such scale gives the rate, since it is
//! the most up to date.

use std::time::Duration;

use super::rising_minimum::{Point, RisingMinimum};
use super::sawtooth::SawtoothFilter;
use super::time_scale::TimeScale;
use crate::model::Usage;

/// The window length of each scale, in seconds.
const WINDOW_SECONDS: [f32; 12] = [5.0, 10.0, 15.0, 30.0, 60.0, 120.0, 240.0, 480.0, 960.0, 1920.0, 3840.0, 7680.0];
/// Half a minute of growth is often just a job starting. So the finest scale reports growth only
/// if less than this time is left.
const URGENT_SECONDS: f64 = 60.0;
/// A scale forecasts at most this many of its windows ahead: one day for windows of 10 s.
const MAX_WINDOWS_AHEAD: f64 = 8640.0;
/// How long a process's exit can still affect the shortest windows.
const EXIT_SETTLE_TIME: Duration = Duration::from_secs(15);
/// A limit that is more than a month away needs no action yet.
const MAX_FORECAST_SECONDS: f64 = 30.0 * 86_400.0;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub per_second: f64,
    pub seconds_left: f64,
    /// The window length of the scale that found the growth.
    pub window_seconds: f32,
}

/// Allocates nothing until the value first changes. Most values never change.
pub struct Trend {
    latest: (Duration, f64),
    series: Option<Box<Series>>,
}

impl Trend {
    pub fn new(now: Duration, used: u64) -> Self {
        Self { latest: (now, used as f64), series: None }
    }

    pub fn observe(&mut self, now: Duration, usage: Usage) -> Option<Growth> {
        let (then, before) = self.latest;
        let (now, used) = (now.max(then), usage.used as f64);
        self.latest = (now, used);
        if self.series.is_none() && used == before {
            return None;
        }
        let series = self.series.get_or_insert_with(|| Box::new(Series::new(then, before)));
        series.observe(now, usage, (used - before).abs() as f32)
    }

    /// Later readings are against another limit, which is larger by `by`. The free amount stays continuous.
    pub fn change_limit(&mut self, by: f64) {
        self.latest.1 += by;
        if let Some(series) = &mut self.series {
            series.first += by;
        }
    }

    /// Forgets the growing process's sawtooth. Also forgets its leak, if its exit frees what it held.
    pub fn growing_process_exited(&mut self) {
        if let Some(series) = &mut self.series {
            series.settling_until = self.latest.0 + EXIT_SETTLE_TIME;
        }
    }
}

struct Series {
    began: Duration,
    first: f64,
    scales: [TimeScale; WINDOW_SECONDS.len()],
    sawtooth: SawtoothFilter,
    settling_until: Duration,
}

impl Series {
    fn new(began: Duration, first: f64) -> Self {
        let scales = WINDOW_SECONDS.map(|seconds| TimeScale::new(seconds, Point::default()));
        Self { began, first, scales, sawtooth: SawtoothFilter::default(), settling_until: Duration::ZERO }
    }

    fn observe(&mut self, now: Duration, usage: Usage, change: f32) -> Option<Growth> {
        let (value, limit) = (usage.used as f64 - self.first, usage.limit as f64 - self.first);
        let point = Point { at: ((now - self.began).as_secs_f64() * 10.0).round() as u32, value: value as f32 };
        for index in 0..WINDOW_SECONDS.len() {
            if self.scales[index].add(point, change) {
                let stalled = self.scales[index].minimum.is_some_and(|minimum| self.has_stalled(index, minimum));
                self.scales[index].refit(index == 0, stalled);
            }
        }
        if now < self.settling_until {
            self.sawtooth = SawtoothFilter::default();
            let halfway =
                |minimum: &RisingMinimum| minimum.start.extrapolate(point.seconds(), f64::from(minimum.rate) / 2.0);
            for scale in &mut self.scales {
                scale.minimum.take_if(|minimum| value < halfway(minimum));
            }
        }
        let now = point.seconds();
        self.sawtooth.observe(now, value, limit);
        let mut rising: Vec<(TimeScale, RisingMinimum)> = (self.scales.iter().enumerate())
            .filter_map(|(index, scale)| Some((index, scale, scale.minimum?)))
            .filter(|&(index, _, minimum)| {
                self.scales[0].latest_high() > minimum.start.value && !self.has_stalled(index, minimum)
            })
            .map(|(_, scale, minimum)| (*scale, minimum))
            .collect();
        let (scale, finest) = rising.first()?;
        let rate = finest.rate.into();
        self.sawtooth.add_rise(
            now,
            rate,
            finest.start.value.into(),
            finest.start.extrapolate(now, rate),
            scale.latest_high().into(),
        );
        let slowest = rising.iter().map(|(_, minimum)| minimum.rate).fold(f32::INFINITY, f32::min);
        rising.retain(|(_, minimum)| !self.sawtooth.explains(now, minimum.rate.into(), value, slowest.into()));
        rising.sort_by_key(|(scale, _)| scale.misses > 0);
        (0..rising.len()).find_map(|index| {
            let (scale, minimum) = most_certain(&rising[index..]);
            let per_second = f64::from(minimum.rate);
            let seconds_left = (limit - scale.expected_peak(now, per_second).max(value)).max(0.0) / per_second;
            let horizon = if scale.seconds == WINDOW_SECONDS[0] {
                URGENT_SECONDS
            } else {
                f64::from(scale.seconds) * MAX_WINDOWS_AHEAD
            };
            (seconds_left <= horizon.min(MAX_FORECAST_SECONDS)).then_some(Growth {
                per_second,
                seconds_left,
                window_seconds: scale.seconds,
            })
        })
    }

    /// After hours of growth, the long windows show a rise well after it has stopped. A finer scale
    /// detects the stop sooner, if its windows are long enough to show the growth despite pauses and noise.
    fn has_stalled(&self, index: usize, minimum: RisingMinimum) -> bool {
        let finer = self.scales[..index]
            .iter()
            .filter(|scale| scale.seconds >= (2.0 * minimum.pause).max(minimum.jitter / minimum.rate));
        finer.chain([&self.scales[index]]).any(|scale| scale.is_flat_compared_to(minimum.rate))
    }
}

/// The most certain fit among those that agree with the first.
fn most_certain(fits: &[(TimeScale, RisingMinimum)]) -> &(TimeScale, RisingMinimum) {
    let (_, first) = fits[0];
    fits.iter()
        .filter(|(_, minimum)| first.agrees_with(minimum))
        .min_by(|a, b| a.1.uncertainty.total_cmp(&b.1.uncertainty))
        .unwrap_or(&fits[0])
}
