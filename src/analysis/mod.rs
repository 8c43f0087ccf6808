//! Computes limits, totals and verdicts from snapshots and the config. Nothing here does I/O or reads a clock.

mod breakdown;
mod contents;
pub mod ledger;
pub mod limits;
pub mod policy;
pub mod top_processes;
mod totals;
pub mod verdicts;

use std::sync::Arc;
use std::time::Duration;

pub use breakdown::{Amount, Breakdown, Leak, Origin, Uncollected};
use policy::Policy;
pub use totals::{Share, Totals};
use verdicts::{Candidate, Judgement, LeaseResult, ObjectHistory, Verdicts};

use crate::config::{Config, Gc};
use crate::model::{
    BlindSpot, ContentsByOwner, Limit, Mount, MountSplit, Process, ProcessId, Segment, Snapshot, Uid, WorkloadId,
};
use crate::producers::{Catalogue, Producer};

/// A snapshot, and everything that is computed from it.
#[derive(Clone)]
pub struct Analysis {
    pub snapshot: Snapshot,
    pub limits: Vec<Limit>,
    pub inventory: Arc<InventoryAnalysis>,
}

/// The results that depend on the inventory. Snapshots with the same inventory share them.
pub struct InventoryAnalysis {
    pub totals: Totals,
    pub breakdown: Breakdown,
    pub contents: ContentsByOwner,
    pub verdicts: Verdicts,
    pub history: Arc<ObjectHistory>,
    pub catalogue: Arc<Catalogue>,
    pub policy: Arc<Policy>,
}

impl Analysis {
    /// `inventory` must have been computed from the snapshot's inventory.
    pub fn new(snapshot: Snapshot, inventory: Arc<InventoryAnalysis>) -> Self {
        Self { limits: limits::of(&snapshot), snapshot, inventory }
    }

    pub fn segments(&self) -> impl Iterator<Item = (&Segment, &Judgement)> {
        self.snapshot.inventory.segments.iter().zip(self.inventory.verdicts.by_segment.iter().map(Arc::as_ref))
    }

    pub fn producer(&self, judgement: &Judgement) -> &Producer {
        self.inventory.catalogue.get(judgement.producer)
    }

    /// The reason for the verdict, as a sentence.
    pub fn reason(&self, segment: &Segment, judgement: &Judgement) -> String {
        judgement.reason.describe(Some(segment), self.producer(judgement), &self.snapshot, &self.inventory.policy)
    }

    /// The workload of the segment's first holder. Without a holder, the last known workload.
    pub fn workload_of<'a>(&'a self, segment: &'a Segment, judgement: &'a Judgement) -> Option<&'a Arc<WorkloadId>> {
        let holder = self.snapshot.inventory.holders_of(segment).next();
        holder.map(|holder| &holder.workload).or(judgement.workload.as_ref())
    }

    /// Whether `owner` is another user, whose processes this user cannot read.
    pub fn may_have_hidden_holders(&self, owner: Option<Uid>) -> bool {
        let snapshot = &self.snapshot;
        let is_denied = snapshot.view.processes_hidden || snapshot.blind_spots.count(BlindSpot::DeniedProcesses) > 0;
        is_denied && owner != Some(snapshot.view.uid)
    }

    /// The uncollected segments, without those of users whose processes this user cannot read. Those may be held.
    pub fn uncollected(&self) -> impl Iterator<Item = &Uncollected> {
        self.inventory.breakdown.uncollected.iter().filter(|group| !self.may_have_hidden_holders(Some(group.uid)))
    }

    /// Divides the mount's used bytes into named, unlinked and unattributed bytes.
    pub fn split(&self, mount: &Mount) -> MountSplit {
        let (named, unlinked) = self.inventory.totals.by_mount.get(&mount.device).copied().unwrap_or_default();
        MountSplit::new(mount.bytes.map(|bytes| bytes.used), named, unlinked)
    }

    /// The shared memory that a process holds. `None` if the process could not be read.
    pub fn share_of_process(&self, id: ProcessId) -> Option<Share> {
        self.snapshot.inventory.holder_index(id).map(|index| self.inventory.totals.by_holder[index])
    }

    /// Every process, in order of pid. One that could not be read has an empty share.
    pub fn processes_with_shares(&self) -> impl Iterator<Item = (&Arc<Process>, Share)> {
        let mut shares = self.snapshot.inventory.holders.iter().zip(&self.inventory.totals.by_holder).peekable();
        self.snapshot.processes.iter().map(move |process| {
            while shares.next_if(|(holder, _)| holder.id < process.id).is_some() {}
            (
                process,
                shares.next_if(|(holder, _)| holder.id == process.id).map(|(_, share)| *share).unwrap_or_default(),
            )
        })
    }

    pub fn share_of_workload(&self, id: &WorkloadId) -> Share {
        self.inventory.totals.by_workload.get(id).copied().unwrap_or_default()
    }
}

/// Analyses successive snapshots, and keeps each object's history between them.
#[derive(Clone)]
pub struct Analyser {
    pub catalogue: Arc<Catalogue>,
    pub policy: Arc<Policy>,
    pub history: Arc<ObjectHistory>,
}

impl Analyser {
    /// Applies a new config. If the rules or the minimum ages have changed, every object must wait its minimum age
    /// again. The file may be half-written and lack a protect rule, and the wait leaves time to load the whole file.
    pub fn reconfigure(&mut self, config: &Config, now: Duration) {
        let age_settings = |gc: &Gc| (gc.rules.clone(), gc.min_age, gc.pressure, gc.pressure_min_age);
        if age_settings(&self.policy.settings) != age_settings(&config.gc) {
            self.history.restart_ages(now);
        }
        (self.catalogue, self.policy) = (config.catalogue().into(), Policy::new(&config.gc).into());
    }

    /// `ask_kernel` runs test 7, the lease, on the candidates that have passed the other tests.
    pub fn analyse(
        &self,
        snapshot: Snapshot,
        max_candidates: usize,
        ask_kernel: impl FnOnce(&Snapshot, &[Candidate]) -> Vec<LeaseResult>,
    ) -> Analysis {
        let Self { catalogue, policy, history } = self.clone();
        let verdicts = verdicts::judge(&snapshot, &catalogue, &policy, &history, max_candidates, ask_kernel);
        let (totals, breakdown) = (Totals::of(&snapshot.inventory), Breakdown::of(&snapshot.inventory, &verdicts));
        let contents = contents::of(&snapshot.inventory, &verdicts);
        let inventory = InventoryAnalysis { totals, breakdown, contents, verdicts, history, catalogue, policy };
        Analysis::new(snapshot, Arc::new(inventory))
    }
}
