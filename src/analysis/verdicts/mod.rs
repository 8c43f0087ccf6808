//! Decides what is garbage. `docs/safety.md` gives the argument; this is its seven tests.
//!
//! Removing a live object kills a job, and keeping garbage costs memory. So wherever something is
//! unknown, it is taken to be whatever keeps the object.

mod objects;
mod reason;
#[cfg(test)]
pub mod scene;
mod sightings;
#[cfg(test)]
mod tests;
mod witnesses;

use std::sync::Arc;
use std::time::Duration;

pub use objects::{Object, Oddity, Shape};
pub use reason::{KernelAnswer, Reason, Verdict};
pub use sightings::{Sighting, Sightings};
use witnesses::Witnesses;

use super::Origin;
use super::policy::{Decision, Policy, RuleId, Subject};
use super::producers::{Catalogue, ProducerId};
use crate::model::{Device, HashMap, Kind, Mount, MountOrigin, Segment, SegmentId, Snapshot, Usage, WorkloadId};

#[derive(Clone, Debug)]
pub struct Judgement {
    pub producer: ProducerId,
    pub reason: Reason,
    /// The last workload known to have made or held it.
    pub workload: Option<Arc<WorkloadId>>,
}

impl Judgement {
    pub fn verdict(&self) -> Verdict {
        self.reason.verdict()
    }
}

/// An object that has passed every test but the kernel's. Only this module can make one.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub object: Object,
    pub rule: RuleId,
    pub min_age: Duration,
    pub workload: Option<Arc<WorkloadId>>,
    /// The custodians that live but were set aside, because its creator is known to be elsewhere.
    pub custodians_cleared: usize,
    _judged: (),
}

impl Candidate {
    pub fn origin(&self) -> Origin {
        let Object { id, producer, facts, .. } = self.object;
        Origin { device: id.device, producer, uid: facts.uid, workload: self.workload.clone() }
    }
}

#[derive(Default)]
pub struct Verdicts {
    /// In the order of the inventory's segments.
    pub by_segment: Vec<Judgement>,
    /// The candidates that the kernel agreed to, oldest first.
    pub orphans: Vec<Candidate>,
    /// Those too, and the ones that it refused or was not asked about.
    pub candidates: Vec<SegmentId>,
}

pub fn judge(
    snapshot: &Snapshot,
    catalogue: &Catalogue,
    policy: &Policy,
    earlier: &Sightings,
    ask_kernel: impl FnOnce(&Snapshot, &[Candidate]) -> Vec<KernelAnswer>,
) -> (Verdicts, Sightings) {
    let mut by_segment: Vec<_> =
        snapshot.inventory.segments.iter().map(|segment| first_look(segment, snapshot, catalogue)).collect();
    let objects = objects::gather(snapshot, catalogue, &by_segment);
    let witnesses = Witnesses::new(snapshot, catalogue);
    let sightings = earlier.followed_by(snapshot, &objects, &witnesses);
    let pressures = snapshot.mounts.iter().map(|mount| (mount.device, pressure(mount, snapshot))).collect();
    let trial = Trial { snapshot, catalogue, policy, witnesses, sightings: &sightings, pressures };

    let mut kept_groups = HashMap::default();
    let mut record = |object: &Object, reason: Reason| {
        for judgement in object.members().iter().map(|&member| member as usize) {
            let held = !snapshot.inventory.segments[judgement].holders.is_empty();
            by_segment[judgement].reason = if held { Reason::Held } else { reason };
            by_segment[judgement].workload = trial.last_workload(object).cloned();
        }
    };
    let mut candidates = Vec::new();
    for object in objects {
        match trial.all_but_the_kernel(&object) {
            Ok(candidate) => candidates.push(candidate),
            Err(reason) => {
                record(&object, reason);
                kept_groups.extend(object.group_key().map(|key| (key, reason)));
            }
        }
    }
    let mut keep_groups_whole = |candidates: &mut Vec<Candidate>, kept_groups: &HashMap<_, Reason>| {
        candidates.retain(|candidate| {
            let kept = candidate.object.group_key().and_then(|key| kept_groups.get(&key));
            record(&candidate.object, kept.map_or(Reason::Orphan(candidate.rule), |kept| kept.for_rest_of_group()));
            kept.is_none()
        });
    };
    keep_groups_whole(&mut candidates, &kept_groups);

    let candidate_ids = candidates.iter().map(|candidate| candidate.object.id).collect();
    let answers = if candidates.is_empty() { Vec::new() } else { ask_kernel(snapshot, &candidates) };
    let answers = answers.into_iter().chain(std::iter::repeat(KernelAnswer::NotAsked));
    let (mut orphans, mut refused) = (Vec::new(), Vec::new());
    for (candidate, answer) in candidates.into_iter().zip(answers) {
        if answer == KernelAnswer::Unheld {
            orphans.push(candidate);
        } else {
            kept_groups.extend(candidate.object.group_key().map(|key| (key, Reason::Kernel(answer))));
            refused.push((candidate.object, Reason::Kernel(answer)));
        }
    }
    keep_groups_whole(&mut orphans, &kept_groups);
    refused.iter().for_each(|(object, reason)| record(object, *reason));
    orphans.sort_by_key(|orphan| orphan.object.facts.touched);
    (Verdicts { by_segment, orphans, candidates: candidate_ids }, sightings)
}

