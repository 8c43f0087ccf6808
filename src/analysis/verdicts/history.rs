//! Remembers, across scans, when each object was created, when it was last needed, and which workload it belongs to.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Object;
use super::evidence::Evidence;
use crate::model::{
    Device, FileFacts, HashMap, Holder, Moment, Process, ProcessId, SegmentId, Snapshot, Uid, Uptime, WallTime,
    WorkloadId,
};

/// A record is kept this long while no listing shows whether its object still exists.
const UNLISTED_RECORD_TTL: Duration = Duration::from_secs(300);
/// With this many records, those of unlisted objects are dropped at once. This bounds the agent's memory.
const MAX_RECORDS: usize = 250_000;

/// Shared, so that a new record allocates nothing.
static NO_EVIDENCE: LazyLock<Arc<Evidence>> = LazyLock::new(Arc::default);

/// The history of one object. The agent sends records to commands, so the field names are part of the socket protocol.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ObjectRecord {
    /// A new mount reuses device and inode numbers. The birth time distinguishes the objects.
    born: WallTime,
    pub uid: Uid,
    /// `born` as an uptime, to compare with process start times. Computed once, so a later clock step does not move it.
    born_uptime: Uptime,
    /// False if the wall clock was stepped around the birth. `born_uptime` is then the latest possible value.
    pub is_birth_certain: bool,
    /// The time of the newest listing that contained the object.
    listed_at: Uptime,
    /// The object's newest timestamp.
    touched: WallTime,
    /// When `touched` was first seen.
    unchanged_since: Uptime,
    /// The access time that shmwarden's own read set. It does not count as a use.
    pub own_access: Option<WallTime>,
    /// When the object was last seen with a holder, a creator or a custodian.
    needed_at: Option<Uptime>,
    /// When the object was first seen with no holder, creator or custodian, after `needed_at`.
    waiting_since: Option<Uptime>,
    /// Since when a full view has shown no holder, creator or custodian. Unlike `waiting_since`, it survives a reload.
    pub unneeded_since: Option<Uptime>,
    /// The last lease was refused, because a process has the object open.
    pub has_hidden_holder: bool,
    pub evidence: Arc<Evidence>,
    /// When all the connections of a holder were last read.
    pub connections_seen_at: Option<Uptime>,
    /// The process to which the object is attributed, and its workload.
    owner: Option<(ProcessId, Arc<WorkloadId>)>,
    /// A process that maps the producer's library was seen to hold the object.
    pub was_held_by_producer: bool,
    /// More than one workload has held the object.
    pub is_shared: bool,
}

impl ObjectRecord {
    fn new(facts: FileFacts, now: Moment, is_birth_certain: bool) -> Self {
        Self {
            born: facts.born,
            uid: facts.uid,
            born_uptime: if is_birth_certain { now.uptime_at(facts.born) } else { now.uptime }.into(),
            is_birth_certain,
            listed_at: Duration::ZERO.into(),
            touched: facts.touched,
            unchanged_since: now.uptime.into(),
            own_access: None,
            needed_at: None,
            waiting_since: None,
            unneeded_since: None,
            has_hidden_holder: false,
            evidence: NO_EVIDENCE.clone(),
            connections_seen_at: None,
            owner: None,
            was_held_by_producer: false,
            is_shared: false,
        }
    }

    pub fn born_uptime(&self) -> Duration {
        self.born_uptime.get()
    }

    pub fn workload(&self) -> Option<&Arc<WorkloadId>> {
        self.owner.as_ref().map(|(_, workload)| workload)
    }

    /// The record without facts about processes, for a user from whom /proc hides other users' processes.
    pub fn without_processes(self) -> Self {
        Self { evidence: Arc::default(), connections_seen_at: None, owner: None, is_shared: true, ..self }
    }

