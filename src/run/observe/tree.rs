//! Finds the job's processes: its first process, the orphans that the supervisor adopts, and their descendants.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::budget::Budget;
use super::clients::Client;
use super::process::JobProcess;
use super::source::JobSource;
use crate::diagnosis::{KeptTensors, ProcessUsage, WorstProcesses};
use crate::model::{HashMap, HashSet, Pid, ProcessId, Uid};
use crate::probe::proc::{self, ProcessFolder};
use crate::probe::sys;
use crate::run::launch::HELPER_NAMES;

/// Trying each new pid is cheaper than listing /proc up to about this many.
const MAX_PIDS_TRIED: u32 = 64;
/// /proc is also listed this often, because some kernels and containers report a wrong latest pid.
const LISTING_INTERVAL: Duration = Duration::from_secs(1);

/// A smaller fork is a subshell, or a wrapper such as `timeout` that is about to execute its command.
const MIN_WORKER_BYTES: u64 = 64 << 20;

pub struct ProcessTree {
    supervisor: Pid,
    /// A helper has this name until it sets its own.
    supervisor_name: String,
    /// Processes that are known not to belong to the job.
    unrelated: HashSet<Pid>,
    /// The CPU time of every process before the job started.
    cpu_at_start: HashMap<Pid, Duration>,
    pub processes: BTreeMap<Pid, JobProcess>,
    /// Of the processes that have ended, those that came nearest to each limit.
    past_peaks: WorstProcesses,
    /// Every user that the job has run as.
    pub users: HashSet<Uid>,
    pub peak_processes: u64,
    pub peak_workers: u64,
    /// The most processes that had workers at once.
    pub peak_ranks: u64,
    /// The workers as of the last change, with their parents.
    workers: BTreeMap<Pid, Pid>,
    /// What the processes that have ended showed of the job's batches.
    past_tensors: JobTensors,
    /// The size of the job's /dev/shm, which the sampler keeps up to date.
    pub mount_bytes: Option<u64>,
    pub source: JobSource,
    /// The latest client of a container runtime or another host among the processes, and when it was last seen.
    pub client: Option<(Pid, Client, Instant)>,
    latest_pid: Pid,
    listing_due: Instant,
    /// Bounds the cost of listing /proc on a node that starts many processes.
    listing_budget: Budget,
}

#[derive(Clone, Copy, Default)]
pub struct JobTensors {
    pub kept: Option<KeptTensors>,
    pub batch_bytes: Option<u64>,
}

impl JobTensors {
    fn add(&mut self, process: &JobProcess, workers: u64, mount_bytes: Option<u64>) {
        // What a worker received is its dataset, not a batch.
        let mount_bytes = mount_bytes.filter(|_| process.has_had_workers);
        self.kept =
            self.kept.into_iter().chain(process.received.kept(workers, mount_bytes)).max_by_key(|kept| kept.count.to);
        let batch_bytes = process.received.batch_bytes().filter(|_| process.has_had_workers);
        self.batch_bytes = self.batch_bytes.into_iter().chain(batch_bytes).min();
    }
}

impl ProcessTree {
    /// Call this before the job starts: every process that runs now is recorded as unrelated.
    pub fn new(supervisor: Pid) -> Self {
        let pids = proc::pids().unwrap_or_default();
        Self {
            supervisor,
            cpu_at_start: pids.iter().filter_map(|&pid| Some((pid, sys::process_cpu(pid)?))).collect(),
            supervisor_name: ProcessFolder::open(supervisor).map(|folder| folder.stat.command).unwrap_or_default(),
            unrelated: pids.into_iter().collect(),
            processes: BTreeMap::new(),
            past_peaks: Default::default(),
            users: HashSet::from_iter([nix::unistd::geteuid().as_raw()]),
            peak_processes: 0,
            peak_workers: 0,
            peak_ranks: 0,
            workers: BTreeMap::new(),
            past_tensors: JobTensors::default(),
            mount_bytes: None,
            source: JobSource::default(),
            client: None,
            latest_pid: proc::latest_pid().unwrap_or(0),
            listing_due: Instant::now(),
            listing_budget: Budget::new(0.002, Duration::from_millis(50)),
        }
    }

