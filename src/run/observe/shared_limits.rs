//! Samples the limits that the job shares with others: its memory cgroup, and the node's memory and open files.

use std::time::Instant;

use super::peak::PeakTracker;
use crate::model::{HashMap, Node};
use crate::probe::{self, Cgroups, Hierarchy};

pub struct SharedLimits {
    cgroups: Cgroups,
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
        Self {
            cgroups,
            node_oom_kills_at_start: node.oom_kills,
            node,
            cgroup_memory: PeakTracker::default(),
            cgroup_shared_bytes: None,
            node_memory: PeakTracker::default(),
            system_fds: PeakTracker::default(),
            oom_kills: HashMap::default(),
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
        for path in paths.collect::<std::collections::BTreeSet<_>>() {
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
