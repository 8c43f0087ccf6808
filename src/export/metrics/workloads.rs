//! The node, its workloads and the processes in the spotlight.

use super::labels::Labels;
use super::selection::Selection;
use super::sheet::Sheet;
use super::table::*;
use crate::analysis::Analysis;
use crate::export::report::AgentReport;
use crate::model::{Node, Process, Scope, Workload};

pub fn write(sheet: &mut Sheet, report: &AgentReport, selection: &Selection) {
    let (analysis, snapshot) = (&report.analysis, &report.analysis.snapshot);
    write_node(sheet, &snapshot.node);
    for workload in &snapshot.workloads {
        write_workload(sheet, workload, analysis, selection);
    }
    for process in report.top_processes.iter().filter_map(|&id| snapshot.process(id)) {
        write_process(sheet, process, analysis);
    }
    let holders = analysis.inventory.totals.by_holder.iter().zip(&snapshot.inventory.holders);
    let unshown = holders.filter(|(share, holder)| share.segments > 0 && !report.top_processes.contains(&holder.id));
    sheet.count(&FOLDED, &Labels::of("what", "processes"), unshown.count() as u64);
    sheet.count(&FOLDED, &Labels::of("what", "workloads"), selection.folded_workloads as u64);
}

pub fn write_node(sheet: &mut Sheet, node: &Node) {
    sheet.count(&NODE_MEMORY, Labels::NONE, node.memory.map(|memory| memory.limit));
    sheet.count(&NODE_UNRECLAIMABLE, Labels::NONE, node.memory.map(|memory| memory.used));
    sheet.count(&NODE_SHARED, Labels::NONE, node.shared_bytes);
    sheet.count(&NODE_FDS, Labels::NONE, node.fds.map(|fds| fds.used));
    sheet.count(&NODE_FDS_LIMIT, Labels::NONE, node.fds.map(|fds| fds.limit));
    sheet.count(&NODE_MAPPINGS_LIMIT, Labels::NONE, node.max_map_count);
}

pub fn write_process(sheet: &mut Sheet, process: &Process, analysis: &Analysis) {
    let labels = Labels::of("pid", &process.id.pid.to_string())
        .and("command", &process.command)
        .and_workload(&process.workload, &analysis.snapshot.user(process.uid));
    let (share, holder) = (analysis.share_of_process(process.id), analysis.snapshot.inventory.holder(process.id));
    sheet.count(&PROCESS_BYTES, &labels, share.map(|share| share.bytes));
    sheet.count(&PROCESS_EXCLUSIVE, &labels, share.map(|share| share.exclusive_bytes));
    sheet.count(&PROCESS_MAPPINGS, &labels, process.mappings);
    sheet.count(&PROCESS_SHM_MAPPINGS, &labels, holder.map(|holder| holder.shm_mappings.into()));
    sheet.count(&PROCESS_FDS, &labels, process.open_fds);
    sheet.count(&PROCESS_SHM_FDS, &labels, holder.map(|holder| holder.shm_fds.into()));
    sheet.count(&PROCESS_FDS_LIMIT, &labels, process.open_fds_limit);
}

pub fn write_workload(sheet: &mut Sheet, workload: &Workload, analysis: &Analysis, selection: &Selection) {
    let scope = Scope::Workload(workload.id.clone());
    let (labels, memory) = (selection.labels(&scope), workload.memory.as_ref());
    let share = analysis.inventory.totals.by_workload.get(&workload.id);
    sheet.count(&WORKLOAD_PROCESSES, &labels, u64::from(workload.processes));
    sheet.count(&WORKLOAD_SEGMENTS, &labels, share.map(|share| share.segments));
    sheet.count(&WORKLOAD_BYTES, &labels, share.map(|share| share.bytes));
    sheet.count(&WORKLOAD_UNRECLAIMABLE, &labels, memory.map(|memory| memory.unreclaimable_bytes));
    sheet.count(&WORKLOAD_SHARED, &labels, memory.map(|memory| memory.shared_bytes));
    let limit = workload.tightest.as_ref().and_then(|memory| memory.limit_bytes);
    sheet.count(&WORKLOAD_MEMORY_LIMIT, &labels, limit.filter(|_| selection.has(&scope)));
}
