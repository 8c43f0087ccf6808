//! Decides which objects are garbage, by the seven tests of `docs/safety.md`. `check.rs` runs tests 1 to 6, and
//! `reason.rs` lists every reason to keep an object.
//!
//! Removing a live object kills a job, while keeping garbage only costs memory. So if any fact is unknown, the object
//! is kept.

mod check;
mod creators;
mod custodians;
mod evidence;
mod history;
mod jobs;
mod objects;
mod reason;
#[cfg(test)]
pub mod simulated_node;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use check::FILE_SERVERS;
use check::{Checked, OrphanCheck};
pub use custodians::Exclusion;
pub use history::{ObjectHistory, ObjectRecord};
use objects::Objects;
pub use objects::{Mismatch, Object, Shape};
pub use reason::{KernelAnswer, Reason, Verdict};

use super::policy::{Policy, RuleId};
use crate::model::{HashMap, HashSet, Kind, Quota, Segment, Snapshot, WallTime, WorkloadId};
use crate::producers::{Catalogue, ContentTest, ProducerId};

/// The verdict on one segment, with its reason.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Judgement {
    pub producer: ProducerId,
    pub reason: Reason,
    /// The segment has a holder, a live creator or a custodian. `reason` may name the policy instead.
    pub is_needed: bool,
    /// The last workload known to have created or held the segment.
    pub workload: Option<Arc<WorkloadId>>,
}

impl Judgement {
    pub fn verdict(&self) -> Verdict {
        self.reason.verdict()
    }
}

/// Gives equal judgements one copy. A node has few different ones.
#[derive(Default)]
struct SharedJudgements(HashSet<Arc<Judgement>>);

impl SharedJudgements {
    fn share(&mut self, judgement: Judgement) -> Arc<Judgement> {
        self.0.get(&judgement).cloned().unwrap_or_else(|| {
            let judgement = Arc::new(judgement);
            self.0.insert(judgement.clone());
            judgement
        })
    }
}

/// An object that has passed tests 1 to 6. Only this module can construct one.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub object: Object,
    pub rule: RuleId,
    pub min_age: Duration,
    pub workload: Option<Arc<WorkloadId>>,
    /// For each live custodian, why it cannot know the object.
    pub exclusions: Box<[Exclusion]>,
    pub custodians_of_other_workloads: usize,
    pub content: Option<ContentTest>,
    pub was_held_by_producer: bool,
    _checked: (),
}

/// The result of asking the kernel about a candidate.
#[derive(Clone, Copy)]
pub struct LeaseResult {
    pub answer: KernelAnswer,
    /// The file's new access time, if shmwarden changed it by reading the content.
    pub accessed: Option<WallTime>,
}

impl From<KernelAnswer> for LeaseResult {
    fn from(answer: KernelAnswer) -> Self {
        Self { answer, accessed: None }
    }
}

#[derive(Default)]
pub struct Verdicts {
    /// In the order of the inventory's segments.
    pub by_segment: Vec<Arc<Judgement>>,
    /// The candidates that also passed test 7, oldest first.
    pub orphans: Vec<Candidate>,
    /// How many candidates have not had test 7 yet.
    pub unchecked: usize,
}

