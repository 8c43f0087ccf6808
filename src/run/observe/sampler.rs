//! Decides what to read and when. The aim is to see a limit that is reached within milliseconds, and
//! still use only a few percent of a core.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::{Budget, timed};
use super::holdings::HeldSegments;
use super::job_files::JobFiles;
use super::leftovers;
use super::mount::WatchedMount;
use super::peak::PeakTracker;
use super::process::JobProcess;
use super::rescued::RescuedTensors;
use super::shared_limits::SharedLimits;
use super::tree::ProcessTree;
use super::worker_memory::WorkerMemoryWatch;
use crate::diagnosis::JobLimit;
use crate::model::{MountPath, Pid, Segment, WallTime};
use crate::probe;
use crate::probe::host::ShmQuota;
use crate::probe::tmpfs::OpenTmpfs;
use crate::producers::Catalogue;
use crate::run::rescue;

/// The usage ratio at which `run` warns. A diagnosis also treats this ratio as confirming an error.
pub const NEAR: f64 = 0.8;
/// Just above the ratio at which a diagnosis blames a limit for a job that died silently.
const AT_LIMIT: f64 = 0.96;
/// Uses at most 1% of a core.
const ROUTINE_PACE: Pace = Pace { min_interval: Duration::from_millis(20), cost_factor: 100 };
/// Uses up to 10% of a core, but only while a limit would be reached within [`IMMINENT`].
const URGENT_PACE: Pace = Pace { min_interval: Duration::from_millis(1), cost_factor: 10 };
/// For [`SharedLimits`]. Uses at most 0.5% of a core.
const SHARED_LIMITS_PACE: Pace = Pace { min_interval: Duration::from_millis(250), cost_factor: 200 };
/// Without a maximum, an interval based on CPU cost could be longer than the job on a slow machine.
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// Sampling speeds up when a limit is less than this time away. The time spans many routine intervals.
const IMMINENT: Duration = Duration::from_millis(500);
/// Leaves gaps between two counts of a process's mappings, because a count blocks the process's `mmap`.
const MIN_RECOUNT_INTERVAL: Duration = Duration::from_millis(200);
/// An inventory of more files, descriptors and mappings than this would delay the samples too long.
const MAX_INVENTORY_ITEMS: u64 = leftovers::MAX_FILES as u64;
/// Bounds the cost of a sample for a job that starts many containers.
const MAX_MOUNTS: usize = 8;
/// Bounds the memory for the file names that are remembered for each mount.
const MAX_NAMES: usize = 4096;

/// How long to wait after a sample: a multiple of its CPU cost, within bounds.
struct Pace {
    min_interval: Duration,
    cost_factor: u32,
}

impl Pace {
    fn next_due(&self, cost: Duration) -> Instant {
        Instant::now() + (cost * self.cost_factor).clamp(self.min_interval, MAX_INTERVAL)
    }
}

pub struct Sampler {
    pub started: WallTime,
    pub catalogue: Arc<Catalogue>,
    pub tree: ProcessTree,
    /// shmwarden's own /dev/shm, if it has one, and those of containers that the job starts.
    pub mounts: Vec<WatchedMount>,
    pub shared_limits: SharedLimits,
    /// The usage of this user's quota on shmwarden's own /dev/shm.
    pub quota: PeakTracker,
    quota_reader: Option<ShmQuota>,
    pub worker_memory: WorkerMemoryWatch,
    pub rescued: Option<RescuedTensors>,
    files: JobFiles,
    pub next_sample: Instant,
    shared_limits_due: Instant,
    recount_budget: Budget,
    inventory_budget: Budget,
}

impl Sampler {
    pub fn new(supervisor: Pid, catalogue: Arc<Catalogue>) -> Self {
        let (location, now) = (MountPath { pid: None, path: "/dev/shm".into() }, Instant::now());
        let own_shm = OpenTmpfs::open(&location).ok().flatten();
        let mut sampler = Self {
            started: probe::now().wall,
            catalogue,
            tree: ProcessTree::new(supervisor),
            mounts: Vec::from_iter(own_shm.map(|open| WatchedMount::new(&open, location))),
            shared_limits: SharedLimits::new(),
            quota: PeakTracker::default(),
            quota_reader: ShmQuota::find(),
            worker_memory: WorkerMemoryWatch::new(),
            rescued: rescue::server_pid().map(RescuedTensors::new),
            files: JobFiles::new(supervisor),
            next_sample: now,
            shared_limits_due: now,
            // With the paces above, these shares of a core keep the watcher at a few percent.
            recount_budget: Budget::new(0.01, Duration::from_millis(100)),
            inventory_budget: Budget::new(0.005, Duration::from_millis(100)),
        };
        sampler.sample_shared_limits();
        sampler
    }

