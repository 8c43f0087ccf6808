//! A process, its limits and its use of shared memory.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Device, Usage, WorkloadId};

pub type Pid = u32;
pub type Uid = u32;

/// The helper of `run --rescue` that has a job's named tensors open. The job's processes decide how many there are.
pub const RESCUE_SERVER: &str = "rescue-server";

/// A process's identity. Pids are reused, so it includes the start time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: Pid,
    /// Hundredths of a second after boot, rounded down: the unit of `/proc/PID/stat`.
    pub start_ticks: u64,
}

impl ProcessId {
    /// The uptime at which the process started.
    pub fn started(self) -> Duration {
        Duration::from_millis(self.start_ticks * 10)
    }
}

/// What a process has as /dev/shm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShmMount {
    /// The process's root could not be opened.
    #[default]
    Unknown,
    /// The process has no /dev/shm, or it is not a tmpfs.
    Absent,
    On(Device),
}

impl ShmMount {
    pub fn may_be(self, device: Device) -> bool {
        self == Self::Unknown || self == Self::On(device)
    }
}

/// A live user-space process. `None` means that the figure could not be read, or that a limit is not set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub id: ProcessId,
    pub parent: Pid,
    /// The kernel's `comm`: at most 15 bytes, chosen by the process.
    pub command: Arc<str>,
    /// The start of the arguments, joined by spaces. May hold secrets: never exported or stored.
    pub command_line: Arc<str>,
    /// The file system uid, which owns the files that the process creates.
    pub uid: Uid,
    /// The pid in the process's own PID namespace. Producers put this pid in file names.
    pub own_pid: Pid,
    pub pid_namespace: Option<u32>,
    pub ipc_namespace: Option<u32>,
    pub shm: ShmMount,
    /// The path in the cgroup hierarchy that has the memory controller.
    pub cgroup: Arc<str>,
    /// The path in cgroup v1's freezer hierarchy, unless it is `/` or equal to `cgroup`.
    pub freezer_cgroup: Option<Arc<str>>,
    pub workload: Arc<WorkloadId>,
    pub virtual_bytes: u64,
    pub resident_bytes: u64,
    /// `RLIMIT_AS`, where one is set.
    pub address_space_limit: Option<u64>,
    pub open_fds: Option<u64>,
    pub open_fds_limit: Option<u64>,
    pub open_fds_hard_limit: Option<u64>,
    /// True if the limit was seen to drop to `open_fds`, false if `open_fds` was seen to rise. `None` if neither.
    pub fd_limit_lowered: Option<bool>,
    /// `open_fds` exceeds the limit only because the process inherited descriptors with higher numbers.
    pub inherited_high_fds: bool,
    pub mappings: Option<u64>,
}

impl Process {
    /// Whether the process may be running this program. Under a loader or an emulator `comm` differs, so a
    /// path among the arguments also counts.
    pub fn runs(&self, program: &str) -> bool {
        let is_program = |(index, word): (usize, &str)| {
            word.strip_suffix(program).is_some_and(|folder| folder.ends_with('/') || (index, folder) == (0, ""))
        };
        self.command.as_bytes() == &program.as_bytes()[..program.len().min(15)]
            || self.command_line.split(' ').enumerate().any(is_program)
    }

    /// `None` if unknown, or if the process lowered its limit to forbid new descriptors, which is no risk. Nor is the limit
    /// of a rescue server, which forks before it gets there.
    pub fn fd_usage(&self) -> Option<Usage> {
        let usage = self.fds_as_read().filter(|_| *self.command != *RESCUE_SERVER);
        usage.filter(|usage| !self.fd_limit_lowered.unwrap_or_else(|| usage.is_lowered_fd_limit()))
    }

