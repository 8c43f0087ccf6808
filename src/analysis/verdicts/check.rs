//! Runs tests 1 to 6 of `docs/safety.md` on one object at a time.

use std::sync::Arc;
use std::time::Duration;

use super::creators::{Creator, Creators, has_permission};
use super::custodians::{CustodianCheck, Exclusion};
use super::history::{ObjectHistory, ObjectRecord};
use super::jobs::{Role, descriptors_of};
use super::{Candidate, KernelAnswer, Object, Reason};
use crate::analysis::policy::{self, Decision, Policy, RuleId, RuleInput};
use crate::model::{Device, HashMap, Holder, Mount, MountOrigin, Process, Segment, Snapshot, WorkloadId};
use crate::producers::{Catalogue, Collected};

/// These programs share mounts with a virtual machine, as under Kata, or with gVisor. /proc does not show the processes
/// inside either.
pub const FILE_SERVERS: [&str; 2] = ["virtiofsd", "runsc-gofer"];

/// The live custodians that cannot know an object, each with the evidence for that.
type Excluded<'a> = Vec<(&'a Process, Exclusion)>;

pub struct Checked {
    pub result: Result<Candidate, Reason>,
    /// See [`Judgement::is_needed`](super::Judgement::is_needed).
    pub is_needed: bool,
    pub workload: Option<Arc<WorkloadId>>,
}

pub struct OrphanCheck<'a> {
    snapshot: &'a Snapshot,
    catalogue: &'a Catalogue,
    policy: &'a Policy,
    history: &'a ObjectHistory,
    creators: Creators<'a>,
    custodians: CustodianCheck<'a>,
    pressures: HashMap<Device, f64>,
    file_servers: Vec<&'a Process>,
}

