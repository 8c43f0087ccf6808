//! Puts candidates to the kernel without removing them, so that `orphan` means the same in a
//! listing or a dry run as it does before a removal.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::proof::{self, answer_for};
use super::sysv;
use super::target::{Contents, Target};
use crate::analysis::verdicts::{Candidate, KernelAnswer};
use crate::model::{Device, HashMap, Mount, SegmentId, Snapshot, WallTime};
use crate::probe::guard::Guard;
use crate::probe::route::OpenTmpfs;

/// An orphan in a dry run lies there for weeks, and need not be opened at every inventory.
const UNHELD_KEPT_FOR: Duration = Duration::from_secs(300);
const OTHER_ANSWERS_KEPT_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Examiner {
    /// By object and newest timestamp, with the uptime at which each expires.
    answers: HashMap<(SegmentId, WallTime), (KernelAnswer, Duration)>,
    guard: Guard<Device>,
}

impl Examiner {
    pub fn forget(&mut self) {
        self.answers = HashMap::default();
    }

    /// Asks about at most `most` of the candidates; the rest keep their last answer, if any.
    pub fn examine(&mut self, snapshot: &Snapshot, candidates: &[Candidate], most: usize) -> Vec<KernelAnswer> {
        let now = snapshot.time.uptime;
        let key = |candidate: &Candidate| (candidate.object.id, candidate.object.facts.touched);
        let mut earlier = std::mem::take(&mut self.answers);
        self.answers = candidates.iter().filter_map(|candidate| earlier.remove_entry(&key(candidate))).collect();

        let mut due: HashMap<Device, Vec<Target>> = HashMap::default();
        let expiry = |candidate: &Candidate| self.answers.get(&key(candidate)).map(|&(_, expires)| expires);
        let mut expired: Vec<_> = candidates.iter().filter(|candidate| expiry(candidate) <= Some(now)).collect();
        // Those never asked come first, or the tail of a large leak never would be.
        expired.sort_by_cached_key(|candidate| expiry(candidate));
        for candidate in expired.into_iter().take(most) {
            due.entry(candidate.object.id.device).or_default().push(Target::of(candidate, snapshot));
        }
        let jobs = due.into_iter().map(|(device, targets)| (device, (snapshot.mount(device).cloned(), targets)));
        let results = self.guard.run(jobs, |(mount, targets)| {
            let root = open_root(mount.as_ref());
            targets
                .iter()
                .map(|target| ((target.entry.id, target.entry.facts.touched), ask(&root, target)))
                .collect::<Vec<_>>()
        });
        for (key, answer) in results.into_iter().filter_map(|(_, answers)| answers).flatten() {
            let kept_for = if answer == KernelAnswer::Unheld { UNHELD_KEPT_FOR } else { OTHER_ANSWERS_KEPT_FOR };
            self.answers.insert(key, (answer, now + kept_for));
        }
        candidates
            .iter()
            .map(|candidate| self.answers.get(&key(candidate)).map_or(KernelAnswer::NotAsked, |&(answer, _)| answer))
            .collect()
    }
}

/// System V segments have no mount, and need none.
pub fn open_root(mount: Option<&Mount>) -> Result<OwnedFd, KernelAnswer> {
    OpenTmpfs::reopen(mount.ok_or(KernelAnswer::Changed)?)
        .and_then(|tmpfs| tmpfs.root())
        .map_err(|error| answer_for(&error))
}

fn ask(root: &Result<OwnedFd, KernelAnswer>, target: &Target) -> KernelAnswer {
    let proved = match (&target.contents, root) {
        (&Contents::Sysv(member), _) => sysv::prove(&target.entry, member),
        (_, Ok(root)) => proof::prove(root, target).map(drop),
        (_, Err(answer)) => Err(*answer),
    };
    proved.err().unwrap_or(KernelAnswer::Unheld)
}
