//! Puts candidates to the kernel without removing them, so that `orphan` means the same in a
//! listing or a dry run as it does before a removal.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::plan::in_turns;
use super::proof::{self, answer_for};
use super::sysv;
use super::target::{Contents, Target};
use crate::analysis::verdicts::{Candidate, KernelAnswer, LeaseResult};
use crate::model::{Device, HashMap, Mount, SegmentId, Snapshot, WallTime};
use crate::probe::guard::TimeoutRunner;
use crate::probe::route::OpenTmpfs;

/// An orphan in a dry run lies there for weeks, and need not be opened at every inventory.
const SETTLED_ANSWERS_KEPT_FOR: Duration = Duration::from_secs(300);
const OTHER_ANSWERS_KEPT_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LeaseChecker {
    /// By object and newest timestamp, with the uptime at which each expires.
    answers: HashMap<(SegmentId, WallTime), (LeaseResult, Duration)>,
    guard: TimeoutRunner<Device>,
}

impl LeaseChecker {
    /// Has the kernel asked again about everything that may now be an orphan.
    pub fn forget(&mut self) {
        self.answers.retain(|_, (examined, _)| examined.answer == KernelAnswer::ForeignContent);
    }

    /// Asks about at most `max_leases` of the candidates; the rest keep their last answer, if any.
    pub fn examine(&mut self, snapshot: &Snapshot, candidates: &[Candidate], max_leases: usize) -> Vec<LeaseResult> {
        let now = snapshot.time.uptime;
        let key = |candidate: &Candidate| (candidate.object.id, candidate.object.facts.touched);
        let mut earlier = std::mem::take(&mut self.answers);
        self.answers = candidates.iter().filter_map(|candidate| earlier.remove_entry(&key(candidate))).collect();
        let is_out_of_scan =
            |device| snapshot.mount(device).is_some() && !snapshot.inventory.listings.contains_key(&device);
        self.answers.extend(earlier.into_iter().filter(|((id, _), _)| is_out_of_scan(id.device)));

        let expiry = |candidate: &Candidate| self.answers.get(&key(candidate)).map(|&(_, expires)| expires);
        let mut expired: Vec<_> = candidates.iter().filter(|candidate| expiry(candidate) <= Some(now)).collect();
        // Those never asked come first, or the tail of a large leak never would be.
        expired.sort_by_cached_key(|candidate| (expiry(candidate), candidate.object.facts.touched));
        let mut due: HashMap<Device, Vec<Target>> = HashMap::default();
        for candidate in in_turns(expired, |candidate| candidate).into_iter().take(max_leases) {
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
        for (key, examined) in results.into_iter().filter_map(|(_, answers)| answers).flatten() {
            let is_settled = matches!(
                examined.answer,
                KernelAnswer::Unheld | KernelAnswer::ForeignContent | KernelAnswer::AmbiguousName
            );
            let kept_for = if is_settled { SETTLED_ANSWERS_KEPT_FOR } else { OTHER_ANSWERS_KEPT_FOR };
            self.answers.insert(key, (examined, now + kept_for));
        }
        let answer = |candidate| self.answers.get(&key(candidate)).map(|&(examined, _)| examined);
        candidates.iter().map(|candidate| answer(candidate).unwrap_or(KernelAnswer::NotAsked.into())).collect()
    }
}

/// System V segments have no mount, and need none.
pub fn open_root(mount: Option<&Mount>) -> Result<OwnedFd, KernelAnswer> {
    OpenTmpfs::reopen(mount.ok_or(KernelAnswer::Changed)?)
        .and_then(|tmpfs| tmpfs.root())
        .map_err(|error| answer_for(&error))
}

fn ask(root: &Result<OwnedFd, KernelAnswer>, target: &Target) -> LeaseResult {
    let mut accessed = None;
    let proved = match (&target.contents, root) {
        (&Contents::Sysv(member), _) => sysv::prove(&target.entry, member),
        (_, Ok(root)) => proof::prove(root, target, &mut accessed).map(drop),
        (_, Err(answer)) => Err(*answer),
    };
    LeaseResult { answer: proved.err().unwrap_or(KernelAnswer::Unheld), accessed }
}
