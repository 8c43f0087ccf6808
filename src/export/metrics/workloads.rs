//! Writes the metrics about the node, its workloads and the top processes.

use super::labels::Labels;
use super::samples::Samples;
use super::selection::Selection;
use super::table::*;
use crate::analysis::Analysis;
use crate::export::report::AgentReport;
use crate::model::{Node, Process, Scope, Workload};

pub fn write(samples: &mut Samples, report: &AgentReport, selection: &Selection) {
    let (analysis, snapshot) = (&report.analysis, &report.analysis.snapshot);
    write_node(samples, &snapshot.node);
    for workload in &snapshot.workloads {
        write_workload(samples, workload, analysis, selection);
    }
    for process in report.top_processes.iter().filter_map(|&id| snapshot.process(id)) {
        write_process(samples, process, analysis);
    }
    let holders = analysis.inventory.totals.by_holder.iter().zip(&snapshot.inventory.holders);
    let folded = holders.filter(|(share, holder)| share.segments > 0 && !report.top_processes.contains(&holder.id));
    samples.add(&FOLDED, &Labels::of("what", "processes"), folded.count() as u64);
    samples.add(&FOLDED, &Labels::of("what", "workloads"), selection.folded_workloads as u64);
}

pub fn write_node(samples: &mut Samples, node: &Node) {
    samples.add(&NODE_MEMORY, Labels::NONE, node.memory.map(|memory| memory.limit));
    samples.add(&NODE_UNRECLAIMABLE, Labels::NONE, node.memory.map(|memory| memory.used));
    samples.add(&NODE_SHARED, Labels::NONE, node.shared_bytes);
    samples.add(&NODE_FDS, Labels::NONE, node.fds.map(|fds| fds.used));
    samples.add(&NODE_FDS_LIMIT, Labels::NONE, node.fds.map(|fds| fds.limit));
    samples.add(&NODE_MAPPINGS_LIMIT, Labels::NONE, node.max_map_count);
}

pub fn write_process(samples: &mut Samples, process: &Process, analysis: &Analysis) {
    let labels = Labels::of("pid", &process.id.pid.to_string())
        .and("command", &process.command)
        .and_workload(&process.workload, &analysis.snapshot.user(process.uid));
    let (share, holder) = (analysis.share_of_process(process.id), analysis.snapshot.inventory.holder(process.id));
    samples.add(&PROCESS_BYTES, &labels, share.map(|share| share.bytes));
    samples.add(&PROCESS_EXCLUSIVE, &labels, share.map(|share| share.exclusive_bytes));
    samples.add(&PROCESS_MAPPINGS, &labels, process.mappings);
    samples.add(&PROCESS_SHM_MAPPINGS, &labels, holder.map(|holder| holder.shm_mappings.into()));
    samples.add(&PROCESS_FDS, &labels, process.open_fds);
    samples.add(&PROCESS_SHM_FDS, &labels, holder.map(|holder| holder.shm_fds.into()));
    samples.add(&PROCESS_FDS_LIMIT, &labels, process.open_fds_limit);
}

pub fn write_workload(samples: &mut Samples, workload: &Workload, analysis: &Analysis, selection: &Selection) {
    let scope = Scope::Workload(workload.id.clone());
    let (labels, memory) = (selection.labels(&scope), workload.memory.as_ref());
    let share = analysis.inventory.totals.by_workload.get(&workload.id);
    samples.add(&WORKLOAD_PROCESSES, &labels, u64::from(workload.processes));
    samples.add(&WORKLOAD_SEGMENTS, &labels, share.map(|share| share.segments));
    samples.add(&WORKLOAD_BYTES, &labels, share.map(|share| share.bytes));
    samples.add(&WORKLOAD_UNRECLAIMABLE, &labels, memory.map(|memory| memory.unreclaimable_bytes));
    samples.add(&WORKLOAD_SHARED, &labels, memory.map(|memory| memory.shared_bytes));
    let limit = workload.tightest.as_ref().and_then(|memory| memory.limit_bytes);
    samples.add(&WORKLOAD_MEMORY_LIMIT, &labels, limit.filter(|_| selection.contains(&scope)));
}