    /// File times come from a clock that lags by up to a tick. After this call, every new file is
    /// younger than `started`.
    pub fn wait_for_file_clock(&self) {
        // A tick is at most 10 ms.
        for _ in 0..20 {
            let coarse = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
            if WallTime::new(coarse.tv_sec, coarse.tv_nsec as u32) >= self.started {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Takes the readings that are due.
    pub fn tick(&mut self) {
        if Instant::now() < self.next_sample {
            return;
        }
        let ((), cost) = timed(|| self.sample(false));
        let is_imminent =
            |tracker: &PeakTracker| tracker.ratio() < 1.0 && tracker.time_left().is_some_and(|left| left < IMMINENT);
        let urgent = [JobLimit::OpenFds, JobLimit::ShmBytes, JobLimit::ShmInodes, JobLimit::ShmQuota]
            .into_iter()
            .any(|limit| self.trackers(limit).into_iter().any(is_imminent));
        let pace = if urgent { URGENT_PACE } else { ROUTINE_PACE };
        self.next_sample = pace.next_due(cost);
        if Instant::now() >= self.shared_limits_due {
            self.sample_shared_limits();
        }
        if !urgent {
            self.rescued.iter_mut().for_each(|rescued| rescued.tick(&self.tree));
            self.recount_mappings();
            self.worker_memory.tick(&self.tree);
            if self.inventory_budget.has_credit()
                && self.mounts.iter().any(|shm| shm.share.wants_inventory(Instant::now()))
            {
                self.take_inventory();
            }
        }
    }

    /// Reads the descriptors of each process and the totals of each mount.
    pub fn sample(&mut self, even_if_idle: bool) {
        let mount_bytes = self.main_mount_bytes();
        let (mounts, began) = (&mut self.mounts, probe::now().wall);
        let has_run = self.tree.sample(even_if_idle, mount_bytes, |process| {
            let location = MountPath { pid: Some(process.thread), path: "/dev/shm".into() };
            let Ok(Some(open)) = OpenTmpfs::open(&location) else { return };
            match mounts.iter().position(|shm| shm.mount.device == open.device) {
                Some(known) if OpenTmpfs::reopen(&mounts[known].mount).is_err() => {
                    mounts[known].mount.location = location
                }
                None if mounts.len() < MAX_MOUNTS => mounts.push(WatchedMount::new(&open, location)),
                _ => {}
            }
        });
        self.files.record_sample(began, has_run);
        for shm in mounts {
            shm.sample();
        }
        if let Some(usage) = self.quota_reader.as_ref().and_then(ShmQuota::read) {
            self.quota.record(usage, Instant::now());
        }
    }

    /// Reads everything that may explain a failure, ignoring the budgets. Short-lived facts are read first.
    pub fn gather_evidence(&mut self) {
        self.sample(true);
        let limit = self.shared_limits.node.max_map_count;
        let mut processes: Vec<_> = self.tree.processes.values_mut().collect();
        processes.sort_by_key(|process| std::cmp::Reverse(process.last_mapping_count()));
        for process in processes.iter_mut().filter(|process| process.fds.ratio() >= NEAR) {
            process.inspect_fds(None);
        }
        let near = limit.map_or(u64::MAX, |limit| (limit as f64 * NEAR) as u64);
        for process in processes.iter_mut().filter(|process| process.mappings_at_most() >= Some(near)) {
            process.count_mappings(limit, None);
        }
        self.rescued.iter_mut().for_each(|rescued| rescued.count(&self.tree));
        self.sample_shared_limits();
        self.take_inventory();
    }

    /// Call this after the job has ended. Finds the processes that remain, and whether the space still in
    /// use belongs to other jobs.
    pub fn take_last_sample(&mut self) {
        if let Some(recheck) = self.mounts.iter().filter_map(|shm| shm.share.recheck_at()).max() {
            std::thread::sleep(recheck - Instant::now());
            self.take_inventory();
        }
        self.sample(true);
        self.sample_shared_limits();
    }

    pub fn trackers(&self, limit: JobLimit) -> Vec<&PeakTracker> {
        let processes = self.tree.processes.values();
        match limit {
            JobLimit::OpenFds => processes.map(|process| &process.fds).collect(),
            JobLimit::Mappings => processes.map(|process| &process.mappings).collect(),
            JobLimit::ShmBytes => self.mounts.iter().map(|shm| &shm.bytes).collect(),
            JobLimit::ShmInodes => self.mounts.iter().map(|shm| &shm.inodes).collect(),
            JobLimit::ShmQuota => vec![&self.quota],
            JobLimit::CgroupMemory => vec![&self.shared_limits.cgroup_memory],
            JobLimit::NodeMemory => vec![&self.shared_limits.node_memory],
            JobLimit::SystemFds => vec![&self.shared_limits.system_fds],
        }
    }

    /// The mount that the job used most or, on a tie, the one found last, which is the innermost.
    pub fn main_mount(&self) -> Option<&WatchedMount> {
        self.mounts.iter().max_by_key(|shm| shm.share.peak())
    }

    /// The size of the main mount.
    pub fn main_mount_bytes(&self) -> Option<u64> {
        Some(self.main_mount()?.mount.bytes?.limit)
    }

    /// The files in the main mount that the job created, and the other files.
    pub fn list_files(&self) -> (Vec<Segment>, Vec<Segment>) {
        let Some(shm) = self.main_mount() else { return Default::default() };
        let (mut new, others) = leftovers::list(&shm.mount, self.started, &self.tree);
        self.files.retain(&mut new, &shm.mount, &self.tree, &self.catalogue);
        (new, others)
    }

    fn sample_shared_limits(&mut self) {
        let paths = self.tree.processes.values().map(|process| process.cgroup.as_str());
        let ((), cost) = timed(|| self.shared_limits.sample(paths));
        self.shared_limits_due = SHARED_LIMITS_PACE.next_due(cost);
    }

    /// Counts the mappings of one process. A count holds the lock that the process needs for `mmap`. So only
    /// a process whose size changed is counted. The budget applies unless the estimate has passed a threshold.
    fn recount_mappings(&mut self) {
        let (now, limit, has_credit) =
            (Instant::now(), self.shared_limits.node.max_map_count, self.recount_budget.has_credit());
        let is_due = |process: &&mut JobProcess| {
            let since_count = now - process.counted_at;
            let next = [NEAR, AT_LIMIT].into_iter().find(|&threshold| process.mappings.ratio() < threshold);
            let urgent = next
                .zip(limit)
                .is_some_and(|(next, limit)| process.mappings_expected() >= Some((limit as f64 * next) as u64));
            let never_counted = process.count_cost.is_zero();
            (process.mappings_at_most().is_some() || process.has_run && process.received.is_rising())
                && (never_counted
                    || since_count >= MIN_RECOUNT_INTERVAL.max(process.count_cost * URGENT_PACE.cost_factor))
                && (has_credit || urgent)
        };
        if let Some(process) = self.tree.processes.values_mut().filter(is_due).min_by_key(|process| process.counted_at)
        {
            self.recount_budget.spend(|| process.count_mappings(limit, None));
        }
    }

    fn take_inventory(&mut self) {
        for index in 0..self.mounts.len() {
            let (_, cost) = timed(|| self.inventory_mount(index));
            self.inventory_budget.charge(cost);
        }
    }

    fn inventory_mount(&mut self, index: usize) -> Option<()> {
        let before = self.mounts[index].sample()?;
        let shm = &self.mounts[index];
        let peak_before = shm.share.peak();
        let items: u64 =
            self.tree.processes.values().map(|process| process.open_fds + process.last_mapping_count()).sum();
        if items + shm.mount.inodes.map_or(0, |inodes| inodes.used) > MAX_INVENTORY_ITEMS {
            return None;
        }
        let mut held = HeldSegments::new(shm.mount.device);
        let (mut files, _) = leftovers::list(&shm.mount, self.started, &self.tree);
        let limit = self.shared_limits.node.max_map_count;
        self.tree.processes.values_mut().for_each(|process| process.inspect_fds(Some(&mut held)));
        self.tree.processes.values_mut().for_each(|process| process.count_mappings(limit, Some(&mut held)));
        self.files.record_held(&files, &held);
        self.files.retain(&mut files, &shm.mount, &self.tree, &self.catalogue);
        files.iter().for_each(|file| held.add_file(file));
        let shm = &mut self.mounts[index];
        let free_slots = MAX_NAMES - shm.seen_names.len();
        shm.seen_names.extend(files.iter().take(free_slots).map(|file| file.name.text().into()));
        let total = shm.sample()?.min(before);
        shm.share.record_inventory(held.bytes(), total, peak_before, Instant::now());
        shm.largest_segment_bytes = shm.largest_segment_bytes.max(held.largest_bytes);
        Some(())
    }
}
