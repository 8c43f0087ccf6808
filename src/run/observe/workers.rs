//! Tells the DataLoader and pool workers from the job's other processes.

use std::collections::BTreeMap;

use super::process::{JobProcess, JobProcesses};
use crate::model::{HashMap, HashSet, Pid};

/// A smaller fork is a subshell, or a wrapper such as `timeout` that is about to execute its command.
const MIN_WORKER_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Workers {
    /// The parent of each worker, as of the last count.
    pub parents: BTreeMap<Pid, Pid>,
    /// The most workers that one process had at once.
    pub peak_per_rank: u64,
    /// The most processes that had workers at once.
    pub peak_ranks: u64,
}

impl Workers {
    /// A worker is a fork, or a child that multiprocessing spawned, that has no workers itself. Its parent is a rank.
    pub fn count(&mut self, processes: &mut JobProcesses) {
        let is_fork = |process: &JobProcess| {
            process.virtual_bytes >= MIN_WORKER_BYTES
                && processes.get(&process.parent).is_some_and(|parent| parent.command_line == process.command_line)
        };
        let children =
            processes.values().filter(|child| is_fork(child) || child.command_line.ends_with("--multiprocessing-fork"));
        self.parents = children.map(|child| (child.id.pid, child.parent)).collect();
        let parents: HashSet<Pid> = self.parents.values().copied().collect();
        self.parents.retain(|pid, _| !parents.contains(pid));
        let mut by_parent: HashMap<Pid, u64> = HashMap::default();
        self.parents.values().for_each(|&parent| *by_parent.entry(parent).or_default() += 1);
        for (parent, &workers) in &by_parent {
            self.peak_per_rank = self.peak_per_rank.max(workers);
            processes.entry(*parent).and_modify(|parent| parent.has_had_workers = true);
        }
        self.peak_ranks = self.peak_ranks.max(by_parent.len() as u64);
    }
}
