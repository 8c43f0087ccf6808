//! Decides what to read and when, so as to see a limit that is reached in milliseconds and still
//! use only a few hundredths of a core.

use std::time::{Duration, Instant};

use super::budget::{Budget, timed};
use super::climb::Climb;
use super::holdings::Held;
use super::leftovers;
use super::member::Member;
use super::memory::Memory;
use super::shm::Shm;
use super::tree::Tree;
use crate::model::{Pid, Resource, Route, WallTime};
use crate::probe;
use crate::probe::proc::ProcessFolder;
use crate::probe::route::OpenTmpfs;
use crate::producers::Catalogue;

/// The usage ratio at which a limit is near.
pub const NEAR: f64 = 0.8;
/// The ratio that shows, of a job that dies without a word, that it reached the limit.
const AT_LIMIT: f64 = 0.96;
/// Between two looks: the least time, and how many times the cost of the first.
const ROUTINE_PACE: (Duration, u32) = (Duration::from_millis(20), 100);
/// The same while something would reach its limit within [`IMMINENT`].
const URGENT_PACE: (Duration, u32) = (Duration::from_millis(1), 10);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
const IMMINENT: Duration = Duration::from_millis(500);
const MEMORY_PACE: (Duration, u32) = (Duration::from_millis(250), 200);
const RECOUNT_INTERVAL: Duration = Duration::from_millis(200);
/// A census of more files, descriptors and mappings than this would blind the watcher for too long.
const MAX_CENSUS_ITEMS: u64 = leftovers::MAX_FILES as u64;
const MAX_MOUNTS: usize = 8;
const MAX_NAMES: usize = 4096;

pub struct Sampler {
    pub started: WallTime,
    pub catalogue: Catalogue,
    pub tree: Tree,
    /// shmwarden's own /dev/shm, if it has one, and those of containers that the job starts.
    pub mounts: Vec<Shm>,
    pub memory: Memory,
    own_cgroup: String,
    pub next_look: Instant,
    memory_due: Instant,
    recounts: Budget,
    censuses: Budget,
}

impl Sampler {
    pub fn new(supervisor: Pid, catalogue: Catalogue) -> Self {
        let (route, now) = (Route { through: None, path: "/dev/shm".into() }, Instant::now());
        let supervisor_folder = ProcessFolder::open(supervisor).ok();
        let mut sampler = Self {
            started: probe::now().wall,
            catalogue,
            tree: Tree::new(supervisor),
            mounts: OpenTmpfs::open(&route).ok().flatten().map(|open| Shm::new(&open, route)).into_iter().collect(),
            memory: Memory::new(),
            own_cgroup: supervisor_folder.and_then(|folder| folder.cgroup().ok()).unwrap_or_default(),
            next_look: now,
            memory_due: now,
            recounts: Budget::new(0.01, Duration::from_millis(100)),
            censuses: Budget::new(0.005, Duration::from_millis(100)),
        };
        sampler.look_at_memory();
        sampler
    }

