//! The data that `status` shows, in the shape of its JSON. Each list has the most important entry first.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use serde::Serialize;

use crate::analysis::verdicts::Verdict;
use crate::analysis::{Analysis, Leak, Uncollected};
use crate::cli::blind_spots::{self, BlindSpotEntry};
use crate::forecast::{Forecast, LimitStatus};
use crate::incidents::Incident;
use crate::model::{
    AgentStatus, Limit, Mount, Pid, ProbeInUse, Resource, ResourceUser, Scope, Snapshot, Usage, Workload, WorkloadKind,
};

const MAX_INCIDENT_AGE: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize)]
pub struct Overview<'a> {
    pub mounts: Vec<MountEntry<'a>>,
    pub limits: Vec<LimitEntry<'a>>,
    pub forecasts: Vec<ForecastEntry<'a>>,
    pub workloads: Vec<WorkloadEntry<'a>>,
    pub verdicts: Vec<VerdictEntry>,
    pub orphans: Vec<OrphansEntry<'a>>,
    pub uncollected: Vec<UncollectedEntry<'a>>,
    /// The incidents of the last day, newest first.
    pub incidents: Vec<Incident>,
    pub agent: Option<AgentStatus>,
    pub probe: &'a ProbeInUse,
    blind_spots: Vec<BlindSpotEntry>,
}

#[derive(Serialize)]
pub struct MountEntry<'a> {
    pub id: &'a str,
    device: String,
    workload: Option<&'a str>,
    pub size_bytes: Option<u64>,
    pub used_bytes: u64,
    pub named_bytes: u64,
    pub unlinked_bytes: u64,
    pub unattributed_bytes: Option<u64>,
    inodes: Option<u64>,
    inodes_used: Option<u64>,
}

/// Identifies a limit. Without a mount or a workload, the limit is the node's.
#[derive(Serialize)]
pub struct LimitId<'a> {
    pub resource: Resource,
    pub mount: Option<&'a str>,
    pub workload: Option<&'a str>,
}

#[derive(Serialize)]
pub struct LimitEntry<'a> {
    #[serde(flatten)]
    pub id: LimitId<'a>,
    #[serde(flatten)]
    pub usage: Usage,
    /// For descriptors and mappings: the workload's process that is nearest the limit.
    pub pid: Option<Pid>,
    pub command: Option<&'a str>,
}

#[derive(Serialize)]
pub struct ForecastEntry<'a> {
    #[serde(flatten)]
    pub id: LimitId<'a>,
    #[serde(flatten)]
    pub forecast: Forecast,
    pub culprit: Option<&'a ResourceUser>,
}

#[derive(Serialize)]
pub struct WorkloadEntry<'a> {
    pub name: &'a str,
    pub kind: WorkloadKind,
    pub container: Option<&'a str>,
    pub user: Arc<str>,
    pub processes: u32,
    pub shm_segments: Option<u64>,
    pub shm_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub memory_unreclaimable_bytes: Option<u64>,
    memory_shared_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct VerdictEntry {
    pub verdict: Verdict,
    pub segments: u64,
    pub bytes: u64,
    /// The reason for the largest segment's verdict.
    pub reason: Option<String>,
}

#[derive(Serialize)]
pub struct OrphansEntry<'a> {
    pub mount: Option<&'a str>,
    pub producer: &'a str,
    pub user: Arc<str>,
    pub workload: Option<&'a str>,
    pub count: u64,
    pub bytes: u64,
    pub oldest_age_seconds: u64,
}

#[derive(Serialize)]
pub struct UncollectedEntry<'a> {
    pub mount: Option<&'a str>,
    pub producer: &'a str,
    pub user: Arc<str>,
    pub count: u64,
    pub bytes: u64,
    pub oldest_age_seconds: u64,
}

impl<'a> Overview<'a> {
    pub fn new(
        analysis: &'a Analysis,
        agent: Option<AgentStatus>,
        limit_statuses: &'a [LimitStatus],
        mut incidents: Vec<Incident>,
    ) -> Self {
        let snapshot = &analysis.snapshot;
        let mut mounts: Vec<_> = snapshot.mounts.iter().map(|mount| MountEntry::new(mount, analysis)).collect();
        mounts.sort_by_key(|mount| (mount.workload.is_some(), Reverse(mount.used_bytes)));
        let mut limits: Vec<_> = analysis.limits.iter().map(|limit| LimitEntry::new(limit, snapshot)).collect();
        limits.sort_by(|a, b| b.usage.ratio().total_cmp(&a.usage.ratio()));
        let mut forecasts: Vec<_> = limit_statuses.iter().filter_map(ForecastEntry::new).collect();
        forecasts.sort_by_key(|entry| entry.forecast.time_left());
        let mut workloads: Vec<_> =
            snapshot.workloads.iter().map(|workload| WorkloadEntry::new(workload, analysis)).collect();
        workloads.sort_by_key(|workload| Reverse((workload.shm_bytes, workload.memory_unreclaimable_bytes)));
        incidents.retain(|incident| snapshot.time.wall.since(incident.time) < MAX_INCIDENT_AGE);
        incidents.reverse();
        Self {
            mounts,
            limits,
            forecasts,
            workloads,
            verdicts: Verdict::value_variants().iter().map(|&verdict| VerdictEntry::new(verdict, analysis)).collect(),
            orphans: analysis.inventory.breakdown.leaks.iter().map(|leak| OrphansEntry::new(leak, analysis)).collect(),
            uncollected: analysis.uncollected().map(|group| UncollectedEntry::new(group, analysis)).collect(),
            incidents,
            agent,
            probe: &snapshot.probe,
            blind_spots: blind_spots::blind_spots(snapshot),
        }
    }
}

