//! Puts a job's peaks in the form that a diagnosis takes.

use nix::sys::signal::Signal;

use super::sampler::Sampler;
use crate::diagnosis::{Hit, JobStatus, Log, Measured, ShmFile, WatchedJob, machine};
use crate::model::{Cause, Segment};
use crate::{probe, text};

/// The files that the job's errors name, as they were just after the error. A custodian or a
/// handler may remove them before the job has ended.
#[derive(Default)]
pub struct NamedFiles {
    present: Vec<ShmFile>,
    absent: Vec<String>,
}

impl NamedFiles {
    pub fn note(&mut self, measured: &Measured) {
        let is_new = |name: &String| !self.absent.contains(name) && self.present.iter().all(|file| file.name != *name);
        let present: Vec<_> = measured.files.iter().filter(|file| is_new(&file.name)).cloned().collect();
        let absent: Vec<_> = measured.absent_files.iter().filter(|name| is_new(name)).cloned().collect();
        self.present.extend(present);
        self.absent.extend(absent);
    }
}

/// `new_files` are those that the job has made in its main mount and that are still there.
pub fn measure(
    sampler: &Sampler,
    log: &Log,
    named: &mut NamedFiles,
    new_files: &[Segment],
    ending: JobStatus,
) -> Measured {
    let mut measured = machine::measure(log);
    named.note(&measured);
    (measured.files, measured.absent_files) = (named.present.clone(), named.absent.clone());
    measured.job = Some(WatchedJob { started: sampler.started, ending });
    [measured.fds, measured.mappings, measured.address_space] = sampler.tree.peaks();
    measured.workers = Some(sampler.tree.most_workers).filter(|&workers| workers > 0);

    if let Some(shm) = sampler.main_mount() {
        (measured.shm_bytes, measured.shm_inodes) = (shm.bytes.peak, shm.inodes.peak);
        measured.shm_bytes_of_others = shm.bytes.peak.map(|peak| peak.used.saturating_sub(shm.share.peak()));
        measured.shm_inodes_at_start = shm.inodes_at_start;
        measured.largest_segment_bytes = Some(shm.largest_segment_bytes).filter(|&bytes| bytes > 0);
        if shm.mount.route.through.is_some() {
            // What is in shmwarden's own /dev/shm says nothing of a container that the job started.
            (measured.files, measured.absent_files) = Default::default();
        }
        measured.vanished_files =
            measured.absent_files.iter().filter(|&name| shm.seen_names.contains(name)).cloned().collect();
    }
    measured.files.extend(new_files.iter().filter_map(shm_file));

    let memory = &sampler.memory;
    if memory.cgroup_memory.peak.is_some() {
        (measured.memory, measured.memory_shared_bytes) = (memory.cgroup_memory.peak, memory.shared_bytes);
    }
    (measured.node_memory, measured.system_fds) = (memory.node_memory.peak, memory.system_fds.peak);
    add_oom_kills(sampler, log, ending, &mut measured);
    measured
}

fn shm_file(file: &Segment) -> Option<ShmFile> {
    let facts = file.facts?;
    Some(ShmFile {
        name: file.name.text().into(),
        size_bytes: facts.size_bytes,
        allocated_bytes: facts.allocated_bytes,
        born: facts.born,
        age: probe::now().wall.since(facts.born),
        ..ShmFile::default()
    })
}

/// The kernel counts kills for a cgroup, which the job may share. They are taken as the job's only
/// if something of the job is known to have been killed.
fn add_oom_kills(sampler: &Sampler, log: &Log, ending: JobStatus, measured: &mut Measured) {
    let memory = &sampler.memory;
    let (kills, place) =
        memory.oom_kills().map_or((memory.node_oom_kills(), "on this node"), |kills| (kills, "in the job's cgroup"));
    if kills == 0 {
        return;
    }
    let by_node =
        memory.cgroup_memory.peak.is_none() || memory.node_memory.ratio() > memory.cgroup_memory.ratio().max(0.9);
    let hit = Hit {
        cause: if by_node && memory.oom_kills().is_some() { Cause::NodeMemory } else { Cause::MemoryLimit },
        description: format!("The kernel killed {} {place} for lack of memory.", text::counted(kills, "process")),
    };
    let log_says_killed =
        log.sightings.iter().any(|sighting| sighting.message.causes().any(|(cause, _)| cause == Cause::MemoryLimit));
    let is_the_jobs = memory.oom_kills().is_some() && (ending.by_signal(Signal::SIGKILL) || log_says_killed);
    if is_the_jobs { &mut measured.hits } else { &mut measured.nearby_hits }.push(hit);
}
