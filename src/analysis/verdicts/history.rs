//! What only watching can tell about an object: when it was really born, when it was last needed,
//! and whose it was.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Object;
use super::custodians::Evidence;
use crate::model::{
    Device, HashMap, Holder, Moment, Process, ProcessId, SegmentId, Snapshot, Uid, WallTime, WorkloadId,
};

/// How long a record stays while no listing can say whether its object is still there, and the
/// number of records from which it does not.
const UNLISTED_KEPT_FOR: Duration = Duration::from_secs(300);
const MAX_RECORDS: usize = 500_000;

/// All its durations are uptimes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ObjectRecord {
    /// Device and inode numbers are reused by a new mount; the birth time tells the objects apart.
    born: WallTime,
    pub uid: Uid,
    /// Its birth on the clock of process start times, fixed before the wall clock can be stepped.
    pub born_uptime: Duration,
    /// If not, the clock was stepped around then, and `born_uptime` is the latest that it can be.
    pub is_birth_certain: bool,
    /// Of the newest listing that had it.
    listed_at: Duration,
    /// Its newest timestamp, and when that was first seen.
    touched: WallTime,
    unchanged_since: Duration,
    /// The access time that shmwarden's own read gave it.
    pub own_access: Option<WallTime>,
    /// When it was last seen held, or kept by a creator or a custodian.
    needed_at: Option<Duration>,
    /// When it was first seen not to be, after that.
    waiting_since: Option<Duration>,
    /// Since when a full view has shown no holder, creator or custodian.
    pub unneeded_since: Option<Duration>,
    /// The kernel's last answer was that somebody has it open.
    pub has_hidden_holder: bool,
    pub evidence: Arc<Evidence>,
    /// When a holder was last seen with all its connections.
    pub connections_seen_at: Option<Duration>,
    /// The process that it is put down to, and its workload.
    owner: Option<(ProcessId, Arc<WorkloadId>)>,
    /// A process that maps its producer's library was seen to hold it.
    pub was_held_by_producer: bool,
    /// Other workloads have held it too.
    pub is_shared: bool,
}

impl ObjectRecord {
    fn new(object: &Object, now: Moment, is_birth_certain: bool) -> Self {
        Self {
            born: object.facts.born,
            uid: object.facts.uid,
            born_uptime: if is_birth_certain { now.uptime_at(object.facts.born) } else { now.uptime },
            is_birth_certain,
            listed_at: Duration::ZERO,
            touched: object.facts.touched,
            unchanged_since: now.uptime,
            own_access: None,
            needed_at: None,
            waiting_since: None,
            unneeded_since: None,
            has_hidden_holder: false,
            evidence: Arc::default(),
            connections_seen_at: None,
            owner: None,
            was_held_by_producer: false,
            is_shared: false,
        }
    }

    pub fn workload(&self) -> Option<&Arc<WorkloadId>> {
        self.owner.as_ref().map(|(_, workload)| workload)
    }

    /// For a user from whom /proc hides others' processes.
    pub fn without_processes(self) -> Self {
        Self { evidence: Arc::default(), connections_seen_at: None, owner: None, is_shared: true, ..self }
    }

    /// A holder is a surer sign than a pid, and the first holder than one that reads it later.
    pub(super) fn note_users(&mut self, holders: &[&Holder], sole_creator: Option<&Process>) {
        let creator = sole_creator.map(|creator| (creator.id, &creator.workload));
        for (id, workload) in holders.iter().map(|holder| (holder.id, &holder.workload)).chain(creator) {
            match &mut self.owner {
                // Its name may have been found since.
                Some((owner, known)) if *owner == id => known.clone_from(workload),
                Some((_, known)) => self.is_shared |= !known.same_job(workload),
                None => self.owner = Some((id, workload.clone())),
            }
        }
    }

    /// Starts its minimum age again.
    pub(super) fn note_needed(&mut self, now: Duration) {
        (self.needed_at, self.waiting_since) = (self.needed_at.max(Some(now)), None);
    }

    pub(super) fn note_waiting(&mut self, now: Duration) {
        self.waiting_since.get_or_insert(now);
    }

    /// The agent counts only the time that it has watched. A command cannot watch, and counts from
    /// when the agent last saw a need.
    pub(super) fn age(&self, now: Moment, by_agent: bool) -> Duration {
        // Counted from its birth, so that a later clock step does not move it.
        let touched = (self.born_uptime + self.touched.since(self.born)).min(self.unchanged_since);
        let since = match by_agent {
            true => self.waiting_since.unwrap_or(now.uptime).max(self.unchanged_since),
            false => touched.max(self.needed_at.unwrap_or_default()),
        };
        now.wall.since(self.touched).min(now.uptime.saturating_sub(since))
    }
}