    /// Adds the job's first process, whose parent is a helper.
    pub fn add(&mut self, pid: Pid, now: Instant) {
        self.unrelated.remove(&pid);
        self.processes.extend(ProcessFolder::open(pid).map(|folder| (pid, JobProcess::new(&folder, now))));
    }

    /// Finds new processes and samples every process. `check_mounts` is called for a process whenever
    /// its mounts may have changed. Returns whether any process ran since the last sample.
    pub fn sample(&mut self, even_if_idle: bool, mut check_mounts: impl FnMut(&ProcessFolder)) -> bool {
        let now = Instant::now();
        self.discover(now, even_if_idle);
        let (mut any_details, mut has_run) = (false, false);
        self.processes.retain(|&pid, process| match process.sample(now, even_if_idle) {
            Err(error) if sys::is_gone(&error) => {
                keep_worst(&mut self.past_peaks, process);
                self.past_tensors.add(process, self.peak_workers, self.mount_bytes);
                has_run = true;
                false
            }
            result => {
                if let Ok(Some(folder)) = result {
                    check_mounts(&folder);
                    self.source.add(&process.command_line, pid);
                    self.client =
                        Client::find(&process.command_line).map(|client| (pid, client, now)).or(self.client.take());
                    any_details = true;
                }
                has_run |= process.has_run;
                true
            }
        });
        self.peak_processes = self.peak_processes.max(self.processes.len() as u64);
        if let Some((_, _, seen)) = self.client.as_mut().filter(|(pid, ..)| self.processes.contains_key(pid)) {
            *seen = now;
        }
        if any_details {
            self.users.extend(self.processes.values().filter_map(|process| process.uid));
            self.count_workers();
        }
        has_run
    }

    pub fn tensors(&self) -> JobTensors {
        let mut tensors = self.past_tensors;
        self.processes.values().for_each(|process| tensors.add(process, self.peak_workers, self.mount_bytes));
        tensors
    }

    /// The newest is the least likely to be a helper that was started before the loader.
    pub fn newest_worker(&self) -> Option<ProcessId> {
        self.workers.keys().rev().find_map(|pid| self.processes.get(pid)).map(|process| process.id)
    }

    pub fn is_worker(&self, id: ProcessId) -> bool {
        self.workers.contains_key(&id.pid)
    }

    /// Whether a process of the job's users, outside the job, has run since the job started. One that has come and gone
    /// had a parent, which ran too.
    pub fn have_other_processes_run(&self) -> bool {
        let pids = proc::pids().unwrap_or_default();
        let has_run = |pid: &&Pid| sys::process_cpu(**pid) != self.cpu_at_start.get(pid).copied();
        let is_of_the_users = |folder: ProcessFolder| {
            !folder.stat.kernel_thread
                && !HELPER_NAMES.contains(&folder.stat.command.as_str())
                && folder.status().is_ok_and(|status| self.users.contains(&status.uid))
        };
        let others = pids.iter().filter(|pid| **pid != self.supervisor && !self.processes.contains_key(pid));
        self.cpu_at_start.keys().any(|pid| pids.binary_search(pid).is_err())
            || others.filter(has_run).any(|&pid| ProcessFolder::open(pid).is_ok_and(is_of_the_users))
    }

    /// An upper bound on what the job has written to /dev/shm with system calls. The supervisor has the counts of the
    /// processes that it reaped.
    pub fn bytes_written(&self) -> u64 {
        let written =
            |pid| ProcessFolder::open(pid).map_or(0, |folder| folder.bytes_written_to_memory().unwrap_or(u64::MAX));
        self.processes.keys().chain([&self.supervisor]).map(|&pid| written(pid)).fold(0, u64::saturating_add)
    }

    pub fn worst_processes(&self) -> WorstProcesses {
        let mut peaks = self.past_peaks.clone();
        self.processes.values().for_each(|process| keep_worst(&mut peaks, process));
        peaks
    }

