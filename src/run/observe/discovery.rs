//! Finds the job's processes: its first process, the orphans that the supervisor adopts, and their descendants.

use std::time::{Duration, Instant};

use super::budget::Budget;
use super::process::{JobProcess, JobProcesses};
use crate::model::{HashSet, Pid};
use crate::probe::proc::{self, ProcessFolder};
use crate::run::launch::HELPER_NAMES;

/// Trying each new pid is cheaper than listing /proc up to about this many.
const MAX_PIDS_TRIED: u32 = 64;
/// /proc is also listed this often, because some kernels and containers report a wrong latest pid.
const LISTING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Discovery {
    supervisor: Pid,
    /// A helper has this name until it sets its own.
    supervisor_name: String,
    /// Processes that are known not to belong to the job.
    unrelated: HashSet<Pid>,
    latest_pid: Pid,
    listing_due: Instant,
    /// Bounds the cost of listing /proc on a node that starts many processes.
    listing_budget: Budget,
}

impl Discovery {
    /// Every process that runs now is recorded as unrelated.
    pub fn new(supervisor: Pid) -> Self {
        Self {
            supervisor,
            supervisor_name: ProcessFolder::open(supervisor).map(|folder| folder.stat.command).unwrap_or_default(),
            unrelated: proc::pids().unwrap_or_default().into_iter().collect(),
            latest_pid: proc::latest_pid().unwrap_or(0),
            listing_due: Instant::now(),
            listing_budget: Budget::new(0.002, Duration::from_millis(50)),
        }
    }

    pub fn add_first(&mut self, processes: &mut JobProcesses, pid: Pid, now: Instant) {
        self.unrelated.remove(&pid);
        processes.extend(ProcessFolder::open(pid).map(|folder| (pid, JobProcess::new(&folder, now))));
    }

    pub fn add_new(&mut self, processes: &mut JobProcesses, now: Instant, force_listing: bool) {
        let (earlier, latest) = (self.latest_pid, proc::latest_pid().unwrap_or(0));
        self.latest_pid = latest;
        if latest.wrapping_sub(earlier) <= MAX_PIDS_TRIED {
            for pid in earlier + 1..=latest {
                self.add_if_in_job(processes, pid, now);
            }
        } else {
            self.listing_due = now;
        }
        if force_listing || (now >= self.listing_due && self.listing_budget.has_credit()) {
            let pids = self.listing_budget.spend(|| proc::pids().unwrap_or_default());
            self.unrelated.retain(|pid| pids.binary_search(pid).is_ok());
            for pid in pids {
                if !self.unrelated.contains(&pid) {
                    self.add_if_in_job(processes, pid, now);
                }
            }
            self.listing_due = now + LISTING_INTERVAL;
        }
    }

    /// Adds `pid` if it belongs to the job, and returns whether it does.
    fn add_if_in_job(&mut self, processes: &mut JobProcesses, pid: Pid, now: Instant) -> bool {
        if processes.contains_key(&pid) {
            return true;
        }
        let Ok(folder) = ProcessFolder::open(pid) else { return false };
        let parent = folder.stat.parent;
        let name = folder.stat.command.as_str();
        let is_helper = HELPER_NAMES.contains(&name) || name == self.supervisor_name;
        self.unrelated.insert(pid);
        let belongs = match parent == self.supervisor {
            true => !is_helper,
            // Pids wrap around, so a parent can be listed after its child.
            false => {
                processes.contains_key(&parent)
                    || (!self.unrelated.contains(&parent) && self.add_if_in_job(processes, parent, now))
            }
        };
        if !belongs && parent != self.supervisor && parent != 0 && !self.unrelated.contains(&parent) {
            // The parent has just ended. The next listing shows which process adopted the child.
            self.unrelated.remove(&pid);
        }
        // Skip threads: a thread has a /proc folder too.
        if !belongs || !proc::is_process(pid) {
            return false;
        }
        self.unrelated.remove(&pid);
        processes.insert(pid, JobProcess::new(&folder, now));
        true
    }
}
