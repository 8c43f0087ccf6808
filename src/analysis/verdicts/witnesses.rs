//! The processes that may have made an object, or may still hand it on.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::{Object, Shape};
use crate::analysis::producers::{Catalogue, ProducerId};
use crate::model::{HashMap, Pid, Process, Snapshot};

/// Python starts its tracker just after its first object.
const NEWER_BY: Duration = Duration::from_secs(2);

pub struct Witnesses<'a> {
    snapshot: &'a Snapshot,
    catalogue: &'a Catalogue,
    /// Live and recently exited processes, each with the uptime by which it was gone.
    by_own_pid: HashMap<Pid, Vec<(&'a Process, Option<Duration>)>>,
    custodians: RefCell<HashMap<ProducerId, Rc<[&'a Process]>>>,
}

impl<'a> Witnesses<'a> {
    pub fn new(snapshot: &'a Snapshot, catalogue: &'a Catalogue) -> Self {
        let live = snapshot.processes.iter().map(|process| (&**process, None));
        let mut by_own_pid: HashMap<_, Vec<_>> = HashMap::default();
        for (process, gone) in live.chain(snapshot.exited.iter().map(|exit| (&*exit.process, Some(exit.noticed)))) {
            by_own_pid.entry(process.own_pid).or_default().push((process, gone));
        }
        Self { snapshot, catalogue, by_own_pid, custodians: RefCell::default() }
    }

    pub fn live_creators(&self, object: &Object, born: Duration) -> impl Iterator<Item = &'a Process> {
        self.creators(object, born).filter(|(_, gone)| gone.is_none()).map(|(process, _)| process)
    }

    /// The processes seen that may have made an object born at the uptime `born`.
    pub fn creators(&self, object: &Object, born: Duration) -> impl Iterator<Item = (&'a Process, Option<Duration>)> {
        // The kernel names a System V segment's creator as shmwarden sees it; a name, as the creator does.
        let (by_kernel, by_name) = match object.shape {
            Shape::Sysv(_) => (object.creator.and_then(|pid| self.snapshot.process_with_pid(pid)), None),
            _ => (None, object.creator.and_then(|pid| self.by_own_pid.get(&pid))),
        };
        let with_that_pid = by_name.into_iter().flatten().copied().chain(by_kernel.map(|process| (process, None)));
        with_that_pid.filter(move |&(process, gone)| {
            self.could_know(process, object, born)
                && gone.is_none_or(|gone| gone >= born)
                && self.may_map_library(process, object, born)
        })
    }

    pub fn custodians(&self, object: &Object, born: Duration) -> impl Iterator<Item = &'a Process> {
        let all = self.custodians_of(object.producer);
        let relevant = move |process: &&Process| {
            [0, object.facts.uid].contains(&process.uid) && self.could_know(process, object, born)
        };
        (0..all.len()).map(move |index| all[index]).filter(relevant)
    }

    /// Every live custodian of the producer, whoever's and however new.
    pub fn custodians_of(&self, producer: ProducerId) -> Rc<[&'a Process]> {
        let find = || {
            let kinds = &self.catalogue.get(producer).custodians;
            let processes = self.snapshot.processes.iter().map(|process| &**process);
            processes.filter(|process| kinds.iter().any(|kind| kind.is(process))).collect()
        };
        self.custodians.borrow_mut().entry(producer).or_insert_with(find).clone()
    }

    /// It can reach the object's mount, and is not newer than the object.
    fn could_know(&self, process: &Process, object: &Object, born: Duration) -> bool {
        let mount = self.snapshot.mount(object.id.device);
        process.id.started() <= born + NEWER_BY && mount.is_none_or(|mount| mount.may_be_used_by(process))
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