    /// File times come from a clock that lags by up to a tick. After this, every new file is
    /// younger than `started`.
    pub fn let_file_times_catch_up(&self) {
        for _ in 0..20 {
            let coarse = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
            if WallTime::new(coarse.tv_sec, coarse.tv_nsec as u32) >= self.started {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Does whatever is due.
    pub fn work(&mut self) {
        if Instant::now() < self.next_look {
            return;
        }
        let ((), cost) = timed(|| self.look(false));
        let is_imminent = |climb: &Climb| climb.ratio() < 1.0 && climb.time_left().is_some_and(|left| left < IMMINENT);
        let urgent = [Resource::OpenFds, Resource::ShmBytes, Resource::ShmInodes]
            .into_iter()
            .any(|resource| self.climbs(resource).into_iter().any(is_imminent));
        let (least, times_cost) = if urgent { URGENT_PACE } else { ROUTINE_PACE };
        self.next_look = Instant::now() + (cost * times_cost).clamp(least, MAX_INTERVAL);
        if Instant::now() >= self.memory_due {
            self.look_at_memory();
        }
        if !urgent {
            self.recount_one();
            if self.censuses.has_credit() && self.mounts.iter().any(|shm| shm.share.wants_census(Instant::now())) {
                self.take_census();
            }
        }
    }

    /// Reads the descriptors of each process and the totals of each mount.
    pub fn look(&mut self, even_if_idle: bool) {
        let mounts = &mut self.mounts;
        self.tree.look(even_if_idle, |process| {
            let route = Route { through: Some(process.thread), path: "/dev/shm".into() };
            let Ok(Some(open)) = OpenTmpfs::open(&route) else { return };
            match mounts.iter().position(|shm| shm.mount.device == open.device) {
                Some(known) if OpenTmpfs::reopen(&mounts[known].mount).is_err() => mounts[known].mount.route = route,
                None if mounts.len() < MAX_MOUNTS => mounts.push(Shm::new(&open, route)),
                _ => {}
            }
        });
        for shm in mounts {
            shm.look();
        }
    }

    /// Reads all that may explain a failure, what fades soonest first, whatever it costs.
    pub fn gather_evidence(&mut self) {
        self.look(true);
        let limit = self.memory.node.max_map_count;
        let mut members: Vec<_> = self.tree.members.values_mut().collect();
        members.sort_by_key(|member| std::cmp::Reverse(member.last_mapping_count()));
        for member in members.iter_mut().filter(|member| member.fds.ratio() >= NEAR) {
            member.inspect_fds(None);
        }
        let near = limit.map_or(u64::MAX, |limit| (limit as f64 * NEAR) as u64);
        for member in members.iter_mut().filter(|member| member.mappings_at_most() >= Some(near)) {
            member.count_mappings(limit, None);
        }
        self.look_at_memory();
        self.take_census();
    }

    /// After the job's end: who is still there, and whether what stays in use is a neighbour's.
    pub fn take_last_look(&mut self) {
        let doubts = self.mounts.iter().filter_map(|shm| shm.share.doubt_ripens());
        if let Some(ripe) = doubts.max() {
            std::thread::sleep(ripe - Instant::now());
            self.take_census();
        }
        self.look(true);
        self.look_at_memory();
    }

    pub fn climbs(&self, resource: Resource) -> Vec<&Climb> {
        let members = self.tree.members.values();
        match resource {
            Resource::OpenFds => members.map(|member| &member.fds).collect(),
            Resource::Mappings => members.map(|member| &member.mappings).collect(),
            Resource::ShmBytes => self.mounts.iter().map(|shm| &shm.bytes).collect(),
            Resource::ShmInodes => self.mounts.iter().map(|shm| &shm.inodes).collect(),
            Resource::CgroupMemory => vec![&self.memory.cgroup_memory],
            Resource::NodeMemory => vec![&self.memory.node_memory],
            Resource::SystemFds => vec![&self.memory.system_fds],
        }
    }

    /// The mount that the job used most or, failing that, the innermost.
    pub fn main_mount(&self) -> Option<&Shm> {
        self.mounts.iter().max_by_key(|shm| shm.share.peak())
    }

    fn look_at_memory(&mut self) {
        let paths = self.tree.members.values().map(|member| member.cgroup.as_str()).chain([self.own_cgroup.as_str()]);
        let ((), cost) = timed(|| self.memory.look(paths.filter(|path| !path.is_empty())));
        self.memory_due = Instant::now() + (cost * MEMORY_PACE.1).clamp(MEMORY_PACE.0, MAX_INTERVAL);
    }

    /// Counting takes the lock that the job needs to map anything, so only what may have changed is
    /// counted, and within a budget unless it seems to have passed the next threshold.
    fn recount_one(&mut self) {
        let (now, limit, has_credit) = (Instant::now(), self.memory.node.max_map_count, self.recounts.has_credit());
        let is_due = |member: &&mut Member| {
            let rested = now - member.counted_at;
            let next = [NEAR, AT_LIMIT].into_iter().find(|&threshold| member.mappings.ratio() < threshold);
            let urgent = next
                .zip(limit)
                .is_some_and(|(next, limit)| member.mappings_expected() >= Some((limit as f64 * next) as u64));
            let never_counted = member.count_cost.is_zero();
            member.mappings_at_most().is_some()
                && (never_counted || rested >= RECOUNT_INTERVAL.max(member.count_cost * URGENT_PACE.1))
                && (has_credit || urgent)
        };
        if let Some(member) = self.tree.members.values_mut().filter(is_due).min_by_key(|member| member.counted_at) {
            self.recounts.spend(|| member.count_mappings(limit, None));
        }
    }

    fn take_census(&mut self) {
        for index in 0..self.mounts.len() {
            let (_, cost) = timed(|| self.count_own_bytes(index));
            self.censuses.charge(cost);
        }
    }

    fn count_own_bytes(&mut self, index: usize) -> Option<()> {
        let before = self.mounts[index].look()?;
        let shm = &self.mounts[index];
        let peak_before = shm.share.peak();
        let of_members: u64 =
            self.tree.members.values().map(|member| member.open_fds + member.last_mapping_count()).sum();
        if of_members + shm.mount.inodes.map_or(0, |inodes| inodes.used) > MAX_CENSUS_ITEMS {
            return None;
        }
        let mut held = Held::new(shm.mount.device);
        let files = leftovers::new_files(self, shm);
        for file in &files {
            held.add(file.id.device, file.id.inode, file.facts?.size_bytes, file.known_bytes());
        }
        let limit = self.memory.node.max_map_count;
        self.tree.members.values_mut().for_each(|member| member.inspect_fds(Some(&mut held)));
        self.tree.members.values_mut().for_each(|member| member.count_mappings(limit, Some(&mut held)));
        let shm = &mut self.mounts[index];
        let room = MAX_NAMES - shm.seen_names.len();
        shm.seen_names.extend(files.iter().take(room).map(|file| file.name.text().into()));
        let total = shm.look()?.min(before);
        shm.share.note_census(held.bytes(), total, peak_before, Instant::now());
        shm.largest_segment_bytes = shm.largest_segment_bytes.max(held.largest_bytes);
        Some(())
    }
}
