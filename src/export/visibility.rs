//! Decides what one user may see of a report: the node, the host's mounts, and the user's own workloads and mounts.
//!
//! The local socket and the HTTP server both use this module. A client is shown what one uid, the viewer, may see.

use std::sync::Arc;

use super::report::AgentReport;
use crate::forecast::LimitStatus;
use crate::incidents::Incident;
use crate::model::{HashSet, Mount, Relief, Scope, ShmMount, Uid};

/// The viewer that sees everything.
pub const ROOT: Uid = 0;
/// The viewer for a client that could not be identified. No process or file has this uid.
pub const NO_USER: Uid = Uid::MAX;

pub struct Visible<'a> {
    report: &'a AgentReport,
    viewer: Uid,
    mounts: HashSet<Arc<str>>,
}

impl<'a> Visible<'a> {
    pub fn to(viewer: Uid, report: &'a AgentReport) -> Self {
        let snapshot = &report.analysis.snapshot;
        let own_processes = snapshot.processes.iter().filter(|process| process.uid == viewer);
        let in_use: HashSet<_> = own_processes
            .filter_map(|process| if let ShmMount::On(device) = process.shm { Some(device) } else { None })
            .collect();
        let own_workloads = snapshot.workloads.iter().filter(|workload| workload.uid == viewer);
        let own_jobs: HashSet<_> = own_workloads.map(|workload| (workload.id.kind, &workload.id.name)).collect();
        let is_visible = |mount: &&Mount| {
            in_use.contains(&mount.device)
                || mount.workload.as_ref().is_none_or(|owner| own_jobs.contains(&(owner.kind, &owner.name)))
        };
        let mounts = snapshot.mounts.iter().filter(is_visible).map(|mount| mount.id.clone()).collect();
        Self { report, viewer, mounts }
    }

    pub fn contains(&self, scope: &Scope) -> bool {
        match scope {
            _ if self.viewer == ROOT => true,
            Scope::Node => true,
            Scope::Mount(id) => self.mounts.contains(id),
            Scope::Workload(id) => {
                self.report.analysis.snapshot.workload(id).is_some_and(|workload| workload.uid == self.viewer)
            }
        }
    }

    pub fn limit_statuses(self) -> impl Iterator<Item = LimitStatus> + Send + use<'a> {
        let (limit_statuses, viewer) = (&self.report.limit_statuses, self.viewer);
        limit_statuses.iter().filter(move |limit_status| self.contains(&limit_status.scope)).map(move |limit_status| {
            LimitStatus {
                culprit: limit_status.culprit.clone().filter(|culprit| culprit.is_visible_to(viewer)),
                ..limit_status.clone()
            }
        })
    }
}

/// The incidents that `viewer` may see, oldest first.
pub fn incidents(viewer: Uid, report: &AgentReport) -> impl DoubleEndedIterator<Item = Incident> + Send {
    report.incidents.iter().filter_map(move |incident| incident.seen_by(viewer))
}

/// The decisions of relief that `viewer` may see.
pub fn reliefs<'a>(viewer: Uid, all: impl Iterator<Item = &'a Relief>) -> impl Iterator<Item = &'a Relief> {
    all.filter(move |relief| [ROOT, relief.uid].contains(&viewer))
}