/// Gives every segment of the snapshot a verdict, and updates `history`. Users share `max_candidates` as a [`Quota`].
/// Further objects wait for test 7 until there is room.
pub fn judge(
    snapshot: &Snapshot,
    catalogue: &Catalogue,
    policy: &Policy,
    history: &ObjectHistory,
    max_candidates: usize,
    ask_kernel: impl FnOnce(&Snapshot, &[Candidate]) -> Vec<LeaseResult>,
) -> Verdicts {
    let segments = &snapshot.inventory.segments;
    let mut judgements = SharedJudgements::default();
    let mut by_segment: Vec<_> =
        segments.iter().map(|segment| judgements.share(default_judgement(segment, snapshot, catalogue))).collect();
    let objects = Objects::gather(snapshot, catalogue, by_segment.iter().map(|judgement| judgement.producer));
    history.observe(snapshot, objects.facts());
    let check = OrphanCheck::new(snapshot, catalogue, policy, history);

    let mut kept_groups = HashMap::default();
    let mut set_reason = |object: &Object, reason: Reason, is_needed: bool, workload: Option<&Arc<WorkloadId>>| {
        for member in object.members().iter().map(|&member| member as usize) {
            let reason = if segments[member].holders.is_empty() { reason } else { Reason::Held };
            let (producer, workload) = (by_segment[member].producer, workload.cloned());
            by_segment[member] = judgements.share(Judgement { producer, reason, is_needed, workload });
        }
    };
    let mut candidates = Vec::new();
    let quota = Quota::new(max_candidates, 0);
    let mut taken_by_user: HashMap<_, usize> = HashMap::default();
    let mut within_quota = |candidate: Candidate| {
        let taken = taken_by_user.entry((candidate.object.facts.uid, candidate.object.id.device)).or_default();
        let is_granted = quota.take(*taken);
        *taken += usize::from(is_granted);
        is_granted.then_some(candidate).ok_or(Reason::Kernel(KernelAnswer::NotAsked))
    };
    for object in objects.iter() {
        let Checked { result, is_needed, workload } = check.run(&object);
        match result.and_then(&mut within_quota) {
            Ok(candidate) => candidates.push(candidate),
            Err(reason) => {
                set_reason(&object, reason, is_needed, workload.as_ref());
                kept_groups.extend(object.group_key().map(|key| (key, reason)));
            }
        }
    }
    let reason_of_group = |Candidate { object, .. }: &Candidate, kept_groups: &HashMap<_, Reason>| {
        object.group_key().and_then(|key| kept_groups.get(&key)).map(|kept| kept.for_rest_of_group())
    };
    candidates.retain(|candidate| {
        let kept = reason_of_group(candidate, &kept_groups);
        kept.inspect(|&reason| set_reason(&candidate.object, reason, false, candidate.workload.as_ref())).is_none()
    });

    let answers = if candidates.is_empty() { Vec::new() } else { ask_kernel(snapshot, &candidates) };
    let unchecked = answers.iter().filter(|lease_result| lease_result.answer == KernelAnswer::NotAsked).count();
    let (mut orphans, mut answers) = (candidates, answers.into_iter());
    orphans.retain(|candidate| {
        let lease_result = answers.next().unwrap_or(KernelAnswer::NotAsked.into());
        let checked =
            history.update(&candidate.object, |record| check_lease(candidate, lease_result, record, snapshot));
        let Err(reason) = checked.unwrap_or(Err(Reason::Kernel(KernelAnswer::Changed))) else { return true };
        kept_groups.extend(candidate.object.group_key().map(|key| (key, reason)));
        set_reason(&candidate.object, reason, false, candidate.workload.as_ref());
        false
    });
    orphans.retain(|orphan| {
        let kept = reason_of_group(orphan, &kept_groups);
        set_reason(&orphan.object, kept.unwrap_or(Reason::Orphan(orphan.rule)), false, orphan.workload.as_ref());
        kept.is_none()
    });
    orphans.shrink_to_fit();
    orphans.sort_unstable_by_key(|orphan| (orphan.object.facts.touched, orphan.object.id));
    Verdicts { by_segment, orphans, unchecked }
}

/// Test 7. A holder that only the kernel can see restarts the minimum age, like any other holder.
fn check_lease(
    candidate: &Candidate,
    lease_result: LeaseResult,
    record: &mut ObjectRecord,
    snapshot: &Snapshot,
) -> Result<(), Reason> {
    record.own_access = lease_result.accessed.or(record.own_access);
    let was_held = record.has_hidden_holder;
    if lease_result.answer != KernelAnswer::NotAsked {
        record.has_hidden_holder = lease_result.answer == KernelAnswer::Held;
    }
    if was_held || record.has_hidden_holder {
        record.unneeded_since = None;
        record.mark_needed(snapshot.time.uptime);
    }
    match lease_result.answer {
        KernelAnswer::Unheld if was_held && !candidate.min_age.is_zero() => {
            Err(Reason::Young { min_age: candidate.min_age })
        }
        KernelAnswer::Unheld => Ok(()),
        answer => Err(Reason::Kernel(answer)),
    }
}

/// The judgement of a segment that is not part of any object.
fn default_judgement(segment: &Segment, snapshot: &Snapshot, catalogue: &Catalogue) -> Judgement {
    let producer = match segment.kind {
        Kind::Sysv => Catalogue::SYSV,
        _ => catalogue.recognise(segment.name.root_entry()),
    };
    let reason = match segment.holders.is_empty() {
        false => Reason::Held,
        true if producer == Catalogue::OTHER => Reason::NotCovered,
        true => Reason::ProducerMismatch(Mismatch::Place),
    };
    let workload = (reason != Reason::Held).then(|| snapshot.mount(segment.id.device)?.workload.clone()).flatten();
    Judgement { producer, reason, is_needed: reason == Reason::Held, workload }
}
