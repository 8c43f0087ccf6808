//! Sums an inventory's segments by class, and its orphans and uncollected segments by owner.

use std::cmp::Reverse;
use std::sync::Arc;

use super::verdicts::{Candidate, Reason, Verdict, Verdicts};
use crate::model::{Device, HashMap, Inventory, Kind, Uid, WallTime, WorkloadId};
use crate::producers::ProducerId;

/// A number of segments or objects, and their allocated bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub count: u64,
    pub bytes: u64,
}

impl Amount {
    pub fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes += bytes;
    }
}

/// The labels by which segments are summed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class {
    pub device: Device,
    pub kind: Kind,
    pub producer: ProducerId,
    pub verdict: Verdict,
}

/// Where orphans are, and who left them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    pub device: Device,
    pub producer: ProducerId,
    pub uid: Uid,
    pub workload: Option<Arc<WorkloadId>>,
}

impl Origin {
    pub fn of(orphan: &Candidate) -> Self {
        let object = &orphan.object;
        Self {
            device: object.id.device,
            producer: object.producer,
            uid: object.facts.uid,
            workload: orphan.workload.clone(),
        }
    }
}

/// The orphans of one origin.
pub struct Leak {
    pub origin: Origin,
    /// A folder counts as one object.
    pub amount: Amount,
    pub oldest: WallTime,
}

/// One user's segments, of one producer and in one mount, that no process holds and no rule collects or protects.
pub struct Uncollected {
    pub device: Device,
    pub producer: ProducerId,
    pub uid: Uid,
    pub amount: Amount,
    /// The part that has no live creator or custodian.
    pub unneeded: Amount,
    /// The part of `unneeded` that looks as its producer made it, so that only the lack of a rule keeps it.
    pub lacks_rule: Amount,
    pub oldest: WallTime,
}

/// Each list is sorted by bytes, largest first.
pub struct Breakdown {
    pub classes: Vec<(Class, Amount)>,
    pub leaks: Vec<Leak>,
    pub uncollected: Vec<Uncollected>,
    /// The segments with no visible holder, by verdict and reason code.
    pub unheld: HashMap<(Verdict, &'static str), Amount>,
}

impl Breakdown {
    pub fn of(inventory: &Inventory, verdicts: &Verdicts) -> Self {
        let mut classes: HashMap<Class, Amount> = HashMap::default();
        let mut unheld: HashMap<_, Amount> = HashMap::default();
        for (segment, judgement) in inventory.segments.iter().zip(&verdicts.by_segment) {
            let (producer, verdict) = (judgement.producer, judgement.verdict());
            let class = Class { device: segment.id.device, kind: segment.kind, producer, verdict };
            classes.entry(class).or_default().add(segment.known_bytes());
            if segment.holders.is_empty() {
                unheld.entry((verdict, judgement.reason.code())).or_default().add(segment.known_bytes());
            }
        }
        let mut classes: Vec<_> = classes.into_iter().collect();
        classes.sort_by_key(|&(class, amount)| (Reverse(amount.bytes), class));

        let mut leaks: HashMap<Origin, (Amount, WallTime)> = HashMap::default();
        for orphan in &verdicts.orphans {
            let facts = orphan.object.facts;
            let (amount, oldest) = leaks.entry(Origin::of(orphan)).or_insert((Amount::default(), facts.born));
            amount.add(facts.allocated_bytes);
            *oldest = facts.born.min(*oldest);
        }
        let mut leaks: Vec<_> =
            leaks.into_iter().map(|(origin, (amount, oldest))| Leak { origin, amount, oldest }).collect();
        leaks.sort_by_key(|leak| (Reverse(leak.amount.bytes), leak.origin.clone()));
        Self { classes, leaks, uncollected: uncollected(inventory, verdicts), unheld }
    }

    pub fn with_verdict(&self, verdict: Verdict) -> Amount {
        let amounts = self.classes.iter().filter(|(class, _)| class.verdict == verdict).map(|&(_, amount)| amount);
        amounts.fold(Amount::default(), |sum, next| Amount {
            count: sum.count + next.count,
            bytes: sum.bytes + next.bytes,
        })
    }
}

fn uncollected(inventory: &Inventory, verdicts: &Verdicts) -> Vec<Uncollected> {
    let mut groups: HashMap<_, Uncollected> = HashMap::default();
    for (segment, judgement) in inventory.segments.iter().zip(&verdicts.by_segment) {
        let is_uncovered =
            judgement.verdict() == Verdict::Unmanaged && !matches!(judgement.reason, Reason::Protected(_));
        let outlives_holders = matches!(segment.kind, Kind::Named | Kind::Sysv);
        let Some(facts) = segment.facts.filter(|_| is_uncovered && outlives_holders) else { continue };
        let (device, producer, uid) = (segment.id.device, judgement.producer, facts.uid);
        let group = groups.entry((device, producer, uid)).or_insert_with(|| {
            let (amount, unneeded, lacks_rule) = Default::default();
            Uncollected { device, producer, uid, amount, unneeded, lacks_rule, oldest: facts.born }
        });
        group.amount.add(facts.allocated_bytes);
        group.oldest = facts.born.min(group.oldest);
        if !judgement.is_needed {
            group.unneeded.add(facts.allocated_bytes);
            if judgement.reason == Reason::NotCovered {
                group.lacks_rule.add(facts.allocated_bytes);
            }
        }
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| (Reverse(group.amount.bytes), group.device, group.producer, group.uid));
    groups
}
