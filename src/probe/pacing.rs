//! Keeps the inventory within its share of a core.
//!
//! CPU time is earned as it passes and spent in rounds. A round has a fixed part, listing the
//! mounts and putting the inventory together; what is left goes to reading processes. The share is
//! a ceiling: beyond a part of it, only as much is earned as keeps the data fresh. The rest goes to
//! a reserve, for when reads cost more than they did the last time.

use std::sync::Mutex;
use std::time::Duration;

use super::{Options, sys};

/// With much to read, a round waits until it can afford its fixed part this many times.
const FIXED_PARTS_A_ROUND: u32 = 5;
/// The most that is saved up: enough to read a process with 50,000 segments twice running.
const MAX_ALLOWANCE: Duration = Duration::from_millis(800);
/// This part of the share is earned whether or not anything is about to go stale.
const ALWAYS_EARNED: f64 = 0.25;
/// The collector may take this part of the share.
pub const COLLECTORS_PART: f64 = 0.5;
/// The ages that the rest of the share is there to keep.
const HOLDERS_AGE: Duration = Duration::from_secs(81);
const LISTING_AGE: Duration = Duration::from_secs(27);
/// A process that was read this long ago cannot wait for another round, and may use the reserve.
pub const LAST_CHANCE_AGE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// The CPU time that it would take to read every process that has run.
    pub backlog: Duration,
    /// The same, with each process counted as many times as it should be read more often.
    pub by_urgency: Duration,
    /// A mount has changed after being still, which waives the interval but never the budget.
    pub woken: bool,
    /// A mount is filling up, which is worth the whole share.
    pub pressing: bool,
}

#[derive(Default)]
pub struct Pacing {
    /// Seconds of CPU time. A round that overdrew leaves a debt.
    credit: f64,
    reserve: f64,
    /// What the collector has spent, and the inventory has yet to do without.
    lent: f64,
    earned_at: Option<Duration>,
    last_round: Duration,
    fixed_cost: Duration,
}

impl Pacing {
    /// The CPU time for reading processes, if a round is due.
    pub fn allowance(&mut self, options: &Options, demand: Demand, now: Duration) -> Option<Allowance> {
        let each_listing = demand.backlog.mul_f64(LISTING_AGE.div_duration_f64(HOLDERS_AGE));
        let needed = (self.fixed_cost * FIXED_PARTS_A_ROUND).min(self.fixed_cost + each_listing);
        let most = needed.max(self.fixed_cost + MAX_ALLOWANCE);
        let elapsed = self.earned_at.replace(now).map_or(Duration::MAX, |earlier| now - earlier);
        let to_stay_fresh =
            demand.by_urgency.div_duration_f64(HOLDERS_AGE) + self.fixed_cost.div_duration_f64(LISTING_AGE);
        let least = options.cpu_share * if demand.pressing { 1.0 } else { ALWAYS_EARNED };
        let repaid = self.lent.min(elapsed.as_secs_f64() * options.cpu_share * COLLECTORS_PART);
        self.lent -= repaid;
        let ceiling = options.cpu_share - repaid / elapsed.as_secs_f64().max(f64::MIN_POSITIVE);
        let share = to_stay_fresh.max(least).min(ceiling);
        self.credit = (self.credit + elapsed.as_secs_f64() * share).min(most.as_secs_f64());
        let unearned = elapsed.as_secs_f64() * (ceiling - share);
        self.reserve = (self.reserve + unearned).min(MAX_ALLOWANCE.as_secs_f64());
        // Ticks are not exactly a second apart, and one that is a little early must not be lost.
        let on_time = now + Duration::from_millis(100) >= self.last_round + options.inventory_interval;
        if !demand.woken && !on_time {
            return None;
        }
        // Costs that rise must not put the round off.
        if now >= self.last_round + LISTING_AGE {
            let credit = needed.as_secs_f64().clamp(self.credit, self.credit + self.reserve);
            (self.reserve, self.credit) = ((self.reserve + self.credit - credit).max(0.0), credit);
        }
        (self.credit >= needed.as_secs_f64()).then(|| {
            let usual = Duration::from_secs_f64(self.credit).saturating_sub(self.fixed_cost);
            Allowance::with_reserve(usual, Duration::from_secs_f64(self.reserve))
        })
    }

    /// Notes a round that began at `began` and cost `total`, of which `on_processes` was not fixed.
    pub fn charge(&mut self, total: Duration, on_processes: Duration, began: Duration) {
        self.credit -= total.as_secs_f64();
        self.fixed_cost = total.saturating_sub(on_processes);
        self.last_round = began;
    }

    pub fn lend(&mut self, cost: Duration) {
        self.lent += cost.as_secs_f64();
    }
}

/// CPU time that a batch of reads may use. The read that overdraws it still finishes.
pub struct Allowance {
    /// The reserve is the last part of it.
    left: Mutex<Duration>,
    reserve: Duration,
}

