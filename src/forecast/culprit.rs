//! Finds who uses up a limit. The workload is chosen first, since its processes may come and go, and
//! then a process in that workload.

use std::sync::Arc;

use super::consumers::{ConsumerUsage, Consumers};
use super::totals::{Consumer, ConsumerKey, Measure};
use super::trend::Growth;
use crate::model::{Limit, Mount, Resource, ResourceUser, Scope, Snapshot, Uid, WorkloadId};

/// A consumer with a smaller fraction of the growth or usage is not named. The real culprit may not
/// be visible, and no name is better than a wrong name.
const MIN_FRACTION: f64 = 0.1;
/// A new culprit must score this many times higher than the current one, since a change restarts the alert.
const HYSTERESIS: f64 = 1.5;

#[derive(Clone, Copy)]
pub enum Criterion {
    FastestGrowth(Growth),
    LargestUsage,
    /// The largest gain in the last half minute, even by a process that has exited.
    LargestRecentGain,
}

pub struct CulpritSearch<'a> {
    pub consumers: &'a Consumers,
    pub snapshot: &'a Snapshot,
    pub limit: &'a Limit,
    pub criterion: Criterion,
    pub previous: Option<&'a ResourceUser>,
}

impl<'a> CulpritSearch<'a> {
    pub fn culprit(&self) -> Option<ResourceUser> {
        match (&self.limit.scope, self.limit.resource) {
            (Scope::Mount(id), _) => self.in_mount(self.snapshot.mounts.iter().find(|mount| mount.id == *id)?),
            (Scope::Workload(workload), Resource::CgroupMemory) => self.in_cgroup(workload),
            (Scope::Workload(_), _) => {
                Some(ResourceUser::of_process(self.snapshot.process(self.limit.process?)?, self.snapshot))
            }
            (Scope::Node, Resource::SystemFds) => {
                Some(self.best(self.consumers.of(Measure::Fds))?.resource_user(self.snapshot))
            }
            (Scope::Node, _) => {
                let all = self.consumers.of(Measure::Memory).chain(self.consumers.of(Measure::SharedMemory));
                Some(self.narrow_to_process(self.best(all)?, &[Measure::Memory, Measure::SharedMemory]))
            }
        }
    }

    /// Whether most of what `resource_user` gains is shared memory.
    pub fn gains_shared_memory(&self, resource_user: &ResourceUser) -> bool {
        let Criterion::FastestGrowth(growth) = self.criterion else { return false };
        let keys = [
            resource_user.workload.clone().map(ConsumerKey::Workload),
            resource_user.process.map(ConsumerKey::Process),
        ];
        let usage = keys.iter().flatten().find_map(|key| self.consumers.get(Measure::SharedMemory, key));
        usage.is_some_and(|usage| usage.rates(growth).iter().sum::<f64>() / 2.0 >= 0.5 * growth.per_second)
    }

    pub fn in_mount(&self, mount: &Mount) -> Option<ResourceUser> {
        let measure = Measure::of_mount(mount.device, self.limit.resource);
        let best = self.best(self.consumers.of(measure).filter(|usage| usage.consumer.as_process().is_none()));
        match best.map(|usage| (usage, &usage.consumer)) {
            Some((_, &Consumer::Owner(uid))) => Some(self.writer_of_unheld_files(mount, uid)),
            Some((usage, _)) => Some(self.narrow_to_process(usage, &[measure])),
            None => self.whole_workload(mount.workload.as_ref()?).filter(|_| self.previous.is_none()),
        }
    }

    /// Finds the workload that wrote the unheld files of `uid` in a mount.
    fn writer_of_unheld_files(&self, mount: &Mount, uid: Uid) -> ResourceUser {
        let users =
            self.snapshot.processes.iter().filter(|process| process.uid == uid && process.shm.may_be(mount.device));
        let mut workloads: Vec<&Arc<WorkloadId>> = users.map(|process| &process.workload).collect();
        workloads.sort();
        workloads.dedup();
        // The kernel charges the pages to the cgroup that wrote them.
        let charged = (self.consumers.of(Measure::SharedMemory))
            .filter(|usage| usage.consumer.as_workload().is_some_and(|workload| workloads.contains(&workload)));
        let workload = (self.best(charged).and_then(|usage| usage.consumer.as_workload()))
            .filter(|_| self.limit.resource.is_bytes())
            .or(mount.workload.as_ref())
            // A user's only workload may be newer than the files. Name it only if the files are growing.
            .or_else(|| {
                workloads
                    .first()
                    .copied()
                    .filter(|_| workloads.len() == 1 && !matches!(self.criterion, Criterion::LargestUsage))
            });
        ResourceUser { workload: workload.cloned(), ..ResourceUser::of_user(uid, self.snapshot) }
    }

