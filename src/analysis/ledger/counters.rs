//! Counters of bytes by owner, with a bounded number of series.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::Uid;

/// The most counters that name a workload, in all and for one user. Further bytes count for the user alone.
const MAX_WITH_WORKLOAD: usize = 64;
const MAX_WITH_WORKLOAD_PER_USER: usize = 16;
/// The most counters that name only a user and a producer. Further bytes count for nobody.
const MAX_WITHOUT_WORKLOAD: usize = 64;
/// A counter may be dropped to make room once it has not changed for this long. Prometheus has its value by then.
const MIN_IDLE_TIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub uid: Uid,
    pub user: String,
    pub producer: String,
    /// Empty if unknown. `None` if the counter is for several workloads.
    pub workload: Option<String>,
}

#[derive(Clone, Copy)]
struct Counter {
    bytes: u64,
    changed_at: Duration,
}

#[derive(Clone, Default)]
pub struct OwnerCounters {
    counters: BTreeMap<Owner, Counter>,
    /// The bytes of the owners for which there was no room.
    pub other_bytes: u64,
    /// All the bytes ever added, including those of dropped counters.
    pub total_bytes: u64,
}

impl OwnerCounters {
    pub fn iter(&self) -> impl Iterator<Item = (&Owner, u64)> {
        self.counters.iter().map(|(owner, counter)| (owner, counter.bytes))
    }

    pub(super) fn add(&mut self, owner: &Owner, bytes: u64, now: Duration) {
        self.total_bytes += bytes;
        if !self.try_add(owner, bytes, now) && !self.try_add(&Owner { workload: None, ..owner.clone() }, bytes, now) {
            self.other_bytes += bytes;
        }
    }

    /// Starts a counter at 0, if there is room. Prometheus's `increase` does not count a series's first value.
    pub(super) fn expect(&mut self, owner: &Owner, now: Duration) {
        self.try_add(owner, 0, now);
    }

    fn try_add(&mut self, owner: &Owner, bytes: u64, now: Duration) -> bool {
        if let Some(counter) = self.counters.get_mut(owner) {
            *counter = Counter { bytes: counter.bytes + bytes, changed_at: now };
            return true;
        }
        let has_room = match owner.workload {
            Some(_) => {
                let is_own = |other: &Owner| other.workload.is_some() && other.uid == owner.uid;
                self.make_room(MAX_WITH_WORKLOAD_PER_USER, is_own, bytes, now)
                    && self.make_room(MAX_WITH_WORKLOAD, |other| other.workload.is_some(), bytes, now)
            }
            None => self.make_room(MAX_WITHOUT_WORKLOAD, |other| other.workload.is_none(), bytes, now),
        };
        if has_room {
            self.counters.insert(owner.clone(), Counter { bytes, changed_at: now });
        }
        has_room
    }

    /// Returns whether fewer than `max` counters compete, after dropping one that is idle or still 0 if necessary.
    fn make_room(&mut self, max: usize, competes: impl Fn(&Owner) -> bool, bytes: u64, now: Duration) -> bool {
        let rivals = || self.counters.iter().filter(|(owner, _)| competes(owner));
        if rivals().count() < max {
            return true;
        }
        let may_drop =
            |counter: &Counter| now >= counter.changed_at + MIN_IDLE_TIME || (counter.bytes == 0 && bytes > 0);
        let oldest = rivals().filter(|(_, counter)| may_drop(counter)).min_by_key(|(_, counter)| counter.changed_at);
        oldest.map(|(owner, _)| owner.clone()).is_some_and(|owner| self.counters.remove(&owner).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(uid: Uid, job: u32) -> Owner {
        Owner { uid, user: uid.to_string(), producer: "torch".into(), workload: Some(format!("job-{job}")) }
    }

    #[test]
    fn many_owners_are_merged_and_still_add_up() {
        let mut counters = OwnerCounters::default();
        (0..1000).for_each(|number| counters.add(&owner(number, number), 10, Duration::ZERO));
        assert_eq!(counters.iter().count(), MAX_WITH_WORKLOAD + MAX_WITHOUT_WORKLOAD);
        assert_eq!(counters.iter().map(|(_, bytes)| bytes).sum::<u64>() + counters.other_bytes, 10_000);
        counters.add(&owner(5000, 1), 7, MIN_IDLE_TIME);
        assert!(counters.iter().any(|counter| counter == (&owner(5000, 1), 7)), "an idle counter makes room");
    }

    #[test]
    fn one_users_many_jobs_keep_their_user_and_leave_room_for_others() {
        let mut counters = OwnerCounters::default();
        (0..1000).for_each(|job| counters.add(&owner(1, job), 10, Duration::ZERO));
        counters.add(&owner(2, 0), 7, Duration::ZERO);
        assert_eq!((counters.iter().count(), counters.other_bytes), (MAX_WITH_WORKLOAD_PER_USER + 2, 0));
        assert_eq!(counters.iter().last(), Some((&owner(2, 0), 7)));
    }
}
