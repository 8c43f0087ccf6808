//! Runs test 7 of `docs/safety.md`, the lease, on candidates without removing them. So the verdict `orphan` has passed
//! the same tests in a listing or a dry run as in a removal.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::plan::round_robin;
use super::proof::{self, answer_for};
use super::sysv;
use super::target::{Contents, Target};
use crate::analysis::verdicts::{Candidate, KernelAnswer, LeaseResult};
use crate::model::{Device, HashMap, Mount, SegmentId, Snapshot, WallTime};
use crate::probe::timeout_runner::TimeoutRunner;
use crate::probe::tmpfs::OpenTmpfs;

/// How long a result is cached. In a dry run an orphan stays for weeks, and need not be opened at every inventory.
const STABLE_RESULT_TTL: Duration = Duration::from_secs(300);
/// The same for a result that may change soon, such as a hidden holder or an error.
const UNSTABLE_RESULT_TTL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LeaseChecker {
    /// Cached results by object and newest timestamp, each with the uptime at which it expires.
    answers: HashMap<(SegmentId, WallTime), (LeaseResult, Duration)>,
    runner: TimeoutRunner<Device>,
}

impl LeaseChecker {
    /// Drops every cached result except `ForeignContent`, which stays true while the file is unchanged.
    pub fn clear_cache(&mut self) {
        self.answers.retain(|_, (lease_result, _)| lease_result.answer == KernelAnswer::ForeignContent);
    }

    /// Leases at most `max_leases` of the candidates. The others keep their cached result, if they have one.
    pub fn check(&mut self, snapshot: &Snapshot, candidates: &[Candidate], max_leases: usize) -> Vec<LeaseResult> {
        let now = snapshot.time.uptime;
        let key = |candidate: &Candidate| (candidate.object.id, candidate.object.facts.touched);
        let mut earlier = std::mem::take(&mut self.answers);
        self.answers = candidates.iter().filter_map(|candidate| earlier.remove_entry(&key(candidate))).collect();
        let was_not_scanned =
            |device| snapshot.mount(device).is_some() && !snapshot.inventory.listings.contains_key(&device);
        self.answers.extend(earlier.into_iter().filter(|((id, _), _)| was_not_scanned(id.device)));

        let expiry = |candidate: &Candidate| self.answers.get(&key(candidate)).map(|&(_, expires)| expires);
        let mut expired: Vec<_> = candidates.iter().filter(|candidate| expiry(candidate) <= Some(now)).collect();
        // Unchecked candidates come first. Otherwise the end of a large leak would never be checked.
        expired.sort_by_cached_key(|candidate| (expiry(candidate), candidate.object.facts.touched));
        let mut due: HashMap<Device, Vec<Target>> = HashMap::default();
        for candidate in round_robin(expired, |candidate| candidate).into_iter().take(max_leases) {
            due.entry(candidate.object.id.device).or_default().push(Target::of(candidate, snapshot));
        }
        let jobs = due.into_iter().map(|(device, targets)| (device, (snapshot.mount(device).cloned(), targets)));
        let results = self.runner.run(jobs, |(mount, targets)| {
            let root = open_root(mount.as_ref());
            targets
                .iter()
                .map(|target| ((target.entry.id, target.entry.facts.touched), check_one(&root, target)))
                .collect::<Vec<_>>()
        });
        for (key, lease_result) in results.into_iter().filter_map(|(_, answers)| answers).flatten() {
            let is_stable = matches!(
                lease_result.answer,
                KernelAnswer::Unheld | KernelAnswer::ForeignContent | KernelAnswer::AmbiguousName
            );
            let ttl = if is_stable { STABLE_RESULT_TTL } else { UNSTABLE_RESULT_TTL };
            self.answers.insert(key, (lease_result, now + ttl));
        }
        let answer = |candidate| self.answers.get(&key(candidate)).map(|&(lease_result, _)| lease_result);
        candidates.iter().map(|candidate| answer(candidate).unwrap_or(KernelAnswer::NotAsked.into())).collect()
    }
}

/// Opens a mount's root. A System V segment has no mount, so callers ignore the error for such a segment.
pub fn open_root(mount: Option<&Mount>) -> Result<OwnedFd, KernelAnswer> {
    OpenTmpfs::reopen(mount.ok_or(KernelAnswer::Changed)?)
        .and_then(|tmpfs| tmpfs.root())
        .map_err(|error| answer_for(&error))
}

fn check_one(root: &Result<OwnedFd, KernelAnswer>, target: &Target) -> LeaseResult {
    let mut accessed = None;
    let proved = match (&target.contents, root) {
        (&Contents::Sysv(member), _) => sysv::prove(&target.entry, member),
        (_, Ok(root)) => proof::prove(root, target, &mut accessed).map(drop),
        (_, Err(answer)) => Err(*answer),
    };
    LeaseResult { answer: proved.err().unwrap_or(KernelAnswer::Unheld), accessed }
}
