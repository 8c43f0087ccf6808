//! One collection pass: undo the renames of a killed collector, scan again, and remove the proved orphans.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::audit::{AuditLog, Intent};
use super::error::GcError;
use super::lease_checker::open_root;
use super::outcome::Outcome;
use super::removal::{self, NotRemoved};
use super::target::Contents;
use super::{plan, privileges, proof, sysv};
use crate::analysis::verdicts::{Candidate, KernelAnswer};
use crate::analysis::{Amount, Analysis};
use crate::model::{Device, GcStage, Mount};
use crate::probe::ProbeError;
use crate::probe::timeout_runner::TimeoutRunner;
use crate::text;

/// Intents are synced to disk this many at a time. One sync for each would take minutes for a large leak.
const BATCH_SIZE: usize = 256;
/// A batch holds orphans of one mount. Sorting by mount in windows of this size gives full batches, and roughly keeps
/// the round-robin order.
const SORT_WINDOW: usize = BATCH_SIZE * 16;
/// The most names restored in one mount in one pass. A killed collector leaves one reserved name (see `removal.rs`),
/// but any user can create more, and each costs an audit record.
const MAX_REPAIRS: usize = 16;

/// The result of a pass, planned or applied.
pub struct Pass {
    pub analysis: Analysis,
    /// One for each of the analysis's orphans. `None` if the filter excluded the orphan.
    outcomes: Vec<Option<Outcome>>,
    /// The error that ended the pass early.
    error: Option<GcError>,
    /// A message for each name that could not be restored, up to `MAX_REPAIRS`. Any user can make a restore fail, so
    /// the pass does not count as failed.
    pub unrestored: Vec<String>,
}

impl Pass {
    /// Plans a pass, and removes nothing.
    pub fn planned(analysis: Analysis, wanted: impl Fn(&Candidate, &Analysis) -> bool) -> Self {
        let inventory = &analysis.inventory;
        let outcomes =
            plan::plan(&inventory.verdicts.orphans, &inventory.policy.settings, |orphan| wanted(orphan, &analysis));
        Self { analysis, outcomes, error: None, unrestored: Vec::new() }
    }

    pub fn outcomes(&self) -> impl Iterator<Item = (&Candidate, &Outcome)> {
        let orphans = self.analysis.inventory.verdicts.orphans.iter();
        orphans.zip(&self.outcomes).filter_map(|(orphan, outcome)| Some((orphan, outcome.as_ref()?)))
    }

    /// The number and size of the objects with this outcome.
    pub fn total(&self, wanted: &Outcome) -> Amount {
        let mut total = Amount::default();
        let orphans = self.outcomes().filter(|(_, outcome)| *outcome == wanted);
        orphans.for_each(|(orphan, _)| total.add(orphan.object.facts.allocated_bytes));
        total
    }

    /// The error that ended the pass or, without one, the first failed removal.
    pub fn failure(&self) -> Option<(GcStage, String)> {
        let not_removed = || {
            self.outcomes().find_map(|(orphan, outcome)| match outcome {
                Outcome::Failed(why) => {
                    Some((GcStage::Remove, format!("cannot remove {}: {why}", orphan.object.name.text())))
                }
                _ => None,
            })
        };
        self.error.as_ref().map(|error| (error.stage(), error.to_string())).or_else(not_removed)
    }
}

#[derive(Default)]
pub struct Collector {
    runner: TimeoutRunner<Device>,
    stop: Arc<AtomicBool>,
}