/// The judgement of a segment that turns out to be part of no object.
fn first_look(segment: &Segment, snapshot: &Snapshot, catalogue: &Catalogue) -> Judgement {
    let producer = match segment.kind {
        Kind::Sysv => Catalogue::SYSV,
        _ => catalogue.recognise(segment.name.root_entry()),
    };
    let reason = match segment.holders.is_empty() {
        false => Reason::Held,
        true if producer == Catalogue::OTHER => Reason::NotCovered,
        true => Reason::UnlikeItsProducers(Oddity::Place),
    };
    let workload = (reason != Reason::Held).then(|| snapshot.mount(segment.id.device)?.workload.clone()).flatten();
    Judgement { producer, reason, workload }
}

/// How full a mount is: of its bytes, its inodes, or the memory that its workload may use.
fn pressure(mount: &Mount, snapshot: &Snapshot) -> f64 {
    let own = snapshot
        .workloads
        .iter()
        .filter(|workload| mount.workload.as_ref().is_some_and(|id| id.same_job(&workload.id)));
    let memory_limit = own.filter_map(|workload| workload.tightest.as_ref()?.limit_bytes).min();
    let of_memory = mount.bytes.zip(memory_limit).map(|(bytes, limit)| Usage { limit, ..bytes });
    [mount.bytes, mount.inodes, of_memory].into_iter().flatten().map(Usage::ratio).fold(0.0, f64::max)
}

struct Trial<'a> {
    snapshot: &'a Snapshot,
    catalogue: &'a Catalogue,
    policy: &'a Policy,
    witnesses: Witnesses<'a>,
    sightings: &'a Sightings,
    pressures: HashMap<Device, f64>,
}

