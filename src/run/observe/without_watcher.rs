//! The report that the supervisor makes if the watcher has died or hung.
//!
//! Killing a process frees none of its named files in /dev/shm, and its unlinked files only when it has closed them. So
//! the cgroup can stay full after an OOM kill, and the next victim is its largest process, which is often the watcher.
//! The supervisor is in the same cgroup, so it reads only a few small files and searches no output.

use super::evidence;
use super::shared_limits::SharedLimits;
use crate::diagnosis::{self, Evidence, JobFacts, JobStatus, Log, UserSettings};
use crate::model::SharedUsage;
use crate::probe::host;
use crate::run::{MemoryRecord, RunReport};
use crate::text;

/// Has only the job's status, unless the kernel counted an OOM kill in the cgroup of `run`.
pub fn report_without_watcher(status: JobStatus, record: Option<MemoryRecord>, settings: UserSettings) -> RunReport {
    let (mut report, log) = (RunReport::from_status(status), Log::default());
    let Some(limits) = record.map(SharedLimits::resume) else { return report };
    let Some(kills) = evidence::oom_kills(&limits, &log, status).filter(|kills| kills.in_job_cgroup) else {
        return report;
    };
    let peaks = SharedUsage {
        cgroup_memory: limits.cgroup_memory.peak,
        cgroup_shared_bytes: limits.cgroup_shared_bytes,
        node_memory: limits.node_memory.peak,
        ..SharedUsage::default()
    };
    (report.peaks.cgroup_memory, report.peaks.node_memory) = (peaks.cgroup_memory, peaks.node_memory);
    let job = JobFacts { status, peaks, oom_kills: Some(kills), watcher_died: true, ..JobFacts::default() };
    let evidence = Evidence { settings, host: host::read(), job: Some(job), ..Evidence::default() };
    let findings = diagnosis::diagnose(&log, &evidence).findings;
    // Nothing else was measured, so no other cause can be judged.
    report.diagnosis.findings.extend(findings.into_iter().find(|finding| finding.cause == kills.cause));
    if report.diagnosis.findings.is_empty() {
        report.diagnosis.notes.push(format!(
            "The kernel killed {} in the job's cgroup for lack of memory. That may include the watcher.",
            text::counted(kills.count, "process")
        ));
    }
    report
}
