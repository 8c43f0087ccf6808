//! Builds the evidence for a diagnosis from the sampler's peaks.

use nix::sys::signal::Signal;

use super::sampler::Sampler;
use super::shared_limits::SharedLimits;
use crate::diagnosis::{self, Evidence, FileEvidence, JobFacts, JobGrowth, JobStatus, Log, OomKills, UserSettings};
use crate::incidents::classify_oom;
use crate::model::{Cause, FileLookup, Segment, SharedUsage, ShmFile};
use crate::probe::proc::ProcessFolder;
use crate::probe::{self, host};

/// `named_files` are the files that the job's errors name. `files` are those in the job's main mount: the ones that the
/// job created, and the others.
pub fn build(
    sampler: &Sampler,
    log: &Log,
    named_files: &FileLookup,
    (new_files, other_files): &(Vec<Segment>, Vec<Segment>),
    status: JobStatus,
    settings: UserSettings,
) -> Evidence {
    let (host, mount, shared) = (host::read(), sampler.main_mount(), &sampler.shared_limits);
    let (cgroup_memory, cgroup_shared_bytes) = match shared.cgroup_memory.peak {
        Some(peak) => (Some(peak), shared.cgroup_shared_bytes),
        None => (host.usage.cgroup_memory, host.usage.cgroup_shared_bytes),
    };
    let process_peaks = sampler.tree.peaks(sampler.main_mount_bytes());
    // Under a launcher that starts one `run` for each rank, the other ranks are not among the job's processes.
    let local_ranks = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|ranks| ranks.parse().ok());
    let job = JobFacts {
        started: sampler.started,
        status,
        peaks: SharedUsage {
            shm_bytes: mount.map_or(host.usage.shm_bytes, |mount| mount.bytes.peak),
            shm_inodes: mount.map_or(host.usage.shm_inodes, |mount| mount.inodes.peak),
            shm_quota: sampler.quota.peak,
            cgroup_memory,
            cgroup_shared_bytes,
            node_memory: shared.node_memory.peak,
            system_fds: shared.system_fds.peak,
        },
        shm_bytes_of_others: mount.and_then(|mount| Some(mount.bytes.peak?.used.saturating_sub(mount.share.peak()))),
        shm_inodes_at_start: mount.and_then(|mount| mount.inodes_at_start),
        largest_segment_bytes: mount.map(|mount| mount.largest_segment_bytes).filter(|&bytes| bytes > 0),
        rescued_bytes: sampler.rescued.as_ref().map(|rescued| rescued.peak_bytes),
        workers: Some(sampler.tree.workers.peak_per_rank).filter(|&workers| workers > 0),
        batch_bytes: process_peaks.batch_bytes,
        ranks: sampler.tree.workers.peak_ranks.max(local_ranks.unwrap_or(1)),
        oom_kills: oom_kills(shared, log, status),
        had_no_oom_kill: shared.had_no_oom_kill(),
        watcher_died: false,
    };
    let leftovers =
        diagnosis::leftovers(other_files, &settings, probe::now().wall, |pid| ProcessFolder::open(pid).is_ok());
    let files = FileEvidence { leftovers, ..file_evidence(sampler, named_files, new_files) };
    let growth = JobGrowth { tensors: process_peaks.kept_tensors, worker_memory: sampler.worker_memory.growth() };
    Evidence { settings, host, job: Some(job), processes: process_peaks.worst, growth, files, ..Evidence::default() }
}

fn file_evidence(sampler: &Sampler, named_files: &FileLookup, new_files: &[Segment]) -> FileEvidence {
    let mount = sampler.main_mount();
    // The names were looked up in shmwarden's own /dev/shm, not in that of a container that the job started.
    let in_container = mount.is_some_and(|watched| watched.mount.location.pid.is_some());
    let FileLookup { mut present, absent } = if in_container { FileLookup::default() } else { named_files.clone() };
    let now = probe::now().wall;
    present.extend(new_files.iter().filter_map(|file| Some(ShmFile::new(&file.name.text(), file.facts?, now))));
    let vanished = absent.iter().filter(|&name| mount.is_some_and(|mount| mount.seen_names.contains(name)));
    FileEvidence { vanished: vanished.cloned().collect(), present, absent, ..FileEvidence::default() }
}

/// The kernel counts kills per cgroup, and other jobs may share the cgroup. So the kills count as this
/// job's only if its exit status or its output shows that a process was killed.
pub fn oom_kills(shared: &SharedLimits, log: &Log, status: JobStatus) -> Option<OomKills> {
    let in_job_cgroup = shared.cgroup_oom_kills().is_some();
    let count = shared.cgroup_oom_kills().unwrap_or_else(|| shared.node_oom_kills());
    let cause = classify_oom(shared.node_memory.peak, shared.cgroup_memory.peak);
    // A kill that is counted only for the node may have been at another cgroup's limit.
    let cause = if in_job_cgroup { cause } else { Cause::MemoryLimit };
    let is_this_job = in_job_cgroup && (status.ended_by(Signal::SIGKILL) || log.points_to(Cause::MemoryLimit));
    (count > 0).then_some(OomKills { count, cause, in_job_cgroup, is_this_job })
}
