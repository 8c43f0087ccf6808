//! The table of live processes, kept current at the cost of reading only those that have run.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::CWD;

use super::bpf::{Iterators, Task};
use super::guard::TimeoutRunner;
use super::mapping_counts::CountHistory;
use super::proc::{self, PidList};
use super::process_reading::{Job, Read, Reading, read};
use super::sys::{self, FileStatus};
use super::tasks::{Details, Marks};
use super::{Depth, ProbeError, view};
use crate::model::{Exit, Pid, Process, ProcessId, Uid};
use crate::text;

const MAX_DETAILS_AGE: Duration = Duration::from_secs(60);
/// Others can change a process's cgroup and limits while it sleeps. So /proc is asked even then, but
/// after this many times the usual wait.
const WAITS_WHILE_ASLEEP: u32 = 4;
/// An exited process may still have to be matched to a file that no listing has shown yet.
const EXITS_KEPT_FOR: Duration = Duration::from_secs(180);
const MAX_EXITS_KEPT: usize = 2048;

#[derive(Clone)]
pub struct Tracked {
    pub process: Arc<Process>,
    /// A live thread, through which its root and namespaces can be reached.
    pub thread: Pid,
    /// Its CPU time just before it was last read.
    pub cpu: Option<Duration>,
    /// The uptime at which that was last found to have changed.
    pub ran_at: Duration,
    pub counts: CountHistory,
    /// Present if BPF supplies its figures, the count of mappings among them.
    pub marks: Option<Marks>,
    details_read: Duration,
    /// It has run since its details were read, so it may have another title or another /dev/shm.
    stale_details: bool,
}

impl Tracked {
    /// When its limits and cgroup were read, unless BPF would show a change at once.
    pub fn details_stale_since(&self) -> Option<Duration> {
        self.marks.is_none().then_some(self.details_read)
    }

    fn are_details_due(&self, has_run: bool, depth: Depth, now: Duration) -> bool {
        // A process sets itself up when it is young, so it is read again each time its age doubles.
        // The pid spreads the later reads over the seconds.
        let id = self.process.id;
        let longest = MAX_DETAILS_AGE - Duration::from_secs((id.pid % 16).into());
        let wait = self.details_read.saturating_sub(id.started()).min(longest);
        match has_run || self.stale_details {
            true => depth == Depth::Thorough || now >= self.details_read + wait,
            // BPF's marks show what others do to it.
            false => self.marks.is_none() && now >= self.details_read + wait * WAITS_WHILE_ASLEEP,
        }
    }
}

/// A copy of the table, to work from while the table itself goes on being refreshed.
pub struct ProcessTable {
    tracked: BTreeMap<Pid, Tracked>,
    /// The uptime just before the processes were read.
    pub read_at: Duration,
}

impl ProcessTable {
    /// In order of pid.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Tracked> {
        self.tracked.values()
    }

    pub fn get(&self, id: ProcessId) -> Option<&Tracked> {
        self.tracked.get(&id.pid).filter(|tracked| tracked.process.id == id)
    }

    /// A process that is newer than the copy has not.
    pub fn has_ended(&self, id: ProcessId) -> bool {
        self.get(id).is_none() && id.started() < self.read_at
    }
}

pub struct Processes {
    pub tracked: BTreeMap<Pid, Tracked>,
    /// With the CPU time last seen. A clock that has gone back means a new process.
    kernel_threads: BTreeMap<Pid, Duration>,
    pub unread: Vec<(Pid, Uid)>,
    pub exited: VecDeque<Exit>,
    pub watched_since: Duration,
    read_at: Duration,
    pub iterators: Option<Arc<Iterators>>,
    pid_list: PidList,
    guard: TimeoutRunner<Pid>,
}

impl Processes {
    pub fn new(iterators: Option<Iterators>) -> Self {
        Self {
            tracked: BTreeMap::new(),
            kernel_threads: BTreeMap::new(),
            unread: Vec::new(),
            exited: VecDeque::new(),
            watched_since: sys::now().uptime,
            read_at: Duration::ZERO,
            iterators: iterators.map(Arc::new),
            pid_list: PidList::default(),
            guard: TimeoutRunner::default(),
        }
    }

    pub fn get(&self, id: ProcessId) -> Option<&Tracked> {
        self.tracked.get(&id.pid).filter(|tracked| tracked.process.id == id)
    }

    pub fn table(&self) -> ProcessTable {
        ProcessTable { tracked: self.tracked.clone(), read_at: self.read_at }
    }

    pub fn get_mut(&mut self, id: ProcessId) -> Option<&mut Tracked> {
        self.tracked.get_mut(&id.pid).filter(|tracked| tracked.process.id == id)
    }

