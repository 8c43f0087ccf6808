//! Writes the metrics that an ordinary user gets on a node whose /proc hides processes.
//!
//! Each section is listed explicitly, so a new section is left out until it is added here. Other users' values are
//! not merged as `(other)`, since that would often reveal a single user's value.

use super::samples::Samples;
use super::selection::Selection;
use super::{leaks, limits, mounts, workloads};
use crate::export::report::{AgentReport, Health};
use crate::export::visibility::{self, Visible};
use crate::model::{Moment, Scope, Uid};

pub fn write(samples: &mut Samples, report: &AgentReport, health: &Health, viewer: Uid, now: Moment) {
    let (analysis, snapshot) = (&report.analysis, &report.analysis.snapshot);
    let visible = Visible::to(viewer, report);
    let selection = Selection::among(report, |scope| visible.contains(scope));
    workloads::write_node(samples, &snapshot.node);
    for mount in snapshot.mounts.iter().filter(|mount| visible.contains(&Scope::Mount(mount.id.clone()))) {
        mounts::write_mount(samples, mount, analysis, &selection);
    }
    leaks::write(samples, analysis, &health.leaks, &selection, viewer);
    for workload in snapshot.workloads.iter().filter(|workload| visible.contains(&Scope::Workload(workload.id.clone())))
    {
        workloads::write_workload(samples, workload, analysis, &selection);
    }
    for process in
        report.top_processes.iter().filter_map(|&id| snapshot.process(id)).filter(|process| process.uid == viewer)
    {
        workloads::write_process(samples, process, analysis);
    }
    for limit_status in visible.limit_statuses() {
        limits::write_limit(samples, &limit_status, &selection);
    }
    limits::write_recent_incidents(samples, visibility::incidents(viewer, report), now);
}
