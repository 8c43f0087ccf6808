//! Finds the files and processes that a job left behind.

use super::tree::ProcessTree;
use crate::diagnosis::producer_of;
use crate::model::{Mount, Process, Segment, WallTime};
use crate::probe;
use crate::producers::{Catalogue, Producer};
use crate::run::launch::HELPER_NAMES;
use crate::run::{LeftBehind, LeftFile, LeftProcess};

/// Bounds the time and the memory of a listing.
pub const MAX_FILES: usize = 200_000;

/// The files in `mount` that the job's users created since `started`, and the other files.
pub fn list(mount: &Mount, started: WallTime, tree: &ProcessTree) -> (Vec<Segment>, Vec<Segment>) {
    let is_new =
        |file: &Segment| file.facts.is_some_and(|facts| facts.born >= started && tree.users.contains(&facts.uid));
    probe::list_mount(mount, MAX_FILES).unwrap_or_default().files.into_iter().partition(is_new)
}

/// A custodian, such as `torch_shm_manager`, outlives its job briefly to clean up. So the custodian and
/// its files are not leftovers, unless the container ends with the job and kills the custodian first.
pub fn left_behind(mut files: Vec<Segment>, tree: &ProcessTree, catalogue: &Catalogue) -> LeftBehind {
    let survivors = tree.processes.values().filter(|process| !HELPER_NAMES.contains(&&*process.command));
    // Python's forkserver exits just after its job.
    let survivors = survivors.filter(|process| !process.command_line.contains("multiprocessing.forkserver"));
    // If the supervisor is pid 1, its exit kills every other process.
    let survivors = survivors.filter(|_| nix::unistd::getppid().as_raw() != 1).map(|process| Process {
        id: process.id,
        command: process.command.as_str().into(),
        command_line: process.command_line.as_str().into(),
        ..Process::default()
    });
    let is_custodian = |process: &Process, producer: &Producer| producer.custodians.has_title_of(process);
    let (custodians, others): (Vec<_>, Vec<_>) =
        survivors.partition(|process| catalogue.iter().any(|producer| is_custodian(process, producer)));
    files.retain(|file| !custodians.iter().any(|process| is_custodian(process, producer_of(catalogue, file))));
    files.sort_by(|a, b| b.known_bytes().cmp(&a.known_bytes()).then_with(|| a.name.cmp(&b.name)));
    let left_file = |file: &Segment| LeftFile {
        name: file.name.text().into(),
        producer: producer_of(catalogue, file).name.clone(),
        size_bytes: file.facts.map_or(0, |facts| facts.size_bytes),
        allocated_bytes: file.known_bytes(),
    };
    let left_process = |process: Process| LeftProcess { pid: process.id.pid, command: process.command.to_string() };
    LeftBehind {
        files: files.iter().map(left_file).collect(),
        processes: others.into_iter().map(left_process).collect(),
    }
}
