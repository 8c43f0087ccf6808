//! Seeded property tests of the trend. Each usage pattern is generated at many sizes, speeds and
//! phases, and is read at uneven times, as on a busy node.

use std::ops::Range;

use fastrand::Rng;

use crate::forecast::trend::{Growth, Trend};
use crate::model::Usage;

const LIMIT: f64 = 8e9;
/// The earliest time at which a leak or step begins.
const START: f64 = 100.0;

fn uniform(random: &mut Rng, range: Range<f64>) -> f64 {
    range.start + random.f64() * (range.end - range.start)
}

fn log_uniform(random: &mut Rng, range: Range<f64>) -> f64 {
    uniform(random, range.start.ln()..range.end.ln()).exp()
}

/// The forecast at each reading of `shape`, which gives the fraction of the limit used at a time.
fn forecasts_for(
    random: &mut Rng,
    seconds: f64,
    mut shape: impl FnMut(f64, &mut Rng) -> f64,
) -> Vec<(f64, Option<Growth>)> {
    let (mut trend, mut last, mut left_out) = (None::<Trend>, None, None);
    (0..seconds as u32)
        .map(|second| {
            let time = f64::from(second) + uniform(random, 0.0..0.1);
            let used = (shape(time, random) * LIMIT) as u64;
            let trend = trend.get_or_insert_with(|| Trend::new(time, used));
            // The agent passes on only the last of equal readings, unless there is a forecast.
            if last.is_some_and(|(at, earlier)| earlier == used && time < at + 4.5) {
                left_out = Some((time, used));
                return (time, None);
            }
            left_out.take().map(|(time, used)| trend.observe(time, Usage { used, limit: LIMIT as u64 }));
            let growth = trend.observe(time, Usage { used, limit: LIMIT as u64 }).filter(|growth| !growth.is_repeat);
            last = growth.is_none().then_some((time, used));
            (time, growth)
        })
        .collect()
}

fn for_seeds(seeds: u64, case: impl Fn(&mut Rng) -> Result<(), String>) {
    for_seeds_allowing(0, seeds, case);
}

/// Noise can imitate or hide a leak for a moment, so some shapes are allowed a few `misses`.
fn for_seeds_allowing(misses: usize, seeds: u64, case: impl Fn(&mut Rng) -> Result<(), String>) {
    let failed = |seed| case(&mut Rng::with_seed(seed)).err().map(|why| format!("seed {seed}: {why}"));
    let failures: Vec<String> = (0..seeds).filter_map(failed).collect();
    assert!(
        failures.len() <= misses,
        "{} of {seeds} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(8)].join("\n")
    );
}

fn expect_no_forecast(forecasts: &[(f64, Option<Growth>)], from: f64) -> Result<(), String> {
    match forecasts.iter().find(|(time, growth)| *time >= from && growth.is_some()) {
        Some((time, growth)) => Err(format!("{:.0} s after {from:.0} s: {growth:?}", time - from)),
        None => Ok(()),
    }
}

/// Every reading in `during` has a forecast within 25% of `end`, give or take `slack` seconds.
fn expect_accurate(
    forecasts: &[(f64, Option<Growth>)],
    during: Range<f64>,
    end: f64,
    slack: f64,
) -> Result<(), String> {
    let checked: Vec<_> = forecasts.iter().filter(|(time, _)| during.contains(time)).collect();
    assert!(checked.len() >= 10, "the case checks nothing");
    let right = |time: f64, growth: Growth| (growth.seconds_left - (end - time)).abs() <= 0.25 * (end - time) + slack;
    match checked.iter().find(|(time, growth)| !growth.is_some_and(|growth| right(*time, growth))) {
        Some((time, growth)) => {
            Err(format!("{:.0} s into {during:.0?}, {:.0} s left: {growth:?}", time - during.start, end - time))
        }
        None => Ok(()),
    }
}

/// Rises from 0 to 1 in each period.
fn sawtooth(time: f64, period: f64) -> f64 {
    (time / period).fract()
}

/// From 0 to 1: the batches that a DataLoader has in flight, as a fraction of `max`.
fn in_flight(random: &mut Rng, max: u32) -> f64 {
    f64::from(random.u32(max / 2..=max)) / f64::from(max)
}

#[test]
fn a_steady_leak_is_forecast_within_a_minute() {
    for_seeds(200, |random| {
        let (start, base, lasts) =
            (START + uniform(random, 0.0..60.0), uniform(random, 0.0..0.7), log_uniform(random, 90.0..50_000.0));
        let until = start + lasts.min(400.0);
        let forecasts = forecasts_for(random, until, |time, _| base + (1.0 - base) * (time - start).max(0.0) / lasts);
        expect_accurate(&forecasts, start + 60.0..until, start + lasts, 0.0)
    });
}

