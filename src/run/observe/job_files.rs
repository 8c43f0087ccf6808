//! Decides which new files in /dev/shm are the job's. The kernel records a file's user, but not its process, and the
//! same user may be copying data there from another shell.

use std::collections::VecDeque;
use std::time::Duration;

use super::holdings::HeldSegments;
use super::leftovers::MAX_FILES;
use super::tree::ProcessTree;
use crate::diagnosis::producer_of;
use crate::model::{HashMap, HashSet, Mount, Pid, Segment, SegmentId, WallTime};
use crate::probe::proc::{self, ProcessFolder};
use crate::probe::sys;
use crate::producers::Catalogue;
use crate::run::launch::HELPER_NAMES;

/// A file's birth time can be up to a tick of the kernel's clock too early.
const TICK: Duration = Duration::from_millis(10);
/// Bounds the memory for a job that often sleeps. Older idle times are forgotten.
const MAX_IDLE_TIMES: usize = 256;
/// Small files are often made without a write, and hardly change the job's peak.
const UNCOUNTED_BYTES: u64 = 1 << 20;

pub struct JobFiles {
    supervisor: Pid,
    /// The CPU time of every process before the job started.
    cpu_at_start: HashMap<Pid, Duration>,
    /// The named files that a process of the job was seen to hold.
    held: HashSet<SegmentId>,
    /// The times during which no process of the job ran.
    idle: VecDeque<(WallTime, WallTime)>,
    last_sample: Option<WallTime>,
}

impl JobFiles {
    /// Call this before the job starts.
    pub fn new(supervisor: Pid) -> Self {
        let pids = proc::pids().unwrap_or_default();
        let cpu_at_start = pids.into_iter().filter_map(|pid| Some((pid, sys::process_cpu(pid)?))).collect();
        Self { supervisor, cpu_at_start, held: HashSet::default(), idle: VecDeque::new(), last_sample: None }
    }

    /// `began` is the time before the sample, and `has_run` whether a process ran since the previous sample.
    pub fn record_sample(&mut self, began: WallTime, has_run: bool) {
        let Some(previous) = self.last_sample.replace(began).filter(|_| !has_run) else { return };
        match self.idle.back_mut() {
            Some((_, end)) if *end == previous => *end = began,
            _ => self.idle.push_back((previous, began)),
        }
        self.idle.drain(..self.idle.len().saturating_sub(MAX_IDLE_TIMES));
    }

    pub fn record_held(&mut self, files: &[Segment], held: &HeldSegments) {
        let room = MAX_FILES.saturating_sub(self.held.len());
        self.held.extend(files.iter().map(|file| file.id).filter(|id| held.contains(id.inode)).take(room));
    }

    /// Keeps those of the job's users' new `files` for which there is evidence that the job made them.
    pub fn retain(&self, files: &mut Vec<Segment>, mount: &Mount, tree: &ProcessTree, catalogue: &Catalogue) {
        if files.is_empty() {
            return;
        }
        let mut cache = HashMap::default();
        let mut is_outside_job = |pid| {
            *cache.entry(pid).or_insert_with(|| {
                let is_in_job = tree.processes.values().any(|process| process.own_pid == pid);
                // The pids in a container's file names belong to another PID namespace.
                !is_in_job && mount.location.pid.is_none() && ProcessFolder::open(pid).is_ok()
            })
        };
        let (mut named, mut others_have_run) = (HashMap::default(), None);
        let mut unexplained_writes = self.bytes_written(tree).saturating_add(UNCOUNTED_BYTES);
        files.sort_by_key(Segment::known_bytes);
        files.retain(|file| {
            let entry = file.name.root_entry();
            let creator = producer_of(catalogue, file).parts(entry).and_then(|parts| parts.creator);
            if creator.is_some_and(&mut is_outside_job) || self.was_born_while_idle(file) {
                return false;
            }
            let is_covered = unexplained_writes.checked_sub(file.known_bytes()).map(|rest| unexplained_writes = rest);
            is_covered.is_some()
                || self.held.contains(&file.id)
                || creator.is_some()
                || *named.entry(entry.to_vec()).or_insert_with(|| tree.source.names_shm_entry(entry))
                || !*others_have_run.get_or_insert_with(|| self.have_other_processes_run(tree))
        });
    }

    /// Whether a process of the job's users, outside the job, has run since the job started. One that has come and gone
    /// had a parent, which ran too.
    fn have_other_processes_run(&self, tree: &ProcessTree) -> bool {
        let pids = proc::pids().unwrap_or_default();
        let has_run = |pid: &&Pid| sys::process_cpu(**pid) != self.cpu_at_start.get(pid).copied();
        let is_of_the_users = |folder: ProcessFolder| {
            !folder.stat.kernel_thread
                && !HELPER_NAMES.contains(&folder.stat.command.as_str())
                && folder.status().is_ok_and(|status| tree.users.contains(&status.uid))
        };
        let others = pids.iter().filter(|pid| **pid != self.supervisor && !tree.processes.contains_key(pid));
        self.cpu_at_start.keys().any(|pid| pids.binary_search(pid).is_err())
            || others.filter(has_run).any(|&pid| ProcessFolder::open(pid).is_ok_and(is_of_the_users))
    }

    /// An upper bound on what the job has written to /dev/shm with system calls. The supervisor has the counts of the
    /// processes that it reaped.
    fn bytes_written(&self, tree: &ProcessTree) -> u64 {
        let written =
            |pid| ProcessFolder::open(pid).map_or(0, |folder| folder.bytes_written_to_memory().unwrap_or(u64::MAX));
        tree.processes.keys().chain([&self.supervisor]).map(|&pid| written(pid)).fold(0, u64::saturating_add)
    }

    fn was_born_while_idle(&self, file: &Segment) -> bool {
        let Some(born) = file.facts.map(|facts| facts.born) else { return false };
        self.idle.iter().any(|&(from, to)| from <= born && to.since(born) >= TICK)
    }
}
