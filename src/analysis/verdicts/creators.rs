//! Test 4: finds the processes that may have created an object.

use std::time::Duration;

use super::{Object, Shape};
use crate::model::{HashMap, Mount, Pid, Process, Snapshot};
use crate::producers::Catalogue;

/// A process counts as newer than an object only if it started more than this much later. Python starts its resource
/// tracker just after it creates its first object.
const NEWER_MARGIN: Duration = Duration::from_secs(2);

pub fn is_newer(process: &Process, born: Duration) -> bool {
    process.id.started() > born + NEWER_MARGIN
}

/// Whether the object's mount is visible to the process. If that is unknown, the answer is yes.
pub fn has_mount_of(process: &Process, object: &Object, snapshot: &Snapshot) -> bool {
    let (device, connections) = (object.id.device, snapshot.inventory.connections.get(&process.id));
    // A program chooses the path of a folder, and a container may have the mount under any path.
    let has_mount_at_other_path = || {
        connections.is_some_and(|connections| connections.mounts.as_ref().is_none_or(|mounts| mounts.contains(&device)))
    };
    let may_have_host_mount = || {
        connections.is_none()
            && process.uid == object.facts.uid
            && snapshot.mount(device).is_some_and(|mount| mount.workload.is_none())
    };
    snapshot.mount(device).is_none_or(|mount| mount.may_be_used_by(process))
        || connections.is_some_and(|connections| connections.shm.may_be(device))
        || (matches!(object.shape, Shape::Folder(_)) && (has_mount_at_other_path() || may_have_host_mount()))
}

/// Whether the process has permission to open the object. `None` if its credentials were not read.
pub fn has_permission(process: &Process, object: &Object, snapshot: &Snapshot) -> Option<bool> {
    let is_id_mapped = snapshot.mount(object.id.device).is_some_and(Mount::may_be_id_mapped);
    if is_id_mapped || object.facts.mode & 0o066 != 0 {
        return Some(true);
    }
    snapshot.inventory.connections.get(&process.id).map(|connections| connections.can_act_as(object.facts.uid))
}

#[derive(Clone, Copy)]
pub struct Creator<'a> {
    pub process: &'a Process,
    /// The uptime at which its exit was noticed. `None` while it runs.
    pub ended: Option<Duration>,
}

pub struct Creators<'a> {
    snapshot: &'a Snapshot,
    catalogue: &'a Catalogue,
    by_own_pid: HashMap<Pid, Vec<Creator<'a>>>,
}

impl<'a> Creators<'a> {
    pub fn new(snapshot: &'a Snapshot, catalogue: &'a Catalogue) -> Self {
        let live = snapshot.processes.iter().map(|process| Creator { process, ended: None });
        let exited = snapshot.exited.iter().map(|exit| Creator { process: &exit.process, ended: Some(exit.noticed) });
        let mut by_own_pid: HashMap<_, Vec<_>> = HashMap::default();
        for creator in live.chain(exited) {
            by_own_pid.entry(creator.process.own_pid).or_default().push(creator);
        }
        Self { snapshot, catalogue, by_own_pid }
    }

    /// The known processes, live or exited, that may have created an object at the uptime `born`.
    pub fn of(&self, object: &Object, born: Duration) -> Vec<Creator<'a>> {
        // The kernel reports a System V creator's pid in shmwarden's PID namespace. The pid in a file name is in the
        // creator's own namespace.
        let (by_kernel, by_name) = match object.shape {
            Shape::Sysv(_) => (object.creator.and_then(|pid| self.snapshot.process_with_pid(pid)), None),
            _ => (None, object.creator.and_then(|pid| self.by_own_pid.get(&pid))),
        };
        let by_kernel = by_kernel.map(|process| Creator { process, ended: None });
        let may_have_created = |&Creator { process, ended }: &Creator| {
            !is_newer(process, born)
                && ended.is_none_or(|ended| ended >= born)
                && has_mount_of(process, object, self.snapshot)
                && self.may_map_library(process, object, born)
        };
        by_name.into_iter().flatten().copied().chain(by_kernel).filter(may_have_created).collect()
    }

    /// Whether the process may map the producer's library. Without this test, the host's init (pid 1) would count as
    /// the creator of every container's `torch_1_…`, which would never be removed.
    fn may_map_library(&self, process: &Process, object: &Object, born: Duration) -> bool {
        let producer = self.catalogue.get(object.producer);
        let is_decisive = !producer.links_statically || process.id.pid == 1;
        let Some(bits) = producer.creator_bits.filter(|_| is_decisive) else {
            return true;
        };
        // Mappings read before the object was born prove nothing.
        let holder = self.snapshot.inventory.holder(process.id);
        holder.is_none_or(|holder| holder.libraries & bits != 0 || holder.valid_at < born)
    }
}
