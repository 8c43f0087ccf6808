//! Samples the limits that the job shares with others: its memory cgroup, and the node's memory and open files.

use std::collections::BTreeSet;
use std::time::Instant;

use super::peak::PeakTracker;
use crate::model::{HashMap, Node};
use crate::probe::proc::ProcessFolder;
use crate::probe::{self, Cgroups, Hierarchy};
use crate::run::MemoryRecord;

pub struct SharedLimits {
    cgroups: Cgroups,
    /// The cgroup of `run` itself. Empty if it is not known.
    own_cgroup: String,
    pub node: Node,
    pub cgroup_memory: PeakTracker,
    /// The shared part of the cgroup's memory at its peak.
    pub cgroup_shared_bytes: Option<u64>,
    pub node_memory: PeakTracker,
    pub system_fds: PeakTracker,
    /// For each of the job's cgroups, the first and the latest count of OOM kills.
    oom_kills: HashMap<String, (u64, u64)>,
    node_oom_kills_at_start: Option<u64>,
}

impl SharedLimits {
    pub fn new() -> Self {
        let (mut cgroups, node) = (Cgroups::default(), probe::node::read());
        cgroups.hierarchy = Hierarchy::find(None);
        let own_cgroup = ProcessFolder::open(std::process::id()).and_then(|own| own.cgroup()).unwrap_or_default();
        Self {
            cgroups,
            own_cgroup,
            node_oom_kills_at_start: node.oom_kills,
            node,
            cgroup_memory: PeakTracker::default(),
            cgroup_shared_bytes: None,
            node_memory: PeakTracker::default(),
            system_fds: PeakTracker::default(),
            oom_kills: HashMap::default(),
        }
    }

    /// Continues from another process's `record`, and takes a sample.
    pub fn resume(record: MemoryRecord) -> Self {
        let mut limits = Self::new();
        limits.oom_kills.extend(record.oom_kills_at_start.map(|kills| (limits.own_cgroup.clone(), (kills, kills))));
        (limits.cgroup_memory.peak, limits.node_memory.peak) = (record.cgroup_peak, record.node_peak);
        limits.cgroup_shared_bytes = record.cgroup_shared_bytes;
        limits.sample(std::iter::empty());
        limits
    }

    pub fn memory_record(&self) -> MemoryRecord {
        MemoryRecord {
            oom_kills_at_start: self.oom_kills.get(&self.own_cgroup).map(|&(first, _)| first),
            cgroup_peak: self.cgroup_memory.peak,
            cgroup_shared_bytes: self.cgroup_shared_bytes,
            node_peak: self.node_memory.peak,
        }
    }

    /// `paths` are the cgroups of the job's processes.
    pub fn sample<'a>(&mut self, paths: impl Iterator<Item = &'a str>) {
        let now = Instant::now();
        self.node = probe::node::read();
        if let Some(usage) = self.node.memory_usage() {
            self.node_memory.record(usage, now);
        }
        if let Some(usage) = self.node.fds {
            self.system_fds.record(usage, now);
        }

        self.cgroups.begin_pass(probe::now().uptime, true);
        let mut limited = Vec::new();
        let mut paths: BTreeSet<&str> = paths.collect();
        paths.insert(&self.own_cgroup);
        for path in paths.into_iter().filter(|path| !path.is_empty()) {
            if let Some(kills) = self.cgroups.memory(path).and_then(|memory| memory.oom_kills) {
                self.oom_kills.entry(path.into()).or_insert((kills, kills)).1 = kills;
            }
            limited.extend(self.cgroups.limiting_cgroups(path));
        }
        let usages = limited.iter().filter_map(|memory| Some((memory.usage(&self.node)?, memory.shared_bytes)));
        if let Some((usage, shared_bytes)) = usages.min_by_key(|(usage, _)| usage.free())
            && self.cgroup_memory.record(usage, now)
        {
            self.cgroup_shared_bytes = Some(shared_bytes);
        }
    }

    /// The OOM kills in the job's cgroups since the job started. `None` if no cgroup's count can be read.
    pub fn cgroup_oom_kills(&self) -> Option<u64> {
        self.oom_kills.values().map(|(first, last)| last.saturating_sub(*first)).reduce(u64::saturating_add)
    }

    /// The node's count includes the kills in every cgroup. A cgroup's count can miss a child cgroup that has gone.
    pub fn had_no_oom_kill(&self) -> bool {
        let has_one_cgroup = self.oom_kills.len() == 1;
        self.node.oom_kills.is_some() && self.node.oom_kills == self.node_oom_kills_at_start
            || has_one_cgroup && self.cgroup_oom_kills() == Some(0)
    }

    pub fn node_oom_kills(&self) -> u64 {
        self.node.oom_kills.zip(self.node_oom_kills_at_start).map_or(0, |(last, first)| last.saturating_sub(first))
    }
}
