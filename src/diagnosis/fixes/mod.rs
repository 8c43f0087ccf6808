//! The fixes for each cause, with values computed from what is known.
//!
//! Changes to the code come first (`code`), then the limit in the form that the place takes
//! (`limits`). Every cause has a fix that needs no control over the container.

mod code;
mod limits;

use super::log::{Log, LogMatch};
use super::sizing::{self, Loaders};
use super::{Fix, JobStatus, Language, Measured, Place, weigh};
use crate::config::Config;
use crate::model::Cause;
use crate::producers::torch_name::TorchName;

const GIB: u64 = 1 << 30;

/// One failure or risk, as far as it is known.
pub struct Case<'a> {
    measured: &'a Measured,
    place: Place,
    log: Option<&'a Log>,
    sightings: &'a [&'a LogMatch],
    /// Whether the measurements are known to describe the job's machine.
    is_here: bool,
}

impl<'a> Case<'a> {
    pub fn new(measured: &'a Measured) -> Self {
        Self { measured, place: measured.place.clone(), log: None, sightings: &[], is_here: true }
    }

    /// A log that nothing here confirms may have been carried to a laptop from anywhere.
    pub fn of_failure(measured: &'a Measured, log: &'a Log, sightings: &'a [&'a LogMatch], confirmed: bool) -> Self {
        let is_here = confirmed || measured.job.is_some();
        let hinted = Place::NAMES.into_iter().rev().find(|name| log.hints.contains(name)).and_then(Place::from_name);
        let place = match (&measured.place, hinted) {
            (given, _) if measured.place_is_given => given.clone(),
            (Place::Kubernetes, Some(Place::Airflow)) => Place::Airflow,
            (here, _) if is_here => here.clone(),
            (_, Some(hinted)) => hinted,
            (Place::Shell | Place::Docker, None) => Place::Unknown,
            (here, None) => here.clone(),
        };
        Self { measured, place, log: Some(log), sightings, is_here }
    }

    pub fn fixes(&self, cause: Cause) -> Vec<Fix> {
        let mut fixes = self.own_fixes(cause);
        fixes.extend(match cause {
            Cause::ShmFull => self.for_full_shm(),
            Cause::ShmInodes => {
                [self.gc()].into_iter().chain(self.release_tensors()).chain([self.more_inodes()]).collect()
            }
            Cause::FdLimit => self.for_descriptors(),
            Cause::SystemFdLimit => {
                [find_holders()].into_iter().chain(self.release_tensors()).chain([self.file_max()]).collect()
            }
            Cause::MapCount => self.release_tensors().into_iter().chain(self.more_mappings()).collect(),
            Cause::AddressSpace => self.more_address_space().into_iter().chain([code::smaller_batches()]).collect(),
            Cause::MemoryLimit => [code::less_memory(), self.gc()].into_iter().chain(self.more_memory()).collect(),
            Cause::NodeMemory => vec![code::less_memory(), self.gc()],
            Cause::StaleName if self.is_pytorch() => for_stale_torch_names(self.names_a_young_torch_file()),
            Cause::StaleName => vec![code::unique_name(), self.gc()],
            Cause::RemovedExternally => self.for_removal(),
            Cause::Permission => self.open_shm().into_iter().chain([self.do_without_shm()]).collect(),
            Cause::ShmMissing => vec![self.do_without_shm(), self.mount_shm()],
            Cause::EmptyTensor => code::for_empty_tensor(),
            Cause::SysvLimit => self.sysv_limits(),
            Cause::Orphans => vec![self.gc()],
            Cause::NotSharedMemory if weigh::is_bus_error(self.sightings, self.measured) => {
                vec![code::keep_mapped_files()]
            }
            Cause::NotSharedMemory | Cause::LibraryFault | Cause::AgentLimited => Vec::new(),
        });
        fixes
    }

    fn own_fixes(&self, cause: Cause) -> Vec<Fix> {
        let usual = |sighting: &&&LogMatch| sighting.message.causes().next().is_some_and(|(usual, _)| usual == cause);
        let own = self.sightings.iter().filter(usual).find_map(|sighting| {
            let own = sighting.message.fix.as_ref()?;
            let fix = Fix { needs_admin: own.needs_admin, ..Fix::advice("program_setting", &own.summary) };
            Some(match (&own.shell, &own.python) {
                (Some(command), _) if own.needs_admin => fix.shell(self.as_root(command)),
                (Some(command), _) => fix.shell(command),
                (_, Some(code)) => fix.python(code),
                _ => fix,
            })
        });
        own.into_iter().collect()
    }

    fn hinted(&self, hint: &str) -> bool {
        self.log.is_some_and(|log| log.hints.contains(hint))
    }

    /// Without an error text, PyTorch is the best guess unless the process was seen to hold no tensors.
    fn is_pytorch(&self) -> bool {
        let tensors = [&self.measured.fds, &self.measured.mappings].map(|process| process.as_ref()?.tensors);
        match self.sightings.first() {
            Some(first) if first.message.program == "PyTorch" => true,
            _ if tensors.iter().flatten().any(|&tensors| tensors > 0) => true,
            Some(first) => {
                self.hinted("pytorch") && ["Any program", "Python"].contains(&first.message.program.as_str())
            }
            None => tensors.iter().all(Option::is_none),
        }
    }

    /// Whether the tensors are the process's own, put there by `share_memory()`, so that copies are no cure.
    fn shares_on_purpose(&self) -> bool {
        let process =
            [&self.measured.fds, &self.measured.mappings].into_iter().flatten().max_by_key(|process| process.tensors);
        let own = process.and_then(|process| Some(process.received_tensors? < process.tensors? / 2));
        self.hinted("share_memory") || own.unwrap_or(false)
    }

    /// Whether there is a process left to look at.
    fn still_runs(&self) -> bool {
        match self.measured.job {
            Some(job) => job.ending == JobStatus::Running,
            None => self.log.is_none() || self.measured.fds.is_some() || self.measured.mappings.is_some(),
        }
    }

    fn release_tensors(&self) -> Vec<Fix> {
        if !self.is_pytorch() {
            return vec![code::close_what_is_done(self.still_runs())];
        }
        if self.shares_on_purpose() {
            return vec![code::share_one_buffer()];
        }
        let library = [
            ("simpletransformers", code::simpletransformers_switch as fn() -> Fix),
            ("datasets", code::datasets_switch),
        ];
        match library.into_iter().find(|(hint, _)| self.hinted(hint)) {
            Some((_, switch)) => vec![switch(), code::copy_tensors(), code::return_numpy()],
            None => vec![code::copy_tensors(), code::return_numpy(), code::library_switch()],
        }
    }

    fn for_descriptors(&self) -> Vec<Fix> {
        let mut fixes = self.release_tensors();
        fixes.extend(self.more_descriptors());
        fixes.extend(self.is_pytorch().then(code::file_system_strategy));
        fixes
    }

    pub fn for_low_descriptor_limit(&self) -> Vec<Fix> {
        self.more_descriptors().into_iter().chain([code::file_system_strategy()]).collect()
    }

    /// For a /dev/shm that can hold more than the `memory` bytes that the job may use.
    pub fn fit_shm_to_memory(&self, memory: u64) -> Vec<Fix> {
        let half = (memory >> 21 << 20).max(1 << 20);
        let summary = "Keep what the loaders hold well under the limit; with the size of your batch, this says how many workers fit";
        let command = format!("shmwarden size --batch-bytes 147MiB --shm-size {}", sizing::flag_size(half));
        let more = self.measured.memory.map(|_| self.more_memory()).unwrap_or_default();
        let shrink = format!(
            "Or give /dev/shm a size of {}, so that a job gets an error and not a kill",
            sizing::flag_size(half)
        );
        let fixes = [Fix::advice("size", summary).shell(command)].into_iter().chain(more);
        fixes.chain([Fix::advice("smaller_shm", shrink).by_admin()]).collect()
    }

    fn for_full_shm(&self) -> Vec<Fix> {
        let mount = self.measured.shm_bytes.filter(|_| self.is_here);
        let others =
            if self.measured.job.is_some() { self.measured.shm_bytes_of_others } else { mount.map(|mount| mount.used) };
        let mut fixes = Vec::new();
        if mount.zip(others).is_some_and(|(mount, others)| others > mount.limit / 4) {
            fixes.extend([find_segments(), self.gc()]);
        }
        let tensors = [&self.measured.fds, &self.measured.mappings]
            .into_iter()
            .flatten()
            .filter_map(|process| process.received_tensors)
            .max();
        if tensors.is_some_and(|tensors| tensors > 200) {
            fixes.push(code::copy_tensors());
        }
        fixes.extend(self.larger_shm(self.shm_size(others.unwrap_or(0))));
        if self.is_pytorch() {
            let room = mount.map(|mount| mount.limit.saturating_sub(others.unwrap_or(0)));
            fixes.extend(code::fewer_workers(self.batch_bytes(), room, self.measured.workers));
            fixes.extend([code::smaller_batches(), code::numpy_collate(), code::no_workers()]);
        } else if !fixes.iter().any(|fix| fix.id == "gc") {
            fixes.extend([find_segments(), self.gc()]);
        }
        fixes
    }

    /// The largest single request that is known.
    fn batch_bytes(&self) -> Option<u64> {
        let names = self.sightings.iter().flat_map(|sighting| &sighting.names);
        let left = names.filter_map(|name| self.measured.file(name)).map(|file| file.size_bytes);
        let asked = self.sightings.iter().filter_map(|sighting| sighting.bytes);
        left.chain(asked).chain(self.measured.largest_segment_bytes).max().filter(|&bytes| bytes > 0)
    }

    /// A failed job shows only that it needs more than it had, and unused room costs nothing, so this is generous.
    fn shm_size(&self, others: u64) -> u64 {
        let had = self.measured.shm_bytes.filter(|_| self.is_here).map(|mount| mount.limit);
        let needed = self.batch_bytes().map(|bytes| match self.is_pytorch() {
            true => Loaders::one(bytes).peak_bytes(self.measured.workers.unwrap_or(4).max(1)).unwrap_or(bytes),
            false => bytes,
        });
        let least = sizing::shm_size_for_peak(needed.unwrap_or(0).saturating_add(others).max(had.unwrap_or(0)));
        let generous =
            if needed.is_some() && had.is_some() { 2 * GIB } else { 8 * GIB }.max(had.unwrap_or(0).saturating_mul(2));
        let ceiling = self.measured.memory_ceiling().filter(|_| self.is_here);
        let half_of_memory = ceiling
            .map_or(u64::MAX, |ceiling| if ceiling >= 2 * GIB { ceiling / 2 / GIB * GIB } else { ceiling >> 27 << 26 });
        least.max(generous.min(half_of_memory))
    }

    fn for_removal(&self) -> Vec<Fix> {
        let mut others = vec![Fix::advice(
            "stop_cleaners",
            "Look for a cron job, a Slurm epilog or another job's script that empties /dev/shm, and have it run `shmwarden gc --apply` instead, which keeps what is in use",
        )];
        others.extend(self.is_pytorch().then(code::file_descriptor_strategy));
        let mut logind = self.keep_ipc();
        logind.push(Fix::advice(
            "stay_logged_in",
            "If logind is the cause and you are not root, keep one login to the node open while the job runs",
        ));
        let is_known = self.is_here && self.measured.shm_bytes.is_some();
        match self.measured.remove_ipc {
            Some(_) if is_known => [logind, others].concat(),
            // The host's logind is out of sight, and reaches only a container that shares its /dev/shm.
            _ if self.in_container() => [others, logind].concat(),
            None if is_known || self.place == Place::HostedNotebook => others,
            _ => [logind, others].concat(),
        }
    }

    fn do_without_shm(&self) -> Fix {
        if self.is_pytorch() { code::no_workers() } else { code::use_threads() }
    }

    fn gc(&self) -> Fix {
        gc_of(self.names_a_young_torch_file())
    }

    /// Whether the log names a file of PyTorch's that `gc` would keep for its age.
    fn names_a_young_torch_file(&self) -> bool {
        let min_age = self.measured.gc_min_age.unwrap_or_else(|| Config::default().gc.min_age.0);
        let names = self.sightings.iter().flat_map(|sighting| &sighting.names);
        let of_torch = names.filter(|name| TorchName::parse(name.as_bytes()).is_some());
        of_torch.filter_map(|name| self.measured.file(name)).any(|file| file.age < min_age)
    }

    fn as_root(&self, command: &str) -> String {
        if self.measured.is_root { command.into() } else { format!("sudo {command}") }
    }
}

pub fn gc() -> Fix {
    gc_of(false)
}

/// A live creator or manager keeps a PyTorch file at any age. For producers such as NCCL, age is all
/// that protects a file which a peer has yet to open, so the minimum age is never lowered for them.
fn gc_of(young_torch_files: bool) -> Fix {
    let flags = if young_torch_files { " --producer torch --min-age 0s" } else { "" };
    let command = format!("shmwarden gc --apply{flags}");
    Fix::advice("gc", "Remove what ended jobs left in /dev/shm; whatever is in use stays").shell(command)
}

pub fn why_kept() -> Fix {
    Fix::advice("why_kept", "See what is missing from the proof of each").shell("shmwarden gc")
}

pub fn for_stale_torch_names(young: bool) -> Vec<Fix> {
    vec![code::upgrade_from_1_10(), gc_of(young), code::skip_stale_names()]
}

pub fn find_segments() -> Fix {
    Fix::advice("find_segments", "See what else fills /dev/shm, with the files that ls cannot show")
        .paste(Language::Shell, "shmwarden ls")
}

fn find_holders() -> Fix {
    Fix::advice("find_holders", "See which processes hold the most").shell("shmwarden ps")
}
