//! Tells the tensors that a process keeps from the batches that are in flight.

use std::time::Instant;

use super::holdings::ReceivedTensors;
use super::rise::RiseTracker;
use crate::diagnosis::sizing::Loaders;
use crate::diagnosis::{KeptTensors, SteadyRise};
use crate::model::{HashSet, Pid, Usage};

/// If this many readings find new tensors but no new peak, the process may be releasing as many as it receives.
const MIN_READINGS_AT_BOUND: u32 = 3;

#[derive(Default)]
pub struct ReceivedHistory {
    previous: HashSet<u64>,
    /// Of the tensors that were held at two readings in a row.
    survivors: RiseTracker,
    at_peak: KeptTensors,
    /// How many readings since the peak found new tensors, and when the last one did.
    arrivals: Option<(u32, Instant)>,
    /// The reading with the most tensors, and its number of batches, for a leak that was too fast to be seen growing.
    most: (KeptTensors, u64),
    /// The fewest tensors, and the fewest bytes, that one batch was seen to have.
    batch: Option<(u64, u64)>,
}

impl ReceivedHistory {
    pub fn record(&mut self, pid: Pid, received: ReceivedTensors, fds: Option<Usage>, mappings: Option<Usage>) {
        let (now, count, batches) = (Instant::now(), received.inodes.len() as u64, received.with_largest_size);
        if let Some(batch_bytes) = received.bytes.checked_div(batches) {
            let (tensors, bytes) = self.batch.unwrap_or((u64::MAX, u64::MAX));
            self.batch = Some((tensors.min(count), bytes.min(batch_bytes)));
        }
        let fds = fds.filter(|fds| fds.used > count / 2);
        let steady = SteadyRise { from: count, to: count, ..SteadyRise::default() };
        let held = KeptTensors { pid, count: steady, bytes: received.bytes, fds, mappings };
        if count > self.most.0.count.to {
            self.most = (held, batches);
        }
        let survivors = received.inodes.intersection(&self.previous).count() as u64;
        if self.survivors.record(survivors, 1, now) {
            (self.at_peak, self.arrivals) = (held, None);
        } else if survivors < count {
            self.arrivals = Some((self.arrivals.map_or(1, |(readings, _)| readings + 1), now));
        }
        self.previous = received.inodes;
    }

    /// Whether further readings are needed even if the process's size stays the same.
    pub fn is_rising(&self) -> bool {
        self.survivors.highest.is_some() && !self.is_bounded()
    }

    /// As with a window of the latest batches, or a list that is cleared after each epoch.
    fn is_bounded(&self) -> bool {
        self.survivors.highest.zip(self.arrivals).is_some_and(|((rise, ended), (readings, last))| {
            readings >= MIN_READINGS_AT_BOUND && last - ended > rise.elapsed / 4
        })
    }

    pub fn batch_bytes(&self) -> Option<u64> {
        self.batch.map(|(_, bytes)| bytes)
    }

    /// `None` if a loader with that many `workers` explains the count.
    pub fn kept(&self, workers: u64, mount_bytes: Option<u64>) -> Option<KeptTensors> {
        let in_flight = Loaders::one(1).batches(workers.max(1))?;
        self.kept_steadily(in_flight).or_else(|| self.filled(mount_bytes?, in_flight))
    }

    fn kept_steadily(&self, batches_in_flight: u64) -> Option<KeptTensors> {
        let ((rise, _), (batch_tensors, _)) = (self.survivors.highest?, self.batch?);
        let to = self.at_peak.count.to;
        // The survivors lag the count by one reading.
        let count = SteadyRise { from: rise.from + (to - rise.to), to, ..rise };
        (self.is_rising() && to > batches_in_flight * batch_tensors).then_some(KeptTensors { count, ..self.at_peak })
    }

    /// Batches in flight are mostly with the workers. So many of them in the receiver, filling most of the mount, are kept.
    fn filled(&self, mount_bytes: u64, batches_in_flight: u64) -> Option<KeptTensors> {
        let (most, batches) = self.most;
        (most.bytes > mount_bytes / 3 * 2 && batches > 2 * batches_in_flight).then_some(most)
    }
}
