//! Counts each orphan once, for the agent's metrics. Nothing here affects a verdict or a removal.
//!
//! An orphan may be found by an inventory, by the collector's own scan, or by a `gc` command, and often by several of
//! them. So the ledger remembers each counted object until some time after the object is gone.

mod counters;
mod dry_run;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use counters::{Owner, OwnerCounters};
use dry_run::DryRunWatch;
pub use dry_run::UsedAgain;

use super::Analysis;
use super::verdicts::Reason;
use crate::config::{Gc, Mode};
use crate::model::{HashMap, HashSet, Name, Removal, SegmentId, Uid, WallTime, WorkloadId};
use crate::producers::ProducerId;

/// Long enough for an older scan, or the audit record of a command, to arrive after the object is gone.
const REMEMBER_AFTER_REMOVAL: Duration = Duration::from_secs(120);
/// Bounds the agent's memory. Further orphans are counted once there is room.
const MAX_OBJECTS: usize = 200_000;
/// How many objects that were used again are kept for `status`.
const MAX_LATEST_USED_AGAIN: usize = 16;

/// The counts since the agent started.
#[derive(Clone, Default)]
pub struct LeakTotals {
    pub leaked: OwnerCounters,
    pub would_free: OwnerCounters,
    /// By producer.
    pub used_again: BTreeMap<String, u64>,
    /// Oldest first.
    pub latest_used_again: VecDeque<UsedAgain>,
}

struct Counted {
    born: WallTime,
    name: Name,
    /// The uptime of the first inventory that found the object gone.
    gone_since: Option<Duration>,
    is_in_would_free: bool,
    is_in_used_again: bool,
}

impl Counted {
    fn new(born: WallTime, name: Name) -> Self {
        Self { born, name, gone_since: None, is_in_would_free: false, is_in_used_again: false }
    }
}

#[derive(Default)]
pub struct Ledger {
    pub totals: LeakTotals,
    counted: HashMap<SegmentId, Counted>,
    dry_run: DryRunWatch,
    /// The settings under which the watched files would have been removed.
    settings: Gc,
}

impl Ledger {
    /// Counts the new orphans of a whole inventory. Returns the objects that were used again since the previous one.
    pub fn observe_inventory(&mut self, analysis: &Analysis) -> Vec<UsedAgain> {
        let settings = &analysis.inventory.policy.settings;
        if self.settings != *settings {
            // The new settings may keep a watched file. If they do not, the file is watched again as an orphan.
            (self.settings, self.dry_run) = (settings.clone(), DryRunWatch::default());
        }
        let used_again = self.count_used_again(analysis);
        self.forget_removed(analysis);
        self.expect_young_objects(analysis);
        self.observe_orphans(analysis);
        if settings.mode == Mode::DryRun {
            self.count_dry_run(analysis);
        }
        used_again
    }

    /// Counts the new orphans of a scan that may cover only some mounts.
    pub fn observe_orphans(&mut self, analysis: &Analysis) {
        let now = analysis.snapshot.time.uptime;
        for orphan in &analysis.inventory.verdicts.orphans {
            let (object, facts) = (&orphan.object, orphan.object.facts);
            let has_room = self.counted.len() < MAX_OBJECTS;
            match self.counted.get_mut(&object.id) {
                Some(known) if known.born == facts.born => {}
                Some(known) if known.name == object.name && !has_birth_times(object.id, analysis) => {
                    known.born = facts.born
                }
                None if !has_room => {}
                _ => {
                    self.counted.insert(object.id, Counted::new(facts.born, object.name.clone()));
                    let owner = owner(facts.uid, object.producer, orphan.workload.as_deref(), analysis);
                    self.totals.leaked.add(&owner, facts.allocated_bytes, now);
                }
            }
        }
    }

