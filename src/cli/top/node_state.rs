//! The data that one frame of `top` shows.

use crate::analysis::Analysis;
use crate::forecast::LimitStatus;
use crate::model::{Device, HashMap, Process, ProcessId, Resource, Scope, Snapshot, Usage, Workload};
use crate::text;

/// The width of the widest TREND column.
pub const TREND_LENGTH: usize = 12;

pub struct NodeState {
    pub analysis: Analysis,
    /// The limits of each scope, most urgent first.
    pub limits: HashMap<Scope, Vec<LimitTrend>>,
    /// Each process's more urgent limit: descriptors or mappings.
    pub by_process: HashMap<ProcessId, LimitTrend>,
    pub orphan_bytes: HashMap<Device, u64>,
}

/// A limit and its recent usage.
pub struct LimitTrend {
    pub status: LimitStatus,
    /// Oldest first.
    pub trend: Vec<u64>,
}

impl LimitTrend {
    /// Uses the agent's trend if that is longer, and the agent's forecast if `top` has none of its own.
    pub fn fill_from_agent(&mut self, from_agent: &Self) {
        // A different limit suggests a different mount: in a container, /dev/shm need not be the host's.
        if from_agent.status.usage.limit != self.status.usage.limit {
            return;
        }
        if from_agent.trend.len() > self.trend.len() {
            self.trend.clone_from(&from_agent.trend);
        }
        if self.status.forecast.is_none() && from_agent.status.forecast.is_some() {
            (self.status.forecast, self.status.culprit) =
                (from_agent.status.forecast, from_agent.status.culprit.clone());
        }
    }
}

impl NodeState {
    pub fn snapshot(&self) -> &Snapshot {
        &self.analysis.snapshot
    }

    pub fn limits_of(&self, scope: &Scope) -> &[LimitTrend] {
        self.limits.get(scope).map_or(&[], Vec::as_slice)
    }

    /// The limits that a workload can hit, most urgent first. They are the workload's own limits, those of its own
    /// mounts, and those of any other mount that it is filling.
    pub fn limits_of_workload(&self, workload: &Workload) -> Vec<&LimitTrend> {
        let mut limits: Vec<_> = self.limits_of(&Scope::Workload(workload.id.clone())).iter().collect();
        for mount in &self.snapshot().mounts {
            let is_own_mount = mount.workload.as_ref().is_some_and(|owner| owner.same_job(&workload.id));
            limits.extend(self.limits_of(&Scope::Mount(mount.id.clone())).iter().filter(|limit| {
                let culprit = limit.status.culprit.as_ref().and_then(|culprit| culprit.workload.as_ref());
                is_own_mount || culprit == Some(&workload.id)
            }));
        }
        limits.sort_by(|a, b| a.status.by_urgency(&b.status));
        limits
    }

    /// A warning if a limit of the whole node is forecast to run out.
    pub fn node_warning(&self) -> Option<String> {
        let status = &self.limits_of(&Scope::Node).first()?.status;
        let left = text::duration(status.forecast?.time_left());
        Some(format!("{} full in {left}", resource_name(status.resource)))
    }
}

/// The usage of the limits that each process has for itself.
pub fn process_usages(process: &Process, snapshot: &Snapshot) -> [(Resource, Option<Usage>); 2] {
    [(Resource::OpenFds, process.fd_usage()), (Resource::Mappings, process.mapping_usage(snapshot.node.max_map_count))]
}

/// A name that is short enough for a column.
pub fn resource_name(resource: Resource) -> &'static str {
    match resource {
        Resource::ShmBytes => "space",
        Resource::ShmInodes => "inodes",
        Resource::OpenFds | Resource::SystemFds => "fds",
        Resource::Mappings => "mappings",
        Resource::CgroupMemory | Resource::NodeMemory => "memory",
    }
}
