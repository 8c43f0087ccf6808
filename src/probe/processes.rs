//! The table of live processes, kept current at the cost of reading only those that have run.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::guard::Guard;
use super::mapping_counts::CountHistory;
use super::proc::{self, ProcessFolder};
use super::route::OpenTmpfs;
use super::sys::{self, FileStatus};
use super::{Depth, ProbeError};
use crate::model::{Exit, Pid, Process, ProcessId, ShmMount, Uid};

/// Others can change a process's cgroup and limits while it sleeps, so even then it is read this often.
const LONGEST_DETAILS_AGE: Duration = Duration::from_secs(60);
/// An exited process may still have to be matched to a file that no listing has shown yet.
const EXITS_KEPT_FOR: Duration = Duration::from_secs(180);
const MOST_EXITS_KEPT: usize = 2048;

pub struct Tracked {
    pub process: Arc<Process>,
    /// A live thread, through which its root and namespaces can be reached.
    pub thread: Pid,
    /// Its CPU time just before it was last read.
    pub cpu: Option<Duration>,
    pub counts: CountHistory,
    details_due: Duration,
}

pub struct Processes {
    pub tracked: BTreeMap<Pid, Tracked>,
    /// With the CPU time last seen. A clock that has gone back means a new process.
    kernel_threads: BTreeMap<Pid, Duration>,
    pub unread: Vec<(Pid, Uid)>,
    pub exited: VecDeque<Exit>,
    pub watched_since: Duration,
    /// CPU clocks go by this process's own pids, which /proc may not share.
    clocks_usable: bool,
    guard: Guard<Pid>,
}

struct Job {
    pid: Pid,
    cpu: Option<Duration>,
    known: Option<Arc<Process>>,
    with_details: bool,
}

enum Reading {
    Process { process: Process, thread: Pid, with_details: bool },
    KernelThread,
}

impl Processes {
    pub fn new(clocks_usable: bool) -> Self {
        Self {
            tracked: BTreeMap::new(),
            kernel_threads: BTreeMap::new(),
            unread: Vec::new(),
            exited: VecDeque::new(),
            watched_since: sys::now().uptime,
            clocks_usable,
            guard: Guard::default(),
        }
    }

    pub fn get(&self, id: ProcessId) -> Option<&Tracked> {
        self.tracked.get(&id.pid).filter(|tracked| tracked.process.id == id)
    }

    pub fn get_mut(&mut self, id: ProcessId) -> Option<&mut Tracked> {
        self.tracked.get_mut(&id.pid).filter(|tracked| tracked.process.id == id)
    }

    pub fn refresh(&mut self, depth: Depth) -> Result<(), ProbeError> {
        let now = sys::now().uptime;
        let pids = proc::pids().map_err(ProbeError::Proc)?;
        if pids.is_empty() {
            return Err(ProbeError::Proc(io::Error::other("it shows no process")));
        }
        let ended: Vec<Pid> = self.tracked.keys().copied().filter(|pid| pids.binary_search(pid).is_err()).collect();
        ended.into_iter().for_each(|pid| self.note_exit(pid, now));
        self.kernel_threads.retain(|pid, _| pids.binary_search(pid).is_ok());

        let jobs: Vec<_> = pids.into_iter().filter_map(|pid| Some((pid, self.job(pid, depth, now)?))).collect();
        self.unread.clear();
        for (pid, result) in self.guard.run(jobs, |job| (job.cpu, read(job))) {
            match result {
                Some((cpu, Ok(Reading::Process { process, thread, with_details }))) => {
                    self.store(process, thread, cpu, with_details, now);
                }
                Some((cpu, Ok(Reading::KernelThread))) => {
                    self.note_exit(pid, now);
                    self.kernel_threads.extend(cpu.map(|cpu| (pid, cpu)));
                }
                Some((_, Err(error))) if sys::is_gone(&error) => self.note_exit(pid, now),
                _ => self.note_unread(pid),
            }
        }
        self.forget_old_exits(now);
        Ok(())
    }

