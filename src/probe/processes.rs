//! Tracks the live processes. A refresh reads only the processes that have run since the last one.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::CWD;

use super::bpf::{Iterators, Task};
use super::mapping_counts::{CountHistory, MappingCount};
use super::proc::{self, PidList};
use super::process_reader::{ProcessReading, ReadOutcome, ReadRequest, read};
use super::sys::{self, FileStatus};
use super::task_details::{DetailsReader, Fingerprint};
use super::timeout_runner::TimeoutRunner;
use super::{Depth, ProbeError, namespaces};
use crate::model::{Exit, Pid, Process, ProcessId, Uid};
use crate::text;

/// A running process's details are read at least this often, so that a changed title or /dev/shm shows.
const MAX_DETAILS_AGE: Duration = Duration::from_secs(60);
/// Another process can change a sleeping process's cgroup and limits. So its details are still read, at
/// this multiple of the usual interval.
const SLEEPING_INTERVAL_FACTOR: u32 = 4;
/// An exited process may still have to be matched to a file that no listing has shown yet.
const EXITS_KEPT_FOR: Duration = Duration::from_secs(180);
/// Bounds the memory used when many short-lived processes exit.
const MAX_EXITS_KEPT: usize = 2048;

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

/// A copy of the tracked processes, so that the inventory can work without the tracker's lock.
pub struct ProcessTable {
    tracked: BTreeMap<Pid, TrackedProcess>,
    /// The uptime just before the processes were read.
    pub read_at: Duration,
}

impl ProcessTable {
    /// In order of pid.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &TrackedProcess> {
        self.tracked.values()
    }

    pub fn get(&self, id: ProcessId) -> Option<&TrackedProcess> {
        self.tracked.get(&id.pid).filter(|tracked| tracked.id == id)
    }

    /// False for a process that started after the copy was made.
    pub fn has_ended(&self, id: ProcessId) -> bool {
        self.get(id).is_none() && id.started() < self.read_at
    }
}

pub struct ProcessTracker {
    pub tracked: BTreeMap<Pid, TrackedProcess>,
    /// Each with its last CPU time. A lower CPU time means that the pid was reused.
    kernel_threads: BTreeMap<Pid, Duration>,
    pub unread: Vec<(Pid, Uid)>,
    /// A process has started, exited or changed its [`placement`] since the processes were grouped into workloads.
    pub needs_grouping: bool,
    pub exited: VecDeque<Exit>,
    pub watched_since: Duration,
    read_at: Duration,
    pub iterators: Option<Arc<Iterators>>,
    pid_list: PidList,
    runner: TimeoutRunner<Pid>,
}

impl ProcessTracker {
    pub fn new(iterators: Option<Iterators>) -> Self {
        Self {
            tracked: BTreeMap::new(),
            kernel_threads: BTreeMap::new(),
            unread: Vec::new(),
            needs_grouping: true,
            exited: VecDeque::new(),
            watched_since: sys::now().uptime,
            read_at: Duration::ZERO,
            iterators: iterators.map(Arc::new),
            pid_list: PidList::default(),
            runner: TimeoutRunner::default(),
        }
    }

    pub fn get(&self, id: ProcessId) -> Option<&TrackedProcess> {
        self.tracked.get(&id.pid).filter(|tracked| tracked.id == id)
    }

    pub fn table(&self) -> ProcessTable {
        ProcessTable { tracked: self.tracked.clone(), read_at: self.read_at }
    }

    fn get_mut(&mut self, id: ProcessId) -> Option<&mut TrackedProcess> {
        self.tracked.get_mut(&id.pid).filter(|tracked| tracked.id == id)
    }

    /// Does nothing if BPF or a later count has a newer figure.
    pub fn record_mapping_count(&mut self, count: MappingCount) {
        if let Some(tracked) = self.get_mut(count.id).filter(|tracked| !tracked.is_from_bpf())
            && tracked.counts.record(count, tracked.process.mappings)
            && tracked.process.mappings != count.count
        {
            Arc::make_mut(&mut tracked.process).mappings = count.count;
        }
    }

    pub fn refresh(&mut self, depth: Depth) -> Result<(), ProbeError> {
        let now = sys::now().uptime;
        let tasks = self.iterators.as_ref().and_then(|iterators| iterators.tasks().ok());
        let pids = match &tasks {
            Some(tasks) => tasks.iter().map(|task| task.pid).collect(),
            None if depth == Depth::Routine && namespaces::proc_is_own() => {
                self.pid_list.read(now).map_err(ProbeError::Proc)?
            }
            None => proc::pids().map_err(ProbeError::Proc)?,
        };
        if pids.is_empty() {
            return Err(ProbeError::Proc(io::Error::other("no process is listed")));
        }
        let mut listed = pids.iter().copied().peekable();
        let mut is_listed = |pid: Pid| {
            while listed.next_if(|&listed| listed < pid).is_some() {}
            listed.peek() == Some(&pid)
        };
        let ended: Vec<Pid> = self.tracked.keys().copied().filter(|&pid| !is_listed(pid)).collect();
        ended.into_iter().for_each(|pid| self.note_exit(pid, now));
        self.kernel_threads.retain(|pid, _| pids.binary_search(pid).is_ok());

        let reads: Vec<_> = match tasks {
            Some(tasks) => tasks.into_iter().filter_map(|task| self.store_task(task, depth, now)).collect(),
            None => pids.into_iter().filter_map(|pid| self.request_if_due(pid, depth, now)).collect(),
        };
        let (reads, details) =
            (reads.into_iter().map(|request| (request.pid, request)), self.iterators.clone().map(DetailsReader::new));
        self.unread.clear();
        for (pid, result) in self.runner.run(reads, move |request| (request.cpu, read(request, details.as_ref()))) {
            match result {
                Some((cpu, Ok(ReadOutcome::Process(read)))) => self.store(read, cpu, now),
                Some((cpu, Ok(ReadOutcome::KernelThread))) => {
                    self.note_exit(pid, now);
                    self.kernel_threads.extend(cpu.map(|cpu| (pid, cpu)));
                }
                Some((_, Err(error))) if sys::is_gone(&error) => self.note_exit(pid, now),
                _ => self.note_unread(pid),
            }
        }
        self.forget_old_exits(now);
        self.read_at = now;
        Ok(())
    }