    /// Counts an orphan that a command removed, unless the agent had found it too.
    pub fn observe_removal(&mut self, removal: &Removal, now: Duration) {
        if let Some((id, born)) = removal.id().zip(removal.born_unix_nanoseconds) {
            if self.counted.get(&id).is_some_and(|known| known.born == born) {
                return;
            }
            if self.counted.len() < MAX_OBJECTS {
                self.counted.insert(id, Counted::new(born, Name::new(&removal.name)));
            }
        }
        let Removal { uid, user, producer, workload, allocated_bytes, .. } = removal.clone();
        let owner = Owner { uid, user, producer, workload: Some(workload.unwrap_or_default()) };
        self.totals.leaked.add(&owner, allocated_bytes, now);
    }

    fn count_dry_run(&mut self, analysis: &Analysis) {
        for orphan in &analysis.inventory.verdicts.orphans {
            let (object, facts) = (&orphan.object, orphan.object.facts);
            let Some(counted) = self.counted.get_mut(&object.id) else { continue };
            if !std::mem::replace(&mut counted.is_in_would_free, true) {
                let owner = Owner { workload: None, ..owner(facts.uid, object.producer, None, analysis) };
                self.totals.would_free.add(&owner, facts.allocated_bytes, analysis.snapshot.time.uptime);
            }
            if !counted.is_in_used_again {
                self.dry_run.watch(orphan, analysis);
            }
        }
    }

    fn count_used_again(&mut self, analysis: &Analysis) -> Vec<UsedAgain> {
        let mut used_again = self.dry_run.check(analysis);
        used_again.retain(|used| {
            let counted = self.counted.get_mut(&used.object);
            counted.is_some_and(|counted| !std::mem::replace(&mut counted.is_in_used_again, true))
        });
        for used in &used_again {
            *self.totals.used_again.entry(used.producer.clone()).or_default() += 1;
            if self.totals.latest_used_again.len() == MAX_LATEST_USED_AGAIN {
                self.totals.latest_used_again.pop_front();
            }
            self.totals.latest_used_again.push_back(used.clone());
        }
        used_again
    }

    /// Starts the counters of the objects that will be orphans once they are old enough.
    fn expect_young_objects(&mut self, analysis: &Analysis) {
        let now = analysis.snapshot.time.uptime;
        let young = analysis.segments().filter(|(_, judgement)| matches!(judgement.reason, Reason::Young { .. }));
        let origins: HashSet<_> = young
            .filter_map(|(segment, judgement)| {
                Some((segment.uid()?, judgement.producer, judgement.workload.as_deref()))
            })
            .collect();
        for (uid, producer, workload) in origins {
            let owner = owner(uid, producer, workload, analysis);
            self.totals.leaked.expect(&owner, now);
            if self.settings.mode == Mode::DryRun {
                self.totals.would_free.expect(&Owner { workload: None, ..owner }, now);
            }
        }
    }

    fn forget_removed(&mut self, analysis: &Analysis) {
        let (now, has_room) = (analysis.snapshot.time.uptime, self.counted.len() < MAX_OBJECTS);
        self.counted.retain(|&id, counted| {
            let exists = analysis.inventory.history.contains(id);
            counted.gone_since = (!exists).then(|| counted.gone_since.unwrap_or(now));
            counted.gone_since.is_none_or(|since| has_room && now < since + REMEMBER_AFTER_REMOVAL)
        });
        self.counted.shrink_to(self.counted.len() * 2);
    }
}

fn owner(uid: Uid, producer: ProducerId, workload: Option<&WorkloadId>, analysis: &Analysis) -> Owner {
    Owner {
        uid,
        user: analysis.snapshot.user(uid).to_string(),
        producer: analysis.inventory.catalogue.get(producer).name.clone(),
        workload: Some(workload.map(|workload| workload.name.clone()).unwrap_or_default()),
    }
}

/// Before Linux 5.18 tmpfs has no birth times, and `born` moves at each write. The name then identifies a file.
fn has_birth_times(id: SegmentId, analysis: &Analysis) -> bool {
    analysis.snapshot.mount(id.device).is_none_or(|mount| mount.born.is_some())
}
