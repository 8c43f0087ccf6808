//! Keeps the inventory within its share of a core.
//!
//! The inventory earns CPU time as credit while time passes, and spends it in rounds. A round has a fixed
//! cost: listing the mounts and building the inventory. The remaining credit is for reading processes.
//!
//! The share is a maximum, and work follows change: each [`Pace`] earns its own credit at its own rate. The credit that
//! the current pace lacks is a reserve, for when reads cost more than they did last time.

use std::sync::Mutex;
use std::time::Duration;

use super::{Options, sys};

/// With a large backlog, a round needs credit of this many times its fixed cost, so that most goes to processes.
const FIXED_COSTS_PER_ROUND: u32 = 5;
/// The most CPU time that is saved up: enough to read a process with 50,000 segments twice.
const MAX_SAVED: Duration = Duration::from_millis(800);
/// The fraction of the share that each pace earns, even if no data is about to go stale. With the default share, the
/// first allows a round every few seconds on a small node.
const MIN_SHARES: [f64; 3] = [0.02, 0.25, 1.0];
/// The collector may use this fraction of the share.
pub const COLLECTOR_BUDGET_SHARE: f64 = 0.5;
/// Enough credit is earned to keep the data younger than these ages: 10% below the documented 90 and 30 seconds.
pub const TARGET_HOLDERS_AGE: Duration = Duration::from_secs(81);
const TARGET_LISTING_AGE: Duration = Duration::from_secs(27);
/// A process that was read this long ago would be stale by the next round, so its read may use the reserve.
pub const RESERVE_AGE: Duration = Duration::from_secs(60);

/// How much of the share the inventory may use now.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pace {
    /// Only what keeps the data fresh.
    #[default]
    Routine,
    /// A mount or a process has grown, a holder has exited, or a mount that is half full may have orphans.
    Changing,
    /// A mount that is half full keeps filling.
    Filling,
}

#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub pace: Pace,
    /// Something has changed that a round would show. If not, a round is needed only for the holders' target age.
    pub has_changes: bool,
    /// A listing has reached that age.
    pub has_stale_listing: bool,
    /// The CPU time needed to read every process that has run.
    pub backlog: Duration,
    /// The same, with each process's cost multiplied by its urgency.
    pub weighted_backlog: Duration,
    /// Start the round early, if there is credit: a quiet mount has changed, or a process has grown a lot.
    pub skip_interval: bool,
}

#[derive(Default)]
pub struct Pacing {
    /// Seconds of CPU time for each pace. Negative after a round that overspent.
    credits: [f64; 3],
    /// The pace of the last round.
    pace: Pace,
    /// CPU time that the collector has spent, and that is still to be deducted from the inventory's share.
    collector_debt: f64,
    earned_at: Option<Duration>,
    last_round: Duration,
    fixed_cost: Duration,
}

impl Pacing {
    /// The CPU time for reading processes, if a round is due.
    pub fn budget_if_due(&mut self, options: &Options, demand: Demand, now: Duration) -> Option<CpuBudget> {
        let pace = demand.pace.max(if demand.skip_interval { Pace::Changing } else { Pace::Routine });
        let has_changes = demand.has_changes || pace > Pace::Routine;
        let max_interval = if has_changes { TARGET_LISTING_AGE } else { TARGET_HOLDERS_AGE };
        let backlog_per_round = demand.backlog.mul_f64(max_interval.div_duration_f64(TARGET_HOLDERS_AGE));
        let needed = (self.fixed_cost * FIXED_COSTS_PER_ROUND).min(self.fixed_cost + backlog_per_round);
        let to_stay_fresh = demand.weighted_backlog.div_duration_f64(TARGET_HOLDERS_AGE)
            + self.fixed_cost.div_duration_f64(max_interval);
        self.earn(options.cpu_share, to_stay_fresh, needed.max(self.fixed_cost + MAX_SAVED).as_secs_f64(), now);
        // Ticks are not exactly a second apart, and one that is a little early must not be lost.
        let on_time = now + Duration::from_millis(100) >= self.last_round + options.inventory_interval;
        if !demand.skip_interval && !on_time {
            return None;
        }
        let (most, credit) = (self.credits[Pace::Filling as usize], &mut self.credits[pace as usize]);
        // Use the reserve if needed, so that rising costs do not delay the round.
        if now >= self.last_round + max_interval || demand.has_stale_listing {
            *credit = credit.max(needed.as_secs_f64().min(most));
        }
        self.pace = pace;
        (*credit >= needed.as_secs_f64()).then(|| {
            let usual = Duration::from_secs_f64(*credit).saturating_sub(self.fixed_cost);
            CpuBudget::with_reserve(usual, Duration::from_secs_f64((most - *credit).max(0.0)))
        })
    }

