//! Turns OOM kills into incidents. A hook names the victim. Without hooks there are only the kernel's
//! counts, and the victim is chosen among the processes that have just exited.

use std::sync::Arc;
use std::time::Duration;

use super::classify_oom;
use super::oom_cause::is_node_full;
use super::oom_counters::{Burst, OomCounters};
use super::oom_peaks::{self, MemoryPeaks, WorkloadMemory};
use super::record::{Holding, Incident, MAX_HOLDERS, Oom, OomReason, Source};
use crate::forecast::{Forecaster, Measure, is_within};
use crate::model::{
    Cause, HashMap, HashSet, LimitHit, Moment, Process, Resource, ResourceUser, Scope, Snapshot, Usage, WorkloadId,
};

/// Long enough for one more reading of every count, and for the rest of a group to be killed.
const SETTLE_TIME: Duration = Duration::from_millis(1500);
/// A victim with much memory needs seconds to exit.
const VICTIM_EXIT_TIMEOUT: Duration = Duration::from_secs(8);
/// If no cgroup counted a kill, a workload that ended above this ratio of its limit is the likeliest victim.
const NEAR_LIMIT_RATIO: f64 = 0.9;

struct Kill {
    time: Moment,
    cause: Cause,
    resource_user: ResourceUser,
    usage: Option<Usage>,
    kills: u64,
}

#[derive(Clone, Copy)]
struct Victim<'a> {
    process: &'a Process,
    bytes: u64,
}

type Victims<'a> = HashMap<&'a Arc<WorkloadId>, Victim<'a>>;

/// For each workload, the largest process that exited around the time of the burst.
fn largest_exited<'a>(burst: &Burst, snapshot: &'a Snapshot, forecaster: &Forecaster) -> Victims<'a> {
    // Use recent peaks too: at a victim's last reading, the kernel may already have freed its memory.
    let holders = forecaster.holders(Measure::Memory, snapshot).into_iter();
    let recent_peaks: HashMap<_, _> =
        holders.filter_map(|(resource_user, bytes)| Some((resource_user.process?, bytes))).collect();
    let mut victims = Victims::default();
    for exit in snapshot.exited.iter().filter(|exit| exit.noticed >= burst.since) {
        let process = &*exit.process;
        let bytes = process.resident_bytes.max(recent_peaks.get(&process.id).copied().unwrap_or(0));
        if victims.get(&process.workload).is_none_or(|largest| bytes > largest.bytes) {
            victims.insert(&process.workload, Victim { process, bytes });
        }
    }
    victims
}

#[derive(Default)]
pub struct OomDetector {
    counters: OomCounters,
    peaks: MemoryPeaks,
    hook_kills: Vec<Kill>,
    last_hook_kill: Option<Duration>,
}

impl OomDetector {
    pub fn has_pending(&self) -> bool {
        self.counters.burst.is_some() || !self.hook_kills.is_empty()
    }

    pub fn add_hook_kill(&mut self, hit: &LimitHit, resource_user: ResourceUser) {
        self.last_hook_kill = Some(hit.time.uptime);
        // With `memory.oom.group`, or when one victim frees too little, one event has many victims.
        // A process that started after the first kill is a new event. Start times are rounded down to 10 ms.
        let same_event = |kill: &&mut Kill| {
            kill.resource_user.workload == resource_user.workload
                && hit.time.since(kill.time) < SETTLE_TIME
                && hit.process.started() + Duration::from_millis(10) <= kill.time.uptime
        };
        match self.hook_kills.iter_mut().rev().find(same_event) {
            Some(kill) => kill.kills += 1,
            None => self.hook_kills.push(Kill {
                time: hit.time,
                cause: hit.cause,
                resource_user,
                usage: hit.usage,
                kills: 1,
            }),
        }
    }

    pub fn observe(&mut self, snapshot: &Snapshot) {
        self.counters.observe(snapshot);
        self.peaks.observe(snapshot, self.has_pending());
    }

