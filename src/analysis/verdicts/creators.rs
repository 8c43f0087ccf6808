//! Test 4: the processes that may have made an object.

use std::time::Duration;

use super::{Object, Shape};
use crate::model::{HashMap, MountOrigin, Pid, Process, Snapshot};
use crate::producers::Catalogue;

/// Python starts its tracker just after its first object.
const NEWER_BY: Duration = Duration::from_secs(2);

pub fn is_newer(process: &Process, born: Duration) -> bool {
    process.id.started() > born + NEWER_BY
}

/// Whether the object's name can mean something to the process. Errs toward yes.
pub fn has_mount_of(process: &Process, object: &Object, snapshot: &Snapshot) -> bool {
    let (device, read) = (object.id.device, snapshot.inventory.connections.get(&process.id));
    // A folder's place is a path that its user chooses, and a container may have the mount anywhere.
    let has_it_elsewhere =
        || read.is_some_and(|read| read.mounts.as_ref().is_none_or(|mounts| mounts.contains(&device)));
    let may_have_hosts = || {
        read.is_none()
            && process.uid == object.facts.uid
            && snapshot.mount(device).is_some_and(|one| one.workload.is_none())
    };
    snapshot.mount(device).is_none_or(|mount| mount.may_be_used_by(process))
        || read.is_some_and(|read| read.shm.may_be(device))
        || (matches!(object.shape, Shape::Folder(_)) && (has_it_elsewhere() || may_have_hosts()))
}

/// Whether the process may open the object, if it has the mount. `None` if its credentials were not read.
pub fn has_permission(process: &Process, object: &Object, snapshot: &Snapshot) -> Option<bool> {
    // A pod with a user namespace has its volumes id-mapped, so files and processes differ in uid.
    let in_volume =
        snapshot.mount(object.id.device).is_some_and(|one| matches!(one.origin, MountOrigin::PodVolume { .. }));
    if in_volume || object.facts.mode & 0o066 != 0 {
        return Some(true);
    }
    snapshot.inventory.connections.get(&process.id).map(|read| read.can_act_as(object.facts.uid))
}

#[derive(Clone, Copy)]
pub struct Creator<'a> {
    pub process: &'a Process,
    /// The uptime by which it was gone.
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

    /// The processes seen that may have made an object born at the uptime `born`.
    pub fn of(&self, object: &Object, born: Duration) -> Vec<Creator<'a>> {
        // The kernel names a System V segment's creator as shmwarden sees it; a name, as the creator does.
        let (by_kernel, by_name) = match object.shape {
            Shape::Sysv(_) => (object.creator.and_then(|pid| self.snapshot.process_with_pid(pid)), None),
            _ => (None, object.creator.and_then(|pid| self.by_own_pid.get(&pid))),
        };
        let by_kernel = by_kernel.map(|process| Creator { process, ended: None });
        let may_have = |&Creator { process, ended }: &Creator| {
            !is_newer(process, born)
                && ended.is_none_or(|ended| ended >= born)
                && has_mount_of(process, object, self.snapshot)
                && self.may_map_library(process, object, born)
        };
        by_name.into_iter().flatten().copied().chain(by_kernel).filter(may_have).collect()
    }

    /// Without this, the host's init would keep every container's `torch_1_…` for ever.
    fn may_map_library(&self, process: &Process, object: &Object, born: Duration) -> bool {
        let producer = self.catalogue.get(object.producer);
        let can_be_told = !producer.links_statically || process.id.pid == 1;
        let Some(bits) = self.catalogue.library_bits(&producer.creator_libraries).filter(|_| can_be_told) else {
            return true;
        };
        // Mappings read before the object was born prove nothing.
        let holder = self.snapshot.inventory.holder(process.id);
        holder.is_none_or(|holder| holder.libraries & bits != 0 || holder.true_at < born)
    }
}