    fn earn(&mut self, cpu_share: f64, to_stay_fresh: f64, max_credit: f64, now: Duration) {
        let max_with_reserve = max_credit + MAX_SAVED.as_secs_f64();
        let Some(earlier) = self.earned_at.replace(now) else {
            // The agent has just read everything.
            (self.credits, self.last_round) = ([0.0, max_credit, max_with_reserve], now);
            return;
        };
        let elapsed = (now - earlier).as_secs_f64();
        let repaid = self.collector_debt.min(elapsed * cpu_share * COLLECTOR_BUDGET_SHARE);
        self.collector_debt -= repaid;
        let maxima = [max_credit, max_credit, max_with_reserve];
        for ((credit, min_share), maximum) in self.credits.iter_mut().zip(MIN_SHARES).zip(maxima) {
            let earned = elapsed * to_stay_fresh.max(cpu_share * min_share);
            *credit = (*credit + earned.min(elapsed * cpu_share - repaid)).min(maximum);
        }
    }

    /// Records a round that began at `began` and cost `total`, of which `on_processes` was for reading processes.
    pub fn charge(&mut self, total: Duration, on_processes: Duration, began: Duration) {
        self.credits.iter_mut().for_each(|credit| *credit -= total.as_secs_f64());
        // A slower pace does not repay what a faster one has spent.
        self.credits[..self.pace as usize].iter_mut().for_each(|credit| *credit = credit.max(0.0));
        self.fixed_cost = total.saturating_sub(on_processes);
        self.last_round = began;
    }

    pub fn charge_collector(&mut self, cost: Duration) {
        self.collector_debt += cost.as_secs_f64();
    }
}

/// CPU time that a batch of reads may use. The read that exceeds it still finishes.
pub struct CpuBudget {
    /// Includes the reserve, which is spent last.
    left: Mutex<Duration>,
    reserve: Duration,
}

impl CpuBudget {
    pub fn new(cpu: Duration) -> Self {
        Self::with_reserve(cpu, Duration::ZERO)
    }

    pub fn unlimited() -> Self {
        Self::new(Duration::MAX)
    }

    fn with_reserve(usual: Duration, reserve: Duration) -> Self {
        Self { left: Mutex::new(usual + reserve), reserve }
    }

