//! Samples the job's processes, and keeps what they have shown.

use std::time::Instant;

use super::clients::Client;
use super::discovery::Discovery;
use super::process::JobProcesses;
use super::process_peaks::ProcessPeaks;
use super::source::JobSource;
use super::workers::Workers;
use crate::model::{HashSet, Pid, ProcessId, Uid};
use crate::probe::proc::ProcessFolder;
use crate::probe::sys;

pub struct ProcessTree {
    discovery: Discovery,
    pub processes: JobProcesses,
    /// The peaks of the processes that have ended.
    past_peaks: ProcessPeaks,
    /// Every user that the job has run as.
    pub users: HashSet<Uid>,
    pub peak_processes: u64,
    pub workers: Workers,
    pub source: JobSource,
    /// The latest client of a container runtime or another host among the processes, and when it was last seen.
    pub client: Option<(Pid, Client, Instant)>,
}

impl ProcessTree {
    /// Call this before the job starts.
    pub fn new(supervisor: Pid) -> Self {
        Self {
            discovery: Discovery::new(supervisor),
            processes: JobProcesses::new(),
            past_peaks: ProcessPeaks::default(),
            users: HashSet::from_iter([nix::unistd::geteuid().as_raw()]),
            peak_processes: 0,
            workers: Workers::default(),
            source: JobSource::default(),
            client: None,
        }
    }

    /// Adds the job's first process, whose parent is a helper.
    pub fn add(&mut self, pid: Pid, now: Instant) {
        self.discovery.add_first(&mut self.processes, pid, now);
    }

    /// Finds new processes and samples every process. `check_mounts` is called for a process whenever
    /// its mounts may have changed. Returns whether any process ran since the last sample.
    pub fn sample(
        &mut self,
        even_if_idle: bool,
        mount_bytes: Option<u64>,
        mut check_mounts: impl FnMut(&ProcessFolder),
    ) -> bool {
        let now = Instant::now();
        self.discovery.add_new(&mut self.processes, now, even_if_idle);
        let (mut any_details, mut has_run) = (false, false);
        self.processes.retain(|&pid, process| match process.sample(now, even_if_idle) {
            Err(error) if sys::is_gone(&error) => {
                self.past_peaks.add(process, self.workers.peak_per_rank, mount_bytes);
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
            self.workers.count(&mut self.processes);
        }
        has_run
    }

    /// The peaks of all the job's processes so far. `mount_bytes` is the size of the job's /dev/shm.
    pub fn peaks(&self, mount_bytes: Option<u64>) -> ProcessPeaks {
        let mut peaks = self.past_peaks.clone();
        self.processes.values().for_each(|process| peaks.add(process, self.workers.peak_per_rank, mount_bytes));
        peaks
    }

    /// The newest is the least likely to be a helper that was started before the loader.
    pub fn newest_worker(&self) -> Option<ProcessId> {
        self.workers.parents.keys().rev().find_map(|pid| self.processes.get(pid)).map(|process| process.id)
    }

    pub fn is_worker(&self, id: ProcessId) -> bool {
        self.workers.parents.contains_key(&id.pid)
    }
}
