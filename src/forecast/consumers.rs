//! Follows how much of each resource every process, workload and user has over time.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::minima::Minima;
use super::totals::{Consumer, ConsumerKey, Measure, memory_and_fd_totals, segment_totals};
use super::trend::Growth;
use crate::model::{HashMap, Inventory, ResourceUser, Snapshot};

/// The length of the windows whose peaks are kept.
const PEAK_WINDOW_SECONDS: u64 = 10;
/// Every second snapshot, with a margin for one that comes early.
const UPDATE_INTERVAL: Duration = Duration::from_millis(1900);
/// A consumer is kept this long after it has gone, so that an incident can list it.
const KEEP_AFTER_END: Duration = Duration::from_secs(20);

/// The usage of one resource by one consumer.
pub struct ConsumerUsage {
    pub consumer: Consumer,
    /// Zero once the consumer has gone.
    pub amount: u64,
    /// The peaks of the current and the previous window.
    highs: [u64; 2],
    /// The minima of the same windows, and of the one before.
    lows: [u64; 3],
    minima: Minima,
    last_seen: Duration,
}

impl ConsumerUsage {
    /// The peak of the last 10 to 20 seconds.
    pub fn recent_peak(&self) -> u64 {
        self.highs[0].max(self.highs[1])
    }

    /// How far the recent peak is above the minimum of the 20 seconds before.
    pub fn recent_gain(&self) -> f64 {
        self.recent_peak() as f64 - self.lows[1].min(self.lows[2]) as f64
    }

    /// How fast the minimum rose in the two halves of the time in which `growth` was measured.
    pub fn rates(&self, growth: Growth) -> [f64; 2] {
        let (start, end) = growth.measured;
        let half = (end - start) / 2.0;
        let [first, middle, last] = [2.0, 1.0, 0.0].map(|halves| self.minima.since(end - halves * half)[0].value);
        [middle - first, last - middle].map(|gain| gain / half)
    }

    pub fn resource_user(&self, snapshot: &Snapshot) -> ResourceUser {
        match &self.consumer {
            Consumer::Process(process) => ResourceUser::of_process(process, snapshot),
            Consumer::Workload(workload, uid) => ResourceUser::of_workload(workload, *uid, snapshot),
            Consumer::Owner(uid) => ResourceUser::of_user(*uid, snapshot),
        }
    }

    fn record(&mut self, now: Duration, starts_window: bool) {
        if starts_window {
            self.highs = [0, self.highs[0]];
            self.lows = [u64::MAX, self.lows[0], self.lows[1]];
        }
        (self.highs[0], self.lows[0]) = (self.highs[0].max(self.amount), self.lows[0].min(self.amount));
        self.minima.add(now.as_secs_f64(), self.amount as f64);
    }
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
            let initial = if first { amount } else { 0 };
            let consumers = self.by_measure.entry(measure).or_default();
            let new = || ConsumerUsage {
                consumer: consumer.clone(),
                amount,
                highs: [0; 2],
                lows: [initial; 3],
                minima: Minima::new(before.as_secs_f64(), initial as f64),
                last_seen: now,
            };
            let usage = consumers.entry(consumer.key()).or_insert_with(new);
            (usage.consumer, usage.amount, usage.last_seen) = (consumer, amount, now);
        }
        let starts_window = now.as_secs() / PEAK_WINDOW_SECONDS != before.as_secs() / PEAK_WINDOW_SECONDS;
        self.by_measure.retain(|_, consumers| {
            consumers.retain(|_, usage| {
                if usage.last_seen != now {
                    usage.amount = 0;
                }
                usage.record(now, starts_window);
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
