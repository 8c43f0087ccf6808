//! Combines the peaks of several processes.

use super::process::JobProcess;
use crate::diagnosis::{KeptTensors, ProcessUsage, WorstProcesses};

#[derive(Clone, Default)]
pub struct ProcessPeaks {
    pub worst: WorstProcesses,
    pub kept_tensors: Option<KeptTensors>,
    pub batch_bytes: Option<u64>,
}

impl ProcessPeaks {
    pub fn add(&mut self, process: &JobProcess, workers: u64, mount_bytes: Option<u64>) {
        let WorstProcesses { fds, mappings, address_space } = process.peaks();
        keep_worse(&mut self.worst.fds, fds);
        keep_worse(&mut self.worst.mappings, mappings);
        keep_worse(&mut self.worst.address_space, address_space);
        // What a worker received is its dataset, not a batch.
        let kept = process.received.kept(workers, mount_bytes.filter(|_| process.has_had_workers));
        self.kept_tensors = self.kept_tensors.into_iter().chain(kept).max_by_key(|kept| kept.count.to);
        let batch_bytes = process.received.batch_bytes().filter(|_| process.has_had_workers);
        self.batch_bytes = self.batch_bytes.into_iter().chain(batch_bytes).min();
    }
}

fn keep_worse(worst: &mut Option<ProcessUsage>, candidate: Option<ProcessUsage>) {
    let ratio = |peak: &Option<ProcessUsage>| peak.as_ref().map(|peak| peak.usage.ratio());
    if ratio(&candidate) > ratio(worst) {
        *worst = candidate;
    }
}