/// The agent's inventory and its collector both add to it, each from its own thread.
#[derive(Debug, Default)]
pub struct ObjectHistory {
    pub by_agent: bool,
    /// A command has it from an agent.
    pub from_agent: bool,
    records: Mutex<HashMap<SegmentId, ObjectRecord>>,
    clock: Mutex<Clock>,
}

#[derive(Debug, Default)]
struct Clock {
    last_seen: Option<Moment>,
    /// The uptime by which the wall clock was last stepped.
    stepped_by: Duration,
    /// When each device was last listed.
    listed_at: HashMap<Device, Duration>,
}

impl ObjectHistory {
    pub fn for_agent() -> Self {
        Self { by_agent: true, ..Self::default() }
    }

    pub fn from_agent(records: impl IntoIterator<Item = (SegmentId, ObjectRecord)>) -> Self {
        Self { from_agent: true, records: Mutex::new(records.into_iter().collect()), ..Self::default() }
    }

    /// Each is copied only when it is asked for.
    pub fn records_of(&self, is_wanted: impl Fn(Uid) -> bool) -> impl Iterator<Item = (SegmentId, ObjectRecord)> {
        let ids: Vec<_> = lock(&self.records).iter().filter(|(_, one)| is_wanted(one.uid)).map(|(&id, _)| id).collect();
        ids.into_iter().filter_map(|id| Some((id, lock(&self.records).get(&id)?.clone())))
    }

    pub fn restart_waits(&self, now: Duration) {
        lock(&self.records).values_mut().for_each(|record| record.note_needed(now));
    }

    /// Makes sure that each of a snapshot's objects has a record, and forgets those that have gone.
    pub(super) fn observe(&self, snapshot: &Snapshot, objects: &[Object]) {
        let (now, inventory) = (snapshot.time, &snapshot.inventory);
        let listed_at =
            |id: &SegmentId| inventory.listings.get(&id.device).map_or(inventory.listed.uptime, |one| one.read_at);
        let mut clock = lock(&self.clock);
        let last_seen = clock.last_seen.map(|last| last.uptime);
        if clock.last_seen.is_none_or(|last| last.uptime <= now.uptime)
            && clock.last_seen.replace(now).is_some_and(|last| now.clock_stepped_since(last))
        {
            clock.stepped_by = now.uptime;
        }
        let mut records = lock(&self.records);
        for object in objects {
            // A birth since the mount's last listing may be from either side of a step. The latest keeps most.
            let listed_before = clock.listed_at.get(&object.id.device).copied().or(last_seen);
            let is_birth_certain = clock.stepped_by.is_zero() || listed_before > Some(clock.stepped_by);
            let new = || ObjectRecord::new(object, now, is_birth_certain);
            let record = records.entry(object.id).or_insert_with(new);
            if listed_at(&object.id) < record.listed_at {
                continue;
            }
            if record.born != object.facts.born {
                *record = new();
            }
            record.listed_at = listed_at(&object.id);
            if ![Some(record.touched), record.own_access].contains(&Some(object.facts.touched)) {
                (record.touched, record.unchanged_since) = (object.facts.touched, now.uptime);
            }
        }
        // What a listing left out, or was too old to have, has not gone.
        let has_room = records.len() < MAX_RECORDS;
        let is_recent = |record: &ObjectRecord| has_room && now.uptime < record.listed_at + UNLISTED_KEPT_FOR;
        records.retain(|id, record| match inventory.listings.get(&id.device) {
            Some(listing) => record.listed_at >= listing.read_at || (!listing.complete && is_recent(record)),
            None if id.ipc_namespace == 0 => snapshot.mount(id.device).is_some(),
            None => is_recent(record),
        });
        clock.listed_at.retain(|&device, _| snapshot.mount(device).is_some());
        for mount in &snapshot.mounts {
            clock.listed_at.entry(mount.device).or_insert(last_seen.unwrap_or_default());
        }
        clock.listed_at.extend(inventory.listings.iter().map(|(&device, listing)| (device, listing.read_at)));
    }

    /// `None` if another thread has seen the object gone or replaced since.
    pub(super) fn update<T>(&self, object: &Object, change: impl FnOnce(&mut ObjectRecord) -> T) -> Option<T> {
        lock(&self.records).get_mut(&object.id).filter(|record| record.born == object.facts.born).map(change)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