    /// Returns the incidents that are complete. With `flush`, returns the others too.
    pub fn take_ready(&mut self, snapshot: &Snapshot, forecaster: &Forecaster, flush: bool) -> Vec<Incident> {
        let now = snapshot.time.uptime;
        let settled = self.hook_kills.extract_if(.., |kill| flush || now >= kill.time.uptime + SETTLE_TIME);
        let mut kills: Vec<_> = settled.map(|kill| (kill, Source::Hook)).collect();
        if let Some(burst) = &self.counters.burst {
            let overdue = flush || now >= burst.began.uptime + VICTIM_EXIT_TIMEOUT;
            if overdue || now >= burst.latest + SETTLE_TIME {
                // If the hook reported one kill, it reported every kill, with its exact victim.
                let hook_saw_it = self.last_hook_kill.is_some_and(|at| at >= burst.since);
                let counted = if hook_saw_it { Vec::new() } else { self.attribute(burst, snapshot, forecaster) };
                let lacks_victim =
                    |kill: &Kill| kill.resource_user.workload.is_some() && kill.resource_user.process.is_none();
                if overdue || !counted.iter().any(lacks_victim) {
                    kills.extend(counted.into_iter().map(|kill| (kill, Source::Counter)));
                    self.counters.burst = None;
                }
            }
        }
        kills.into_iter().map(|(kill, source)| self.build_incident(kill, source, snapshot, forecaster)).collect()
    }

    /// Assigns the counted kills to workloads and processes.
    fn attribute(&self, burst: &Burst, snapshot: &Snapshot, forecaster: &Forecaster) -> Vec<Kill> {
        let victims = largest_exited(burst, snapshot, forecaster);
        let mut kills: Vec<Kill> = Vec::new();
        // From inside a container, the node's count mostly shows kills in other containers.
        for (cgroup, count) in
            burst.kills().into_iter().filter(|(cgroup, _)| cgroup.is_some() || snapshot.view.whole_node)
        {
            let mut suspects = self.suspects(cgroup.as_deref(), &victims);
            if let [only] = suspects[..]
                && let Some(kill) = kills.iter_mut().find(|kill| kill.resource_user.workload.as_ref() == Some(only))
            {
                kill.kills += count;
                continue;
            }
            suspects.retain(|id| kills.iter().all(|kill| kill.resource_user.workload.as_ref() != Some(id)));
            // With more suspects than kills, name none: the one chosen could be a job that succeeded.
            if suspects.len() as u64 > count && suspects.iter().any(|id| !id.same_job(suspects[0])) {
                suspects.clear();
            }
            suspects.truncate(count as usize);
            let mut resource_users: Vec<ResourceUser> = (suspects.into_iter())
                .map(|id| match victims.get(id) {
                    Some(victim) => ResourceUser::of_process(victim.process, snapshot),
                    None => ResourceUser::of_workload(id, self.peaks.workloads[id].uid, snapshot),
                })
                .collect();
            if resource_users.is_empty() {
                resource_users.push(ResourceUser::default());
            }
            let extra_kills = count - resource_users.len() as u64;
            for (index, resource_user) in resource_users.into_iter().enumerate() {
                let cause = match self.peaks.of(resource_user.workload.as_ref()) {
                    Some(peak) => classify_oom(self.peaks.node.usage(), peak.usage()),
                    // An unknown workload may have had a limit.
                    None if is_node_full(self.peaks.node.usage()) => Cause::NodeMemory,
                    None => Cause::MemoryLimit,
                };
                kills.push(Kill {
                    time: burst.began,
                    cause,
                    resource_user,
                    usage: None,
                    kills: 1 + if index == 0 { extra_kills } else { 0 },
                });
            }
        }
        kills
    }

