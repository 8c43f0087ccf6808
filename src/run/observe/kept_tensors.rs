//! Tells the tensors that a process keeps from the batches that are in flight.

use std::time::Instant;

use super::holdings::ReceivedTensors;
use super::rise::RiseTracker;
use crate::diagnosis::sizing::Loaders;
use crate::diagnosis::{KeptTensors, SteadyRise};
use crate::model::{Pid, Usage};

/// Batches also pile up behind a slow worker, and are then released. With a high `prefetch_factor`, that can be this
/// many times the default.
const MAX_PREFETCH_RATIO: u64 = 4;

#[derive(Default)]
pub struct ReceivedHistory {
    counts: RiseTracker,
    at_peak: KeptTensors,
    /// The reading with the most tensors, for a leak that was too fast to be seen growing.
    most: (Pid, ReceivedTensors),
    /// The fewest tensors, and the fewest bytes, that one batch was seen to have.
    batch: Option<(u64, u64)>,
}

impl ReceivedHistory {
    pub fn record(&mut self, pid: Pid, received: ReceivedTensors, fds: Option<Usage>, mappings: Option<Usage>) {
        if let Some(batches) = Some(received.with_largest_size).filter(|&batches| batches > 0) {
            let (tensors, bytes) = self.batch.unwrap_or((u64::MAX, u64::MAX));
            self.batch = Some((tensors.min(received.count), bytes.min(received.bytes / batches)));
        }
        if received.count > self.most.1.count {
            self.most = (pid, received);
        }
        if self.counts.record(received.count, 1, Instant::now()) {
            let fds = fds.filter(|fds| fds.used > received.count / 2);
            self.at_peak = KeptTensors { pid, count: SteadyRise::default(), bytes: received.bytes, fds, mappings };
        }
    }

    pub fn batch_bytes(&self) -> Option<u64> {
        self.batch.map(|(_, bytes)| bytes)
    }

    /// `None` if a loader with that many `workers` explains the count.
    pub fn kept(&self, workers: u64, mount_bytes: Option<u64>) -> Option<KeptTensors> {
        self.kept_steadily(workers).or_else(|| self.filled(mount_bytes?, workers))
    }

    /// Batches in flight are mostly with the workers. So many of them in the receiver, filling most of the mount, are kept.
    fn filled(&self, mount_bytes: u64, workers: u64) -> Option<KeptTensors> {
        let (pid, ReceivedTensors { count, bytes, with_largest_size, .. }) = self.most;
        let is_kept = bytes > mount_bytes / 3 * 2 && with_largest_size > 2 * Loaders::one(1).batches(workers.max(1))?;
        let count = SteadyRise { from: count, to: count, ..SteadyRise::default() };
        is_kept.then_some(KeptTensors { pid, count, bytes, fds: None, mappings: None })
    }

    fn kept_steadily(&self, workers: u64) -> Option<KeptTensors> {
        let ((count, _), (batch_tensors, _)) = (self.counts.highest?, self.batch?);
        let in_flight = Loaders::one(batch_tensors).peak_bytes(workers.max(1))?;
        let margin = if self.counts.was_released { MAX_PREFETCH_RATIO } else { 1 };
        (count.to > margin * in_flight).then_some(KeptTensors { count, ..self.at_peak })
    }
}