    fn request_if_due(&self, pid: Pid, depth: Depth, now: Duration) -> Option<ReadRequest> {
        let cpu = namespaces::proc_is_own().then(|| sys::process_cpu(pid)).flatten();
        let Some(tracked) = self.tracked.get(&pid) else {
            let same_kernel_thread = self.kernel_threads.get(&pid).is_some_and(|&earlier| cpu >= Some(earlier));
            return (!same_kernel_thread).then_some(ReadRequest {
                pid,
                cpu,
                known: None,
                with_details: true,
                task: None,
            });
        };
        let has_run = cpu.is_none() || cpu != tracked.cpu;
        let with_details = tracked.are_details_due(has_run, depth, now);
        (has_run || with_details).then(|| ReadRequest {
            pid,
            cpu,
            known: Some(tracked.process.clone()),
            with_details,
            task: None,
        })
    }

    /// Stores a process's figures from BPF. Returns a request if /proc must be read too.
    fn store_task(&mut self, task: Task, depth: Depth, now: Duration) -> Option<ReadRequest> {
        if task.is_kernel_thread() {
            self.note_exit(task.pid, now);
            return None;
        }
        if !task.is_complete() {
            return self.request_if_due(task.pid, depth, now);
        }
        let (cpu, mut known) = (Some(Duration::from_nanos(task.cpu_ns)), None);
        if let Some(tracked) = self.tracked.get_mut(&task.pid).filter(|tracked| tracked.id == task.id()) {
            let has_run = cpu != tracked.cpu;
            if has_run || task.has_other_limits_than(&tracked.process) {
                // Update here, since the read of /proc may hang on the process's mmap lock.
                let mut process = Process::clone(&tracked.process);
                task.update(&mut process);
                self.needs_grouping |= tracked.update(process.into());
            }
            if has_run {
                (tracked.cpu, tracked.ran_at) = (cpu, sys::now().uptime);
            }
            let renamed = has_run && *tracked.process.command != text::from_bytes(task.command());
            tracked.stale_details |= has_run;
            if !tracked.are_details_due(has_run, depth, now)
                && !renamed
                && tracked.fingerprint == Some(task.fingerprint())
            {
                return None;
            }
            known = Some(tracked.process.clone());
        }
        Some(ReadRequest { pid: task.pid, cpu, known, with_details: true, task: Some(task.into()) })
    }

    fn store(&mut self, read: ProcessReading, cpu: Option<Duration>, now: Duration) {
        let ProcessReading { process, thread, with_details, fingerprint } = read;
        let ran_at = sys::now().uptime;
        if let Some(tracked) = self.get_mut(process.id) {
            if cpu.is_none() || cpu != tracked.cpu {
                tracked.ran_at = ran_at;
            }
            let has_moved = tracked.update(process) || thread != tracked.thread;
            (tracked.thread, tracked.cpu, tracked.fingerprint) = (thread, cpu, fingerprint);
            tracked.stale_details = !with_details;
            if with_details {
                tracked.details_read = now;
            }
            self.needs_grouping |= has_moved;
            return;
        }
        let pid = process.id.pid;
        self.note_exit(pid, now);
        self.kernel_threads.remove(&pid);
        let counts = CountHistory::default();
        self.needs_grouping = true;
        self.tracked.insert(
            pid,
            TrackedProcess {
                id: process.id,
                process,
                thread,
                cpu,
                ran_at,
                counts,
                fingerprint,
                details_read: now,
                stale_details: false,
            },
        );
    }

    fn note_exit(&mut self, pid: Pid, now: Duration) {
        if let Some(tracked) = self.tracked.remove(&pid) {
            self.exited.push_back(Exit { process: tracked.process, noticed: now });
            self.needs_grouping = true;
        }
    }

    fn note_unread(&mut self, pid: Pid) {
        match FileStatus::of_entry(CWD, format!("/proc/{pid}")) {
            Err(error) if sys::is_gone(&error) => {}
            owner => self.unread.push((pid, owner.map_or(0, |status| status.facts().uid))),
        }
    }

    fn forget_old_exits(&mut self, now: Duration) {
        while let Some(&Exit { noticed: ended, .. }) = self.exited.front() {
            if self.exited.len() <= MAX_EXITS_KEPT && now < ended + EXITS_KEPT_FOR {
                break;
            }
            self.watched_since = ended;
            self.exited.pop_front();
        }
    }
}
