//! Who is behind a limit: the workload first, since its processes may come and go, then the
//! process within it.

use std::sync::Arc;

use super::shares::{Share, Shares};
use super::tally::{Measure, Subject, SubjectKey};
use super::trend::Growth;
use crate::model::ResourceUser;
use crate::model::{Limit, Mount, Resource, Scope, Snapshot, Uid, WorkloadId};

/// Whoever accounts for less of the growth, or of the use, is not named. The real culprit may be
/// out of sight, and naming nobody is better than naming a bystander.
const MIN_PART: f64 = 0.1;
/// The lead that it takes to replace a culprit, since a change restarts its alert.
const LEAD: f64 = 1.5;

#[derive(Clone, Copy)]
pub enum Who {
    Grows(Growth),
    HasMost,
    /// Who gained most in the last half minute, even if it has ended since.
    Surged,
}

pub struct Search<'a> {
    pub shares: &'a Shares,
    pub snapshot: &'a Snapshot,
    pub limit: &'a Limit,
    pub question: Who,
    pub previous: Option<&'a ResourceUser>,
}

impl<'a> Search<'a> {
    pub fn culprit(&self) -> Option<ResourceUser> {
        match (&self.limit.scope, self.limit.resource) {
            (Scope::Mount(id), _) => self.in_mount(self.snapshot.mounts.iter().find(|mount| mount.id == *id)?),
            (Scope::Workload(workload), Resource::CgroupMemory) => self.in_cgroup(workload),
            (Scope::Workload(_), _) => {
                Some(ResourceUser::of_process(self.snapshot.process(self.limit.process?)?, self.snapshot))
            }
            (Scope::Node, Resource::SystemFds) => {
                Some(self.best(self.shares.of(Measure::Fds))?.resource_user(self.snapshot))
            }
            (Scope::Node, _) => {
                let all = self.shares.of(Measure::Memory).chain(self.shares.of(Measure::SharedMemory));
                Some(self.narrowed(self.best(all)?, &[Measure::Memory, Measure::SharedMemory]))
            }
        }
    }

    /// Whether most of what `party` gains is shared memory.
    pub fn gains_shared_memory(&self, resource_user: &ResourceUser) -> bool {
        let Who::Grows(growth) = self.question else { return false };
        let keys =
            [resource_user.workload.clone().map(SubjectKey::Workload), resource_user.process.map(SubjectKey::Process)];
        let share = keys.iter().flatten().find_map(|key| self.shares.get(Measure::SharedMemory, key));
        share.is_some_and(|share| share.rate(growth.span_seconds) >= 0.5 * growth.per_second)
    }

    pub fn in_mount(&self, mount: &Mount) -> Option<ResourceUser> {
        let measure = Measure::of_mount(mount.device, self.limit.resource);
        let best = self.best(self.shares.of(measure).filter(|share| share.subject.as_process().is_none()));
        match best.map(|share| (share, &share.subject)) {
            Some((_, &Subject::Owner(uid))) => Some(self.writer(mount, uid)),
            Some((share, _)) => Some(self.narrowed(share, &[measure])),
            None => self.whole(mount.workload.as_ref()?).filter(|_| self.previous.is_none()),
        }
    }

    /// The workload that left files of `uid` in a mount without holding them.
    fn writer(&self, mount: &Mount, uid: Uid) -> ResourceUser {
        let users =
            self.snapshot.processes.iter().filter(|process| process.uid == uid && process.shm.may_be(mount.device));
        let mut workloads: Vec<&Arc<WorkloadId>> = users.map(|process| &process.workload).collect();
        workloads.sort();
        workloads.dedup();
        // The kernel charges the pages to whoever wrote them.
        let charged = (self.shares.of(Measure::SharedMemory))
            .filter(|share| share.subject.as_workload().is_some_and(|workload| workloads.contains(&workload)));
        let workload = (self.best(charged).and_then(|share| share.subject.as_workload()))
            .filter(|_| self.limit.resource.is_bytes())
            .or(mount.workload.as_ref())
            // The only workload there is may have started after the files were left, unless they still grow.
            .or_else(|| {
                workloads.first().copied().filter(|_| workloads.len() == 1 && !matches!(self.question, Who::HasMost))
            });
        ResourceUser { workload: workload.cloned(), ..ResourceUser::of_user(uid, self.snapshot) }
    }

