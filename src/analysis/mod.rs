//! What a snapshot means. Everything here is a function of snapshots and the config; the time is
//! the snapshot's own.

mod breakdown;
pub mod limits;
pub mod policy;
pub mod producers;
pub mod spotlight;
mod totals;
pub mod verdicts;

use std::sync::Arc;

pub use breakdown::{Amount, Breakdown, Leak, Origin};
use policy::Policy;
use producers::{Catalogue, Producer};
pub use totals::{Share, Totals};
use verdicts::{Candidate, Judgement, KernelAnswer, Sightings, Verdicts};

use crate::model::{Inventory, Limit, Mount, MountSplit, ProcessId, Segment, Snapshot, WorkloadId};

/// A snapshot with all that follows from it.
#[derive(Clone)]
pub struct Analysis {
    pub snapshot: Snapshot,
    pub limits: Vec<Limit>,
    pub ledger: Arc<Ledger>,
}

/// What follows from an inventory. It is worked out once for each.
pub struct Ledger {
    pub totals: Totals,
    pub breakdown: Breakdown,
    pub verdicts: Verdicts,
    pub sightings: Arc<Sightings>,
    pub catalogue: Arc<Catalogue>,
    pub policy: Arc<Policy>,
}

impl Analysis {
    pub fn segments(&self) -> impl Iterator<Item = (&Segment, &Judgement)> {
        self.snapshot.inventory.segments.iter().zip(&self.ledger.verdicts.by_segment)
    }

    pub fn producer(&self, judgement: &Judgement) -> &Producer {
        self.ledger.catalogue.get(judgement.producer)
    }

    /// The verdict's reason in plain words.
    pub fn reason(&self, segment: &Segment, judgement: &Judgement) -> String {
        judgement.reason.in_words(Some(segment), self.producer(judgement), &self.snapshot, &self.ledger.policy)
    }

    /// The workload of the segment's first holder or, with none, the last one known.
    pub fn workload_of<'a>(&'a self, segment: &'a Segment, judgement: &'a Judgement) -> Option<&'a Arc<WorkloadId>> {
        let holder = self.snapshot.inventory.holders_of(segment).next();
        holder.map(|holder| &holder.workload).or(judgement.workload.as_ref())
    }

    pub fn split(&self, mount: &Mount) -> MountSplit {
        let (named, unlinked) = self.ledger.totals.by_mount.get(&mount.device).copied().unwrap_or_default();
        MountSplit::new(mount.bytes.map(|bytes| bytes.used), named, unlinked)
    }

    /// What a process holds, if it could be read.
    pub fn share_of_process(&self, id: ProcessId) -> Option<Share> {
        self.snapshot.inventory.holder_index(id).map(|index| self.ledger.totals.by_holder[index])
    }

    pub fn share_of_workload(&self, id: &WorkloadId) -> Share {
        self.ledger.totals.by_workload.get(id).copied().unwrap_or_default()
    }
}

/// Analyses one snapshot after another, and remembers what only watching can tell.
pub struct Analyst {
    pub catalogue: Arc<Catalogue>,
    pub policy: Arc<Policy>,
    pub sightings: Arc<Sightings>,
    latest: Option<(Arc<Inventory>, Arc<Ledger>)>,
}

impl Analyst {
    pub fn new(catalogue: Catalogue, policy: Policy, sightings: Arc<Sightings>) -> Self {
        Self { catalogue: catalogue.into(), policy: policy.into(), sightings, latest: None }
    }

    /// Takes another's word for what has been seen, so the same inventory is judged afresh.
    pub fn believe(&mut self, sightings: Sightings) {
        (self.sightings, self.latest) = (sightings.into(), None);
    }

    /// `ask_kernel` answers for each candidate that has passed every other test.
    pub fn analyse(
        &mut self,
        snapshot: Snapshot,
        ask_kernel: impl FnOnce(&Snapshot, &[Candidate]) -> Vec<KernelAnswer>,
    ) -> Analysis {
        let ledger = match self.latest.take().filter(|(inventory, _)| Arc::ptr_eq(inventory, &snapshot.inventory)) {
            Some((_, ledger)) => ledger,
            None => {
                let (verdicts, sightings) =
                    verdicts::judge(&snapshot, &self.catalogue, &self.policy, &self.sightings, ask_kernel);
                self.sightings = sightings.into();
                Arc::new(Ledger {
                    totals: Totals::of(&snapshot.inventory),
                    breakdown: Breakdown::of(&snapshot.inventory, &verdicts),
                    verdicts,
                    sightings: self.sightings.clone(),
                    catalogue: self.catalogue.clone(),
                    policy: self.policy.clone(),
                })
            }
        };
        self.latest = Some((snapshot.inventory.clone(), ledger.clone()));
        Analysis { limits: limits::of(&snapshot), snapshot, ledger }
    }
}