    /// Workloads share a limit on an ancestor cgroup, so the culprit may be another workload.
    fn in_cgroup(&self, workload: &Arc<WorkloadId>) -> Option<ResourceUser> {
        let limited = &self.snapshot.workload(workload)?.tightest.as_ref()?.path;
        let neighbours = (self.snapshot.workloads.iter())
            .filter(|other| other.memory.as_ref().is_some_and(|memory| is_within(&memory.path, limited)))
            .filter_map(|other| self.consumers.get(Measure::Memory, &ConsumerKey::Workload(other.id.clone())));
        let workload = self.best(neighbours).and_then(|usage| usage.consumer.as_workload()).unwrap_or(workload);
        self.process_in(workload, &[Measure::Memory, Measure::SharedMemory]).or_else(|| self.whole_workload(workload))
    }

    fn narrow_to_process(&self, usage: &ConsumerUsage, measures: &[Measure]) -> ResourceUser {
        let process = usage.consumer.as_workload().and_then(|workload| self.process_in(workload, measures));
        process.unwrap_or_else(|| usage.resource_user(self.snapshot))
    }

    fn process_in(&self, workload: &Arc<WorkloadId>, measures: &[Measure]) -> Option<ResourceUser> {
        let all = measures.iter().flat_map(|&measure| self.consumers.of(measure));
        let members =
            all.filter(|usage| usage.consumer.as_process().is_some_and(|process| process.workload == *workload));
        // The workload is already chosen, so a smaller fraction is enough to name a process.
        Some(self.best_above(MIN_FRACTION / 4.0, members)?.resource_user(self.snapshot))
    }

    fn whole_workload(&self, workload: &Arc<WorkloadId>) -> Option<ResourceUser> {
        Some(match self.snapshot.workload(workload) {
            Some(known) => ResourceUser::of_workload(workload, known.uid, self.snapshot),
            None => ResourceUser { workload: Some(workload.clone()), ..ResourceUser::default() },
        })
    }

    fn best(&self, consumers: impl Iterator<Item = &'a ConsumerUsage>) -> Option<&'a ConsumerUsage> {
        self.best_above(MIN_FRACTION, consumers)
    }

    fn best_above(
        &self,
        min_fraction: f64,
        consumers: impl Iterator<Item = &'a ConsumerUsage>,
    ) -> Option<&'a ConsumerUsage> {
        let scored = consumers.filter_map(|usage| Some((self.score(usage, min_fraction)?, usage)));
        // Forked workers tie with the parent whose segments they inherit, and the parent is older.
        let age = |usage: &ConsumerUsage| {
            std::cmp::Reverse(usage.consumer.as_process().map(|process| (process.id.start_ticks, process.id.pid)))
        };
        scored.max_by(|a, b| a.0.total_cmp(&b.0).then(age(a.1).cmp(&age(b.1)))).map(|(_, usage)| usage)
    }

    fn score(&self, usage: &ConsumerUsage, min_fraction: f64) -> Option<f64> {
        let used = self.limit.usage.used as f64;
        let (fraction, score) = match self.criterion {
            // A small gain can fill an almost full mount, so a tenth of the usual fraction is enough.
            Criterion::LargestRecentGain => (10.0 * usage.recent_gain() / used, usage.recent_gain()),
            _ if usage.amount == 0 => return None,
            Criterion::LargestUsage => (usage.amount as f64 / used, usage.amount as f64),
            Criterion::FastestGrowth(growth) => {
                let [first, second] = usage.rates(growth);
                let rate = f64::midpoint(first, second);
                // A single step, such as a job starting, counts for little.
                (rate / growth.per_second, first.min(second) + 0.02 * rate)
            }
        };
        let named_before = self.previous.is_some_and(|previous| match &usage.consumer {
            Consumer::Process(process) => previous.process == Some(process.id),
            Consumer::Workload(workload, _) => previous.workload.as_ref() == Some(workload),
            Consumer::Owner(uid) => previous.process.is_none() && previous.uid == Some(*uid),
        });
        (fraction >= min_fraction).then_some(if named_before { score * HYSTERESIS } else { score })
    }
}

/// Whether the cgroup `path` is `ancestor` or one of its descendants.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