    /// Attributes the object to its first holder or, without a holder, to its only possible creator.
    pub(super) fn update_owner(&mut self, holders: &[&Holder], sole_creator: Option<&Process>) {
        let creator = sole_creator.map(|creator| (creator.id, &creator.workload));
        for (id, workload) in holders.iter().map(|holder| (holder.id, &holder.workload)).chain(creator) {
            match &mut self.owner {
                // The workload's name may have been found since the last scan.
                Some((owner, known)) if *owner == id => known.clone_from(workload),
                Some((_, known)) => self.is_shared |= !known.same_job(workload),
                None => self.owner = Some((id, workload.clone())),
            }
        }
    }

    /// Restarts the object's minimum age.
    pub(super) fn mark_needed(&mut self, now: Duration) {
        (self.needed_at, self.waiting_since) = (self.needed_at.max(Some(now.into())), None);
    }

    pub(super) fn mark_waiting(&mut self, now: Duration) {
        self.waiting_since.get_or_insert(now.into());
    }

    /// The age for test 6. The agent counts only the time that it has observed. A command counts from the file's newest
    /// timestamp, or from when the agent last saw the object needed, whichever is later.
    pub(super) fn age(&self, now: Moment, by_agent: bool) -> Duration {
        // Count from the birth, so that a later clock step has no effect.
        let touched = (self.born_uptime() + self.touched.since(self.born)).min(self.unchanged_since.get());
        let since = match by_agent {
            true => self.waiting_since.map_or(now.uptime, Uptime::get).max(self.unchanged_since.get()),
            false => touched.max(self.needed_at.map_or(Duration::ZERO, Uptime::get)),
        };
        now.wall.since(self.touched).min(now.uptime.saturating_sub(since))
    }
}

/// The records of all objects. The agent's inventory thread and its collector thread both update it.
#[derive(Debug, Default)]
pub struct ObjectHistory {
    /// This process is the agent.
    pub by_agent: bool,
    /// This process is a command, and received the records from an agent.
    pub from_agent: bool,
    records: Mutex<Records>,
    clock: Mutex<Clock>,
}

/// In order of id. A hash map would need up to twice the memory, and three times while it grows.
#[derive(Debug, Default)]
struct Records {
    list: Vec<(SegmentId, ObjectRecord)>,
    /// The index after that of the last record found. Objects are mostly looked up in order.
    next: usize,
}

impl Records {
    fn get(&mut self, id: SegmentId) -> Option<&mut ObjectRecord> {
        let index = match self.list.get(self.next) {
            Some((next, _)) if *next == id => self.next,
            _ => position(&self.list, id)?,
        };
        self.next = index + 1;
        Some(&mut self.list[index].1)
    }

    fn sort(&mut self) {
        self.list.sort_unstable_by_key(|(id, _)| *id);
    }
}

fn position(sorted: &[(SegmentId, ObjectRecord)], id: SegmentId) -> Option<usize> {
    sorted.binary_search_by_key(&id, |(id, _)| *id).ok()
}

#[derive(Debug, Default)]
struct Clock {
    last_seen: Option<Moment>,
    /// The uptime at which a step of the wall clock was last noticed.
    last_step_at: Duration,
    /// When each device was last listed.
    listed_at: HashMap<Device, Duration>,
}

impl ObjectHistory {
    pub fn for_agent() -> Self {
        Self { by_agent: true, ..Self::default() }
    }

    pub fn from_agent(records: impl IntoIterator<Item = (SegmentId, ObjectRecord)>) -> Self {
        let mut records = Records { list: records.into_iter().collect(), next: 0 };
        records.sort();
        Self { from_agent: true, records: records.into(), ..Self::default() }
    }

    /// Copies each record only when the iterator reaches it.
    pub fn records_of(&self, is_wanted: impl Fn(Uid) -> bool) -> impl Iterator<Item = (SegmentId, ObjectRecord)> {
        let ids: Vec<_> =
            lock(&self.records).list.iter().filter(|(_, record)| is_wanted(record.uid)).map(|(id, _)| *id).collect();
        ids.into_iter().filter_map(|id| Some((id, lock(&self.records).get(id)?.clone())))
    }

    /// Whether an object with this id exists, as far as the listings show.
    pub fn contains(&self, id: SegmentId) -> bool {
        lock(&self.records).get(id).is_some()
    }

