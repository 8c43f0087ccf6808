//! One live process: its latest figures, and when it must be read again.

use std::sync::Arc;
use std::time::Duration;

use super::bpf::Task;
use super::mapping_counts::{CountHistory, MappingCount};
use super::process_reader::{ProcessReading, ReadRequest};
use super::task_details::Fingerprint;
use super::{Depth, sys};
use crate::model::{Pid, Process, ProcessId};
use crate::text;

/// A running process's details are read at least this often, so that a changed title or /dev/shm shows.
const MAX_DETAILS_AGE: Duration = Duration::from_secs(60);
/// Another process can change a sleeping process's cgroup and limits. So its details are still read, at
/// this multiple of the usual interval.
const SLEEPING_INTERVAL_FACTOR: u32 = 4;

#[derive(Clone)]
pub struct TrackedProcess {
    /// A copy of `process.id`, so that a pass over the idle processes reads no other memory.
    pub id: ProcessId,
    pub process: Arc<Process>,
    /// A live thread, through which the process's root and namespaces can be opened.
    pub thread: Pid,
    /// The process's CPU time just before it was last read.
    pub cpu: Option<Duration>,
    /// The uptime at which `cpu` was last found changed.
    pub ran_at: Duration,
    pub counts: CountHistory,
    /// Present if BPF supplies the process's figures, including the count of mappings.
    fingerprint: Option<Fingerprint>,
    details_read: Duration,
    /// The process has run since its details were read, so its title or its /dev/shm may have changed.
    stale_details: bool,
}

impl TrackedProcess {
    pub(super) fn new(read: ProcessReading, cpu: Option<Duration>, now: Duration) -> Self {
        let ProcessReading { process, thread, fingerprint, .. } = read;
        let (id, ran_at, counts) = (process.id, sys::now().uptime, CountHistory::default());
        Self { id, process, thread, cpu, ran_at, counts, fingerprint, details_read: now, stale_details: false }
    }

    pub fn is_from_bpf(&self) -> bool {
        self.fingerprint.is_some()
    }

    pub fn mapping_count(&self, count: Option<u64>, cost: Duration, at: Duration) -> MappingCount {
        MappingCount { id: self.process.id, count, cost, at, cpu: self.cpu, virtual_bytes: self.process.virtual_bytes }
    }

    /// The uptime of the last count of mappings, if the process has run since and so may have changed them.
    pub fn mappings_stale_since(&self) -> Option<Duration> {
        self.counts.stale_since(self.cpu).filter(|_| !self.is_from_bpf())
    }

    /// When the limits and cgroup were read. `None` with BPF, which shows a change at once.
    pub fn details_stale_since(&self) -> Option<Duration> {
        (!self.is_from_bpf()).then_some(self.details_read)
    }

    /// The read of /proc that the process needs, if any. `cpu` is its CPU time now.
    pub(super) fn request_if_due(&self, cpu: Option<Duration>, depth: Depth, now: Duration) -> Option<ReadRequest> {
        let has_run = cpu.is_none() || cpu != self.cpu;
        let (pid, with_details) = (self.id.pid, self.are_details_due(has_run, depth, now));
        (has_run || with_details).then(|| ReadRequest {
            pid,
            cpu,
            known: Some(self.process.clone()),
            with_details,
            task: None,
        })
    }

    /// Stores the process's figures from BPF at once, since a read of /proc may hang on the process's mmap lock. Returns
    /// whether the process has run. Sets `has_moved` if its [`placement`] has changed.
    pub(super) fn store_task(&mut self, task: &Task, has_moved: &mut bool) -> bool {
        let has_run = Some(task.cpu()) != self.cpu;
        if has_run || self.fingerprint != Some(task.fingerprint()) {
            let mut process = Process::clone(&self.process);
            task.update(&mut process);
            *has_moved |= self.update(process.into());
        }
        if has_run {
            (self.cpu, self.ran_at, self.stale_details) = (Some(task.cpu()), sys::now().uptime, true);
        }
        has_run
    }

    /// Whether the fields that BPF does not report must be read again.
    pub(super) fn needs_proc_besides(&self, task: &Task, has_run: bool, depth: Depth, now: Duration) -> bool {
        let is_renamed = has_run && *self.process.command != text::from_bytes(task.command());
        self.are_details_due(has_run, depth, now) || is_renamed || self.fingerprint != Some(task.fingerprint())
    }

    /// Returns whether the process's workload or /dev/shm may have changed.
    pub(super) fn store_reading(&mut self, read: ProcessReading, cpu: Option<Duration>, now: Duration) -> bool {
        let ProcessReading { process, thread, with_details, fingerprint } = read;
        if cpu.is_none() || cpu != self.cpu {
            self.ran_at = sys::now().uptime;
        }
        let has_moved = self.update(process) || thread != self.thread;
        (self.thread, self.cpu, self.fingerprint, self.stale_details) = (thread, cpu, fingerprint, !with_details);
        if with_details {
            self.details_read = now;
        }
        has_moved
    }

    /// Keeps the copy that snapshots share if nothing differs. Returns whether the process's workload or /dev/shm may
    /// have changed.
    fn update(&mut self, process: Arc<Process>) -> bool {
        let has_moved = placement(&process) != placement(&self.process);
        if process != self.process {
            self.process = process;
        }
        has_moved
    }

    fn are_details_due(&self, has_run: bool, depth: Depth, now: Duration) -> bool {
        // A process sets itself up soon after it starts, so it is read again each time its age doubles. The
        // offset by pid spreads the later reads over 16 seconds.
        let id = self.id;
        let max_wait = MAX_DETAILS_AGE - Duration::from_secs((id.pid % 16).into());
        let wait = self.details_read.saturating_sub(id.started()).min(max_wait);
        match has_run || self.stale_details {
            true => depth == Depth::Thorough || now >= self.details_read + wait,
            // With BPF, the fingerprint shows when a sleeping process is moved to another cgroup.
            false => !self.is_from_bpf() && now >= self.details_read + wait * SLEEPING_INTERVAL_FACTOR,
        }
    }
}

/// The fields that decide a process's workload and /dev/shm. A scheduler's title may hold the job's number.
fn placement(process: &Process) -> impl PartialEq {
    let Process { cgroup, freezer_cgroup, uid, pid_namespace, shm, command_line, .. } = process;
    (cgroup, freezer_cgroup, uid, pid_namespace, shm, command_line)
}
