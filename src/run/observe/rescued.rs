//! Finds the peak of the tensors that `run --rescue` keeps in memfds.
//!
//! No mount has their total. Each has a descriptor in the job or in the rescue server, but reading those is slow. So they
//! are counted at once only if the node's shared memory has grown enough for a new peak.

use std::time::{Duration, Instant};

use super::budget::Budget;
use super::tree::ProcessTree;
use crate::model::{HashMap, Pid};
use crate::probe::proc::ProcessFolder;
use crate::probe::sys;

/// Another job may free as much as this one allocates, so there is also a count this often.
const MAX_INTERVAL: Duration = Duration::from_millis(250);

pub struct RescuedTensors {
    server: Pid,
    pub peak_bytes: u64,
    /// The node's shared memory at the last count, less the tensors.
    other_bytes: u64,
    due: Instant,
    budget: Budget,
}

impl RescuedTensors {
    pub fn new(server: Pid) -> Self {
        let budget = Budget::new(0.01, Duration::from_millis(200));
        Self { server, peak_bytes: 0, other_bytes: 0, due: Instant::now(), budget }
    }

    pub fn tick(&mut self, tree: &ProcessTree) {
        let may_be_at_peak = || node_shared_bytes() > self.other_bytes + self.peak_bytes + self.peak_bytes / 32;
        if self.budget.has_credit() && (Instant::now() >= self.due || may_be_at_peak()) {
            self.count(tree);
        }
    }

    pub fn count(&mut self, tree: &ProcessTree) {
        let (server, shared_bytes) = (self.server, node_shared_bytes());
        let bytes = self.budget.spend(|| {
            let children = std::fs::read(format!("/proc/{server}/task/{server}/children")).unwrap_or_default();
            let children = sys::words(&children).filter_map(sys::leading_number).map(|pid| pid as Pid);
            held_bytes(tree.processes.keys().copied().chain([server]).chain(children))
        });
        self.peak_bytes = self.peak_bytes.max(bytes);
        (self.other_bytes, self.due) = (shared_bytes.saturating_sub(bytes), Instant::now() + MAX_INTERVAL);
    }
}

fn node_shared_bytes() -> u64 {
    let buffer = &mut [0; 4096];
    let text = sys::read_once(rustix::fs::CWD, c"/proc/meminfo", buffer).unwrap_or_default();
    sys::number_after(text, "Shmem:").unwrap_or(0) * 1024
}

/// A tensor counts with its whole size, in pages as on a tmpfs, since a worker is about to fill it.
fn held_bytes(pids: impl Iterator<Item = Pid>) -> u64 {
    let (mut by_inode, page) = (HashMap::default(), rustix::param::page_size() as u64);
    for folder in pids.filter_map(|pid| ProcessFolder::open(pid).ok()) {
        let _ = folder.each_shm_descriptor(|path, status| {
            if path.starts_with(b"/memfd:") {
                by_inode.insert(status.id().inode, status.facts().size_bytes.next_multiple_of(page));
            }
        });
    }
    by_inode.into_values().fold(0, u64::saturating_add)
}
