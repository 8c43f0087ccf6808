//! Samples a /dev/shm that the job uses, and estimates the job's share of it.
//!
//! The mount's total is cheap and exact, but includes other jobs. An inventory of what the job holds is
//! slow, and misses batches that pass between processes meanwhile. So while the other jobs' usage stays
//! constant, as in a container, the job's share is the total minus that usage. Once their usage has
//! changed, only inventories count.

use std::time::{Duration, Instant};

use super::peak::PeakTracker;
use crate::model::{HashSet, Mount, MountPath};
use crate::probe::tmpfs::OpenTmpfs;

/// A smaller difference may be the inventory's own error.
const TOLERANCE_BYTES: u64 = 1 << 20;
/// Memory that an inventory misses may be passing between processes, or being freed. So a mismatch
/// counts only after it has lasted this long.
const MISMATCH_TIME: Duration = Duration::from_millis(200);

pub struct WatchedMount {
    pub mount: Mount,
    pub bytes: PeakTracker,
    pub inodes: PeakTracker,
    pub inodes_at_start: Option<u64>,
    pub share: JobShare,
    pub largest_segment_bytes: u64,
    /// Names that an inventory found, as proof that a missing file once existed.
    pub seen_names: HashSet<String>,
}

impl WatchedMount {
    pub fn new(open: &OpenTmpfs, location: MountPath) -> Self {
        let &OpenTmpfs { device, behind_link, born, bytes, inodes, .. } = open;
        let mount =
            Mount { id: "/dev/shm".into(), device, location, behind_link, born, bytes, inodes, ..Mount::default() };
        let share = JobShare { others: bytes.map_or(0, |bytes| bytes.used), ..JobShare::default() };
        let mut shm = Self {
            mount,
            bytes: PeakTracker::default(),
            inodes: PeakTracker::default(),
            inodes_at_start: inodes.map(|inodes| inodes.used),
            share,
            largest_segment_bytes: 0,
            seen_names: HashSet::default(),
        };
        shm.sample();
        shm
    }

    /// Returns the bytes in use, unless the mount cannot be opened or has no size limit.
    pub fn sample(&mut self) -> Option<u64> {
        let (open, now) = (OpenTmpfs::reopen(&self.mount).ok()?, Instant::now());
        (self.mount.bytes, self.mount.inodes) = (open.bytes, open.inodes);
        if let Some(inodes) = open.inodes {
            self.inodes.record(inodes, now);
        }
        let bytes = open.bytes?;
        self.bytes.record(bytes, now);
        self.share.record_total(bytes.used);
        Some(bytes.used)
    }
}

#[derive(Debug, Default)]
pub struct JobShare {
    /// The bytes that other jobs used when this job started.
    others: u64,
    others_changed: bool,
    /// When the inventories began to disagree with `others`.
    mismatch_since: Option<Instant>,
    highest_total: u64,
    highest_inventory: u64,
    /// The peak just before the last inventory.
    checked_peak: u64,
}

impl JobShare {
    fn record_total(&mut self, used: u64) {
        self.highest_total = self.highest_total.max(used);
        self.others_changed |= used + TOLERANCE_BYTES < self.others;
    }

    /// The most bytes that the job has used.
    pub fn peak(&self) -> u64 {
        let by_total = if self.others_changed { 0 } else { self.highest_total.saturating_sub(self.others) };
        self.highest_inventory.max(by_total)
    }

    /// When another inventory can show whether a mismatch lasts.
    pub fn recheck_at(&self) -> Option<Instant> {
        self.mismatch_since.filter(|_| !self.others_changed).map(|since| since + MISMATCH_TIME)
    }

    pub fn wants_inventory(&self, now: Instant) -> bool {
        let has_grown = self.peak() > self.checked_peak + self.checked_peak / 8;
        self.others_changed || self.recheck_at().map_or(has_grown, |recheck| now >= recheck)
    }

    /// Records that the job held `own` bytes while the mount had at least `total` in use. `peak_before` is the peak
    /// when this inventory began. A later rise is left for the next inventory to check.
    pub fn record_inventory(&mut self, own: u64, total: u64, peak_before: u64, now: Instant) {
        let own = own.min(total);
        if (total - own).abs_diff(self.others) > own / 2 + TOLERANCE_BYTES {
            self.others_changed |= now >= *self.mismatch_since.get_or_insert(now) + MISMATCH_TIME;
        } else {
            self.mismatch_since = None;
        }
        self.highest_inventory = self.highest_inventory.max(own);
        self.checked_peak = self.checked_peak.max(peak_before);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The job's peak after these totals, a second apart, each with what an inventory found, in MiB.
    fn peak(at_start: u64, readings: &[(u64, Option<u64>)]) -> u64 {
        let (mut share, mut now) = (JobShare { others: at_start << 20, ..JobShare::default() }, Instant::now());
        for &(total, own) in readings {
            now += Duration::from_secs(1);
            share.record_total(total << 20);
            own.inspect(|own| share.record_inventory(own << 20, total << 20, share.peak(), now));
        }
        share.peak() >> 20
    }

    #[test]
    fn a_spike_between_inventories_is_attributed_to_the_job() {
        assert_eq!(peak(100, &[(110, Some(10)), (160, None), (110, Some(10)), (100, Some(0))]), 60);
    }

    #[test]
    fn an_inventory_that_misses_batches_once_lowers_nothing() {
        assert_eq!(peak(0, &[(60, Some(10)), (50, Some(50))]), 60);
    }

    #[test]
    fn a_neighbour_that_grows_or_leaves_is_not_the_job() {
        assert_eq!(peak(100, &[(110, Some(10)), (200, Some(10)), (400, Some(10)), (900, None), (510, Some(20))]), 20);
        assert_eq!(peak(500, &[(510, Some(10)), (10, Some(10)), (80, Some(80))]), 80);
    }
}
