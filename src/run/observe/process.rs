//! Samples one process of the job against its own limits.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use super::holdings::{self, HeldSegments};
use super::kept_tensors::ReceivedHistory;
use super::peak::PeakTracker;
use crate::diagnosis::{ProcessUsage, TensorCounts, WorstProcesses};
use crate::model::{Pid, ProcessId, Uid, Usage};
use crate::probe::proc::{Limits, ProcessFolder, is_fd_open};
use crate::probe::sys;

// A process changes its user, cgroup and limits mostly just after it starts. So these details are read
// again each time its age doubles, at an interval within these bounds.
const MAX_DETAILS_AGE: Duration = Duration::from_secs(10);
const MIN_DETAILS_AGE: Duration = Duration::from_millis(20);

pub type JobProcesses = BTreeMap<Pid, JobProcess>;

pub struct JobProcess {
    pub id: ProcessId,
    pub parent: Pid,
    pub command: String,
    pub command_line: String,
    pub cgroup: String,
    /// The pid in the process's own namespace, which it puts in file names.
    pub own_pid: Pid,
    pub uid: Option<Uid>,
    pub fds: PeakTracker,
    pub mappings: PeakTracker,
    pub address_space: PeakTracker,
    pub fd_tensors: Option<TensorCounts>,
    pub mapped_tensors: Option<TensorCounts>,
    pub received: ReceivedHistory,
    /// Whether the process ran between the last two samples.
    pub has_run: bool,
    pub has_had_workers: bool,
    /// The descriptors and the virtual size at the latest sample.
    pub open_fds: u64,
    pub virtual_bytes: u64,
    /// The virtual size at the latest count of mappings, and that count.
    counted: Option<(u64, u64)>,
    /// The mappings gained per byte of virtual size, between the last two counts that showed growth.
    mappings_per_byte: f64,
    pub counted_at: Instant,
    pub count_cost: Duration,
    limits: Limits,
    cpu: Option<Duration>,
    found_at: Instant,
    details_due: Instant,
}

impl JobProcess {
    pub fn new(folder: &ProcessFolder, now: Instant) -> Self {
        Self {
            id: folder.id,
            parent: folder.stat.parent,
            command: folder.stat.command.clone(),
            command_line: String::new(),
            cgroup: String::new(),
            own_pid: folder.id.pid,
            uid: None,
            fds: PeakTracker::default(),
            mappings: PeakTracker::default(),
            address_space: PeakTracker::default(),
            fd_tensors: None,
            mapped_tensors: None,
            received: ReceivedHistory::default(),
            has_run: true,
            has_had_workers: false,
            open_fds: 0,
            virtual_bytes: 0,
            counted: None,
            mappings_per_byte: 0.0,
            counted_at: now,
            count_cost: Duration::ZERO,
            limits: Limits { open_fds: None, open_fds_hard: None, address_space: None },
            cpu: None,
            found_at: now,
            details_due: now,
        }
    }

    /// Costs about 20 µs if the process has run since the last sample, and 1 µs if not. Returns the
    /// process's /proc folder if the details were read too.
    pub fn sample(&mut self, now: Instant, even_if_idle: bool) -> io::Result<Option<ProcessFolder>> {
        let cpu = sys::process_cpu(self.id.pid);
        self.has_run = std::mem::replace(&mut self.cpu, cpu) != cpu || cpu.is_none();
        if !self.has_run && !even_if_idle && now < self.details_due {
            self.record_fds(now);
            return Ok(None);
        }
        let folder = ProcessFolder::open_exactly(self.id)?;
        // A process that has changed its user hides its descriptors. Its other figures can still be read.
        let open_fds = folder.open_fds().unwrap_or(0);
        let with_details = now >= self.details_due || folder.stat.command != self.command;
        if with_details || open_fds > self.open_fds {
            self.limits = folder.limits()?;
        }
        (self.parent, self.open_fds, self.virtual_bytes) = (folder.stat.parent, open_fds, folder.stat.virtual_bytes);
        self.record_fds(now);
        if let Some(limit) = self.limits.address_space {
            self.address_space.record(Usage { used: self.virtual_bytes, limit }, now);
        }
        if !with_details {
            return Ok(None);
        }
        self.command.clone_from(&folder.stat.command);
        self.details_due = now + (now - self.found_at).clamp(MIN_DETAILS_AGE, MAX_DETAILS_AGE);
        let status = folder.status()?;
        (self.own_pid, self.uid, self.cgroup) = (status.own_pid, Some(status.uid), folder.cgroup()?);
        self.command_line = folder.command_line()?;
        Ok(Some(folder))
    }

