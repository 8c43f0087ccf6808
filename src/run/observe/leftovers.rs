//! What a job has made in /dev/shm, and what of it stays.

use super::sampler::Sampler;
use super::shm::Shm;
use crate::model::{Process, Segment};
use crate::probe::proc::ProcessFolder;
use crate::producers::Producer;
use crate::run::{LeftBehind, LeftFile, LeftProcess};
use crate::{probe, run};

/// Past this many, files are not listed.
pub const MAX_FILES: usize = 200_000;

/// The files in `shm` of the job's users that are younger than it, less those that name a living process
/// outside it as their creator.
pub fn new_files(sampler: &Sampler, shm: &Shm) -> Vec<Segment> {
    let mut verdicts = crate::model::HashMap::default();
    let mut is_outsider = |pid| {
        *verdicts.entry(pid).or_insert_with(|| {
            let is_member = sampler.tree.members.values().any(|member| member.own_pid == pid);
            // Pids in a container's names mean nothing out here.
            !is_member && shm.mount.route.through.is_none() && ProcessFolder::open(pid).is_ok()
        })
    };
    let mut files = probe::list_mount(&shm.mount, MAX_FILES).unwrap_or_default().files;
    files.retain(|file| {
        file.facts.is_some_and(|facts| facts.born >= sampler.started && sampler.tree.users.contains(&facts.uid))
            && !producer_of(sampler, file)
                .parts(file.name.root_entry())
                .and_then(|parts| parts.creator)
                .is_some_and(&mut is_outsider)
    });
    files
}

fn producer_of<'a>(sampler: &'a Sampler, file: &Segment) -> &'a Producer {
    sampler.catalogue.get(sampler.catalogue.recognise(file.name.root_entry()))
}

/// A custodian, such as `torch_shm_manager`, outlives its job by a moment in order to clean up, so
/// neither it nor its files count. In a container that ends with the job it gets no such moment.
pub fn list(sampler: &Sampler, mut files: Vec<Segment>) -> LeftBehind {
    let survivors =
        sampler.tree.members.values().filter(|member| !run::launch::HELPER_NAMES.contains(&&*member.command));
    let survivors = survivors.filter(|_| nix::unistd::getppid().as_raw() != 1).map(|member| Process {
        id: member.id,
        command: member.command.as_str().into(),
        command_line: member.command_line.as_str().into(),
        ..Process::default()
    });
    let guards = |process: &Process, producer: &Producer| producer.custodians.has_title_of(process);
    let (custodians, others): (Vec<_>, Vec<_>) =
        survivors.partition(|process| sampler.catalogue.iter().any(|producer| guards(process, producer)));
    files.retain(|file| !custodians.iter().any(|process| guards(process, producer_of(sampler, file))));
    files.sort_by(|a, b| b.known_bytes().cmp(&a.known_bytes()).then_with(|| a.name.cmp(&b.name)));
    let left_file = |file: &Segment| LeftFile {
        name: file.name.text().into(),
        producer: producer_of(sampler, file).name.clone(),
        size_bytes: file.facts.map_or(0, |facts| facts.size_bytes),
        allocated_bytes: file.known_bytes(),
    };
    let left_process = |process: Process| LeftProcess { pid: process.id.pid, command: process.command.to_string() };
    LeftBehind {
        files: files.iter().map(left_file).collect(),
        processes: others.into_iter().map(left_process).collect(),
    }
}
