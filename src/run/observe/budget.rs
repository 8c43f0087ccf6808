//! Limits the CPU time that `run` spends on watching a job.

use std::time::{Duration, Instant};

use crate::model::TokenBucket;
use crate::probe::sys::thread_cpu;

/// CPU time that accrues steadily and may be spent in bursts. Under Slurm the watcher shares the
/// job's cores, so its CPU time is taken from the job.
pub struct Budget(TokenBucket<Instant>);

/// The CPU time that one token pays for.
const TOKEN: Duration = Duration::from_millis(1);

impl Budget {
    /// `share` is the fraction of one core that may be used in the long run.
    pub fn new(share: f64, burst: Duration) -> Self {
        Self(TokenBucket::new(TOKEN.div_f64(share), burst.div_duration_f64(TOKEN).round() as u32, Instant::now()))
    }

    /// How long until CPU time may be spent again.
    pub fn wait(&self) -> Duration {
        self.0.overdrawn_for(Instant::now())
    }

    pub fn has_credit(&self) -> bool {
        self.wait().is_zero()
    }

    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (result, cost) = timed(work);
        self.charge(cost);
        result
    }

    pub fn charge(&mut self, cost: Duration) {
        self.0.take(cost.div_duration_f64(TOKEN), Instant::now());
    }
}

/// Runs `work`, and returns its result and this thread's CPU time for it.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let before = thread_cpu();
    let result = work();
    (result, thread_cpu() - before)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_and_then_paid_off() {
        let mut budget = Budget::new(0.0001, Duration::from_millis(50));
        let burn = |millis| {
            let until = thread_cpu() + Duration::from_millis(millis);
            while thread_cpu() < until {}
        };
        budget.spend(|| burn(10));
        assert!(budget.has_credit());
        budget.spend(|| burn(60));
        assert!(budget.wait() > Duration::from_secs(100));
    }
}
