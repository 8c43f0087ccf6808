//! Lists the usage and limit of every resource of the node, its mounts and its workloads.

use std::sync::Arc;

use crate::model::{HashMap, Limit, ProcessId, Resource, Scope, Snapshot, Usage, WorkloadId};

pub fn of(snapshot: &Snapshot) -> Vec<Limit> {
    let mut limits = Vec::new();
    let mut add = |resource, scope, usage: Option<Usage>, process| {
        limits.extend(usage.map(|usage| Limit { resource, scope, usage, process }));
    };
    add(Resource::NodeMemory, Scope::Node, snapshot.node.memory_usage(), None);
    add(Resource::SystemFds, Scope::Node, snapshot.node.fds, None);
    for mount in &snapshot.mounts {
        add(Resource::ShmBytes, Scope::Mount(mount.id.clone()), mount.bytes, None);
        let inodes = mount.inodes.filter(|inodes| !inodes.allows_no_files());
        add(Resource::ShmInodes, Scope::Mount(mount.id.clone()), inodes, None);
    }
    let worst = worst_processes(snapshot);
    for workload in &snapshot.workloads {
        let scope = || Scope::Workload(workload.id.clone());
        let [fds, mappings] = worst.get(&*workload.id).copied().unwrap_or_default();
        for (resource, worst) in [(Resource::OpenFds, fds), (Resource::Mappings, mappings)] {
            add(resource, scope(), worst.map(|(usage, _)| usage), worst.map(|(_, process)| process));
        }
        add(
            Resource::CgroupMemory,
            scope(),
            workload.tightest.as_ref().and_then(|memory| memory.usage(&snapshot.node)),
            None,
        );
    }
    limits
}

type WorstProcess = Option<(Usage, ProcessId)>;

/// Each workload's process that is nearest its descriptor limit, and the one nearest its mapping limit. These limits
/// apply to each process, so a sum would hide the process that is about to fail.
fn worst_processes(snapshot: &Snapshot) -> HashMap<&WorkloadId, [WorstProcess; 2]> {
    let mut worst: HashMap<_, [WorstProcess; 2]> = HashMap::default();
    // Hashing and comparing a workload's names costs more than the rest, and neighbouring pids mostly share them.
    for processes in snapshot.processes.chunk_by(|a, b| Arc::ptr_eq(&a.workload, &b.workload)) {
        let of_workload = worst.entry(&*processes[0].workload).or_default();
        for process in processes {
            let usages = [process.fd_usage(), process.mapping_usage(snapshot.node.max_map_count)];
            for (worst, usage) in of_workload.iter_mut().zip(usages) {
                if let Some(usage) = usage.filter(|usage| worst.is_none_or(|(worst, _)| usage.ratio() > worst.ratio()))
                {
                    *worst = Some((usage, process.id));
                }
            }
        }
    }
    worst
}