impl<'a> OrphanCheck<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        catalogue: &'a Catalogue,
        policy: &'a Policy,
        history: &'a ObjectHistory,
    ) -> Self {
        let (creators, custodians) = (Creators::new(snapshot, catalogue), CustodianCheck::new(snapshot, catalogue));
        let pressures = snapshot.mounts.iter().map(|mount| (mount.device, policy::pressure(mount, snapshot))).collect();
        let processes = snapshot.processes.iter().map(|process| &**process);
        let file_servers =
            processes.filter(|process| FILE_SERVERS.iter().any(|program| process.runs(program))).collect();
        Self { snapshot, catalogue, policy, history, creators, custodians, pressures, file_servers }
    }

    /// Runs the tests and updates the object's history.
    pub fn run(&self, object: &Object) -> Checked {
        let checked = self.history.update(object, |record| {
            let unneeded = self.nobody_needs(object, record);
            let is_needed = unneeded.is_err();
            let result = self.run_tests(object, record, unneeded);
            Checked { result, is_needed, workload: self.workload(object, record).cloned() }
        });
        checked.unwrap_or(Checked {
            result: Err(Reason::Kernel(KernelAnswer::Changed)),
            is_needed: true,
            workload: None,
        })
    }

    /// Tests 3 to 5.
    fn nobody_needs(&self, object: &Object, record: &mut ObjectRecord) -> Result<Excluded<'a>, Reason> {
        let holders: Vec<_> =
            self.members(object).flat_map(|member| self.snapshot.inventory.holders_of(member)).collect();
        let creators = self.creators.of(object, record.born_uptime());
        self.observe(object, record, &holders, &creators);
        self.no_holder(object)?;
        let excluded = self.no_custodian(object, record);
        self.creator_gone(&creators, excluded.as_deref().unwrap_or_default()).and(excluded)
    }

    fn run_tests(
        &self,
        object: &Object,
        record: &mut ObjectRecord,
        unneeded: Result<Excluded<'a>, Reason>,
    ) -> Result<Candidate, Reason> {
        let now = self.snapshot.time;
        let full_view = self.full_view(object);
        if unneeded.is_err() {
            record.unneeded_since = None;
            // Record when the mounts were listed, not `now`. The holders were read just after the listing, and `now`
            // can be seconds later.
            record.mark_needed(self.snapshot.inventory.listed.uptime);
        } else if full_view.is_ok() && !record.has_hidden_holder {
            record.unneeded_since.get_or_insert(now.uptime.into());
            record.mark_waiting(now.uptime);
        }

        // Every test must pass. The order only decides which reason is reported.
        self.no_holder(object)?;
        let (rule, min_age) = self.policy_collects(object, record)?;
        let excluded = unneeded?;
        full_view?;
        // An object with a hidden holder goes on to test 7, since only the lease shows when that holder has closed it.
        if record.age(now, self.history.by_agent) < min_age && !record.has_hidden_holder {
            return Err(Reason::Young { min_age });
        }
        let workload = self.workload(object, record).cloned();
        let is_in_other_workload =
            |custodian: &Process| workload.as_ref().is_some_and(|own| !own.same_job(&custodian.workload));
        Ok(Candidate {
            object: object.clone(),
            rule,
            min_age,
            custodians_of_other_workloads: excluded
                .iter()
                .filter(|(custodian, _)| is_in_other_workload(custodian))
                .count(),
            exclusions: excluded.into_iter().map(|(_, exclusion)| exclusion).collect(),
            workload,
            content: self.catalogue.get(object.producer).content,
            was_held_by_producer: record.was_held_by_producer,
            _checked: (),
        })
    }

    fn observe(&self, object: &Object, record: &mut ObjectRecord, holders: &[&Holder], creators: &[Creator]) {
        let sole_creator = if let [creator] = creators { Some(creator.process) } else { None };
        record.update_owner(holders, sole_creator);
        let libraries = self.catalogue.get(object.producer).creator_bits;
        record.was_held_by_producer |= holders.iter().any(|holder| holder.libraries & libraries.unwrap_or(0) != 0);
        self.custodians.observe(object, record, holders, creators);
    }

    fn members<'o>(&self, object: &'o Object) -> impl Iterator<Item = &'a Segment> + use<'a, 'o> {
        let segments = &self.snapshot.inventory.segments;
        object.members().iter().map(|&member| &segments[member as usize])
    }

    fn workload<'r>(&'r self, object: &Object, record: &'r ObjectRecord) -> Option<&'r Arc<WorkloadId>> {
        record.workload().or_else(|| self.snapshot.mount(object.id.device)?.workload.as_ref())
    }

    /// Test 1. The file's content is checked later, under the lease.
    fn policy_collects(&self, object: &Object, record: &ObjectRecord) -> Result<(RuleId, Duration), Reason> {
        let mount = self.snapshot.mount(object.id.device);
        let input = RuleInput {
            producer: self.catalogue.get(object.producer),
            name: &object.name.text(),
            uid: object.facts.uid,
            user: self.snapshot.users.get(&object.facts.uid).map(|name| &**name),
            mount,
            workload: self.workload(object, record).filter(|_| !record.is_shared).map(|workload| &**workload),
            pressure: self.pressures.get(&object.id.device).copied().unwrap_or(0.0),
        };
        match self.policy.decide(&input) {
            Decision::NotCovered if input.producer.collected == Collected::Never => Err(Reason::NotCovered),
            Decision::Protect(rule) => Err(Reason::Protected(rule)),
            _ if let Some(mismatch) = object.mismatch => Err(Reason::ProducerMismatch(mismatch)),
            _ if mount.is_some_and(|mount| mount.behind_link) => Err(Reason::MountBehindSymlink),
            _ if mount.is_some_and(|mount| mount.borrowed) => Err(Reason::MountHasOtherPath),
            // This comes after the reasons above, so that it means that a rule would collect the object.
            Decision::NotCovered => Err(Reason::NotCovered),
            Decision::Undecided(rule) => Err(Reason::MayBeProtected(rule)),
            Decision::Collect { rule, min_age } => Ok((rule, min_age)),
        }
    }

    /// Test 2: shmwarden sees every process that could need the object.
    fn full_view(&self, object: &Object) -> Result<(), Reason> {
        let (view, mount) = (&self.snapshot.view, self.snapshot.mount(object.id.device));
        let is_id_mapped = mount.is_some_and(Mount::may_be_id_mapped);
        let may_open_it = |uid| is_id_mapped || [0, object.facts.uid].contains(&uid);
        // Under hidepid=1, other users' processes are listed but unreadable. They give `HiddenProcesses` below.
        let is_hidden = |uid| view.processes_hidden && uid != view.uid;
        let unread = view.unread_processes.iter().find(|&&(_, uid)| may_open_it(uid) && !is_hidden(uid));
        if let Some(&(pid, _)) = unread {
            return Err(Reason::UnreadProcess(pid));
        }
        if object.group.is_some()
            && !self.snapshot.inventory.listings.get(&object.id.device).is_some_and(|listing| listing.complete)
        {
            return Err(Reason::GroupUnlisted);
        }
        let may_serve_it = |server: &&&Process| {
            let mounts =
                self.snapshot.inventory.connections.get(&server.id).and_then(|connections| connections.mounts.as_ref());
            mount.is_some()
                && mounts.is_none_or(|mounts| mounts.contains(&object.id.device))
                && has_permission(server, object, self.snapshot) != Some(false)
        };
        if let Some(server) = self.file_servers.iter().find(may_serve_it) {
            return Err(Reason::SharedWithGuest(server.id));
        }
        let private = |mount: &Mount| view.private_shm == Some(mount.device) && mount.origin == MountOrigin::DevShm;
        match () {
            _ if self.policy.settings.assume_full_view => Ok(()),
            _ if !view.whole_node && !mount.is_some_and(private) => Err(Reason::PartialView),
            _ if view.processes_hidden => Err(Reason::HiddenProcesses),
            _ => Ok(()),
        }
    }

    /// Test 3: no process holds a file of the object. `judge` replaces `GroupInUse` with `Held` for the files that are
    /// held themselves. If one object of a group is kept, `judge` keeps the rest.
    fn no_holder(&self, object: &Object) -> Result<(), Reason> {
        self.members(object).try_for_each(|member| match member.sysv {
            _ if !member.holders.is_empty() => Err(Reason::GroupInUse),
            Some(sysv) if sysv.attachments > 0 => Err(Reason::Kernel(KernelAnswer::Held)),
            _ => Ok(()),
        })
    }

    /// Test 4: no possible creator still runs. A process with the pid in the name is ruled out if it is connected to a
    /// `torch_shm_manager` that cannot know the object. A manager that is only newer than the object does not count.
    fn creator_gone(&self, creators: &[Creator], excluded: &[(&Process, Exclusion)]) -> Result<(), Reason> {
        let has_other_manager = |process: &Process| {
            let servers = descriptors_of(process.id, self.snapshot).and_then(|open| open.servers.as_ref());
            let is_its_own = |manager: &Process| servers.is_some_and(|servers| servers.contains(&manager.id));
            excluded.iter().any(|&(manager, exclusion)| exclusion != Exclusion::Newer && is_its_own(manager))
        };
        let live = creators.iter().find(|creator| creator.ended.is_none() && !has_other_manager(creator.process));
        live.map_or(Ok(()), |live| Err(Reason::Creator(live.process.id)))
    }

    /// Test 5: no live custodian may know the object. Returns the custodians that were ruled out, with the evidence.
    fn no_custodian(&self, object: &Object, record: &ObjectRecord) -> Result<Excluded<'a>, Reason> {
        let is_watched = self.history.by_agent || self.history.from_agent;
        self.custodians.check(object, record).map_err(|(process, role): (_, Role)| Reason::Custodian {
            process,
            role,
            is_watched,
        })
    }
}
