//! The job's processes: its first one, the orphans that the supervisor adopts, and their descendants.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::budget::Budget;
use super::member::Member;
use crate::diagnosis::ProcessUsage;
use crate::model::{HashMap, HashSet, Pid, Uid};
use crate::probe::proc::{self, ProcessFolder};
use crate::probe::sys;
use crate::run::launch::HELPER_NAMES;

/// Trying each new pid is cheaper than listing /proc up to about this many.
const MAX_PIDS_TRIED: u32 = 64;
/// For a kernel or a container that does not tell the latest pid truly.
const LISTING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Tree {
    supervisor: Pid,
    /// A helper has this name until it has taken its own.
    supervisors_name: String,
    /// Children that the supervisor had before the job, from the shell that it replaced.
    strangers: HashSet<Pid>,
    pub members: BTreeMap<Pid, Member>,
    /// The worst of the processes that have ended, for descriptors, mappings and address space.
    past_peaks: [Option<ProcessUsage>; 3],
    /// Every user that the job has run as.
    pub users: HashSet<Uid>,
    pub most_processes: u64,
    pub most_workers: u64,
    latest_pid: Pid,
    listing_due: Instant,
    listings: Budget,
}

impl Tree {
    /// Whatever runs now is known to be no part of the job.
    pub fn new(supervisor: Pid) -> Self {
        Self {
            supervisor,
            supervisors_name: ProcessFolder::open(supervisor).map(|folder| folder.stat.command).unwrap_or_default(),
            strangers: proc::pids().unwrap_or_default().into_iter().collect(),
            members: BTreeMap::new(),
            past_peaks: Default::default(),
            users: HashSet::from_iter([nix::unistd::geteuid().as_raw()]),
            most_processes: 0,
            most_workers: 0,
            latest_pid: proc::latest_pid().unwrap_or(0),
            listing_due: Instant::now(),
            listings: Budget::new(0.002, Duration::from_millis(50)),
        }
    }

    /// Adds the job's first process, whose parent is a helper.
    pub fn add(&mut self, pid: Pid, now: Instant) {
        self.strangers.remove(&pid);
        self.members.extend(ProcessFolder::open(pid).map(|folder| (pid, Member::new(&folder, now))));
    }

    /// Finds new processes and looks at each. `introduce` sees a process again whenever it may have
    /// changed its mounts.
    pub fn look(&mut self, even_if_idle: bool, mut introduce: impl FnMut(&ProcessFolder)) {
        let now = Instant::now();
        self.discover(now, even_if_idle);
        let mut any_details = false;
        self.members.retain(|_, member| match member.look(now, even_if_idle) {
            Err(error) if sys::is_gone(&error) => {
                keep_worst(&mut self.past_peaks, member);
                false
            }
            result => {
                any_details |= result.ok().flatten().inspect(&mut introduce).is_some();
                true
            }
        });
        self.most_processes = self.most_processes.max(self.members.len() as u64);
        if any_details {
            self.users.extend(self.members.values().filter_map(|member| member.uid));
            self.most_workers = self.most_workers.max(self.workers());
        }
    }

    /// The process that came nearest to each limit: descriptors, mappings and address space.
    pub fn peaks(&self) -> [Option<ProcessUsage>; 3] {
        let mut peaks = self.past_peaks.clone();
        self.members.values().for_each(|member| keep_worst(&mut peaks, member));
        peaks
    }

    fn discover(&mut self, now: Instant, surely: bool) {
        let (earlier, latest) = (self.latest_pid, proc::latest_pid().unwrap_or(0));
        self.latest_pid = latest;
        if latest.wrapping_sub(earlier) <= MAX_PIDS_TRIED {
            for pid in earlier + 1..=latest {
                self.consider(pid, now);
            }
        } else {
            self.listing_due = now;
        }
        if surely || (now >= self.listing_due && self.listings.has_credit()) {
            let pids = self.listings.spend(|| proc::pids().unwrap_or_default());
            self.strangers.retain(|pid| pids.binary_search(pid).is_ok());
            for pid in pids {
                if !self.strangers.contains(&pid) {
                    self.consider(pid, now);
                }
            }
            self.listing_due = now + LISTING_INTERVAL;
        }
    }

    /// Returns whether `pid` is the job's.
    fn consider(&mut self, pid: Pid, now: Instant) -> bool {
        if self.members.contains_key(&pid) {
            return true;
        }
        let Ok(folder) = ProcessFolder::open(pid) else { return false };
        let parent = folder.stat.parent;
        let name = folder.stat.command.as_str();
        let is_helper = HELPER_NAMES.contains(&name) || name == self.supervisors_name;
        self.strangers.insert(pid);
        let belongs = match parent == self.supervisor {
            true => !is_helper,
            // Pids wrap around, so a parent can be listed after its child.
            false => {
                self.members.contains_key(&parent) || (!self.strangers.contains(&parent) && self.consider(parent, now))
            }
        };
        if !belongs && parent != self.supervisor && parent != 0 && !self.strangers.contains(&parent) {
            // Its parent has just ended, and who adopts it shows at the next listing.
            self.strangers.remove(&pid);
        }
        // A thread has a folder too, but no CPU clock of a process.
        if !belongs || sys::process_cpu(pid).is_none() {
            return false;
        }
        self.strangers.remove(&pid);
        self.members.insert(pid, Member::new(&folder, now));
        true
    }

    /// The most workers that any one process has: its forks, and what multiprocessing spawned.
    fn workers(&self) -> u64 {
        let mut by_parent: HashMap<Pid, u64> = HashMap::default();
        for member in self.members.values() {
            let is_fork =
                self.members.get(&member.parent).is_some_and(|parent| parent.command_line == member.command_line);
            if is_fork || member.command_line.ends_with("--multiprocessing-fork") {
                *by_parent.entry(member.parent).or_default() += 1;
            }
        }
        by_parent.into_values().max().unwrap_or(0)
    }
}

fn keep_worst(peaks: &mut [Option<ProcessUsage>; 3], member: &Member) {
    let ratio = |peak: &Option<ProcessUsage>| peak.as_ref().map(|peak| peak.usage.ratio());
    for (worst, candidate) in peaks.iter_mut().zip(member.peaks()) {
        if ratio(&candidate) > ratio(worst) {
            *worst = candidate;
        }
    }
}