impl Trial<'_> {
    /// The tests run in the order that gives the most useful reason; all must pass.
    fn all_but_the_kernel(&self, object: &Object) -> Result<Candidate, Reason> {
        let sighting = self.sightings.of(object).ok_or(Reason::Kernel(KernelAnswer::NotAsked))?;
        self.no_holder(object)?;
        let (rule, min_age) = self.policy_collects(object)?;
        self.creator_gone(object, sighting)?;
        let custodians_cleared = self.no_custodian(object, sighting)?;
        self.full_view(object)?;
        self.old_enough(object, sighting, min_age)?;
        let workload = self.last_workload(object).cloned();
        Ok(Candidate { object: object.clone(), rule, min_age, workload, custodians_cleared, _judged: () })
    }

    fn last_workload(&self, object: &Object) -> Option<&Arc<WorkloadId>> {
        let sighted = self.sightings.of(object).and_then(|sighting| sighting.workload.as_ref());
        sighted.or_else(|| self.snapshot.mount(object.id.device)?.workload.as_ref())
    }

    /// Test 1.
    fn policy_collects(&self, object: &Object) -> Result<(RuleId, Duration), Reason> {
        let mount = self.snapshot.mount(object.id.device);
        let producer = self.catalogue.get(object.producer);
        let decision = self.policy.decide(&Subject {
            producer,
            name: &object.name.text(),
            uid: object.facts.uid,
            user: self.snapshot.users.get(&object.facts.uid).map(|name| &**name),
            mount: mount.map_or("", |mount| &mount.id),
            workload: self.last_workload(object).map(|workload| &**workload),
            pressure: self.pressures.get(&object.id.device).copied().unwrap_or(0.0),
        });
        match decision {
            Decision::NotCovered => Err(Reason::NotCovered),
            Decision::Protect(rule) => Err(Reason::Protected(rule)),
            _ if let Some(oddity) = object.oddity => Err(Reason::UnlikeItsProducers(oddity)),
            _ if mount.is_some_and(|mount| mount.behind_link) => Err(Reason::BehindLink),
            _ if mount.is_some_and(|mount| mount.borrowed) => Err(Reason::Borrowed),
            Decision::Undecided(rule) => Err(Reason::MayBeProtected(rule)),
            Decision::Collect { rule, min_age } => Ok((rule, min_age)),
        }
    }

    /// Test 2.
    fn full_view(&self, object: &Object) -> Result<(), Reason> {
        let view = &self.snapshot.view;
        let matters = |uid| self.witnesses.may_be_owners(uid, object);
        // Under hidepid=1 the hidden processes are listed, and are the ones that cannot be read.
        let unread = view.unread_processes.iter().find(|&&(_, uid)| matters(uid) && !view.processes_hidden);
        if let Some(&(pid, _)) = unread {
            return Err(Reason::UnreadProcess(pid));
        }
        if object.group.is_some()
            && !self.snapshot.inventory.listings.get(&object.id.device).is_some_and(|listing| listing.complete)
        {
            return Err(Reason::GroupUnlisted);
        }
        let private = |mount: &Mount| view.private_shm == Some(mount.device) && mount.origin == MountOrigin::DevShm;
        match () {
            _ if self.policy.settings.assume_full_view => Ok(()),
            _ if !view.whole_node && !self.snapshot.mount(object.id.device).is_some_and(private) => {
                Err(Reason::PartialView)
            }
            _ if view.processes_hidden => Err(Reason::HiddenProcesses),
            _ => Ok(()),
        }
    }

    /// Test 3. The rest of a group is kept when one of it is.
    fn no_holder(&self, object: &Object) -> Result<(), Reason> {
        let mut members = object.members().iter().map(|&member| &self.snapshot.inventory.segments[member as usize]);
        members.try_for_each(|member| match member.sysv {
            _ if !member.holders.is_empty() => Err(Reason::GroupInUse),
            Some(sysv) if sysv.attachments > 0 => Err(Reason::Kernel(KernelAnswer::Held)),
            _ => Ok(()),
        })
    }

    /// Test 4.
    fn creator_gone(&self, object: &Object, sighting: &Sighting) -> Result<(), Reason> {
        self.witnesses
            .live_creators(object, sighting.born_uptime)
            .next()
            .map_or(Ok(()), |creator| Err(Reason::Creator(creator.id)))
    }

    /// Test 5. Returns how many custodians were set aside.
    fn no_custodian(&self, object: &Object, sighting: &Sighting) -> Result<usize, Reason> {
        let mut cleared = 0;
        for custodian in self.witnesses.custodians(object, sighting.born_uptime) {
            match &sighting.unrelated_custodians {
                Some(unrelated) if unrelated.contains(&custodian.id) => cleared += 1,
                known => return Err(Reason::Custodian { process: custodian.id, creator_known: known.is_some() }),
            }
        }
        Ok(cleared)
    }

    /// Test 6.
    fn old_enough(&self, object: &Object, sighting: &Sighting, min_age: Duration) -> Result<(), Reason> {
        let now = self.snapshot.time;
        let by_timestamp = now.wall.since(object.facts.touched);
        let since = if self.sightings.by_agent { sighting.unchanged_since } else { sighting.touched_uptime() };
        let age = by_timestamp.min(now.uptime.saturating_sub(since));
        if age >= min_age { Ok(()) } else { Err(Reason::Young { min_age }) }
    }
}
