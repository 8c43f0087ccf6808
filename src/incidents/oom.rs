//! OOM kills. By the time one is known its victim is gone, and often its cgroup, so what they
//! looked like is kept for a little while.

use std::sync::Arc;
use std::time::Duration;

use super::oom_cause::is_node_full;
use super::oom_counters::{Burst, OomCounters};
use super::{Holding, Incident, MAX_HOLDERS, Oom, OomReason, Source, classify_oom};
use crate::forecast::{Forecaster, Measure, is_within};
use crate::model::ResourceUser;
use crate::model::{
    Cause, HashMap, HashSet, LimitHit, Moment, Process, Resource, Scope, Snapshot, Uid, Usage, WorkloadId,
};

/// What was read is remembered for one or two periods, each at least this long and of this many readings.
const PERIOD: (Duration, u32) = (Duration::from_secs(8), 3);
/// For all counts to be read once more, and for the rest of a group to be killed.
const SETTLE: Duration = Duration::from_millis(1500);
/// A victim with much memory takes seconds to end.
const WAIT_FOR_VICTIM: Duration = Duration::from_secs(8);
/// Where no cgroup's count places a kill, a workload that ended this full is the likelier victim.
const NEAR_LIMIT: f64 = 0.9;

#[derive(Clone, Copy)]
struct Reading {
    usage: Usage,
    shared_bytes: Option<u64>,
}

/// The fullest reading of this period, and of the one before.
#[derive(Default)]
struct Fullest([Option<Reading>; 2]);

impl Fullest {
    fn add(&mut self, usage: Option<Usage>, shared_bytes: Option<u64>) {
        if let Some(usage) = usage.filter(|usage| usage.ratio() >= ratio(self.0[0])) {
            self.0[0] = Some(Reading { usage, shared_bytes });
        }
    }

    fn begin_period(&mut self) {
        self.0 = [None, self.0[0]];
    }

    fn get(&self) -> Option<Reading> {
        let [latest, before] = self.0;
        if ratio(before) > ratio(latest) { before } else { latest.or(before) }
    }

    fn usage(&self) -> Option<Usage> {
        self.get().map(|reading| reading.usage)
    }
}

fn ratio(reading: Option<Reading>) -> f64 {
    reading.map_or(0.0, |reading| reading.usage.ratio())
}

#[derive(Default)]
struct Seen {
    at: Duration,
    uid: Uid,
    cgroup: Option<Arc<str>>,
    /// Of its tightest limit, if it has any.
    fullest: Fullest,
}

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

/// Of each workload's processes that ended around the burst, the largest.
fn largest_ended<'a>(burst: &Burst, snapshot: &'a Snapshot, forecaster: &Forecaster) -> Victims<'a> {
    // A victim's last reading may be of when its memory was already being taken away.
    let holders = forecaster.holders(Measure::Memory, snapshot).into_iter();
    let lately: HashMap<_, _> =
        holders.filter_map(|(resource_user, bytes)| Some((resource_user.process?, bytes))).collect();
    let mut victims = Victims::default();
    for exit in snapshot.exited.iter().filter(|exit| exit.noticed >= burst.since) {
        let process = &*exit.process;
        let bytes = process.resident_bytes.max(lately.get(&process.id).copied().unwrap_or(0));
        if victims.get(&process.workload).is_none_or(|largest| bytes > largest.bytes) {
            victims.insert(&process.workload, Victim { process, bytes });
        }
    }
    victims
}

#[derive(Default)]
pub struct OomKills {
    counters: OomCounters,
    /// When the period began, and its readings so far.
    period: (Duration, u32),
    node: Fullest,
    workloads: HashMap<Arc<WorkloadId>, Seen>,
    reported: Vec<Kill>,
    reported_at: Option<Duration>,
}

impl OomKills {
    pub fn killed(&mut self, hit: &LimitHit, resource_user: ResourceUser) {
        self.reported_at = Some(hit.time.uptime);
        // With `memory.oom.group`, or when one victim frees too little, one event has many victims.
        let same_event = |kill: &&mut Kill| {
            kill.resource_user.workload == resource_user.workload
                && hit.time.since(kill.time) < SETTLE
                && hit.process.started() + Duration::from_millis(10) <= kill.time.uptime
        };
        match self.reported.iter_mut().rev().find(same_event) {
            Some(kill) => kill.kills += 1,
            None => {
                self.reported.push(Kill { time: hit.time, cause: hit.cause, resource_user, usage: hit.usage, kills: 1 })
            }
        }
    }

