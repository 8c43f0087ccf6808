//! What a snapshot means. Everything here is a function of snapshots and the config; the time is
//! the snapshot's own.

mod breakdown;
pub mod limits;
pub mod policy;
pub mod top_processes;
mod totals;
pub mod verdicts;

use std::sync::Arc;
use std::time::Duration;

pub use breakdown::{Amount, Breakdown, Leak, Origin};
use policy::Policy;
pub use totals::{Share, Totals};
use verdicts::{Candidate, Judgement, LeaseResult, ObjectHistory, Verdicts};

use crate::config::{Config, Gc};
use crate::model::{Limit, Mount, MountSplit, ProcessId, Segment, Snapshot, WorkloadId};
use crate::producers::{Catalogue, Producer};

/// A snapshot with all that follows from it.
#[derive(Clone)]
pub struct Analysis {
    pub snapshot: Snapshot,
    pub limits: Vec<Limit>,
    pub inventory: Arc<InventoryAnalysis>,
}

/// What follows from an inventory. It is worked out once for each.
pub struct InventoryAnalysis {
    pub totals: Totals,
    pub breakdown: Breakdown,
    pub verdicts: Verdicts,
    pub history: Arc<ObjectHistory>,
    pub catalogue: Arc<Catalogue>,
    pub policy: Arc<Policy>,
}

impl Analysis {
    /// The ledger must be of the snapshot's inventory.
    pub fn new(snapshot: Snapshot, inventory: Arc<InventoryAnalysis>) -> Self {
        Self { limits: limits::of(&snapshot), snapshot, inventory }
    }

    pub fn segments(&self) -> impl Iterator<Item = (&Segment, &Judgement)> {
        self.snapshot.inventory.segments.iter().zip(&self.inventory.verdicts.by_segment)
    }

    pub fn producer(&self, judgement: &Judgement) -> &Producer {
        self.inventory.catalogue.get(judgement.producer)
    }

    /// The verdict's reason in plain words.
    pub fn reason(&self, segment: &Segment, judgement: &Judgement) -> String {
        judgement.reason.in_words(Some(segment), self.producer(judgement), &self.snapshot, &self.inventory.policy)
    }

    /// The workload of the segment's first holder or, with none, the last one known.
    pub fn workload_of<'a>(&'a self, segment: &'a Segment, judgement: &'a Judgement) -> Option<&'a Arc<WorkloadId>> {
        let holder = self.snapshot.inventory.holders_of(segment).next();
        holder.map(|holder| &holder.workload).or(judgement.workload.as_ref())
    }

    pub fn split(&self, mount: &Mount) -> MountSplit {
        let (named, unlinked) = self.inventory.totals.by_mount.get(&mount.device).copied().unwrap_or_default();
        MountSplit::new(mount.bytes.map(|bytes| bytes.used), named, unlinked)
    }

    /// What a process holds, if it could be read.
    pub fn share_of_process(&self, id: ProcessId) -> Option<Share> {
        self.snapshot.inventory.holder_index(id).map(|index| self.inventory.totals.by_holder[index])
    }

    pub fn share_of_workload(&self, id: &WorkloadId) -> Share {
        self.inventory.totals.by_workload.get(id).copied().unwrap_or_default()
    }
}

/// Analyses one snapshot after another, and remembers what only watching can tell.
#[derive(Clone)]
pub struct Analyser {
    pub catalogue: Arc<Catalogue>,
    pub policy: Arc<Policy>,
    pub history: Arc<ObjectHistory>,
}

impl Analyser {
    /// A config that was cut off looks just like one whose rule was taken out, so every wait starts again.
    pub fn reconfigure(&mut self, config: &Config, now: Duration) {
        let waits = |gc: &Gc| (gc.rules.clone(), gc.min_age, gc.pressure, gc.pressure_min_age);
        if waits(&self.policy.settings) != waits(&config.gc) {
            self.history.restart_waits(now);
        }
        (self.catalogue, self.policy) = (config.catalogue().into(), Policy::new(&config.gc).into());
    }

    /// `ask_kernel` answers for each candidate that has passed every other test.
    pub fn analyse(
        &self,
        snapshot: Snapshot,
        ask_kernel: impl FnOnce(&Snapshot, &[Candidate]) -> Vec<LeaseResult>,
    ) -> Analysis {
        let Self { catalogue, policy, history } = self.clone();
        let verdicts = verdicts::judge(&snapshot, &catalogue, &policy, &history, ask_kernel);
        let (totals, breakdown) = (Totals::of(&snapshot.inventory), Breakdown::of(&snapshot.inventory, &verdicts));
        Analysis::new(snapshot, Arc::new(InventoryAnalysis { totals, breakdown, verdicts, history, catalogue, policy }))
    }
}
