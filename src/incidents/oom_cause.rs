//! Decides whether an OOM kill was due to a cgroup's limit or to the node's memory.

use crate::model::{Cause, Usage};

/// A node counts as out of memory from this ratio on. It is well below 1, since usage can grow a lot
/// between the last reading and the kill.
const NODE_FULL_RATIO: f64 = 0.8;

/// Both arguments are peaks from shortly before the kill. `cgroup` is `None` if the victim had no
/// memory limit, and `node` is `None` if the node's memory could not be read.
pub fn classify_oom(node: Option<Usage>, cgroup: Option<Usage>) -> Cause {
    let node_is_fuller = |cgroup: Usage| is_node_full(node) && node.is_some_and(|node| node.ratio() >= cgroup.ratio());
    if cgroup.is_none_or(node_is_fuller) { Cause::NodeMemory } else { Cause::MemoryLimit }
}

pub fn is_node_full(node: Option<Usage>) -> bool {
    node.is_some_and(|node| node.ratio() >= NODE_FULL_RATIO)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_is_the_cause_without_a_limit_or_when_it_is_full_and_fuller_than_the_cgroup() {
        let percent = |used: Option<u64>| used.map(|used| Usage { used, limit: 100 });
        for (node, cgroup, cause) in [
            (None, None, Cause::NodeMemory),
            (Some(10), None, Cause::NodeMemory),
            (Some(80), Some(50), Cause::NodeMemory),
            (Some(79), Some(50), Cause::MemoryLimit),
            (Some(95), Some(99), Cause::MemoryLimit),
            (None, Some(10), Cause::MemoryLimit),
        ] {
            assert_eq!(classify_oom(percent(node), percent(cgroup)), cause, "node {node:?}, cgroup {cgroup:?}");
        }
    }
}