    /// A limit on an ancestor is shared, so the culprit may be a neighbour.
    fn in_cgroup(&self, workload: &Arc<WorkloadId>) -> Option<ResourceUser> {
        let limited = &self.snapshot.workload(workload)?.tightest.as_ref()?.path;
        let neighbours = (self.snapshot.workloads.iter())
            .filter(|other| other.memory.as_ref().is_some_and(|memory| is_within(&memory.path, limited)))
            .filter_map(|other| self.shares.get(Measure::Memory, &SubjectKey::Workload(other.id.clone())));
        let workload = self.best(neighbours).and_then(|share| share.subject.as_workload()).unwrap_or(workload);
        self.process_in(workload, &[Measure::Memory, Measure::SharedMemory]).or_else(|| self.whole(workload))
    }

    fn narrowed(&self, share: &Share, measures: &[Measure]) -> ResourceUser {
        let process = share.subject.as_workload().and_then(|workload| self.process_in(workload, measures));
        process.unwrap_or_else(|| share.resource_user(self.snapshot))
    }

    fn process_in(&self, workload: &Arc<WorkloadId>, measures: &[Measure]) -> Option<ResourceUser> {
        let all = measures.iter().flat_map(|&measure| self.shares.of(measure));
        let members =
            all.filter(|share| share.subject.as_process().is_some_and(|process| process.workload == *workload));
        // Among the few processes of a workload that is to blame, a small part is still the most.
        Some(self.best_above(MIN_PART / 4.0, members)?.resource_user(self.snapshot))
    }

    fn whole(&self, workload: &Arc<WorkloadId>) -> Option<ResourceUser> {
        Some(match self.snapshot.workload(workload) {
            Some(known) => ResourceUser::of_workload(workload, known.uid, self.snapshot),
            None => ResourceUser { workload: Some(workload.clone()), ..ResourceUser::default() },
        })
    }

    fn best(&self, shares: impl Iterator<Item = &'a Share>) -> Option<&'a Share> {
        self.best_above(MIN_PART, shares)
    }

    fn best_above(&self, least_part: f64, shares: impl Iterator<Item = &'a Share>) -> Option<&'a Share> {
        let scored = shares.filter_map(|share| Some((self.score(share, least_part)?, share)));
        // Forked workers tie with the parent whose segments they inherit, and the parent is older.
        let age = |share: &Share| {
            std::cmp::Reverse(share.subject.as_process().map(|process| (process.id.start_ticks, process.id.pid)))
        };
        scored.max_by(|a, b| a.0.total_cmp(&b.0).then(age(a.1).cmp(&age(b.1)))).map(|(_, share)| share)
    }

    fn score(&self, share: &Share, least_part: f64) -> Option<f64> {
        let used = self.limit.usage.used as f64;
        let (part, score) = match self.question {
            // The last straw can be small.
            Who::Surged => (10.0 * share.surge() / used, share.surge()),
            _ if share.amount == 0 => return None,
            Who::HasMost => (share.amount as f64 / used, share.amount as f64),
            Who::Grows(growth) => {
                (share.rate(growth.span_seconds) / growth.per_second, share.steady_rate(growth.span_seconds))
            }
        };
        let named_before = self.previous.is_some_and(|previous| match &share.subject {
            Subject::Process(process) => previous.process == Some(process.id),
            Subject::Workload(workload, _) => previous.workload.as_ref() == Some(workload),
            Subject::Owner(uid) => previous.process.is_none() && previous.uid == Some(*uid),
        });
        (part >= least_part).then_some(if named_before { score * LEAD } else { score })
    }
}

/// Whether the cgroup `path` is `ancestor` or lies beneath it.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