    fn discover(&mut self, now: Instant, force_listing: bool) {
        let (earlier, latest) = (self.latest_pid, proc::latest_pid().unwrap_or(0));
        self.latest_pid = latest;
        if latest.wrapping_sub(earlier) <= MAX_PIDS_TRIED {
            for pid in earlier + 1..=latest {
                self.add_if_in_job(pid, now);
            }
        } else {
            self.listing_due = now;
        }
        if force_listing || (now >= self.listing_due && self.listing_budget.has_credit()) {
            let pids = self.listing_budget.spend(|| proc::pids().unwrap_or_default());
            self.unrelated.retain(|pid| pids.binary_search(pid).is_ok());
            for pid in pids {
                if !self.unrelated.contains(&pid) {
                    self.add_if_in_job(pid, now);
                }
            }
            self.listing_due = now + LISTING_INTERVAL;
        }
    }

    /// Adds `pid` if it belongs to the job, and returns whether it does.
    fn add_if_in_job(&mut self, pid: Pid, now: Instant) -> bool {
        if self.processes.contains_key(&pid) {
            return true;
        }
        let Ok(folder) = ProcessFolder::open(pid) else { return false };
        let parent = folder.stat.parent;
        let name = folder.stat.command.as_str();
        let is_helper = HELPER_NAMES.contains(&name) || name == self.supervisor_name;
        self.unrelated.insert(pid);
        let belongs = match parent == self.supervisor {
            true => !is_helper,
            // Pids wrap around, so a parent can be listed after its child.
            false => {
                self.processes.contains_key(&parent)
                    || (!self.unrelated.contains(&parent) && self.add_if_in_job(parent, now))
            }
        };
        if !belongs && parent != self.supervisor && parent != 0 && !self.unrelated.contains(&parent) {
            // The parent has just ended. The next listing shows which process adopted the child.
            self.unrelated.remove(&pid);
        }
        // Skip threads: a thread has a /proc folder too, but no process CPU clock.
        if !belongs || sys::process_cpu(pid).is_none() {
            return false;
        }
        self.unrelated.remove(&pid);
        self.processes.insert(pid, JobProcess::new(&folder, now));
        true
    }

    /// A worker is a fork, or a child that multiprocessing spawned, that has no workers itself. Its parent is a rank.
    fn count_workers(&mut self) {
        let is_fork = |process: &JobProcess| {
            process.virtual_bytes >= MIN_WORKER_BYTES
                && self.processes.get(&process.parent).is_some_and(|parent| parent.command_line == process.command_line)
        };
        let children = self
            .processes
            .values()
            .filter(|child| is_fork(child) || child.command_line.ends_with("--multiprocessing-fork"));
        self.workers = children.map(|child| (child.id.pid, child.parent)).collect();
        let parents: HashSet<Pid> = self.workers.values().copied().collect();
        self.workers.retain(|pid, _| !parents.contains(pid));
        let mut by_parent: HashMap<Pid, u64> = HashMap::default();
        self.workers.values().for_each(|&parent| *by_parent.entry(parent).or_default() += 1);
        for (parent, &workers) in &by_parent {
            self.peak_workers = self.peak_workers.max(workers);
            self.processes.entry(*parent).and_modify(|parent| parent.has_had_workers = true);
        }
        self.peak_ranks = self.peak_ranks.max(by_parent.len() as u64);
    }
}

fn keep_worst(peaks: &mut WorstProcesses, process: &JobProcess) {
    let ratio = |peak: &Option<ProcessUsage>| peak.as_ref().map(|peak| peak.usage.ratio());
    let WorstProcesses { fds, mappings, address_space } = process.peaks();
    for (worst, candidate) in
        [(&mut peaks.fds, fds), (&mut peaks.mappings, mappings), (&mut peaks.address_space, address_space)]
    {
        if ratio(&candidate) > ratio(worst) {
            *worst = candidate;
        }
    }
}
