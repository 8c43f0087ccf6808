//! Follows how much of each resource every process, workload and user has over time.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::totals::{Consumer, ConsumerKey, Measure, memory_and_fd_totals, segment_totals};
use crate::model::{HashMap, Inventory, ResourceUser, Snapshot};

/// The lengths, in seconds, of the windows whose minima are kept. Fewer than a trend has, since
/// there are many more consumers than limits.
const WINDOW_SECONDS: [u64; 5] = [10, 30, 120, 480, 1920];
/// Every second snapshot, with a margin for one that comes early.
const UPDATE_INTERVAL: Duration = Duration::from_millis(1900);
/// A consumer is kept this long after it has gone, so that an incident can list it.
const KEEP_AFTER_END: Duration = Duration::from_secs(20);

/// The usage of one resource by one consumer.
pub struct ConsumerUsage {
    pub consumer: Consumer,
    /// Zero once the consumer has gone.
    pub amount: u64,
    /// The peaks of the current and the previous window of 10 s.
    highs: [u64; 2],
    /// For each window length: the minima of the last three windows, then that of the open window.
    lows: [[f32; 4]; WINDOW_SECONDS.len()],
    last_seen: Duration,
}

impl ConsumerUsage {
    /// The peak of the last 10 to 20 seconds.
    pub fn recent_peak(&self) -> u64 {
        self.highs[0].max(self.highs[1])
    }

    /// How far the recent peak is above the minimum of the 20 seconds before.
    pub fn recent_gain(&self) -> f64 {
        let [_, before, last, _] = self.lows[0];
        self.recent_peak() as f64 - f64::from(before.min(last))
    }

    /// How fast the minimum rose, per second, over windows of about `seconds`.
    pub fn rate(&self, seconds: f32) -> f64 {
        let index = window_index(seconds);
        let [first, _, last, _] = self.lows[index];
        f64::from(last - first) / (2 * WINDOW_SECONDS[index]) as f64
    }

    /// Like [`Self::rate`], but a single step, such as a job starting, counts for little.
    pub fn steady_rate(&self, seconds: f32) -> f64 {
        let index = window_index(seconds);
        let [first, middle, last, _] = self.lows[index];
        let steady = f64::from((middle - first).min(last - middle).max(0.0)) / WINDOW_SECONDS[index] as f64;
        steady + 0.02 * self.rate(seconds)
    }

    pub fn resource_user(&self, snapshot: &Snapshot) -> ResourceUser {
        match &self.consumer {
            Consumer::Process(process) => ResourceUser::of_process(process, snapshot),
            Consumer::Workload(workload, uid) => ResourceUser::of_workload(workload, *uid, snapshot),
            Consumer::Owner(uid) => ResourceUser::of_user(*uid, snapshot),
        }
    }

    fn record(&mut self, closing: [bool; WINDOW_SECONDS.len()]) {
        if closing[0] {
            self.highs = [0, self.highs[0]];
        }
        self.highs[0] = self.highs[0].max(self.amount);
        for (lows, closes) in self.lows.iter_mut().zip(closing) {
            if closes {
                lows.rotate_left(1);
                lows[3] = f32::INFINITY;
            }
            lows[3] = lows[3].min(self.amount as f32);
        }
    }
}

fn window_index(seconds: f32) -> usize {
    WINDOW_SECONDS.iter().rposition(|&length| length as f32 <= seconds).unwrap_or(0)
}

#[derive(Default)]
pub struct Consumers {
    by_measure: HashMap<Measure, HashMap<ConsumerKey, ConsumerUsage>>,
    updated: Option<Duration>,
    /// Adding up an inventory is costly, so its totals are reused until there is a new inventory.
    inventory: Weak<Inventory>,
    segment_totals: Vec<(Measure, Consumer, u64)>,
}

impl Consumers {
    /// Does nothing within [`UPDATE_INTERVAL`] of the last update, unless `force` is set.
    pub fn observe(&mut self, snapshot: &Snapshot, force: bool) {
        let now = snapshot.time.uptime;
        let before = self.updated.unwrap_or(now);
        if self.updated.is_some() && !force && now < before + UPDATE_INTERVAL {
            return;
        }
        let first = self.updated.replace(now).is_none();
        if self.inventory.as_ptr() != Arc::as_ptr(&snapshot.inventory) {
            (self.inventory, self.segment_totals) = (Arc::downgrade(&snapshot.inventory), segment_totals(snapshot));
        }
        for (measure, consumer, amount) in memory_and_fd_totals(snapshot).chain(self.segment_totals.iter().cloned()) {
            // Usage that exists at the first reading is not growth.
            let lows = [[if first { amount as f32 } else { 0.0 }; 4]; WINDOW_SECONDS.len()];
            let consumers = self.by_measure.entry(measure).or_default();
            let new = || ConsumerUsage { consumer: consumer.clone(), amount, highs: [0; 2], lows, last_seen: now };
            let usage = consumers.entry(consumer.key()).or_insert_with(new);
            (usage.consumer, usage.amount, usage.last_seen) = (consumer, amount, now);
        }
        let closing = WINDOW_SECONDS.map(|length| now.as_secs() / length != before.as_secs() / length);
        self.by_measure.retain(|_, consumers| {
            consumers.retain(|_, usage| {
                if usage.last_seen != now {
                    usage.amount = 0;
                }
                usage.record(closing);
                now < usage.last_seen + KEEP_AFTER_END
            });
            !consumers.is_empty()
        });
    }

    pub fn of(&self, measure: Measure) -> impl Iterator<Item = &ConsumerUsage> + Clone {
        self.by_measure.get(&measure).into_iter().flat_map(|consumers| consumers.values())
    }

    pub fn get(&self, measure: Measure, key: &ConsumerKey) -> Option<&ConsumerUsage> {
        self.by_measure.get(&measure)?.get(key)
    }
}
