//! Test 5: an object is kept until there is evidence that no live custodian can know its name.
//!
//! A custodian is a live process that does not hold an object but may still pass its name to another process, such as
//! `torch_shm_manager`. Its own uid, mount and workload are not evidence, since each can differ from its clients'.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::creators::{Creator, has_mount_of, has_permission, is_newer};
use super::evidence::Evidence;
use super::history::ObjectRecord;
use super::jobs::{self, Job, Role, descriptors_of};
use super::{Object, Shape};
use crate::model::{Device, HashMap, HashSet, Holder, Process, ProcessId, Snapshot, Uid};
use crate::producers::{Catalogue, Custodians, ProducerId};

/// A birth time can be wrong by this much, since a smaller step of the wall clock is not detected.
const MAX_BIRTH_ERROR: Duration = Duration::from_millis(500);

/// Why a custodian cannot know an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Exclusion {
    /// The custodian started too late to have been told of the object.
    Newer,
    /// All connections of the object's holders were read, and none led to the custodian.
    NotConnected,
    /// The custodian was asleep when the object was created.
    Idle,
    /// No process of the custodian's job can open the object.
    NoAccess,
}

/// An object's device, uid and mode, and whether it is a folder. These decide which processes can open it.
type AccessKey = (Device, Uid, u16, bool);

pub struct CustodianCheck<'a> {
    snapshot: &'a Snapshot,
    catalogue: &'a Catalogue,
    jobs: RefCell<HashMap<ProducerId, Rc<[Job<'a>]>>>,
    access: RefCell<HashMap<(ProcessId, Role, AccessKey), bool>>,
    /// Whether all the PyTorch and Python processes that use a mount are in one PID namespace.
    has_unique_pids: RefCell<HashMap<Device, bool>>,
    /// Objects with equal evidence share one copy.
    evidence: RefCell<HashSet<Arc<Evidence>>>,
}

impl<'a> CustodianCheck<'a> {
    pub fn new(snapshot: &'a Snapshot, catalogue: &'a Catalogue) -> Self {
        let (jobs, access, has_unique_pids, evidence) = Default::default();
        Self { snapshot, catalogue, jobs, access, has_unique_pids, evidence }
    }

    /// Returns why each custodian cannot know the object. The error is the first custodian that may know it.
    pub fn check(
        &self,
        object: &Object,
        record: &ObjectRecord,
    ) -> Result<Vec<(&'a Process, Exclusion)>, (ProcessId, Role)> {
        let jobs = self.jobs_of(object);
        let jobs = jobs.iter().filter(|job| job.role != Role::Untracked || may_be_child(job, record));
        jobs.map(|job| Ok((job.custodian, self.exclusion(job, object, record).ok_or((job.custodian.id, job.role))?)))
            .collect()
    }

    fn exclusion(&self, job: &Job, object: &Object, record: &ObjectRecord) -> Option<Exclusion> {
        let (Evidence { connected, pipes, idle }, id) = (&*record.evidence, job.custodian.id);
        let is_too_late = match job.role {
            Role::Manager => is_newer(job.custodian, record.born_uptime()),
            // Once no process knows an object's name, no later process can learn it.
            _ if record.unneeded_since.is_some_and(|since| id.started() > since.get()) => true,
            // A job restarts a killed tracker, so every member must be newer than the object, not only the tracker.
            _ => {
                matches!(self.catalogue.get(object.producer).custodians, Custodians::PythonTracker { inherited: true })
                    && job.members.len() > 1
                    && job.has_no_dead_parent
                    && job.members.iter().all(|member| is_newer(member, record.born_uptime()))
            }
        };
        let was_connected = connected.contains(&id) || job.pipes.iter().any(|pipe| pipes.contains(pipe));
        match () {
            _ if is_too_late => Some(Exclusion::Newer),
            _ if was_connected => None,
            _ if record.connections_seen_at.is_some_and(|seen_at| id.started() < seen_at.get()) => {
                Some(Exclusion::NotConnected)
            }
            _ if idle.as_ref().is_some_and(|idle| idle.contains(&id)) => Some(Exclusion::Idle),
            _ => (!self.can_open(job, object)).then_some(Exclusion::NoAccess),
        }
    }