    /// Runs `read`, and returns its result and CPU time. `None` if the budget is spent.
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
        Options {
            extra_mounts: Vec::new(),
            docker_roots: Vec::new(),
            libraries: Vec::new(),
            servers: Vec::new(),
            file_servers: Vec::new(),
            is_producer_name: std::sync::Arc::new(|_| false),
            max_files_per_user: 0,
            inventory_interval: Duration::from_secs(5),
            cpu_share,
        }
    }

    /// Runs an hour of ticks and returns the share of a core used and the number of rounds.
    fn an_hour(fixed: Duration, wanted: Duration) -> (f64, u32) {
        let options = options(0.01);
        let (mut pacing, mut spent, mut rounds) = (Pacing::default(), Duration::ZERO, 0);
        let demand = Demand { backlog: wanted, weighted_backlog: wanted, has_changes: true, ..Demand::default() };
        for now in (100..3700).map(Duration::from_secs) {
            if let Some(budget) = pacing.budget_if_due(&options, demand, now) {
                let on_processes = wanted.min(*budget.left.lock().unwrap() - budget.reserve);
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
    fn the_rounds_follow_what_changes() {
        let seconds_between_rounds = |demand: Demand| {
            let (options, mut pacing, mut rounds) = (options(0.02), Pacing::default(), Vec::new());
            for now in (100..3700).map(Duration::from_secs) {
                if pacing.budget_if_due(&options, demand, now).is_some() {
                    pacing.charge(Duration::from_millis(50), Duration::ZERO, now);
                    rounds.push(now.as_secs());
                }
            }
            (rounds[rounds.len() - 1] - rounds[rounds.len() - 11]) / 10
        };
        assert_eq!(seconds_between_rounds(Demand::default()), 81);
        assert_eq!(seconds_between_rounds(Demand { has_changes: true, ..Demand::default() }), 27);
        assert_eq!(seconds_between_rounds(Demand { pace: Pace::Changing, ..Demand::default() }), 10);
        assert_eq!(seconds_between_rounds(Demand { pace: Pace::Filling, ..Demand::default() }), 5);
    }

    #[test]
    fn a_change_after_a_quiet_time_is_read_at_once() {
        let (options, mut pacing, cost) = (options(0.02), Pacing::default(), Duration::from_millis(50));
        let mut run = |demand, now| {
            let budget = pacing.budget_if_due(&options, demand, Duration::from_secs(now));
            budget.inspect(|_| pacing.charge(cost, Duration::ZERO, Duration::from_secs(now))).is_some()
        };
        let last_round = (100..1000).filter(|&now| run(Demand::default(), now)).max().unwrap();
        assert!(last_round > 900);
        assert!(run(Demand { skip_interval: true, ..Demand::default() }, 1000));
    }

    #[test]
    fn holders_stay_fresh_when_reads_cost_more() {
        let options = options(0.02);
        let (mut pacing, start) = (Pacing::default(), Duration::from_secs(100));
        let (mut read, mut reads) = (vec![(start, Duration::from_millis(5)); 128], 0);
        for now in (100..2100).map(Duration::from_secs) {
            let cost = Duration::from_micros(if now.as_secs() / 200 % 2 == 0 { 5000 } else { 8000 });
            let backlog = read.iter().map(|&(_, cost)| cost).sum();
            let demand = Demand { backlog, weighted_backlog: backlog, has_changes: true, ..Demand::default() };
            if let Some(budget) = pacing.budget_if_due(&options, demand, now) {
                let mut count = 0;
                while count < 128 && budget.permits(now - read[0].0 >= RESERVE_AGE) {
                    budget.deduct(cost);
                    read.remove(0);
                    read.push((now, cost));
                    count += 1;
                }
                pacing.charge(cost * (count + 12), cost * count, now);
                reads += count;
            }
            assert!(now - read[0].0 < Duration::from_secs(88), "at {now:?}");
        }
        assert!(reads < 128 * 2000 / 70, "{reads} reads are more than freshness needs");
    }

    #[test]
    fn what_the_collector_spends_comes_out_of_the_same_share() {
        let (options, mut pacing, mut spent) = (options(0.02), Pacing::default(), Duration::ZERO);
        let demand =
            Demand { backlog: Duration::from_secs(9), weighted_backlog: Duration::from_secs(9), ..Demand::default() };
        for now in (100..3700).map(Duration::from_secs) {
            pacing.charge_collector(Duration::from_millis(8));
            if let Some(budget) = pacing.budget_if_due(&options, demand, now) {
                let cost = *budget.left.lock().unwrap() - budget.reserve;
                pacing.charge(cost, cost, now);
                spent += cost;
            }
        }
        assert!((0.0115..0.0125).contains(&(spent.as_secs_f64() / 3600.0)), "{spent:?}");
    }

    #[test]
    fn a_small_node_is_read_at_every_interval() {
        let interval = options(0.01).inventory_interval.as_secs() as u32;
        assert_eq!(an_hour(Duration::from_micros(450), Duration::from_micros(450)).1, 3600 / interval - 1);
    }
}