    pub fn read(&mut self, snapshot: &Snapshot) {
        let now = snapshot.time.uptime;
        self.counters.read(snapshot);
        self.forget(now);
        self.node.add(snapshot.node.memory_usage(), snapshot.node.shared_bytes);
        for workload in &snapshot.workloads {
            let seen = self.workloads.entry(workload.id.clone()).or_default();
            (seen.at, seen.uid) = (now, workload.uid);
            if let Some(memory) = workload.memory.as_ref().or(workload.tightest.as_ref()) {
                seen.cgroup = Some(memory.path.clone());
            }
            if let Some(tightest) = &workload.tightest {
                seen.fullest.add(tightest.usage(&snapshot.node), Some(tightest.shared_bytes));
            }
        }
    }

    /// Nothing is forgotten while a kill waits to be described, unless kills never cease.
    fn forget(&mut self, now: Duration) {
        let (began, readings) = self.period;
        let is_waiting = self.counters.burst.is_some() || !self.reported.is_empty();
        self.period.1 += 1;
        if now >= began + PERIOD.0 * if is_waiting { 10 } else { 1 } && readings >= PERIOD.1 {
            self.period = (now, 1);
            self.node.begin_period();
            self.workloads.retain(|_, seen| seen.at >= began);
            self.workloads.values_mut().for_each(|seen| seen.fullest.begin_period());
        }
    }

    /// The incidents that are ready, or with `all` every one.
    pub fn take(&mut self, snapshot: &Snapshot, forecaster: &Forecaster, all: bool) -> Vec<Incident> {
        let now = snapshot.time.uptime;
        let reported = self.reported.extract_if(.., |kill| all || now >= kill.time.uptime + SETTLE);
        let mut kills: Vec<_> = reported.map(|kill| (kill, Source::Hook)).collect();
        if let Some(burst) = &self.counters.burst {
            let overdue = all || now >= burst.began.uptime + WAIT_FOR_VICTIM;
            if overdue || now >= burst.latest + SETTLE {
                // A hook that reports one kill reports them all, and better.
                let hook_saw_it = self.reported_at.is_some_and(|at| at >= burst.since);
                let counted = if hook_saw_it { Vec::new() } else { self.attribute(burst, snapshot, forecaster) };
                if overdue
                    || counted
                        .iter()
                        .all(|kill| kill.resource_user.process.is_some() || kill.resource_user.workload.is_none())
                {
                    kills.extend(counted.into_iter().map(|kill| (kill, Source::Counter)));
                    self.counters.burst = None;
                }
            }
        }
        kills.into_iter().map(|(kill, source)| self.describe(kill, source, snapshot, forecaster)).collect()
    }

    fn attribute(&self, burst: &Burst, snapshot: &Snapshot, forecaster: &Forecaster) -> Vec<Kill> {
        let victims = largest_ended(burst, snapshot, forecaster);
        let mut all: Vec<Kill> = Vec::new();
        // From inside a container, the node's count is mostly of others' kills.
        for (cgroup, count) in
            burst.kills().into_iter().filter(|(cgroup, _)| cgroup.is_some() || snapshot.view.whole_node)
        {
            let mut suspects = self.suspects(cgroup.as_deref(), &victims);
            if let [only] = suspects[..]
                && let Some(kill) = all.iter_mut().find(|kill| kill.resource_user.workload.as_ref() == Some(only))
            {
                kill.kills += count;
                continue;
            }
            suspects.retain(|id| all.iter().all(|kill| kill.resource_user.workload.as_ref() != Some(id)));
            // With more jobs than kills, naming one could blame a job that ended well.
            if suspects.len() as u64 > count && suspects.iter().any(|id| !id.same_job(suspects[0])) {
                suspects.clear();
            }
            suspects.truncate(count as usize);
            let mut resource_users: Vec<ResourceUser> = (suspects.into_iter())
                .map(|id| match victims.get(id) {
                    Some(victim) => ResourceUser::of_process(victim.process, snapshot),
                    None => ResourceUser::of_workload(id, self.workloads[id].uid, snapshot),
                })
                .collect();
            if resource_users.is_empty() {
                resource_users.push(ResourceUser::default());
            }
            let spare = count - resource_users.len() as u64;
            for (index, resource_user) in resource_users.into_iter().enumerate() {
                let cause = match self.seen(&resource_user) {
                    Some(seen) => classify_oom(self.node.usage(), seen.fullest.usage()),
                    // An unknown workload may have had a limit.
                    None if is_node_full(self.node.usage()) => Cause::NodeMemory,
                    None => Cause::MemoryLimit,
                };
                all.push(Kill {
                    time: burst.began,
                    cause,
                    resource_user,
                    usage: None,
                    kills: 1 + if index == 0 { spare } else { 0 },
                });
            }
        }
        all
    }