#[test]
fn a_leak_in_steps_or_at_an_uneven_rate_is_forecast_within_a_minute() {
    for_seeds(200, |random| {
        let (start, lasts, step) =
            (START + uniform(random, 0.0..60.0), uniform(random, 200.0..2000.0), uniform(random, 0.5..10.0));
        let forecasts =
            forecasts_for(random, start + 190.0, |time, _| ((time - start) / step).ceil().max(0.0) * step / lasts);
        expect_accurate(&forecasts, start + 60.0..start + 190.0, start + lasts, step)?;
        let mut used = 0.0;
        let forecasts = forecasts_for(random, start + 150.0, |time, random| {
            used += if time > start { uniform(random, 0.5..1.5) / lasts } else { 0.0 };
            used
        });
        expect_accurate(&forecasts, start + 60.0..start + 150.0, start + lasts, 10.0)
    });
}

#[test]
fn a_leak_with_less_than_a_minute_left_is_forecast_sooner() {
    for_seeds(100, |random| {
        let (start, lasts) = (START + uniform(random, 0.0..60.0), uniform(random, 45.0..85.0));
        let forecasts = forecasts_for(random, start + lasts, |time, _| (time - start).max(0.0) / lasts);
        expect_accurate(&forecasts, start + 32.0..start + lasts, start + lasts, 0.0)
    });
}

#[test]
fn a_sawtooth_is_no_leak() {
    for_seeds(200, |random| {
        let (period, height) = (log_uniform(random, 1.2..20.0), uniform(random, 0.01..0.8));
        expect_no_forecast(&forecasts_for(random, 1200.0, |time, _| 0.1 + height * sawtooth(time, period)), 0.0)
    });
}

#[test]
fn a_sawtooth_in_step_with_the_readings_is_no_leak() {
    for_seeds(100, |random| {
        let period = f64::from(random.u32(2..12)) * uniform(random, 0.99..1.01);
        expect_no_forecast(&forecasts_for(random, 1200.0, |time, _| 0.1 + 0.5 * sawtooth(time.floor(), period)), 0.0)
    });
}

#[test]
fn a_slow_sawtooth_is_forecast_for_at_most_one_period() {
    for_seeds(100, |random| {
        let (period, height) = (log_uniform(random, 20.0..600.0), uniform(random, 0.05..0.8));
        let forecasts = forecasts_for(random, 8.0 * period, |time, _| 0.1 + height * sawtooth(time, period));
        let first = forecasts.iter().find(|(_, growth)| growth.is_some()).map_or(0.0, |(time, _)| *time);
        expect_no_forecast(&forecasts, first + period)
    });
}

#[test]
fn a_dataloader_with_epoch_boundaries_is_no_leak() {
    for_seeds(100, |random| {
        let (epoch, gap, max) = (log_uniform(random, 8.0..600.0), uniform(random, 0.5..6.0), random.u32(4..40));
        let shape = |time: f64, random: &mut Rng| match time % epoch {
            into if into < gap => 0.05,
            into => 0.05 + 0.7 * in_flight(random, max) * ((into - gap) / 3.0).min(1.0),
        };
        expect_no_forecast(&forecasts_for(random, 1800.0, shape), 0.0)
    });
}

#[test]
fn steps_and_the_plateaus_after_them_are_no_leak() {
    for_seeds_allowing(1, 200, |random| {
        let steps: Vec<_> =
            (0..random.u32(1..=2)).map(|_| (START + uniform(random, 0.0..300.0), uniform(random, 0.1..5.0))).collect();
        let noise = if random.bool() { 0.0 } else { log_uniform(random, 1e-5..0.02) };
        let shape = |time: f64, random: &mut Rng| {
            let taken: f64 = steps.iter().map(|(at, duration)| ((time - at) / duration).clamp(0.0, 1.0)).sum();
            0.3 * taken + noise * random.f64()
        };
        expect_no_forecast(&forecasts_for(random, 1500.0, shape), 0.0)
    });
}

