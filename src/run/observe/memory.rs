//! The limits that the job shares: its memory cgroup, and the node's memory and open files.

use std::time::Instant;

use super::climb::Climb;
use crate::model::{HashMap, Node};
use crate::probe::{self, Cgroups, Hierarchy};

pub struct Memory {
    cgroups: Cgroups,
    pub node: Node,
    pub cgroup_memory: Climb,
    /// The shared part of the cgroup's memory at its peak.
    pub shared_bytes: Option<u64>,
    pub node_memory: Climb,
    pub system_fds: Climb,
    /// For each of the job's cgroups, its count of OOM kills at first and at last.
    oom_kills: HashMap<String, (u64, u64)>,
    node_oom_kills_at_start: Option<u64>,
}

impl Memory {
    pub fn new() -> Self {
        let (mut cgroups, node) = (Cgroups::default(), probe::node::read());
        cgroups.hierarchy = Hierarchy::find(None);
        Self {
            cgroups,
            node_oom_kills_at_start: node.oom_kills,
            node,
            cgroup_memory: Climb::default(),
            shared_bytes: None,
            node_memory: Climb::default(),
            system_fds: Climb::default(),
            oom_kills: HashMap::default(),
        }
    }

    /// `paths` are the cgroups of the job's processes.
    pub fn look<'a>(&mut self, paths: impl Iterator<Item = &'a str>) {
        let now = Instant::now();
        self.node = probe::node::read();
        if let Some(usage) = self.node.memory_usage() {
            self.node_memory.note(usage, now);
        }
        if let Some(usage) = self.node.fds {
            self.system_fds.note(usage, now);
        }

        self.cgroups.begin_pass(probe::now().uptime, true);
        let mut limited = Vec::new();
        for path in paths.collect::<std::collections::BTreeSet<_>>() {
            if let Some(kills) = self.cgroups.memory(path).and_then(|memory| memory.oom_kills) {
                self.oom_kills.entry(path.into()).or_insert((kills, kills)).1 = kills;
            }
            limited.extend(self.cgroups.limited_above(path));
        }
        let usages = limited.iter().filter_map(|memory| Some((memory.usage(&self.node)?, memory.shared_bytes)));
        if let Some((usage, shared_bytes)) = usages.min_by_key(|(usage, _)| usage.free())
            && self.cgroup_memory.note(usage, now)
        {
            self.shared_bytes = Some(shared_bytes);
        }
    }

    /// Processes killed for lack of memory in the job's cgroups since it started, if those tell.
    pub fn oom_kills(&self) -> Option<u64> {
        self.oom_kills.values().map(|(first, last)| last.saturating_sub(*first)).reduce(u64::saturating_add)
    }

    pub fn node_oom_kills(&self) -> u64 {
        self.node.oom_kills.zip(self.node_oom_kills_at_start).map_or(0, |(last, first)| last.saturating_sub(first))
    }
}
