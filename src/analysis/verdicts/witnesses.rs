//! The processes that may have made an object, or may still hand it on.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::{Object, Shape};
use crate::analysis::producers::{Catalogue, ProducerId};
use crate::model::{HashMap, Mount, MountOrigin, Pid, Process, Snapshot, Uid};

/// Python starts its tracker just after its first object.
const NEWER_BY: Duration = Duration::from_secs(2);

/// A process and, if it has exited, the uptime by which it was gone.
pub type Witness<'a> = (&'a Process, Option<Duration>);

pub struct Witnesses<'a> {
    snapshot: &'a Snapshot,
    catalogue: &'a Catalogue,
    by_own_pid: HashMap<Pid, Vec<Witness<'a>>>,
    custodians: RefCell<HashMap<ProducerId, Rc<[Witness<'a>]>>>,
}

impl<'a> Witnesses<'a> {
    pub fn new(snapshot: &'a Snapshot, catalogue: &'a Catalogue) -> Self {
        let mut by_own_pid: HashMap<_, Vec<_>> = HashMap::default();
        for (process, gone) in everyone(snapshot) {
            by_own_pid.entry(process.own_pid).or_default().push((process, gone));
        }
        Self { snapshot, catalogue, by_own_pid, custodians: RefCell::default() }
    }

    pub fn live_creators(&self, object: &Object, born: Duration) -> impl Iterator<Item = &'a Process> {
        self.creators(object, born).filter(|(_, gone)| gone.is_none()).map(|(process, _)| process)
    }

    /// The processes seen that may have made an object born at the uptime `born`.
    pub fn creators(&self, object: &Object, born: Duration) -> impl Iterator<Item = Witness<'a>> {
        // The kernel names a System V segment's creator as shmwarden sees it; a name, as the creator does.
        let (by_kernel, by_name) = match object.shape {
            Shape::Sysv(_) => (object.creator.and_then(|pid| self.snapshot.process_with_pid(pid)), None),
            _ => (None, object.creator.and_then(|pid| self.by_own_pid.get(&pid))),
        };
        let with_that_pid = by_name.into_iter().flatten().copied().chain(by_kernel.map(|process| (process, None)));
        with_that_pid.filter(move |&(process, gone)| {
            was_there(process, gone, born)
                && self.reaches(process, object)
                && self.may_map_library(process, object, born)
        })
    }

    pub fn custodians(&self, object: &Object, born: Duration) -> impl Iterator<Item = &'a Process> {
        self.custodians_at_birth(object, born).filter(|(_, gone)| gone.is_none()).map(|(process, _)| process)
    }

    /// Those that have ended since are included.
    pub fn custodians_at_birth(&self, object: &Object, born: Duration) -> impl Iterator<Item = Witness<'a>> {
        let all = self.custodians_of(object.producer);
        (0..all.len()).map(move |index| all[index]).filter(move |&(process, gone)| {
            self.may_be_owners(process.uid, object) && was_there(process, gone, born) && self.reaches(process, object)
        })
    }

    /// Every custodian of the producer that was seen, whoever's and however new.
    pub fn custodians_of(&self, producer: ProducerId) -> Rc<[Witness<'a>]> {
        let kinds = &self.catalogue.get(producer).custodians;
        let find =
            || everyone(self.snapshot).filter(|(process, _)| kinds.iter().any(|kind| kind.is(process))).collect();
        self.custodians.borrow_mut().entry(producer).or_insert_with(find).clone()
    }

    /// Whether a process of this user may act for the object's owner.
    pub fn may_be_owners(&self, uid: Uid, object: &Object) -> bool {
        // A pod with a user namespace has its volumes id-mapped, so files and processes differ in uid.
        let in_volume = |mount: &Mount| matches!(mount.origin, MountOrigin::PodVolume { .. });
        [0, object.facts.uid].contains(&uid) || self.snapshot.mount(object.id.device).is_some_and(in_volume)
    }

    fn reaches(&self, process: &Process, object: &Object) -> bool {
        // A folder's place is a path that its user chooses, and a container may have the host's
        // mount anywhere. The node's own init is nobody's job.
        let may_go_by_path =
            matches!(object.shape, Shape::Folder(_)) && process.uid == object.facts.uid && process.id.pid != 1;
        let mount = self.snapshot.mount(object.id.device);
        mount.is_none_or(|mount| mount.may_be_used_by(process) || (may_go_by_path && mount.workload.is_none()))
    }

    /// Without this, the host's init would keep every container's `torch_1_…` for ever.
    fn may_map_library(&self, process: &Process, object: &Object, born: Duration) -> bool {
        let Some(bit) = self.catalogue.library_bit(self.catalogue.get(object.producer)) else { return true };
        // Mappings read before the object was born prove nothing.
        self.snapshot
            .inventory
            .holder(process.id)
            .is_none_or(|holder| holder.libraries & bit != 0 || holder.true_at < born)
    }
}

fn everyone(snapshot: &Snapshot) -> impl Iterator<Item = Witness<'_>> {
    let live = snapshot.processes.iter().map(|process| (&**process, None));
    live.chain(snapshot.exited.iter().map(|exit| (&*exit.process, Some(exit.noticed))))
}

/// It is not newer than the object, and had not ended before the object's birth.
fn was_there(process: &Process, gone: Option<Duration>, born: Duration) -> bool {
    process.id.started() <= born + NEWER_BY && gone.is_none_or(|gone| gone >= born)
}
