//! Warns of a job that did not fail, but would have if it had run for longer.

use std::time::Duration;

use super::advice::{self, describe_kept, describe_worker_memory};
use super::evidence::{Evidence, KeptTensors, WorkerMemory};
use super::finding::{Certainty, Finding, Severity};
use super::fixes::FixContext;
use super::log::Log;
use crate::model::{Cause, Usage};
use crate::text;

/// Fewer kept tensors than this are more likely a few samples that were set aside than a leak, unless they use
/// an eighth of the mount.
const MIN_KEPT_TENSORS: u64 = 32;

pub fn warnings(log: &Log, evidence: &Evidence) -> Vec<Finding> {
    let is_large = |kept: &KeptTensors| {
        kept.count.to >= MIN_KEPT_TENSORS
            || evidence.usage().shm_bytes.is_some_and(|mount| kept.bytes > mount.limit / 8)
    };
    let tensors = evidence.growth.tensors.filter(|kept| is_large(kept) && kept.count.to > kept.count.from);
    let tensors = tensors.and_then(|kept| of_tensors(kept, evidence));
    let memory = evidence.growth.worker_memory.map(|memory| of_worker_memory(memory, evidence));
    let finding = |(cause, summary, facts): (Cause, &str, Vec<String>)| Finding {
        cause,
        certainty: Certainty::Confirmed,
        severity: Severity::Warning,
        summary: summary.into(),
        evidence: facts,
        check: None,
        fixes: FixContext::with_log(evidence, log, &[], true).fixes(cause),
        will_not_help: advice::will_not_help(cause),
    };
    tensors.into_iter().chain(memory).map(finding).collect()
}

fn of_tensors(kept: KeptTensors, evidence: &Evidence) -> Option<(Cause, &'static str, Vec<String>)> {
    let count_limit = |usage: Usage, unit| (usage.free(), format!("the limit of {} {unit}", text::number(usage.limit)));
    let space = |usage: Usage, of| {
        let tensor_bytes = (kept.bytes / kept.count.to).max(1);
        (usage.free() / tensor_bytes, format!("the {} of {of}", text::bytes(usage.limit)))
    };
    let (usage, is_rescued) = (evidence.usage(), evidence.rescued_bytes() > Some(0));
    let limits = [
        (Cause::FdLimit, kept.fds.map(|fds| count_limit(fds, "open files"))),
        (Cause::MapCount, kept.mappings.map(|mappings| count_limit(mappings, "mappings"))),
        (Cause::ShmFull, usage.shm_bytes.filter(|_| !is_rescued).map(|mount| space(mount, "/dev/shm"))),
        (Cause::MemoryLimit, usage.cgroup_memory.map(|memory| space(memory, "its memory limit"))),
        (Cause::NodeMemory, usage.node_memory.map(|memory| space(memory, "the node's memory"))),
    ];
    let limits = limits.into_iter().filter_map(|(cause, limit)| Some((cause, limit?)));
    let (cause, (room, limit)) = limits.min_by_key(|(_, (room, _))| *room)?;
    let failure = format!(
        "At this rate the job reaches {limit} after {} more, at about {} tensors: {:.1} times the batches of this run.",
        time_for(room, kept.count.per_second()),
        text::number(kept.count.to.saturating_add(room)),
        (kept.count.to as f64 + room as f64) / kept.count.to as f64,
    );
    Some((
        cause,
        "The job keeps the tensors that it receives, so a longer run will fail.",
        vec![describe_kept(kept), failure],
    ))
}

fn of_worker_memory(memory: WorkerMemory, evidence: &Evidence) -> (Cause, &'static str, Vec<String>) {
    let limits =
        [(Cause::MemoryLimit, evidence.usage().cgroup_memory), (Cause::NodeMemory, evidence.usage().node_memory)];
    let free =
        limits.into_iter().filter_map(|(cause, usage)| Some((cause, usage?.free()))).min_by_key(|&(_, free)| free);
    let workers = evidence.job.map_or(1, |job| job.workers.unwrap_or(1) * job.ranks.max(1));
    let failure = free.map(|(_, free)| {
        let (all, room) = (text::counted(workers, "worker"), text::bytes(free));
        let time = time_for(free / workers, memory.bytes.per_second());
        let bound = if memory.is_copy_of_parent { "With a large enough dataset" } else { "At this rate" };
        format!("{bound}, {all} would use up the {room} of free memory after {time} more.")
    });
    let facts = [describe_worker_memory(memory)].into_iter().chain(failure).collect();
    (free.map_or(Cause::NodeMemory, |(cause, _)| cause), "Each worker's private memory keeps growing.", facts)
}

fn time_for(room: u64, per_second: f64) -> String {
    text::duration(Duration::try_from_secs_f64(room as f64 / per_second).unwrap_or(Duration::MAX))
}