    /// The workloads that may have had a kill, likeliest first. `cgroup` is `None` if only the node counted the kill.
    fn suspects(&self, cgroup: Option<&str>, victims: &Victims) -> Vec<&Arc<WorkloadId>> {
        if let Some(id) = cgroup.and_then(|cgroup| self.owner_of(cgroup, victims)) {
            return vec![id];
        }
        // Rule out a workload whose own count is still readable and did not go up.
        let is_possible = |memory: &WorkloadMemory, victim: &Victim| match (&memory.cgroup, cgroup) {
            (Some(own), _) => {
                !self.counters.would_count(own, victim.process) && cgroup.is_none_or(|cgroup| is_within(own, cgroup))
            }
            (None, cgroup) => cgroup.is_none(),
        };
        let mut suspects: Vec<_> = self
            .peaks
            .workloads
            .iter()
            .filter(|(id, memory)| victims.get(id).is_some_and(|victim| is_possible(memory, victim)))
            .collect();
        let near_limit = |memory: &WorkloadMemory| memory.peak.ratio() >= NEAR_LIMIT_RATIO;
        if suspects.iter().any(|(_, memory)| near_limit(memory)) {
            suspects.retain(|(_, memory)| near_limit(memory));
            suspects.sort_by(|a, b| b.1.peak.ratio().total_cmp(&a.1.peak.ratio()));
        } else if is_node_full(self.peaks.node.usage()) {
            suspects.sort_by_key(|(id, _)| std::cmp::Reverse(victims[id].bytes));
            suspects.truncate(1);
        } else {
            // No reading was near a limit, so the memory was allocated between two readings.
            let large = self.peaks.node.get().map_or(u64::MAX, |node| node.usage.limit / 4);
            suspects.retain(|(id, memory)| memory.peak.get().is_some() || victims[id].bytes >= large);
        }
        suspects.into_iter().map(|(id, _)| id).collect()
    }

    /// The workload whose cgroup is `cgroup` or contains it, as a Slurm job contains its steps.
    fn owner_of(&self, cgroup: &str, victims: &Victims) -> Option<&Arc<WorkloadId>> {
        let known = self
            .peaks
            .workloads
            .iter()
            .filter_map(|(id, memory)| Some((id, memory.cgroup.as_deref()?, memory.last_seen)));
        let containing = known.clone().filter(|(_, own, _)| is_within(cgroup, own));
        let (id, own, _) = containing.max_by_key(|&(id, own, at)| (own.len(), victims.contains_key(id), at))?;
        let has_others_inside = || known.clone().any(|(_, other, _)| is_within(other, cgroup));
        (own == cgroup || !has_others_inside()).then_some(id)
    }

    fn build_incident(&self, kill: Kill, source: Source, snapshot: &Snapshot, forecaster: &Forecaster) -> Incident {
        let (peak, limit) = match kill.cause {
            Cause::NodeMemory => (self.peaks.node.get(), Some((Resource::NodeMemory, Scope::Node))),
            _ => (
                self.peaks.of(kill.resource_user.workload.as_ref()).and_then(|peak| peak.get()),
                kill.resource_user.workload.clone().map(|workload| (Resource::CgroupMemory, Scope::Workload(workload))),
            ),
        };
        let since = kill.time.uptime.saturating_sub(2 * oom_peaks::PERIOD);
        let forecast = limit.as_ref().and_then(|(resource, scope)| forecaster.forecast_since(*resource, scope, since));
        let reason = match peak.and_then(|peak| Some((peak.usage, peak.shared_bytes?))) {
            Some((usage, shared)) if shared >= usage.limit / 2 => OomReason::SharedMemory,
            Some(_) if forecast.is_some_and(|forecast| forecast.shared_memory) => OomReason::SharedMemory,
            // Private memory alone was half of the limit, whatever grew after the last reading.
            Some((usage, shared)) if usage.used.saturating_sub(shared) >= usage.limit / 2 => OomReason::PrivateMemory,
            _ => OomReason::Unknown,
        };
        let mut holders = Vec::new();
        if let Some((_, scope)) = &limit {
            holders.extend(
                [Measure::Memory, Measure::SharedMemory]
                    .into_iter()
                    .flat_map(|measure| forecaster.holders(measure, snapshot)),
            );
            holders.retain(|(resource_user, _)| {
                *scope == Scope::Node || resource_user.workload == kill.resource_user.workload
            });
            holders.sort_by_key(|&(_, amount)| std::cmp::Reverse(amount));
            let mut listed = HashSet::default();
            holders.retain(|(resource_user, _)| listed.insert(resource_user.process));
        }
        Incident {
            usage: kill.usage.or(peak.map(|peak| peak.usage)),
            oom: Some(Oom { kills: kill.kills, shared_bytes: peak.and_then(|peak| peak.shared_bytes), reason }),
            holders: holders
                .into_iter()
                .take(MAX_HOLDERS)
                .map(|(resource_user, amount)| Holding { resource_user, amount })
                .collect(),
            history: limit.and_then(|(resource, scope)| forecaster.history(resource, &scope)),
            ..Incident::new(kill.time.wall, kill.cause, kill.resource_user, source)
        }
    }
}
