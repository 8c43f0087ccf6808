//! The memory of a cgroup and of the node.

use std::sync::Arc;

use super::Usage;

/// The memory of a cgroup and its descendants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CgroupMemory {
    pub path: Arc<str>,
    pub limit_bytes: Option<u64>,
    /// Resident memory that dropping caches cannot free. It includes tmpfs, but not the page cache.
    pub unreclaimable_bytes: u64,
    /// The part of `unreclaimable_bytes` that is shared memory.
    pub shared_bytes: u64,
    /// The part of `unreclaimable_bytes` that cannot be swapped out: locked pages and, on v2, kernel memory.
    pub locked_bytes: u64,
    pub swap_used_bytes: u64,
    pub swap_limit_bytes: Option<u64>,
    /// Processes killed here by any OOM killer.
    pub oom_kills: Option<u64>,
    /// Whether `oom_kills` excludes descendant cgroups, as it does on v1, and on v2 with `memory_localevents`.
    pub oom_kills_are_local: bool,
}

impl CgroupMemory {
    /// How near the cgroup is to an OOM kill. The limit includes the swap that the cgroup may still use.
    pub fn usage(&self, node: &Node) -> Option<Usage> {
        let swap_allowed = self.swap_limit_bytes.map_or(u64::MAX, |limit| limit.saturating_sub(self.swap_used_bytes));
        let swap_left = swap_allowed.min(node.swap.map_or(0, Usage::free));
        // If over half of the usage is locked, count only as much free swap as the unlocked memory could fill.
        // Otherwise count all of it.
        let swappable = self.unreclaimable_bytes.saturating_sub(self.locked_bytes);
        let swap_left =
            if self.locked_bytes > swappable + self.swap_used_bytes { swap_left.min(swappable) } else { swap_left };
        Some(Usage {
            used: self.unreclaimable_bytes + self.swap_used_bytes,
            limit: self.limit_bytes? + self.swap_used_bytes + swap_left,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// RAM. Only memory that cannot be reclaimed counts as used.
    pub memory: Option<Usage>,
    /// The part of the used memory that is shared memory.
    pub shared_bytes: Option<u64>,
    pub swap: Option<Usage>,
    /// Open files of the whole system against `fs.file-max`.
    pub fds: Option<Usage>,
    pub max_map_count: Option<u64>,
    pub oom_kills: Option<u64>,
}

impl Node {
    /// How near the node is to an OOM kill: RAM and swap together.
    pub fn memory_usage(&self) -> Option<Usage> {
        let (memory, swap) = (self.memory?, self.swap.unwrap_or_default());
        Some(Usage { used: memory.used + swap.used, limit: memory.limit + swap.limit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locked_pages_cannot_use_swap() {
        let node = Node { swap: Some(Usage { used: 0, limit: 1000 }), ..Node::default() };
        let limit = |locked_bytes| {
            let memory =
                CgroupMemory { limit_bytes: Some(100), unreclaimable_bytes: 90, locked_bytes, ..Default::default() };
            memory.usage(&node).unwrap().limit
        };
        assert_eq!([limit(0), limit(80)], [1100, 110]);
    }
}