    pub fn refresh(&mut self, depth: Depth) -> Result<(), ProbeError> {
        let now = sys::now().uptime;
        let tasks = self.iterators.as_ref().and_then(|iterators| iterators.tasks().ok());
        let pids = match &tasks {
            Some(tasks) => tasks.iter().map(|task| task.pid).collect(),
            None if depth == Depth::Routine && view::proc_is_own() => {
                self.pid_list.read(now).map_err(ProbeError::Proc)?
            }
            None => proc::pids().map_err(ProbeError::Proc)?,
        };
        if pids.is_empty() {
            return Err(ProbeError::Proc(io::Error::other("it shows no process")));
        }
        let ended: Vec<Pid> = self.tracked.keys().copied().filter(|pid| pids.binary_search(pid).is_err()).collect();
        ended.into_iter().for_each(|pid| self.note_exit(pid, now));
        self.kernel_threads.retain(|pid, _| pids.binary_search(pid).is_ok());

        let jobs: Vec<_> = match tasks {
            Some(tasks) => tasks.into_iter().filter_map(|task| self.take_task(task, depth, now)).collect(),
            None => pids.into_iter().filter_map(|pid| self.job(pid, depth, now)).collect(),
        };
        let (jobs, details) = (jobs.into_iter().map(|job| (job.pid, job)), self.iterators.clone().map(Details::new));
        self.unread.clear();
        for (pid, result) in self.guard.run(jobs, move |job| (job.cpu, read(job, details.as_ref()))) {
            match result {
                Some((cpu, Ok(Reading::Process(read)))) => self.store(read, cpu, now),
                Some((cpu, Ok(Reading::KernelThread))) => {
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

    fn job(&self, pid: Pid, depth: Depth, now: Duration) -> Option<Job> {
        let cpu = view::proc_is_own().then(|| sys::process_cpu(pid)).flatten();
        let Some(tracked) = self.tracked.get(&pid) else {
            let same_kernel_thread = self.kernel_threads.get(&pid).is_some_and(|&earlier| cpu >= Some(earlier));
            return (!same_kernel_thread).then_some(Job { pid, cpu, known: None, with_details: true, task: None });
        };
        let has_run = cpu.is_none() || cpu != tracked.cpu;
        let with_details = tracked.are_details_due(has_run, depth, now);
        (has_run || with_details).then(|| Job {
            pid,
            cpu,
            known: Some(tracked.process.clone()),
            with_details,
            task: None,
        })
    }

    /// Takes a process's figures from BPF, and gives a job if /proc has to add to them.
    fn take_task(&mut self, task: Task, depth: Depth, now: Duration) -> Option<Job> {
        if task.is_kernel_thread() {
            self.note_exit(task.pid, now);
            return None;
        }
        if !task.is_complete() {
            return self.job(task.pid, depth, now);
        }
        let (cpu, mut known) = (Some(Duration::from_nanos(task.cpu_ns)), None);
        if let Some(tracked) = self.get_mut(task.id()) {
            let has_run = cpu != tracked.cpu;
            if has_run {
                // Here and not in the job, which may hang on the process's lock.
                task.update(Arc::make_mut(&mut tracked.process));
                (tracked.cpu, tracked.ran_at) = (cpu, sys::now().uptime);
            }
            let renamed = has_run && *tracked.process.command != text::from_bytes(task.command());
            tracked.stale_details |= has_run;
            if !tracked.are_details_due(has_run, depth, now) && !renamed && tracked.marks == Some(task.marks()) {
                return None;
            }
            known = Some(tracked.process.clone());
        }
        Some(Job { pid: task.pid, cpu, known, with_details: true, task: Some(task.into()) })
    }

    fn store(&mut self, read: Read, cpu: Option<Duration>, now: Duration) {
        let Read { process, thread, with_details, marks } = read;
        let ran_at = sys::now().uptime;
        if let Some(tracked) = self.get_mut(process.id) {
            if cpu.is_none() || cpu != tracked.cpu {
                tracked.ran_at = ran_at;
            }
            (tracked.process, tracked.thread, tracked.cpu, tracked.marks) = (process, thread, cpu, marks);
            tracked.stale_details = !with_details;
            if with_details {
                tracked.details_read = now;
            }
            return;
        }
        let pid = process.id.pid;
        self.note_exit(pid, now);
        self.kernel_threads.remove(&pid);
        let counts = CountHistory::default();
        self.tracked.insert(
            pid,
            Tracked { process, thread, cpu, ran_at, counts, marks, details_read: now, stale_details: false },
        );
    }

    fn note_exit(&mut self, pid: Pid, now: Duration) {
        self.exited.extend(self.tracked.remove(&pid).map(|tracked| Exit { process: tracked.process, noticed: now }));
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