    /// See [`ObjectRecord::own_access`].
    pub fn own_access(&self, id: SegmentId) -> Option<WallTime> {
        lock(&self.records).get(id)?.own_access
    }

    pub fn restart_ages(&self, now: Duration) {
        lock(&self.records).list.iter_mut().for_each(|(_, record)| record.mark_needed(now));
    }

    /// Adds a record for each new object, and drops the records of objects that no longer exist.
    pub(super) fn observe(&self, snapshot: &Snapshot, objects: impl Iterator<Item = (SegmentId, FileFacts)> + Clone) {
        let (now, inventory) = (snapshot.time, &snapshot.inventory);
        let listed_at = |id: &SegmentId| {
            inventory.listings.get(&id.device).map_or(inventory.listed.uptime, |listing| listing.read_at)
        };
        let mut clock = lock(&self.clock);
        let last_seen = clock.last_seen.map(|last| last.uptime);
        if clock.last_seen.is_none_or(|last| last.uptime <= now.uptime)
            && clock.last_seen.replace(now).is_some_and(|last| now.clock_stepped_since(last))
        {
            clock.last_step_at = now.uptime;
        }
        // An object created since the mount's last listing may be from before or after a clock step. Assume the
        // latest possible birth, which is the safe choice: it removes the fewest objects.
        let new_record = |id: SegmentId, facts| {
            let listed_before = clock.listed_at.get(&id.device).copied().or(last_seen);
            let is_birth_certain = clock.last_step_at.is_zero() || listed_before > Some(clock.last_step_at);
            ObjectRecord { listed_at: listed_at(&id).into(), ..ObjectRecord::new(facts, now, is_birth_certain) }
        };
        let records = &mut *lock(&self.records);
        let mut new_objects = 0;
        for (id, facts) in objects.clone() {
            let Some(record) = records.get(id) else {
                new_objects += 1;
                continue;
            };
            if listed_at(&id) < record.listed_at.get() {
                continue;
            }
            if record.born != facts.born {
                *record = new_record(id, facts);
            }
            record.listed_at = listed_at(&id).into();
            if ![Some(record.touched), record.own_access].contains(&Some(facts.touched)) {
                (record.touched, record.unchanged_since) = (facts.touched, now.uptime.into());
            }
        }
        // An object may still exist if the listing is incomplete, or older than the record.
        let has_room = records.list.len() + new_objects < MAX_RECORDS;
        records.list.retain(|(id, record)| {
            let record_listed_at = record.listed_at.get();
            let is_recent = has_room && now.uptime < record_listed_at + UNLISTED_RECORD_TTL;
            match inventory.listings.get(&id.device) {
                Some(listing) => record_listed_at >= listing.read_at || (!listing.complete && is_recent),
                None if id.ipc_namespace == 0 => snapshot.mount(id.device).is_some(),
                None => is_recent || record_listed_at >= inventory.listed.uptime,
            }
        });
        // Add the new records only now, so that they can use the memory of the dropped ones.
        let known = records.list.len();
        records.list.reserve_exact(new_objects);
        for (id, facts) in objects {
            if new_objects > 0 && position(&records.list[..known], id).is_none() {
                records.list.push((id, new_record(id, facts)));
            }
        }
        records.sort();
        records.list.shrink_to_fit();
        clock.listed_at.retain(|&device, _| snapshot.mount(device).is_some());
        for mount in &snapshot.mounts {
            clock.listed_at.entry(mount.device).or_insert(last_seen.unwrap_or_default());
        }
        clock.listed_at.extend(inventory.listings.iter().map(|(&device, listing)| (device, listing.read_at)));
    }

    /// Changes the object's record. `None` if another thread has since seen the object removed or replaced.
    pub(super) fn update<T>(&self, object: &Object, change: impl FnOnce(&mut ObjectRecord) -> T) -> Option<T> {
        lock(&self.records).get(object.id).filter(|record| record.born == object.facts.born).map(change)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