impl<'a> MountEntry<'a> {
    fn new(mount: &'a Mount, analysis: &Analysis) -> Self {
        let split = analysis.split(mount);
        Self {
            id: &mount.id,
            device: mount.device.to_string(),
            workload: mount.workload.as_ref().map(|workload| &*workload.name),
            size_bytes: mount.bytes.map(|bytes| bytes.limit),
            used_bytes: split.used,
            named_bytes: split.named,
            unlinked_bytes: split.unlinked,
            unattributed_bytes: split.unattributed,
            inodes: mount.inodes.map(|inodes| inodes.limit),
            inodes_used: mount.inodes.map(|inodes| inodes.used),
        }
    }
}

impl<'a> LimitId<'a> {
    fn new(resource: Resource, scope: &'a Scope) -> Self {
        match scope {
            Scope::Node => Self { resource, mount: None, workload: None },
            Scope::Mount(id) => Self { resource, mount: Some(id), workload: None },
            Scope::Workload(id) => Self { resource, mount: None, workload: Some(&id.name) },
        }
    }

    pub fn scope_name(&self) -> &'a str {
        self.mount.or(self.workload).unwrap_or("node")
    }
}

impl<'a> LimitEntry<'a> {
    fn new(limit: &'a Limit, snapshot: &'a Snapshot) -> Self {
        let command = limit.process.and_then(|id| snapshot.process(id)).map(|process| &*process.command);
        let pid = limit.process.map(|id| id.pid);
        Self { id: LimitId::new(limit.resource, &limit.scope), usage: limit.usage, pid, command }
    }
}

impl<'a> ForecastEntry<'a> {
    fn new(limit_status: &'a LimitStatus) -> Option<Self> {
        let id = LimitId::new(limit_status.resource, &limit_status.scope);
        Some(Self { id, forecast: limit_status.forecast?, culprit: limit_status.culprit.as_ref() })
    }
}

impl<'a> WorkloadEntry<'a> {
    fn new(workload: &'a Workload, analysis: &Analysis) -> Self {
        let (id, memory) = (&workload.id, workload.memory.as_ref());
        let share = analysis.inventory.totals.by_workload.get(id);
        Self {
            name: &id.name,
            kind: id.kind,
            container: Some(&*id.container).filter(|container| !container.is_empty()),
            user: analysis.snapshot.user(workload.uid),
            processes: workload.processes,
            shm_segments: share.map(|share| share.segments),
            shm_bytes: share.map(|share| share.bytes),
            memory_limit_bytes: workload.tightest.as_ref().and_then(|memory| memory.limit_bytes),
            memory_unreclaimable_bytes: memory.map(|memory| memory.unreclaimable_bytes),
            memory_shared_bytes: memory.map(|memory| memory.shared_bytes),
        }
    }
}

impl VerdictEntry {
    fn new(verdict: Verdict, analysis: &Analysis) -> Self {
        let amount = analysis.inventory.breakdown.with_verdict(verdict);
        let segments = analysis.segments().filter(|(_, judgement)| judgement.verdict() == verdict);
        let largest = segments.max_by_key(|(segment, _)| segment.known_bytes());
        let reason = largest.map(|(segment, judgement)| analysis.reason(segment, judgement));
        Self { verdict, segments: amount.count, bytes: amount.bytes, reason }
    }
}

impl<'a> OrphansEntry<'a> {
    fn new(leak: &'a Leak, analysis: &'a Analysis) -> Self {
        let (origin, snapshot) = (&leak.origin, &analysis.snapshot);
        Self {
            mount: snapshot.mount(origin.device).map(|mount| &*mount.id),
            producer: &analysis.inventory.catalogue.get(origin.producer).name,
            user: snapshot.user(origin.uid),
            workload: origin.workload.as_ref().map(|workload| &*workload.name),
            count: leak.amount.count,
            bytes: leak.amount.bytes,
            oldest_age_seconds: snapshot.time.wall.since(leak.oldest).as_secs(),
        }
    }
}

impl<'a> UncollectedEntry<'a> {
    fn new(group: &Uncollected, analysis: &'a Analysis) -> Self {
        let snapshot = &analysis.snapshot;
        Self {
            mount: snapshot.mount(group.device).map(|mount| &*mount.id),
            producer: &analysis.inventory.catalogue.get(group.producer).name,
            user: snapshot.user(group.uid),
            count: group.amount.count,
            bytes: group.amount.bytes,
            oldest_age_seconds: snapshot.time.wall.since(group.oldest).as_secs(),
        }
    }
}
