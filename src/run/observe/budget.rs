use std::time::{Duration, Instant};

use crate::probe::sys::thread_cpu;

/// CPU time that is earned steadily and may be spent in bursts. Under Slurm the watcher shares the
/// job's cores, so whatever it uses the job may have wanted.
pub struct Budget {
    /// Of one core.
    share: f64,
    most_saved: Duration,
    /// When all that was spent will have been earned.
    even_at: Instant,
}

impl Budget {
    pub fn new(share: f64, burst: Duration) -> Self {
        Self { share, most_saved: burst.div_f64(share), even_at: Instant::now() }
    }

    /// How long until something may be spent again.
    pub fn wait(&self) -> Duration {
        (self.even_at - Instant::now()).saturating_sub(self.most_saved)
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
        self.even_at = self.even_at.max(Instant::now()) + cost.div_f64(self.share);
    }
}

/// The result, and the CPU time that it took.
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