    /// Adds what this snapshot shows to the object's evidence.
    pub fn observe(&self, object: &Object, record: &mut ObjectRecord, holders: &[&Holder], creators: &[Creator]) {
        // For other producers, connections prove nothing: any program may open their objects without a custodian.
        let custodians = &self.catalogue.get(object.producer).custodians;
        if !matches!(custodians, Custodians::TorchManager | Custodians::PythonTracker { inherited: true }) {
            return;
        }
        let (jobs, mut evidence) = (self.jobs_of(object), Evidence::clone(&record.evidence));
        let was_read_after_mappings = |holder: &&&Holder| {
            self.snapshot
                .inventory
                .connections
                .get(&holder.id)
                .is_some_and(|connections| connections.read_at >= holder.read_at)
        };
        let slept_through_birth =
            |job: &Job| job.idle_since.is_some_and(|since| since + MAX_BIRTH_ERROR < record.born_uptime());
        let is_creators_job = |job: &Job| {
            let open = creators.iter().filter_map(|creator| descriptors_of(creator.process.id, self.snapshot));
            open.into_iter().any(|open| job.has_client(open))
        };
        let mut connections_seen_at = record.connections_seen_at;
        let holders_read = holders.iter().filter(was_read_after_mappings).map(|holder| holder.id);
        for id in holders_read.chain(self.certain_creator(object, record, creators)) {
            let Some(open) = descriptors_of(id, self.snapshot) else { continue };
            // PyTorch closes a tensor's descriptor, so a holder that has the file open is some other reader.
            if *custodians == Custodians::TorchManager && (open.servers.is_none() || open.files.contains(&object.id)) {
                continue;
            }
            let own_jobs = || jobs.iter().filter(|job| job.role != Role::Untracked && job.has_client(open));
            for job in own_jobs() {
                add_new(&mut evidence.connected, [job.custodian.id]);
                add_new(&mut evidence.pipes, job.pipes.iter().copied().filter(|pipe| open.write_pipes.contains(pipe)));
                // The connections are complete only if one leads to a custodian that can have been told of the object.
                if !is_newer(job.custodian, record.born_uptime()) && !slept_through_birth(job) {
                    connections_seen_at =
                        connections_seen_at.max(Some(self.snapshot.inventory.connections[&id].read_at.into()));
                }
            }
            // A holder outside the creator's job may have opened the object by its path.
            if !own_jobs().any(is_creators_job) {
                add_new(
                    &mut evidence.connected,
                    jobs.iter().filter(|job| is_creators_job(job)).map(|job| job.custodian.id),
                );
            }
        }
        if holders.is_empty() && evidence.idle.is_none() {
            // A creator may have been stopped after telling its custodian and before creating the file.
            let idle =
                jobs.iter().filter(|job| record.is_birth_certain && slept_through_birth(job) && !is_creators_job(job));
            evidence.idle = Some(idle.map(|job| job.custodian.id).collect());
        }
        record.connections_seen_at = connections_seen_at;
        if evidence != *record.evidence {
            let mut shared = self.evidence.borrow_mut();
            record.evidence = shared.get(&evidence).cloned().unwrap_or_else(|| evidence.into());
            shared.insert(record.evidence.clone());
        }
    }

    /// The object's creator, if it is certain. The creator has held the object, so its connections count as a holder's.
    /// `None` if a short-lived, unseen process in another PID namespace may have had the same pid.
    fn certain_creator(&self, object: &Object, record: &ObjectRecord, creators: &[Creator]) -> Option<ProcessId> {
        let &[Creator { process, ended: None }] = creators else { return None };
        let (snapshot, born) = (self.snapshot, record.born_uptime());
        let connections = snapshot.inventory.connections.get(&process.id)?;
        let has_unique_pids = || {
            let processes = snapshot.processes.iter().chain(snapshot.exited.iter().map(|exit| &exit.process));
            let may_create = processes.filter(|other| snapshot.inventory.connections.contains_key(&other.id));
            let on_mount = may_create.filter(|other| has_mount_of(other, object, snapshot));
            let namespaces: HashSet<_> = on_mount.map(|other| other.pid_namespace).collect();
            namespaces.len() == 1 && !namespaces.contains(&None)
        };
        let is_certain = record.is_birth_certain
            && born >= snapshot.watched_since
            && process.id.started() < born
            && connections.valid_at > born + MAX_BIRTH_ERROR
            && *self.has_unique_pids.borrow_mut().entry(object.id.device).or_insert_with(has_unique_pids);
        is_certain.then_some(process.id)
    }

    fn can_open(&self, job: &Job, object: &Object) -> bool {
        let (snapshot, facts) = (self.snapshot, object.facts);
        let can_open = |process: &Process, if_unread: bool| {
            has_mount_of(process, object, snapshot) && has_permission(process, object, snapshot).unwrap_or(if_unread)
        };
        let any_member = || {
            job.members.iter().any(|member| can_open(member, true))
                || job.descendants.iter().any(|task| can_open(task, [0, facts.uid].contains(&task.uid)))
        };
        let key = (object.id.device, facts.uid, facts.mode, matches!(object.shape, Shape::Folder(_)));
        *self.access.borrow_mut().entry((job.custodian.id, job.role, key)).or_insert_with(any_member)
    }

    fn jobs_of(&self, object: &Object) -> Rc<[Job<'a>]> {
        let find = || jobs::find(&self.catalogue.get(object.producer).custodians, self.snapshot, self.catalogue).into();
        self.jobs.borrow_mut().entry(object.producer).or_insert_with(find).clone()
    }
}

/// Python passes a lock only to a child process that starts after the lock was created.
fn may_be_child(job: &Job, record: &ObjectRecord) -> bool {
    job.custodian.id.started() + MAX_BIRTH_ERROR >= record.born_uptime() || !record.is_birth_certain
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