    fn job(&self, pid: Pid, depth: Depth, now: Duration) -> Option<Job> {
        let cpu = self.clocks_usable.then(|| sys::process_cpu(pid)).flatten();
        let Some(tracked) = self.tracked.get(&pid) else {
            let same_kernel_thread = self.kernel_threads.get(&pid).is_some_and(|&earlier| cpu >= Some(earlier));
            return (!same_kernel_thread).then_some(Job { pid, cpu, known: None, with_details: true });
        };
        let has_run = cpu.is_none() || cpu != tracked.cpu;
        let with_details = now >= tracked.details_due || (has_run && depth == Depth::Thorough);
        (has_run || with_details).then(|| Job { pid, cpu, known: Some(tracked.process.clone()), with_details })
    }

    fn store(&mut self, process: Process, thread: Pid, cpu: Option<Duration>, with_details: bool, now: Duration) {
        // A process sets itself up when it is young, so it is read again each time its age doubles.
        // The pid spreads the later reads over the seconds.
        let spread = Duration::from_secs((process.id.pid % 16).into());
        let details_due = now + now.saturating_sub(process.id.started()).min(LONGEST_DETAILS_AGE - spread);
        if let Some(tracked) = self.get_mut(process.id) {
            (tracked.thread, tracked.cpu) = (thread, cpu);
            *Arc::make_mut(&mut tracked.process) = process;
            if with_details {
                tracked.details_due = details_due;
            }
            return;
        }
        let pid = process.id.pid;
        self.note_exit(pid, now);
        self.kernel_threads.remove(&pid);
        let counts = CountHistory::default();
        self.tracked.insert(pid, Tracked { process: Arc::new(process), thread, cpu, counts, details_due });
    }

    fn note_exit(&mut self, pid: Pid, now: Duration) {
        self.exited.extend(self.tracked.remove(&pid).map(|tracked| Exit { process: tracked.process, noticed: now }));
    }

    fn note_unread(&mut self, pid: Pid) {
        match FileStatus::of_entry(rustix::fs::CWD, format!("/proc/{pid}")) {
            Err(error) if sys::is_gone(&error) => {}
            owner => self.unread.push((pid, owner.map_or(0, |status| status.facts().uid))),
        }
    }

    fn forget_old_exits(&mut self, now: Duration) {
        while let Some(&Exit { noticed: ended, .. }) = self.exited.front() {
            if self.exited.len() <= MOST_EXITS_KEPT && now < ended + EXITS_KEPT_FOR {
                break;
            }
            self.watched_since = ended;
            self.exited.pop_front();
        }
    }
}

fn read(job: Job) -> io::Result<Reading> {
    let folder = ProcessFolder::open(job.pid)?;
    if folder.stat.kernel_thread {
        return Ok(Reading::KernelThread);
    }
    let mut process = match job.known {
        Some(known) if known.id == folder.id => Arc::unwrap_or_clone(known),
        _ => Process { id: folder.id, ..Process::default() },
    };
    let renamed = *process.command != folder.stat.command;
    let with_details = job.with_details || renamed || process.cgroup.is_empty();
    if renamed {
        process.command = folder.stat.command.as_str().into();
    }
    process.parent = folder.stat.parent;
    process.virtual_bytes = folder.stat.virtual_bytes;
    process.resident_bytes = folder.stat.resident_bytes;

    let open_fds = unless_denied(folder.open_fds())?;
    if with_details || open_fds != process.open_fds {
        let limits = folder.limits()?;
        process.open_fds = open_fds;
        process.open_fds_limit = limits.open_fds;
        process.open_fds_hard_limit = limits.open_fds_hard;
        process.address_space_limit = limits.address_space;
    }
    if with_details {
        read_details(&folder, &mut process)?;
    }
    Ok(Reading::Process { process, thread: folder.thread, with_details })
}

fn read_details(folder: &ProcessFolder, process: &mut Process) -> io::Result<()> {
    let status = folder.status()?;
    (process.uid, process.own_pid) = (status.uid, status.own_pid);
    process.cgroup = folder.cgroup()?.into();
    process.command_line = folder.command_line()?.into();
    process.pid_namespace = folder.namespace(c"ns/pid");
    process.ipc_namespace = folder.namespace(c"ns/ipc");
    process.shm = match OpenTmpfs::shm_of(folder) {
        Ok(Some(tmpfs)) => ShmMount::On(tmpfs.device),
        Ok(None) => ShmMount::Absent,
        Err(_) => ShmMount::Unknown,
    };
    Ok(())
}

fn unless_denied<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
        result => result.map(Some),
    }
}