    /// Stores a new reading, and records whether the limit fell to the count or the count rose.
    pub fn set_fds(&mut self, open: Option<u64>, limit: Option<u64>, is_open: impl FnOnce(u64) -> bool) {
        let before = self.fds_as_read();
        (self.open_fds, self.open_fds_limit) = (open, limit);
        self.inherited_high_fds =
            open.zip(limit).is_some_and(|(used, limit)| Usage { used, limit }.has_inherited_high_fds(is_open));
        let Some((before, now)) = before.zip(self.fds_as_read()) else { return };
        if now.limit != before.limit {
            let equals_count = now.is_at_fd_limit() && Usage { used: before.used, ..now }.is_at_fd_limit();
            self.fd_limit_lowered = (now.limit < before.limit && equals_count).then_some(true);
        } else if now.used > before.used && !before.is_at_fd_limit() {
            self.fd_limit_lowered = Some(false);
        }
    }

    fn fds_as_read(&self) -> Option<Usage> {
        let usage = Usage { used: self.open_fds?, limit: self.open_fds_limit? };
        Some(if self.inherited_high_fds { usage.capped() } else { usage })
    }

    pub fn mapping_usage(&self, max_map_count: Option<u64>) -> Option<Usage> {
        Some(Usage { used: self.mappings?, limit: max_map_count? })
    }

    /// The higher of the process's usage ratios for descriptors and mappings.
    pub fn nearest_limit_ratio(&self, max_map_count: Option<u64>) -> f64 {
        let usages = [self.fd_usage(), self.mapping_usage(max_map_count)];
        usages.into_iter().flatten().map(Usage::ratio).fold(0.0, f64::max)
    }
}

/// A process whose descriptors and mappings were read, whether or not it holds anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holder {
    pub id: ProcessId,
    pub workload: Arc<WorkloadId>,
    pub shm_fds: u32,
    pub shm_mappings: u32,
    /// A bit for each library in the probe's options, set if the process maps that library.
    pub libraries: u32,
    /// The uptime at which the read ended.
    pub read_at: Duration,
    /// The last uptime at which these values were known to be current.
    pub valid_at: Duration,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_a_risk(readings: &[(u64, u64)]) -> bool {
        let mut process = Process::default();
        readings.iter().for_each(|&(open, limit)| process.set_fds(Some(open), Some(limit), |fd| fd < open));
        process.nearest_limit_ratio(None) > 0.5
    }

    #[test]
    fn a_program_is_recognised_under_a_loader() {
        let runs = |line: &str| Process { command_line: line.into(), ..Process::default() }.runs("broker");
        assert!(["broker", "./broker -v", "/lib64/ld.so --library-path /lib /opt/broker"].into_iter().all(runs));
        assert!(!["pgrep broker", "/opt/xbroker", "/opt/broker/feed"].into_iter().any(runs));
    }

    #[test]
    fn a_single_reading_shows_a_lowered_limit_by_its_numbers() {
        for lowered in [(3, 0), (3, 1), (3, 3), (4, 5), (8, 8), (43, 43), (43, 44), (18, 16), (1054, 1024), (900, 256)]
        {
            assert!(!is_a_risk(&[lowered]), "{lowered:?}");
        }
        for filled in [(16, 16), (20, 20), (31, 32), (25, 25), (127, 127), (64, 64), (100, 100), (30, 37), (1023, 1023)]
        {
            assert!(is_a_risk(&[filled]), "{filled:?}");
        }
    }

    #[test]
    fn descriptors_inherited_above_the_limit_do_not_hide_that_it_is_filled() {
        let mut process = Process::default();
        process.set_fds(Some(66), Some(64), |fd| fd < 64 || [200, 201].contains(&fd));
        assert_eq!(process.fd_usage(), Some(Usage { used: 64, limit: 64 }));
    }

    #[test]
    fn an_observed_change_outranks_the_guess_from_the_numbers() {
        assert!(!is_a_risk(&[(3, 1024), (64, 1024), (64, 64), (63, 64), (64, 64)]));
        assert!(is_a_risk(&[(3, 37), (37, 37), (37, 37)]));
        assert!(is_a_risk(&[(3, 1024), (64, 64)]), "it opened files after the limit was lowered");
        assert!(is_a_risk(&[(64, 1024), (64, 64), (3, 64), (64, 64)]));
        assert!(!is_a_risk(&[(3, 37), (30, 37), (30, 1)]));
    }
}
