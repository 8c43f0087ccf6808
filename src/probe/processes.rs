//! Tracks the live processes. A refresh reads only the processes that have run since the last one.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::CWD;

use super::bpf::Iterators;
use super::mapping_counts::MappingCount;
use super::proc::{self, PidList};
use super::process_reader::{ReadOutcome, ReadRequest, read};
use super::sys::{self, FileStatus};
use super::task_details::DetailsReader;
use super::timeout_runner::TimeoutRunner;
use super::tracked_process::TrackedProcess;
use super::{Depth, ProbeError, namespaces};
use crate::model::{Exit, HashSet, Pid, ProcessId, Uid};

/// An exited process may still have to be matched to a file that no listing has shown yet.
const EXITS_KEPT_FOR: Duration = Duration::from_secs(180);
/// Bounds the memory used when many short-lived processes exit.
const MAX_EXITS_KEPT: usize = 2048;

/// A copy of the tracked processes, so that the inventory can work without the tracker's lock.
pub struct ProcessTable {
    tracked: Vec<TrackedProcess>,
    /// The uptime just before the processes were read.
    pub read_at: Duration,
}

impl ProcessTable {
    /// In order of pid.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &TrackedProcess> {
        self.tracked.iter()
    }

    pub fn get(&self, id: ProcessId) -> Option<&TrackedProcess> {
        Some(&self.tracked[position(&self.tracked, id)?])
    }

    /// False for a process that started after the copy was made.
    pub fn has_ended(&self, id: ProcessId) -> bool {
        self.get(id).is_none() && id.started() < self.read_at
    }
}

fn position(sorted: &[TrackedProcess], id: ProcessId) -> Option<usize> {
    sorted.binary_search_by_key(&id, |tracked| tracked.id).ok()
}

pub struct ProcessTracker {
    /// In order of pid. Several passes go through it each second, so it is one block of memory.
    pub tracked: Vec<TrackedProcess>,
    /// Each with its last CPU time. A lower CPU time means that the pid was reused.
    kernel_threads: BTreeMap<Pid, Duration>,
    pub unread: Vec<(Pid, Uid)>,
    /// A process has started, exited or changed its cgroup, user or title since the processes were grouped into workloads.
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
            tracked: Vec::new(),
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
        Some(&self.tracked[position(&self.tracked, id)?])
    }

    pub fn table(&self) -> ProcessTable {
        ProcessTable { tracked: self.tracked.clone(), read_at: self.read_at }
    }

    fn get_mut(&mut self, id: ProcessId) -> Option<&mut TrackedProcess> {
        position(&self.tracked, id).map(|index| &mut self.tracked[index])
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
        self.note_exits(|pid| !is_listed(pid), now);
        self.kernel_threads.retain(|pid, _| pids.binary_search(pid).is_ok());

        let (mut reads, mut ended) = (Vec::new(), Vec::new());
        let (mut tracked, mut tasks) = (self.tracked.iter_mut().peekable(), tasks.into_iter().flatten());
        for pid in pids {
            let known = tracked.next_if(|tracked| tracked.id.pid == pid);
            match tasks.next() {
                Some(task) if task.is_kernel_thread() => ended.extend(known.map(|_| pid)),
                Some(task) if task.is_complete() => {
                    let mut known = known.filter(|known| known.id == task.id());
                    let has_run = known.as_mut().is_some_and(|known| known.store_task(&task, &mut self.needs_grouping));
                    if known.as_ref().is_none_or(|known| known.needs_proc_besides(&task, has_run, depth, now)) {
                        let (cpu, known) = (Some(task.cpu()), known.map(|known| known.process.clone()));
                        reads.push((pid, ReadRequest { pid, cpu, known, with_details: true, task: Some(task.into()) }));
                    }
                }
                _ => {
                    let cpu = namespaces::proc_is_own().then(|| sys::process_cpu(pid)).flatten();
                    let is_kernel_thread =
                        || self.kernel_threads.get(&pid).is_some_and(|&earlier| cpu >= Some(earlier));
                    let request = match known {
                        Some(known) => known.request_if_due(cpu, depth, now),
                        None if is_kernel_thread() => None,
                        None => Some(ReadRequest { pid, cpu, known: None, with_details: true, task: None }),
                    };
                    reads.extend(request.map(|request| (pid, request)));
                }
            }
        }
        self.read_from_proc(reads, ended, now);
        self.forget_old_exits(now);
        self.read_at = now;
        Ok(())
    }

    /// Runs the reads and stores their results. `ended` are the pids that are already known to have lost their process.
    fn read_from_proc(&mut self, reads: Vec<(Pid, ReadRequest)>, mut ended: Vec<Pid>, now: Duration) {
        let (details, mut started) = (self.iterators.clone().map(DetailsReader::new), Vec::new());
        self.unread.clear();
        for (pid, result) in self.runner.run(reads, move |request| (request.cpu, read(request, details.as_ref()))) {
            match result {
                Some((cpu, Ok(ReadOutcome::Process(read)))) => match self.get_mut(read.process.id) {
                    Some(tracked) => self.needs_grouping |= tracked.store_reading(read, cpu, now),
                    None => {
                        // An earlier process may have had this pid.
                        ended.push(pid);
                        self.kernel_threads.remove(&pid);
                        started.push(TrackedProcess::new(read, cpu, now));
                    }
                },
                Some((cpu, Ok(ReadOutcome::KernelThread))) => {
                    ended.push(pid);
                    self.kernel_threads.extend(cpu.map(|cpu| (pid, cpu)));
                }
                Some((_, Err(error))) if sys::is_gone(&error) => ended.push(pid),
                _ => self.note_unread(pid),
            }
        }
        if !ended.is_empty() {
            let ended = HashSet::from_iter(ended);
            self.note_exits(|pid| ended.contains(&pid), now);
        }
        if !started.is_empty() {
            self.tracked.append(&mut started);
            self.tracked.sort_unstable_by_key(|tracked| tracked.id.pid);
            self.needs_grouping = true;
        }
    }

    /// Calls `has_ended` in order of pid.
    fn note_exits(&mut self, mut has_ended: impl FnMut(Pid) -> bool, now: Duration) {
        for tracked in self.tracked.extract_if(.., |tracked| has_ended(tracked.id.pid)) {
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
