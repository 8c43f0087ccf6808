//! What only watching can tell about an object: when it was really born, how long it has lain
//! untouched, and whose it was.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Object;
use super::witnesses::{Witness, Witnesses};
use crate::model::{HashMap, Moment, Process, ProcessId, SegmentId, Snapshot, Uid, WallTime, WorkloadId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    /// Device and inode numbers are reused by a new mount; the birth time tells the objects apart.
    born: WallTime,
    touched: WallTime,
    pub uid: Uid,
    /// Its birth on the clock of process start times, fixed before the wall clock can be stepped.
    pub born_uptime: Duration,
    pub unchanged_since: Duration,
    pub workload: Option<Arc<WorkloadId>>,
    /// Present if the creator is known beyond doubt: the custodians that were in other workloads.
    /// They are kept by identity, so that a workload's later renaming cannot add to them.
    pub unrelated_custodians: Option<Arc<[ProcessId]>>,
}

impl Sighting {
    /// Its newest timestamp, counted from its birth, so that a later clock step does not move it.
    pub(super) fn touched_uptime(&self) -> Duration {
        (self.born_uptime + self.touched.since(self.born)).min(self.unchanged_since)
    }
}

#[derive(Debug, Default)]
pub struct Sightings {
    /// The agent watches for long enough to insist on having seen an object's age itself.
    pub by_agent: bool,
    listed: Option<Moment>,
    by_id: HashMap<SegmentId, Sighting>,
}

impl Sightings {
    pub fn for_agent() -> Self {
        Self { by_agent: true, ..Self::default() }
    }

    /// What an agent has told a command.
    pub fn told(sightings: impl IntoIterator<Item = (SegmentId, Sighting)>) -> Self {
        Self { by_id: sightings.into_iter().collect(), ..Self::default() }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&SegmentId, &Sighting)> {
        self.by_id.iter()
    }

    pub(super) fn of(&self, object: &Object) -> Option<&Sighting> {
        self.by_id.get(&object.id).filter(|sighting| sighting.born == object.facts.born)
    }

    pub(super) fn followed_by(&self, snapshot: &Snapshot, objects: &[Object], witnesses: &Witnesses) -> Self {
        let now = snapshot.time;
        let stepped = self.listed.is_some_and(|listed| now.clock_stepped_since(listed));
        let mut unrelated_by_creator: HashMap<_, Arc<[ProcessId]>> = HashMap::default();
        let mut by_id = HashMap::default();
        by_id.reserve(objects.len());
        for object in objects {
            let members = object.members().iter().map(|&member| &snapshot.inventory.segments[member as usize]);
            let holders = members.flat_map(|member| snapshot.inventory.holders_of(member));
            let mut sighting = self.of(object).cloned().unwrap_or_else(|| {
                // After a step the birth time could be from either side of it; the latest keeps most.
                let born_uptime = if stepped { now.uptime } else { now.uptime_at(object.facts.born) };
                let creator = sole(witnesses.creators(object, born_uptime)).map(|(creator, _)| creator);
                let beyond_doubt = |creator: &&Process| {
                    let watched = born_uptime >= snapshot.watched_since && !stepped;
                    let seen = watched || holders.clone().any(|holder| holder.id == creator.id);
                    snapshot.view.unread_processes.is_empty()
                        && is_within_one_job(object, born_uptime, creator, seen, witnesses)
                };
                let unrelated = |creator: &Process| {
                    let find = || unrelated_custodians(creator, &witnesses.custodians_of(object.producer), snapshot);
                    unrelated_by_creator.entry((creator.id, object.producer)).or_insert_with(find).clone()
                };
                Sighting {
                    born: object.facts.born,
                    touched: object.facts.touched,
                    uid: object.facts.uid,
                    born_uptime,
                    unchanged_since: now.uptime,
                    workload: creator.map(|creator| creator.workload.clone()),
                    unrelated_custodians: creator.filter(beyond_doubt).map(unrelated),
                }
            });
            if sighting.touched != object.facts.touched {
                (sighting.touched, sighting.unchanged_since) = (object.facts.touched, now.uptime);
            }
            if let Some(holder) = holders.clone().next() {
                sighting.workload = Some(holder.workload.clone());
            }
            by_id.insert(object.id, sighting);
        }
        // A mount that could not be listed this time has not lost its objects.
        let unlisted = |id: &SegmentId| {
            snapshot.mount(id.device).is_some() && !snapshot.inventory.listings.contains_key(&id.device)
        };
        by_id.extend(self.by_id.iter().filter(|(id, _)| unlisted(id)).map(|(id, sighting)| (*id, sighting.clone())));
        Self { by_agent: self.by_agent, listed: Some(snapshot.inventory.listed), by_id }
    }
}

/// Whether the object can be put down to `creator`'s workload alone. `seen` says that the creator
/// held it, or that the node was being watched at its birth.
fn is_within_one_job(object: &Object, born: Duration, creator: &Process, seen: bool, witnesses: &Witnesses) -> bool {
    // A pid is unique in its namespace, so only a custodian in another could have had a creator of
    // its own that nobody saw.
    let shares_pids = |other: &Process| other.pid_namespace.is_some() && other.pid_namespace == creator.pid_namespace;
    // A process that has no manager yet uses that of the first tensor it receives, whoever's it is.
    let is_its_own = |custodian: &Process| custodian.workload.same_job(&creator.workload);
    (seen || witnesses.custodians(object, born).all(shares_pids))
        && witnesses.custodians_at_birth(object, born).any(|(custodian, _)| is_its_own(custodian))
}

fn sole<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

/// A creator's custodian was started by it or by an ancestor, so such a one is related even if a
/// move between cgroups has since put the two in different workloads.
fn unrelated_custodians(creator: &Process, custodians: &[Witness], snapshot: &Snapshot) -> Arc<[ProcessId]> {
    let parent_of = |process: &&Process| snapshot.process_with_pid(process.parent).filter(|parent| parent.id.pid != 1);
    // Parents were read at different times, so with reused pids they could form a loop.
    let line: Vec<_> = std::iter::successors(Some(creator), |process| parent_of(process))
        .take(64)
        .map(|process| process.id.pid)
        .collect();
    let unrelated = custodians
        .iter()
        .map(|(custodian, _)| custodian)
        .filter(|custodian| !custodian.workload.same_job(&creator.workload) && !line.contains(&custodian.parent));
    unrelated.map(|custodian| custodian.id).collect()
}