impl Allowance {
    pub fn new(cpu: Duration) -> Self {
        Self::with_reserve(cpu, Duration::ZERO)
    }

    pub fn unlimited() -> Self {
        Self::new(Duration::MAX)
    }

    fn with_reserve(usual: Duration, reserve: Duration) -> Self {
        Self { left: Mutex::new(usual + reserve), reserve }
    }

    /// The result and its cost, or `None` once all is spent.
    pub fn spend<T>(&self, may_use_reserve: bool, read: impl FnOnce() -> T) -> Option<(T, Duration)> {
        if !self.permits(may_use_reserve) {
            return None;
        }
        let before = sys::thread_cpu();
        let result = read();
        let cost = sys::thread_cpu() - before;
        self.deduct(cost);
        Some((result, cost))
    }

    fn permits(&self, may_use_reserve: bool) -> bool {
        self.left.lock().is_ok_and(|left| *left > if may_use_reserve { Duration::ZERO } else { self.reserve })
    }

    fn deduct(&self, cost: Duration) {
        if let Ok(mut left) = self.left.lock() {
            *left = left.saturating_sub(cost);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(cpu_share: f64) -> Options {
        Options { cpu_share, ..crate::monitor::probe_options(&Default::default()) }
    }

    /// Runs an hour of ticks and returns the share of a core used and the number of rounds.
    fn an_hour(fixed: Duration, wanted: Duration) -> (f64, u32) {
        let options = options(0.01);
        let (mut pacing, mut spent, mut rounds) = (Pacing::default(), Duration::ZERO, 0);
        let demand = Demand { backlog: wanted, by_urgency: wanted, ..Demand::default() };
        for now in (100..3700).map(Duration::from_secs) {
            if let Some(allowance) = pacing.allowance(&options, demand, now) {
                let on_processes = wanted.min(*allowance.left.lock().unwrap() - allowance.reserve);
                pacing.charge(fixed + on_processes, on_processes, now);
                spent += fixed + on_processes;
                rounds += 1;
            }
        }
        (spent.as_secs_f64() / 3600.0, rounds)
    }

    #[test]
    fn a_busy_node_uses_its_share_and_no_more() {
        for fixed in [5, 50, 500] {
            let (share, _) = an_hour(Duration::from_millis(fixed), Duration::from_secs(10));
            assert!((0.009..0.0105).contains(&share), "{fixed} ms: {share}");
        }
    }

    #[test]
    fn a_node_that_is_cheap_to_keep_fresh_leaves_most_of_the_share_unused() {
        let (share, rounds) = an_hour(Duration::from_millis(30), Duration::from_millis(40));
        assert!(share < 0.004 && rounds > 3600 / 29, "{share} of a core for {rounds} rounds");
    }

    #[test]
    fn holders_stay_fresh_when_reads_become_dearer() {
        let options = options(0.02);
        let (mut pacing, start) = (Pacing::default(), Duration::from_secs(100));
        let (mut read, mut reads) = (vec![(start, Duration::from_millis(5)); 128], 0);
        for now in (100..2100).map(Duration::from_secs) {
            let cost = Duration::from_micros(if now.as_secs() / 200 % 2 == 0 { 5000 } else { 8000 });
            let backlog = read.iter().map(|&(_, cost)| cost).sum();
            let demand = Demand { backlog, by_urgency: backlog, ..Demand::default() };
            if let Some(allowance) = pacing.allowance(&options, demand, now) {
                let mut count = 0;
                while count < 128 && allowance.permits(now - read[0].0 >= LAST_CHANCE_AGE) {
                    allowance.deduct(cost);
                    read.remove(0);
                    read.push((now, cost));
                    count += 1;
                }
                pacing.charge(cost * (count + 12), cost * count, now);
                reads += count;
            }
            assert!(now - read[0].0 < Duration::from_secs(88), "at {now:?}");
        }
        assert!(reads < 128 * 2000 / 70, "{reads} reads are more than freshness takes");
    }

    #[test]
    fn what_the_collector_spends_comes_out_of_the_same_share() {
        let (options, mut pacing, mut spent) = (options(0.02), Pacing::default(), Duration::ZERO);
        let demand =
            Demand { backlog: Duration::from_secs(9), by_urgency: Duration::from_secs(9), ..Demand::default() };
        for now in (100..3700).map(Duration::from_secs) {
            pacing.lend(Duration::from_millis(8));
            if let Some(allowance) = pacing.allowance(&options, demand, now) {
                let cost = *allowance.left.lock().unwrap() - allowance.reserve;
                pacing.charge(cost, cost, now);
                spent += cost;
            }
        }
        assert!((0.0115..0.0125).contains(&(spent.as_secs_f64() / 3600.0)), "{spent:?}");
    }

    #[test]
    fn a_small_node_is_read_at_every_interval() {
        let interval = options(0.01).inventory_interval.as_secs() as u32;
        assert_eq!(an_hour(Duration::from_millis(1), Duration::from_millis(1)).1, 3600 / interval);
    }
}