#[test]
fn a_leak_beneath_a_sawtooth_is_forecast_for_when_the_peaks_reach_the_limit() {
    for_seeds_allowing(4, 200, |random| {
        let (start, lasts) = (START + uniform(random, 0.0..60.0), uniform(random, 200.0..400.0));
        let (period, height) = (uniform(random, 2.0..10.0), uniform(random, 0.01..0.15));
        let shape =
            |time: f64, _: &mut Rng| (1.0 - height) * (time - start).max(0.0) / lasts + height * sawtooth(time, period);
        expect_accurate(
            &forecasts_for(random, start + lasts, shape),
            start + 75.0..start + lasts - 30.0,
            start + lasts,
            period,
        )
    });
}

#[test]
fn a_leak_beneath_a_dataloader_is_forecast_through_its_epoch_boundaries() {
    for_seeds_allowing(4, 200, |random| {
        let (start, lasts) = (START + uniform(random, 0.0..60.0), uniform(random, 300.0..600.0));
        let (epoch, height) = (uniform(random, 10.0..120.0), uniform(random, 0.01..0.1));
        let shape = |time: f64, random: &mut Rng| {
            let batches = if time % epoch < 2.0 { 0.0 } else { in_flight(random, 6) };
            (1.0 - height) * (time - start).max(0.0) / lasts + height * batches
        };
        expect_accurate(
            &forecasts_for(random, start + lasts, shape),
            start + 150.0..start + lasts - 60.0,
            start + lasts,
            10.0,
        )
    });
}

#[test]
fn a_leak_over_hours_is_found_beneath_a_sawtooth_of_minutes() {
    for_seeds(8, |random| {
        let (lasts, period, height) =
            (uniform(random, 8.0..24.0) * 3600.0, log_uniform(random, 30.0..600.0), uniform(random, 0.05..0.3));
        let shape = |time: f64, random: &mut Rng| {
            (1.0 - height) * time / lasts + height * (0.9 * sawtooth(time, period) + 0.1 * random.f64())
        };
        expect_accurate(&forecasts_for(random, 5.0 * 3600.0, shape), 3.0 * 3600.0..5.0 * 3600.0, lasts, 0.0)
    });
}

#[test]
fn a_forecast_ends_soon_after_the_growth() {
    for_seeds(100, |random| {
        let (grows, kept) = (log_uniform(random, 70.0..4000.0), if random.bool() { 1.0 } else { random.f64() });
        let forecasts =
            forecasts_for(random, 2.0 * grows, |time, _| 0.7 * if time < grows { time / grows } else { kept });
        expect_accurate(&forecasts, 60.0..grows.max(71.0), grows / 0.7, 1.0)?;
        expect_no_forecast(&forecasts, grows + 16.0)
    });
}

#[test]
fn a_forecast_ends_soon_after_growth_beneath_a_sawtooth() {
    for_seeds_allowing(2, 100, |random| {
        let (grows, period) = (uniform(random, 120.0..600.0), uniform(random, 2.0..8.0));
        let forecasts =
            forecasts_for(random, 3.0 * grows, |time, _| 0.7 * time.min(grows) / grows + 0.05 * sawtooth(time, period));
        expect_accurate(&forecasts, grows - 20.0..grows, grows * 0.95 / 0.7, period)?;
        expect_no_forecast(&forecasts, grows + 90.0)
    });
}

#[test]
fn a_change_of_rate_is_followed_within_a_minute() {
    for_seeds(100, |random| {
        let (turn, factor) = (uniform(random, 100.0..1000.0), log_uniform(random, 0.1..10.0));
        let rate = 0.3 / 1000.0;
        let forecasts =
            forecasts_for(random, turn + 150.0, |time, _| rate * (time.min(turn) + factor * (time - turn).max(0.0)));
        expect_accurate(&forecasts, turn + 60.0..turn + 150.0, turn + (1.0 / rate - turn) / factor, 0.0)
    });
}

/// The rules fire for a leak once this little time is left. A scrape, the rules and Alertmanager then add up to `DELAY`.
const ALERT_SECONDS: f64 = 130.0;
const DELAY: f64 = 25.0;

/// From `deadline` until `end`, every reading has a forecast for which the rules fire, or keep firing.
fn expect_alert(forecasts: &[(f64, Option<Growth>)], deadline: f64, end: f64) -> Result<(), String> {
    let is_within = |growth: &Option<Growth>, seconds| growth.is_some_and(|growth| growth.seconds_left < seconds);
    let first = forecasts.iter().find(|(_, growth)| is_within(growth, ALERT_SECONDS)).map_or(end, |(time, _)| *time);
    if first > deadline {
        return Err(format!("{:.0} s late", first - deadline));
    }
    let mut later = forecasts.iter().filter(|(time, _)| (deadline..end).contains(time));
    match later.find(|(_, growth)| !is_within(growth, 5.0 * ALERT_SECONDS)) {
        Some((time, growth)) => Err(format!("the alert ends {:.0} s before the failure: {growth:?}", end - time)),
        None => Ok(()),
    }
}

