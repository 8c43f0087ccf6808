//! One process of the job, against its own limits.

use std::io;
use std::time::{Duration, Instant};

use super::climb::Climb;
use super::holdings::{self, Held, Tensors};
use crate::diagnosis::ProcessUsage;
use crate::model::{Pid, ProcessId, Uid, Usage};
use crate::probe::proc::{Limits, ProcessFolder, is_fd_open};
use crate::probe::sys;

/// A process sets itself up when young, so its details are read again each time its age doubles.
const MAX_DETAILS_AGE: Duration = Duration::from_secs(10);
const MIN_DETAILS_AGE: Duration = Duration::from_millis(20);

pub struct Member {
    pub id: ProcessId,
    pub parent: Pid,
    pub command: String,
    pub command_line: String,
    pub cgroup: String,
    /// The pid that it puts in names.
    pub own_pid: Pid,
    pub uid: Option<Uid>,
    pub fds: Climb,
    pub mappings: Climb,
    pub address_space: Climb,
    pub fd_tensors: Option<Tensors>,
    pub mapped_tensors: Option<Tensors>,
    /// The descriptors and the virtual size at the latest look.
    pub open_fds: u64,
    virtual_bytes: u64,
    /// The virtual size at the latest count of mappings, and that count.
    counted: Option<(u64, u64)>,
    /// What it gained for each new byte of virtual size before that count.
    mappings_per_byte: f64,
    pub counted_at: Instant,
    pub count_cost: Duration,
    limits: Limits,
    cpu: Option<Duration>,
    found_at: Instant,
    details_due: Instant,
}

impl Member {
    pub fn new(folder: &ProcessFolder, now: Instant) -> Self {
        Self {
            id: folder.id,
            parent: folder.stat.parent,
            command: folder.stat.command.clone(),
            command_line: String::new(),
            cgroup: String::new(),
            own_pid: folder.id.pid,
            uid: None,
            fds: Climb::default(),
            mappings: Climb::default(),
            address_space: Climb::default(),
            fd_tensors: None,
            mapped_tensors: None,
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

    /// Reads what is cheap: about 20 µs if the process has run since the last look, and 1 µs if not.
    /// Returns its folder if the details were read too.
    pub fn look(&mut self, now: Instant, even_if_idle: bool) -> io::Result<Option<ProcessFolder>> {
        let cpu = sys::process_cpu(self.id.pid);
        if std::mem::replace(&mut self.cpu, cpu) == cpu && cpu.is_some() && !even_if_idle && now < self.details_due {
            self.note_fds(now);
            return Ok(None);
        }
        let folder = ProcessFolder::open_exactly(self.id)?;
        // A process that has changed its user hides its descriptors, and is still watched for the rest.
        let open_fds = folder.open_fds().unwrap_or(0);
        let with_details = now >= self.details_due || folder.stat.command != self.command;
        if with_details || open_fds > self.open_fds {
            self.limits = folder.limits()?;
        }
        (self.parent, self.open_fds, self.virtual_bytes) = (folder.stat.parent, open_fds, folder.stat.virtual_bytes);
        self.note_fds(now);
        if let Some(limit) = self.limits.address_space {
            self.address_space.note(Usage { used: self.virtual_bytes, limit }, now);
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

    fn note_fds(&mut self, now: Instant) {
        let Some(limit) = self.limits.open_fds.filter(|_| self.open_fds > 0) else { return };
        let mut usage = Usage { used: self.open_fds, limit };
        if usage.has_inherited_high_fds(|fd| is_fd_open(self.id.pid, fd)) {
            usage = usage.capped();
        }
        // A process that has had room under this limit did not set it to forbid new descriptors.
        if !usage.is_lowered_fd_limit() || self.fds.peak.is_some_and(|peak| peak.limit == limit) {
            self.fds.note(usage, now);
        }
    }

    /// The most mappings that it can have now, if they may have changed since they were counted.
    /// A new mapping adds at least a page of virtual size.
    pub fn mappings_at_most(&self) -> Option<u64> {
        let (size_then, count) = self.counted.unwrap_or_default();
        let pages = self.virtual_bytes.saturating_sub(size_then) / rustix::param::page_size() as u64;
        (self.virtual_bytes != size_then).then_some(count + pages)
    }

    /// The mappings that it has now, if the new ones are as large as the last.
    pub fn mappings_expected(&self) -> Option<u64> {
        let (size_then, count) = self.counted?;
        let gain = self.virtual_bytes.saturating_sub(size_then) as f64 * self.mappings_per_byte;
        Some(self.mappings_at_most()?.min(count.saturating_add(gain as u64)))
    }

    pub fn last_mapping_count(&self) -> u64 {
        self.counted.map_or(0, |(_, count)| count)
    }

    /// Takes about a microsecond for each.
    pub fn count_mappings(&mut self, limit: Option<u64>, held: Option<&mut Held>) {
        let read = || holdings::read_mappings(&ProcessFolder::open_exactly(self.id)?, self.own_pid, held);
        let (result, cost) = super::budget::timed(read);
        let (count, tensors) = result.unwrap_or_default();
        if let Some((size_then, count_then)) = self.counted.filter(|&(size, _)| size < self.virtual_bytes) {
            self.mappings_per_byte = count.saturating_sub(count_then) as f64 / (self.virtual_bytes - size_then) as f64;
        }
        (self.counted, self.counted_at, self.count_cost) = (Some((self.virtual_bytes, count)), Instant::now(), cost);
        if let Some(limit) = limit.filter(|_| count > 0)
            && self.mappings.note(Usage { used: count, limit }, self.counted_at)
        {
            self.mapped_tensors = Some(tensors);
        }
    }

    /// Takes a few microseconds for each descriptor.
    pub fn inspect_fds(&mut self, held: Option<&mut Held>) {
        let read = |folder| holdings::read_descriptors(&folder, self.own_pid, held);
        // The most that were seen, since a process that has failed lets go of them one by one.
        self.fd_tensors = self.fd_tensors.max(ProcessFolder::open_exactly(self.id).and_then(read).ok());
    }

    /// Its peaks of descriptors, mappings and address space.
    pub fn peaks(&self) -> [Option<ProcessUsage>; 3] {
        let peak = |climb: &Climb, tensors: Option<Tensors>, hard_limit| {
            Some(ProcessUsage {
                pid: self.id.pid,
                command: self.command.clone(),
                usage: climb.peak?,
                hard_limit,
                tensors: tensors.map(|tensors| tensors.all),
                received_tensors: tensors.map(|tensors| tensors.received),
            })
        };
        [
            peak(&self.fds, self.fd_tensors, self.limits.open_fds_hard),
            peak(&self.mappings, self.mapped_tensors, None),
            peak(&self.address_space, None, None),
        ]
    }
}
