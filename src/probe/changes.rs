//! Tells whether the latest readings differ from a snapshot, so that a quiet node needs no new snapshot.

use std::sync::Arc;

use super::node_reader::NodeReader;
use crate::model::{CgroupMemory, Mount, Node, Process, Snapshot, Usage, Workload};

/// Memory is never quite still, even in an idle daemon. A smaller change than this is left for a later snapshot.
const MEMORY_NOISE_BYTES: u64 = 1 << 20;
/// The same for the node's memory and open files, as a fraction of what is still free.
const NODE_NOISE_DIVISOR: u64 = 1000;

pub fn has_changed(now: &NodeReader, then: &Snapshot) -> bool {
    let (tracked, workloads) = (&now.processes.tracked, &now.workloads.list);
    let is_same = is_same_node(&now.node, &then.node)
        && now.processes.unread == then.view.unread_processes
        && now.mounts.iter().count() == then.mounts.len()
        && now.mounts.iter().all(|mount| then.mounts.iter().any(|then| is_same_mount(mount, then)))
        && workloads.len() == then.workloads.len()
        && workloads.iter().zip(&then.workloads).all(|(now, then)| is_same_workload(now, then))
        && tracked.len() == then.processes.len()
        && tracked.iter().zip(&then.processes).all(|(now, then)| is_same_process(&now.process, then));
    !is_same
}

fn is_same_node(now: &Node, then: &Node) -> bool {
    let is_same = |now: Option<Usage>, then: Option<Usage>| match now.zip(then) {
        Some((now, then)) => now.limit == then.limit && now.used.abs_diff(then.used) <= now.free() / NODE_NOISE_DIVISOR,
        None => now == then,
    };
    is_same(now.memory_usage(), then.memory_usage())
        && is_same(now.fds, then.fds)
        && (now.max_map_count, now.oom_kills) == (then.max_map_count, then.oom_kills)
}

/// Replacing files one for one moves only the change time, which no report shows.
fn is_same_mount(now: &Mount, then: &Mount) -> bool {
    now.device == then.device && *then == Mount { changed: then.changed, ..now.clone() }
}

fn is_same_workload(now: &Workload, then: &Workload) -> bool {
    let is_same =
        |now: &Option<Arc<CgroupMemory>>, then: &Option<Arc<CgroupMemory>>| match now.as_ref().zip(then.as_ref()) {
            Some((now, then)) => {
                let CgroupMemory { unreclaimable_bytes, locked_bytes, .. } = **then;
                is_noise(now.unreclaimable_bytes, unreclaimable_bytes)
                    && **then == CgroupMemory { unreclaimable_bytes, locked_bytes, ..CgroupMemory::clone(now) }
            }
            None => now == then,
        };
    now.id == then.id && is_same(&now.memory, &then.memory) && is_same(&now.tightest, &then.tightest)
}

fn is_same_process(now: &Arc<Process>, then: &Arc<Process>) -> bool {
    Arc::ptr_eq(now, then) || {
        let Process { resident_bytes, virtual_bytes, .. } = **then;
        is_noise(now.resident_bytes, resident_bytes)
            && is_noise(now.virtual_bytes, virtual_bytes)
            && **then == Process { resident_bytes, virtual_bytes, ..Process::clone(now) }
    }
}

fn is_noise(now: u64, then: u64) -> bool {
    now.abs_diff(then) < MEMORY_NOISE_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::WallTime;

    #[test]
    fn any_change_of_a_process_counts_except_a_little_memory() {
        let then = Arc::new(Process { open_fds: Some(7), mappings: Some(50), ..Process::default() });
        let is_same = |change: fn(&mut Process)| {
            let mut now = Process::clone(&then);
            change(&mut now);
            is_same_process(&now.into(), &then)
        };
        assert!(is_same(|_| {}) && is_same(|process| process.resident_bytes += 100_000));
        assert!(!is_same(|process| process.resident_bytes += 1 << 20));
        assert!(!is_same(|process| process.open_fds = Some(8)));
        assert!(!is_same(|process| process.mappings = Some(51)));
        assert!(!is_same(|process| process.open_fds_limit = Some(7)));
    }

    #[test]
    fn a_mount_has_changed_only_if_more_than_its_change_time_has() {
        let mount = |used, changed| Mount {
            bytes: Some(Usage { used, limit: 9 }),
            changed: WallTime(changed),
            ..Mount::default()
        };
        assert!(is_same_mount(&mount(1, 5), &mount(1, 4)));
        assert!(!is_same_mount(&mount(2, 4), &mount(1, 4)));
    }

    #[test]
    fn the_less_memory_is_free_the_smaller_a_change_that_counts() {
        let node = |used| Node { memory: Some(Usage { used, limit: 1_000_000 }), ..Node::default() };
        assert!(is_same_node(&node(100_500), &node(100_000)));
        assert!(!is_same_node(&node(900_500), &node(900_000)));
        assert!(!is_same_node(&Node { oom_kills: Some(1), ..node(0) }, &node(0)));
    }

    #[test]
    fn an_oom_kill_or_shared_memory_in_a_cgroup_is_a_change() {
        let workload = |memory: CgroupMemory| Workload { tightest: Some(memory.into()), ..Workload::default() };
        let is_same = |memory| is_same_workload(&workload(memory), &workload(CgroupMemory::default()));
        assert!(is_same(CgroupMemory { unreclaimable_bytes: 4096, ..CgroupMemory::default() }));
        assert!(!is_same(CgroupMemory { shared_bytes: 4096, ..CgroupMemory::default() }));
        assert!(!is_same(CgroupMemory { oom_kills: Some(1), ..CgroupMemory::default() }));
    }
}