/// `shape` gets the seconds since the leak began, and must reach 1 after `lasts`.
fn expect_a_minutes_warning(random: &mut Rng, lasts: f64, shape: impl Fn(f64) -> f64) -> Result<(), String> {
    let start = START + uniform(random, 0.0..60.0);
    let forecasts = forecasts_for(random, start + lasts, |time, _| shape((time - start).max(0.0)));
    expect_alert(&forecasts, start + lasts - 60.0 - DELAY, start + lasts)
}

#[test]
fn a_leak_of_40_seconds_is_found_in_time_for_an_alert_within_10_seconds_of_the_failure() {
    for_seeds(100, |random| {
        let (start, base) = (START + uniform(random, 0.0..60.0), uniform(random, 0.0..0.7));
        let forecasts =
            forecasts_for(random, start + 40.0, |time, _| base + (1.0 - base) * (time - start).max(0.0) / 40.0);
        expect_alert(&forecasts, start + 50.0 - DELAY, start + 40.0)
    });
}

#[test]
fn a_steady_leak_of_two_minutes_gives_a_minutes_warning() {
    for_seeds(200, |random| {
        let (lasts, base) = (uniform(random, 120.0..300.0), uniform(random, 0.0..0.8));
        expect_a_minutes_warning(random, lasts, |time| base + (1.0 - base) * time / lasts)
    });
}

#[test]
fn a_leak_in_steps_gives_a_minutes_warning_if_it_has_three_steps_by_then() {
    for_seeds(200, |random| {
        let step = uniform(random, 2.0..40.0);
        let lasts = (uniform(random, 120.0..300.0).max(90.0 + 2.2 * step) / step).ceil() * step;
        expect_a_minutes_warning(random, lasts, |time| (time / step).ceil() * step / (lasts + 0.5 * step))
    });
}

#[test]
fn a_leak_that_speeds_up_gives_a_minutes_warning() {
    for_seeds(200, |random| {
        let (lasts, power) = (uniform(random, 125.0..300.0), uniform(random, 1.0..2.2));
        expect_a_minutes_warning(random, lasts, |time| (time / lasts).powf(power))
    });
}

#[test]
fn a_leak_beneath_a_large_sawtooth_gives_a_minutes_warning() {
    for_seeds_allowing(4, 200, |random| {
        let (lasts, period, height) =
            (uniform(random, 140.0..300.0), uniform(random, 4.0..15.0), uniform(random, 0.05..0.4));
        let start = START + uniform(random, 0.0..60.0);
        let shape =
            |time: f64, _: &mut Rng| (1.0 - height) * (time - start).max(0.0) / lasts + height * sawtooth(time, period);
        let end = ((start + lasts) / period).ceil() * period;
        expect_alert(&forecasts_for(random, end, shape), end - 60.0 - DELAY, end - period)
    });
}

#[test]
fn a_leak_after_a_faster_sawtooth_gives_a_minutes_warning() {
    for_seeds(100, |random| {
        let (period, height) = (uniform(random, 30.0..60.0), uniform(random, 0.6..0.8));
        let (start, lasts) = (2.0 * period, uniform(random, 2.0..3.0) * (period / height).max(65.0));
        let shape = |time: f64, _: &mut Rng| match time < start {
            true => 0.1 + height * sawtooth(time, period),
            false => 0.1 + 0.9 * (time - start) / lasts,
        };
        let forecasts = forecasts_for(random, start + lasts, shape);
        expect_alert(&forecasts[start as usize + 1..], start + lasts - 60.0 - DELAY, start + lasts)
    });
}

#[test]
fn the_time_left_counts_down_to_the_step_that_does_not_fit() {
    for_seeds(100, |random| {
        let (step, steps) = (uniform(random, 20.0..60.0), f64::from(random.u32(5..10)));
        let (size, end) = (1.0 / (steps + uniform(random, 0.1..0.99)), START + steps * step);
        let forecasts = forecasts_for(random, end, |time, _| ((time - START) / step).ceil().max(0.0) * size);
        let (time, growth) = forecasts[end as usize - 15];
        let is_in_time = growth.is_some_and(|growth| growth.seconds_left <= end - time + 3.0);
        is_in_time.then_some(()).ok_or(format!("{:.0} s left: {growth:?}", end - time))
    });
}