    /// The workloads that a kill counted by `cgroup`, or only by the node, may have been in, likeliest first.
    fn suspects(&self, cgroup: Option<&str>, victims: &Victims) -> Vec<&Arc<WorkloadId>> {
        if let Some(id) = cgroup.and_then(|cgroup| self.owner_of(cgroup, victims)) {
            return vec![id];
        }
        // One whose own count can still be read, and did not go up, is cleared.
        let may_be = |seen: &Seen, victim: &Victim| match (&seen.cgroup, cgroup) {
            (Some(own), _) => {
                !self.counters.covers(own, victim.process) && cgroup.is_none_or(|cgroup| is_within(own, cgroup))
            }
            (None, cgroup) => cgroup.is_none(),
        };
        let mut suspects: Vec<_> = self
            .workloads
            .iter()
            .filter(|(id, seen)| victims.get(id).is_some_and(|victim| may_be(seen, victim)))
            .collect();
        let near_limit = |seen: &Seen| ratio(seen.fullest.get()) >= NEAR_LIMIT;
        if suspects.iter().any(|(_, seen)| near_limit(seen)) {
            suspects.retain(|(_, seen)| near_limit(seen));
            suspects.sort_by(|a, b| ratio(b.1.fullest.get()).total_cmp(&ratio(a.1.fullest.get())));
        } else if is_node_full(self.node.usage()) {
            suspects.sort_by_key(|(id, _)| std::cmp::Reverse(victims[id].bytes));
            suspects.truncate(1);
        } else {
            // The memory went between two readings.
            let large = self.node.get().map_or(u64::MAX, |node| node.usage.limit / 4);
            suspects.retain(|(id, seen)| seen.fullest.get().is_some() || victims[id].bytes >= large);
        }
        suspects.into_iter().map(|(id, _)| id).collect()
    }

    /// The workload whose cgroup this is, or that it is a part of, as a step is of a Slurm job.
    fn owner_of(&self, cgroup: &str, victims: &Victims) -> Option<&Arc<WorkloadId>> {
        let known = self.workloads.iter().filter_map(|(id, seen)| Some((id, seen.cgroup.as_deref()?, seen.at)));
        let around = known.clone().filter(|(_, own, _)| is_within(cgroup, own));
        let (id, own, _) = around.max_by_key(|&(id, own, at)| (own.len(), victims.contains_key(id), at))?;
        let has_others_inside = || known.clone().any(|(_, other, _)| is_within(other, cgroup));
        (own == cgroup || !has_others_inside()).then_some(id)
    }

    fn seen(&self, resource_user: &ResourceUser) -> Option<&Seen> {
        self.workloads.get(resource_user.workload.as_ref()?)
    }

    fn describe(&self, kill: Kill, source: Source, snapshot: &Snapshot, forecaster: &Forecaster) -> Incident {
        let (fullest, limit) = match kill.cause {
            Cause::NodeMemory => (self.node.get(), Some((Resource::NodeMemory, Scope::Node))),
            _ => (
                self.seen(&kill.resource_user).and_then(|seen| seen.fullest.get()),
                kill.resource_user.workload.clone().map(|workload| (Resource::CgroupMemory, Scope::Workload(workload))),
            ),
        };
        let since = kill.time.uptime.saturating_sub(2 * PERIOD.0);
        let forecast = limit.as_ref().and_then(|(resource, scope)| forecaster.forecast_since(*resource, scope, since));
        let reason = match fullest.and_then(|fullest| Some((fullest.usage, fullest.shared_bytes?))) {
            Some((usage, shared)) if shared >= usage.limit / 2 => OomReason::SharedMemory,
            Some(_) if forecast.is_some_and(|forecast| forecast.shared_memory) => OomReason::SharedMemory,
            // Even if all that went unseen was shared, it would not be most.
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
            usage: kill.usage.or(fullest.map(|fullest| fullest.usage)),
            oom: Some(Oom {
                kills: kill.kills,
                shared_bytes: fullest.and_then(|fullest| fullest.shared_bytes),
                reason,
            }),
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