    fn record_fds(&mut self, now: Instant) {
        let Some(limit) = self.limits.open_fds.filter(|_| self.open_fds > 0) else { return };
        let mut usage = Usage { used: self.open_fds, limit };
        if usage.has_inherited_high_fds(|fd| is_fd_open(self.id.pid, fd)) {
            usage = usage.capped();
        }
        // Ignore a limit that was lowered to forbid new descriptors, unless usage was already recorded under it.
        if !usage.is_lowered_fd_limit() || self.fds.peak.is_some_and(|peak| peak.limit == limit) {
            self.fds.record(usage, now);
        }
    }

    /// An upper bound on the mappings now. `None` if the virtual size is the same as at the last count.
    /// A new mapping adds at least a page of virtual size.
    pub fn mappings_at_most(&self) -> Option<u64> {
        let (size_then, count) = self.counted.unwrap_or_default();
        let pages = self.virtual_bytes.saturating_sub(size_then) / rustix::param::page_size() as u64;
        (self.virtual_bytes != size_then).then_some(count + pages)
    }

    /// An estimate of the mappings now, which assumes that new mappings are as large as the previous ones.
    pub fn mappings_expected(&self) -> Option<u64> {
        let (size_then, count) = self.counted?;
        let gain = self.virtual_bytes.saturating_sub(size_then) as f64 * self.mappings_per_byte;
        Some(self.mappings_at_most()?.min(count.saturating_add(gain as u64)))
    }

    pub fn last_mapping_count(&self) -> u64 {
        self.counted.map_or(0, |(_, count)| count)
    }

    /// Costs about a microsecond for each mapping.
    pub fn count_mappings(&mut self, limit: Option<u64>, held: Option<&mut HeldSegments>) {
        let read = || holdings::read_mappings(&ProcessFolder::open_exactly(self.id)?, self.own_pid, held);
        let (result, cost) = super::budget::timed(read);
        let (count, tensors, received) = result.unwrap_or_default();
        let fds = self.limits.open_fds.map(|limit| Usage { used: self.open_fds, limit });
        self.received.record(self.id.pid, received, fds, limit.map(|limit| Usage { used: count, limit }));
        if let Some((size_then, count_then)) = self.counted.filter(|&(size, _)| size < self.virtual_bytes) {
            self.mappings_per_byte = count.saturating_sub(count_then) as f64 / (self.virtual_bytes - size_then) as f64;
        }
        (self.counted, self.counted_at, self.count_cost) = (Some((self.virtual_bytes, count)), Instant::now(), cost);
        if let Some(limit) = limit.filter(|_| count > 0)
            && self.mappings.record(Usage { used: count, limit }, self.counted_at)
        {
            self.mapped_tensors = Some(tensors);
        }
    }

    /// Costs a few microseconds for each descriptor.
    pub fn inspect_fds(&mut self, held: Option<&mut HeldSegments>) {
        let read = |folder| holdings::read_descriptors(&folder, self.own_pid, held);
        // Keep the highest count, because a process that has failed releases its tensors as it exits.
        self.fd_tensors = self.fd_tensors.max(ProcessFolder::open_exactly(self.id).and_then(read).ok());
    }

    /// This process's peak against each of its limits.
    pub fn peaks(&self) -> WorstProcesses {
        let peak = |tracker: &PeakTracker, tensors, hard_limit| {
            let (pid, usage) = (self.id.pid, tracker.peak?);
            Some(ProcessUsage { pid, command: self.command.clone(), usage, hard_limit, tensors })
        };
        WorstProcesses {
            fds: peak(&self.fds, self.fd_tensors, self.limits.open_fds_hard),
            mappings: peak(&self.mappings, self.mapped_tensors, None),
            address_space: peak(&self.address_space, None, None),
        }
    }
}
