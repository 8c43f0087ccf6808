//! How much of each resource every process, workload and user has, and how that has changed.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::tally::{Measure, Subject, SubjectKey, held, used};
use crate::model::ResourceUser;
use crate::model::{HashMap, Inventory, Snapshot};

/// The lengths, in seconds, of the spans over which each share's lowest value is kept.
const WIDTHS: [u64; 5] = [10, 30, 120, 480, 1920];
const INTERVAL: Duration = Duration::from_millis(1900);
/// An incident is put together within this time of its victim's end.
const KEPT_AFTER_END: Duration = Duration::from_secs(20);

pub struct Share {
    pub subject: Subject,
    /// Zero once it has ended.
    pub amount: u64,
    /// The most in this span of 10 s and in the one before.
    highs: [u64; 2],
    /// For each width: the lows of the last three spans, then that of the open one.
    lows: [[f32; 4]; WIDTHS.len()],
    seen: Duration,
}

impl Share {
    /// The most that it had in the last 10 to 20 seconds.
    pub fn lately(&self) -> u64 {
        self.highs[0].max(self.highs[1])
    }

    /// How far that is above its low of the 20 seconds before.
    pub fn surge(&self) -> f64 {
        let [_, before, last, _] = self.lows[0];
        self.lately() as f64 - f64::from(before.min(last))
    }

    /// How fast its floor rose, per second, in spans of about `seconds`.
    pub fn rate(&self, seconds: f32) -> f64 {
        let index = width_index(seconds);
        let [first, _, last, _] = self.lows[index];
        f64::from(last - first) / (2 * WIDTHS[index]) as f64
    }

    /// Like the rate, but a single step, such as a job starting, counts for little.
    pub fn steady_rate(&self, seconds: f32) -> f64 {
        let index = width_index(seconds);
        let [first, middle, last, _] = self.lows[index];
        let steady = f64::from((middle - first).min(last - middle).max(0.0)) / WIDTHS[index] as f64;
        steady + 0.02 * self.rate(seconds)
    }

    pub fn resource_user(&self, snapshot: &Snapshot) -> ResourceUser {
        match &self.subject {
            Subject::Process(process) => ResourceUser::of_process(process, snapshot),
            Subject::Workload(workload, uid) => ResourceUser::of_workload(workload, *uid, snapshot),
            Subject::Owner(uid) => ResourceUser::of_user(*uid, snapshot),
        }
    }

    fn record(&mut self, closing: [bool; WIDTHS.len()]) {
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

fn width_index(seconds: f32) -> usize {
    WIDTHS.iter().rposition(|&width| width as f32 <= seconds).unwrap_or(0)
}

#[derive(Default)]
pub struct Shares {
    by_measure: HashMap<Measure, HashMap<SubjectKey, Share>>,
    updated: Option<Duration>,
    /// Adding up an inventory is the costly part, so its sums are kept until it is replaced.
    inventory: Weak<Inventory>,
    held: Vec<(Measure, Subject, u64)>,
}

impl Shares {
    /// Does nothing if called again soon, unless `at_once`.
    pub fn observe(&mut self, snapshot: &Snapshot, at_once: bool) {
        let now = snapshot.time.uptime;
        let before = self.updated.unwrap_or(now);
        if self.updated.is_some() && !at_once && now < before + INTERVAL {
            return;
        }
        let first = self.updated.replace(now).is_none();
        if self.inventory.as_ptr() != Arc::as_ptr(&snapshot.inventory) {
            (self.inventory, self.held) = (Arc::downgrade(&snapshot.inventory), held(snapshot));
        }
        for (measure, subject, amount) in used(snapshot).chain(self.held.iter().cloned()) {
            // What was there before the first look did not grow from nothing.
            let lows = [[if first { amount as f32 } else { 0.0 }; 4]; WIDTHS.len()];
            let shares = self.by_measure.entry(measure).or_default();
            let new = || Share { subject: subject.clone(), amount, highs: [0; 2], lows, seen: now };
            let share = shares.entry(subject.key()).or_insert_with(new);
            (share.subject, share.amount, share.seen) = (subject, amount, now);
        }
        let closing = WIDTHS.map(|width| now.as_secs() / width != before.as_secs() / width);
        self.by_measure.retain(|_, shares| {
            shares.retain(|_, share| {
                if share.seen != now {
                    share.amount = 0;
                }
                share.record(closing);
                now < share.seen + KEPT_AFTER_END
            });
            !shares.is_empty()
        });
    }

    pub fn of(&self, measure: Measure) -> impl Iterator<Item = &Share> + Clone {
        self.by_measure.get(&measure).into_iter().flat_map(|shares| shares.values())
    }

    pub fn get(&self, measure: Measure, key: &SubjectKey) -> Option<&Share> {
        self.by_measure.get(&measure)?.get(key)
    }
}
