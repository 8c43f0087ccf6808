//! The scrape of an ordinary user on a node whose /proc hides processes.
//!
//! It names each part that it writes, so a new metric is left out until it is added here. What
//! belongs to others is not merged as `(other)`, since that is often one user's figure.

use super::selection::Selection;
use super::sheet::Sheet;
use super::{limits, mounts, workloads};
use crate::export::report::AgentReport;
use crate::export::visibility::{self, Visible};
use crate::model::{Moment, Scope, Uid};

pub fn write(sheet: &mut Sheet, report: &AgentReport, viewer: Uid, now: Moment) {
    let (analysis, snapshot) = (&report.analysis, &report.analysis.snapshot);
    let visible = Visible::to(viewer, report);
    let selection = Selection::among(report, |scope| visible.has(scope));
    workloads::write_node(sheet, &snapshot.node);
    for mount in snapshot.mounts.iter().filter(|mount| visible.has(&Scope::Mount(mount.id.clone()))) {
        mounts::write_mount(sheet, mount, analysis, &selection);
    }
    for workload in snapshot.workloads.iter().filter(|workload| visible.has(&Scope::Workload(workload.id.clone()))) {
        workloads::write_workload(sheet, workload, analysis, &selection);
    }
    for process in report.top_processes.iter().filter_map(|&id| snapshot.process(id)).filter(|one| one.uid == viewer) {
        workloads::write_process(sheet, process, analysis);
    }
    for limit_status in visible.limit_statuses() {
        limits::write_limit(sheet, &limit_status, &selection);
    }
    limits::write_recent_incidents(sheet, visibility::incidents(viewer, report), now);
}
