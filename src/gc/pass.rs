//! One pass: repair what a killed collector left, look afresh, and remove what is proved.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::audit::{AuditLog, Intent};
use super::error::GcError;
use super::lease_checker::open_root;
use super::removal::{self, NotRemoved};
use super::target::Contents;
use super::{plan, privileges, proof, sysv};
use crate::analysis::verdicts::{Candidate, KernelAnswer};
use crate::analysis::{Amount, Analysis};
use crate::model::GcStage;
use crate::model::{Device, Mount};
use crate::probe::ProbeError;
use crate::probe::guard::TimeoutRunner;
use crate::text;

/// Intents reach the disk this many at a time; one sync each would take minutes for a large leak.
const BATCH: usize = 256;
/// A killed collector leaves one reserved name, but anyone can make more, and each costs a record.
const MAX_REPAIRS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    WouldRemove,
    Removed,
    /// Left for the next pass by a limit on this one, or by an error that ended it.
    Deferred,
    /// The kernel's answer changed at the last moment.
    Kept(KernelAnswer),
    Failed(String),
}

impl Outcome {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::WouldRemove => "would_remove",
            Self::Removed => "removed",
            Self::Deferred => "deferred",
            Self::Kept(_) => "kept",
            Self::Failed(_) => "failed",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Kept(answer) => Some(answer.in_words()),
            Self::Failed(reason) => Some(reason),
            _ => None,
        }
    }
}

pub struct Pass {
    pub analysis: Analysis,
    /// For each of the analysis's orphans, unless the filter left it out.
    outcomes: Vec<Option<Outcome>>,
    /// What ended the pass early.
    error: Option<GcError>,
    /// A note on each of the first objects that could not get their names back. Anyone can cause that,
    /// so it is no failure.
    pub unrestored: Vec<String>,
}

impl Pass {
    /// What a pass would do with this analysis.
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

    /// The objects with this outcome.
    pub fn total(&self, wanted: &Outcome) -> Amount {
        let mut total = Amount::default();
        let orphans = self.outcomes().filter(|(_, outcome)| *outcome == wanted);
        orphans.for_each(|(orphan, _)| total.add(orphan.object.facts.allocated_bytes));
        total
    }

    /// The worst that went wrong.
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
    guard: TimeoutRunner<Device>,
    stop: Arc<AtomicBool>,
}

impl Collector {
    /// Once `stop` is set, a pass ends after the batch in hand.
    pub fn until(stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..Self::default() }
    }

    /// Removes the orphans that `wanted` accepts, and stops if it changes its answer. `scan` must read the node afresh each time.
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
        let mut due = plan::in_turns(due, |index| &orphans[index]);
        due.chunks_mut(BATCH * 16).for_each(|turns| turns.sort_by_key(device));

        for batch in due.chunk_by(|a, b| device(a) == device(b)).flat_map(|on_one_mount| on_one_mount.chunks(BATCH)) {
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
            match log.open().and_then(|log| log.intend(orphans, analysis).map(|intents| (log, intents))) {
                Ok(recorded) => recorded,
                Err(error) => return (Vec::new(), Err(error)),
            };
        let subjects: Vec<_> = intents.iter().map(|intent| intent.subject().clone()).collect();
        let device = orphans[0].object.id.device;
        // Leases and renames on tmpfs cannot hang.
        let outcomes = self.open(device, analysis).and_then(|root| {
            let remove_all = || intents.iter().map(|intent| remove(&root, intent)).collect();
            match intents[0].target.contents {
                // A thread that enters an IPC namespace stays there.
                Contents::Sysv(_) => std::thread::scope(|scope| {
                    std::thread::Builder::new().spawn_scoped(scope, remove_all).ok()?.join().ok()
                }),
                _ => Some(remove_all()),
            }
        });
        let outcomes: Vec<_> =
            outcomes.unwrap_or_else(|| vec![Outcome::Failed("its mount did not answer".into()); orphans.len()]);
        let recorded = log.conclude(subjects.iter().zip(&outcomes));
        (outcomes, recorded)
    }

    /// `None` if the way to the mount hangs.
    fn open(&mut self, device: Device, analysis: &Analysis) -> Option<Result<OwnedFd, KernelAnswer>> {
        let mount = analysis.snapshot.mount(device).cloned();
        self.guard.run_one(device, move || open_root(mount.as_ref()))
    }

    /// Gives set-aside objects their names back. Returns whether there were any.
    fn repair(&mut self, analysis: &Analysis, log: &AuditLog, unrestored: &mut Vec<String>) -> io::Result<bool> {
        let mut restored = 0;
        let listings = &analysis.snapshot.inventory.listings;
        let has_set_aside = |mount: &&Mount| listings.get(&mount.device).is_some_and(|listing| listing.has_set_aside);
        for mount in analysis.snapshot.mounts.iter().filter(|mount| mount.is_scratch_space()).filter(has_set_aside) {
            let Some(Ok(root)) = self.open(mount.device, analysis) else { continue };
            let set_aside = removal::find_set_aside(&root).unwrap_or_default();
            if set_aside.is_empty() {
                continue;
            }
            // Under the lock, what another collector of this log has in hand is finished first.
            let log = log.open()?;
            let most = restored + MAX_REPAIRS;
            for name in &set_aside {
                match removal::restore(&root, name) {
                    Ok(original) => {
                        restored += 1;
                        log.restored(&mount.id, &text::from_bytes(original))?;
                        if restored == most {
                            break;
                        }
                    }
                    Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
                    }
                    Err(_) if unrestored.len() == MAX_REPAIRS => {}
                    Err(error) => unrestored.push(format!(
                        "{} in {} cannot get its name back: {error}",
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