impl Collector {
    /// Once `stop` is set, a pass ends after its current batch.
    pub fn with_stop_flag(stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..Self::default() }
    }

    /// Removes the orphans that `wanted` accepts. `wanted` is asked again before each batch, and a refusal ends the
    /// pass. `scan` must read the node again at each call.
    pub fn collect(
        &mut self,
        mut scan: impl FnMut() -> Result<Analysis, ProbeError>,
        log: &AuditLog,
        wanted: impl Fn(&Candidate, &Analysis) -> bool,
    ) -> Result<Pass, GcError> {
        let audit_error = |source| GcError::Audit { path: log.path(), source };
        let mut analysis = scan()?;
        let mut unrestored = Vec::new();
        if self.repair(&analysis, log, &mut unrestored).map_err(audit_error)? {
            analysis = scan()?;
        }
        let mut pass = Pass { unrestored, ..Pass::planned(analysis, &wanted) };
        let orphans = &pass.analysis.inventory.verdicts.orphans;
        let due: Vec<usize> =
            (0..orphans.len()).filter(|&index| pass.outcomes[index] == Some(Outcome::WouldRemove)).collect();
        due.iter().for_each(|&index| pass.outcomes[index] = Some(Outcome::Deferred));
        let device = |&index: &usize| orphans[index].object.id.device;
        let mut due = plan::round_robin(due, |index| &orphans[index]);
        due.chunks_mut(SORT_WINDOW).for_each(|window| window.sort_by_key(device));

        for batch in
            due.chunk_by(|a, b| device(a) == device(b)).flat_map(|on_one_mount| on_one_mount.chunks(BATCH_SIZE))
        {
            if self.stop.load(Ordering::Relaxed) || !wanted(&orphans[batch[0]], &pass.analysis) {
                break;
            }
            let batch_orphans: Vec<_> = batch.iter().map(|&index| &orphans[index]).collect();
            let (outcomes, recorded) = self.remove_batch(&batch_orphans, &pass.analysis, log);
            batch.iter().zip(outcomes).for_each(|(&index, outcome)| pass.outcomes[index] = Some(outcome));
            if let Err(error) = recorded {
                pass.error = Some(audit_error(error));
                break;
            }
        }
        Ok(pass)
    }

    fn remove_batch(
        &mut self,
        orphans: &[&Candidate],
        analysis: &Analysis,
        log: &AuditLog,
    ) -> (Vec<Outcome>, io::Result<()>) {
        let (log, intents) =
            match log.open().and_then(|log| log.record_intents(orphans, analysis).map(|intents| (log, intents))) {
                Ok(recorded) => recorded,
                Err(error) => return (Vec::new(), Err(error)),
            };
        let subjects: Vec<_> = intents.iter().map(|intent| intent.subject().clone()).collect();
        let device = orphans[0].object.id.device;
        // Only opening the mount needs a timeout: leases and renames on tmpfs cannot hang.
        let outcomes = self.open(device, analysis).and_then(|root| {
            let remove_all = || intents.iter().map(|intent| remove(&root, intent)).collect();
            match intents[0].target.contents {
                // Use a new thread, since a thread that enters an IPC namespace stays there.
                Contents::Sysv(_) => std::thread::scope(|scope| {
                    std::thread::Builder::new().spawn_scoped(scope, remove_all).ok()?.join().ok()
                }),
                _ => Some(remove_all()),
            }
        });
        let outcomes: Vec<_> = outcomes.unwrap_or_else(|| {
            vec![Outcome::Failed("opening its mount timed out, or a thread failed".into()); orphans.len()]
        });
        let recorded = log.record_outcomes(subjects.iter().zip(&outcomes));
        (outcomes, recorded)
    }

    /// Opens the mount's root. `None` if that hangs.
    fn open(&mut self, device: Device, analysis: &Analysis) -> Option<Result<OwnedFd, KernelAnswer>> {
        let mount = analysis.snapshot.mount(device).cloned();
        self.runner.run_one(device, move || open_root(mount.as_ref()))
    }

    /// Restores the names of objects that a killed collector had renamed. Returns whether it restored any.
    fn repair(&mut self, analysis: &Analysis, log: &AuditLog, unrestored: &mut Vec<String>) -> io::Result<bool> {
        let mut restored = 0;
        let listings = &analysis.snapshot.inventory.listings;
        let has_set_aside = |mount: &&Mount| listings.get(&mount.device).is_some_and(|listing| listing.has_set_aside);
        for mount in analysis.snapshot.mounts.iter().filter(|mount| mount.is_meant_for_shm()).filter(has_set_aside) {
            let Some(Ok(root)) = self.open(mount.device, analysis) else { continue };
            let set_aside = removal::find_set_aside(&root).unwrap_or_default();
            if set_aside.is_empty() {
                continue;
            }
            // Taking the log's lock first lets another collector finish its current batch.
            let log = log.open()?;
            let limit = restored + MAX_REPAIRS;
            for name in &set_aside {
                match removal::restore(&root, name) {
                    Ok(original) => {
                        restored += 1;
                        log.restored(&mount.id, &text::from_bytes(original))?;
                        if restored == limit {
                            break;
                        }
                    }
                    Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
                    }
                    Err(_) if unrestored.len() == MAX_REPAIRS => {}
                    Err(error) => unrestored.push(format!(
                        "cannot restore the name of {} in {}: {error}",
                        text::from_bytes(name),
                        mount.id
                    )),
                }
            }
        }
        Ok(restored > 0)
    }
}

fn remove(root: &Result<OwnedFd, KernelAnswer>, intent: &Intent) -> Outcome {
    let target = &intent.target;
    let removed = match (&target.contents, root) {
        (&Contents::Sysv(member), _) => sysv::remove(&target.entry, member, intent),
        (_, Ok(root)) => proof::prove(root, target, &mut None)
            .map_err(NotRemoved::Kept)
            .and_then(|proven| removal::remove(proven, intent)),
        (_, Err(answer)) => Err(NotRemoved::Kept(*answer)),
    };
    match removed {
        Ok(()) => Outcome::Removed,
        Err(NotRemoved::Kept(answer)) => Outcome::Kept(answer),
        Err(NotRemoved::Failed(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
            Outcome::Failed(privileges::Privilege::to_remove(matches!(target.contents, Contents::Sysv(_))).advice())
        }
        Err(NotRemoved::Failed(error)) => Outcome::Failed(error.to_string()),
    }
}
