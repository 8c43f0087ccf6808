//! A /dev/shm that the job uses, and how much of it is the job's.
//!
//! The mount's total is cheap and exact but includes the neighbours. A census of what the job holds
//! is slow, and misses batches that change hands meanwhile. So while the neighbours' part stands
//! still, as it does in a container, the job's part is the total less theirs. Once they are seen to
//! change, only censuses count.

use std::time::{Duration, Instant};

use super::climb::Climb;
use crate::model::{HashSet, Mount, Route};
use crate::probe::route::OpenTmpfs;

/// The least difference that is not put down to the census's own error.
const MIN_CORRECTION: u64 = 1 << 20;
/// Memory that a census cannot place may be on its way between processes, or being freed.
const DOUBT_TIME: Duration = Duration::from_millis(200);

pub struct Shm {
    pub mount: Mount,
    pub bytes: Climb,
    pub inodes: Climb,
    pub inodes_at_start: Option<u64>,
    pub share: Share,
    pub largest_segment_bytes: u64,
    /// Names that a census found, as proof that a missing file once existed.
    pub seen_names: HashSet<String>,
}

impl Shm {
    pub fn new(open: &OpenTmpfs, route: Route) -> Self {
        let &OpenTmpfs { device, behind_link, born, bytes, inodes, .. } = open;
        let mount =
            Mount { id: "/dev/shm".into(), device, route, behind_link, born, bytes, inodes, ..Mount::default() };
        let share = Share { others: bytes.map_or(0, |bytes| bytes.used), ..Share::default() };
        let mut shm = Self {
            mount,
            bytes: Climb::default(),
            inodes: Climb::default(),
            inodes_at_start: inodes.map(|inodes| inodes.used),
            share,
            largest_segment_bytes: 0,
            seen_names: HashSet::default(),
        };
        shm.look();
        shm
    }

    /// Returns the bytes in use, unless the mount is out of reach or has no limit.
    pub fn look(&mut self) -> Option<u64> {
        let (open, now) = (OpenTmpfs::reopen(&self.mount).ok()?, Instant::now());
        (self.mount.bytes, self.mount.inodes) = (open.bytes, open.inodes);
        if let Some(inodes) = open.inodes {
            self.inodes.note(inodes, now);
        }
        let bytes = open.bytes?;
        self.bytes.note(bytes, now);
        self.share.note_total(bytes.used);
        Some(bytes.used)
    }
}

#[derive(Debug, Default)]
pub struct Share {
    /// What the neighbours had when the job started.
    others: u64,
    others_change: bool,
    /// Since when the censuses have disagreed with that.
    doubted_since: Option<Instant>,
    highest_total: u64,
    highest_census: u64,
    /// The peak as it stood before the last census.
    checked_peak: u64,
}

impl Share {
    fn note_total(&mut self, used: u64) {
        self.highest_total = self.highest_total.max(used);
        self.others_change |= used + MIN_CORRECTION < self.others;
    }

    /// The most that the job has had.
    pub fn peak(&self) -> u64 {
        let by_total = if self.others_change { 0 } else { self.highest_total.saturating_sub(self.others) };
        self.highest_census.max(by_total)
    }

    /// When one more census can settle a doubt.
    pub fn doubt_ripens(&self) -> Option<Instant> {
        self.doubted_since.filter(|_| !self.others_change).map(|since| since + DOUBT_TIME)
    }

    pub fn wants_census(&self, now: Instant) -> bool {
        let has_grown = self.peak() > self.checked_peak + self.checked_peak / 8;
        self.others_change || self.doubt_ripens().map_or(has_grown, |ripe| now >= ripe)
    }

    /// Notes that the job had `own` bytes while the mount had at least `total`. What the peak has
    /// gained since `peak_before` came during the census, and is left for the next.
    pub fn note_census(&mut self, own: u64, total: u64, peak_before: u64, now: Instant) {
        let own = own.min(total);
        if (total - own).abs_diff(self.others) > own / 2 + MIN_CORRECTION {
            self.others_change |= now >= *self.doubted_since.get_or_insert(now) + DOUBT_TIME;
        } else {
            self.doubted_since = None;
        }
        self.highest_census = self.highest_census.max(own);
        self.checked_peak = self.checked_peak.max(peak_before);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The job's peak after these totals, a second apart, each with what a census found, in MiB.
    fn peak(at_start: u64, readings: &[(u64, Option<u64>)]) -> u64 {
        let (mut share, mut now) = (Share { others: at_start << 20, ..Share::default() }, Instant::now());
        for &(total, own) in readings {
            now += Duration::from_secs(1);
            share.note_total(total << 20);
            own.inspect(|own| share.note_census(own << 20, total << 20, share.peak(), now));
        }
        share.peak() >> 20
    }

    #[test]
    fn a_spike_between_censuses_is_the_jobs() {
        assert_eq!(peak(100, &[(110, Some(10)), (160, None), (110, Some(10)), (100, Some(0))]), 60);
    }

    #[test]
    fn a_census_that_misses_batches_once_lowers_nothing() {
        assert_eq!(peak(0, &[(60, Some(10)), (50, Some(50))]), 60);
    }

    #[test]
    fn a_neighbour_that_grows_or_leaves_is_not_the_job() {
        assert_eq!(peak(100, &[(110, Some(10)), (200, Some(10)), (400, Some(10)), (900, None), (510, Some(20))]), 20);
        assert_eq!(peak(500, &[(510, Some(10)), (10, Some(10)), (80, Some(80))]), 80);
    }
}
