//! The fixes for each cause, with values computed from what is known.
//!
//! Changes to the job's code come first (`code`), then a higher limit in the form that suits the place
//! (`limits`). Every cause has a fix that needs no control over the container.

mod code;
mod limits;

use super::evidence::{Evidence, JobStatus};
use super::finding::Fix;
use super::log::{Log, LogMatch};
use super::scoring;
use super::sizing::{self, Loaders};
use crate::model::{Cause, Place, ShmFile};
use crate::producers::torch_name::TorchName;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// A process that holds more received tensors than this is keeping them. Fewer may be batches in flight.
const MAX_TENSORS_IN_FLIGHT: u64 = 200;
/// Used to estimate the size of /dev/shm if the job's workers were not counted.
const ASSUMED_WORKERS: u64 = 4;

/// What is known of one failure or risk, from which the fixes are chosen.
pub struct FixContext<'a> {
    evidence: &'a Evidence,
    place: Place,
    log: Option<&'a Log>,
    matches: &'a [&'a LogMatch],
    /// Whether the evidence is known to describe the host where the job ran.
    is_here: bool,
}

impl<'a> FixContext<'a> {
    pub fn new(evidence: &'a Evidence) -> Self {
        let place = evidence.settings.place.as_ref().unwrap_or(&evidence.host.place).clone();
        Self { evidence, place, log: None, matches: &[], is_here: true }
    }

    /// The log may come from another host, unless this host confirms the cause or `run` watched the job.
    pub fn for_failure(evidence: &'a Evidence, log: &'a Log, matches: &'a [&'a LogMatch], confirmed: bool) -> Self {
        let is_here = confirmed || evidence.job.is_some();
        let hinted = Place::NAMED.into_iter().rfind(|(name, _)| log.hints.contains(name)).map(|(_, place)| place);
        let detected = match (&evidence.host.place, hinted) {
            (Place::Kubernetes, Some(Place::Airflow)) => Place::Airflow,
            (here, _) if is_here => here.clone(),
            (_, Some(hinted)) => hinted,
            (Place::Shell | Place::Docker, None) => Place::Unknown,
            (here, None) => here.clone(),
        };
        Self { evidence, place: evidence.settings.place.clone().unwrap_or(detected), log: Some(log), matches, is_here }
    }

    /// The best fix first.
    pub fn fixes(&self, cause: Cause) -> Vec<Fix> {
        let mut fixes = Vec::from_iter(self.message_fix(cause));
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
            Cause::Permission => self.allow_shm_access().into_iter().chain([self.do_without_shm()]).collect(),
            Cause::ShmMissing => vec![self.do_without_shm(), self.mount_shm()],
            Cause::EmptyTensor => code::for_empty_tensor(),
            Cause::SysvLimit => self.sysv_limits(),
            Cause::Orphans => vec![self.gc()],
            Cause::NotSharedMemory if scoring::is_only_bus_error(self.matches, self.evidence) => {
                vec![code::keep_mapped_files()]
            }
            Cause::NotSharedMemory | Cause::LibraryFault | Cause::Uncollected | Cause::AgentLimited => Vec::new(),
        });
        fixes
    }

    /// The fix that `messages.toml` gives for the matched error text.
    fn message_fix(&self, cause: Cause) -> Option<Fix> {
        let mut messages = self.matches.iter().map(|found| found.message);
        let entry =
            messages.find_map(|message| message.fix.as_ref().filter(|_| message.usual_cause() == Some(cause)))?;
        let fix = Fix { needs_admin: entry.needs_admin, ..Fix::new("program_setting", &entry.summary) };
        Some(match (&entry.shell, &entry.python) {
            (Some(command), _) if entry.needs_admin => fix.shell(self.as_root(command)),
            (Some(command), _) => fix.shell(command),
            (_, Some(code)) => fix.python(code),
            _ => fix,
        })
    }

    /// The existing files that the errors name.
    fn named_files(&self) -> impl Iterator<Item = &ShmFile> {
        self.matches.iter().flat_map(|found| &found.names).filter_map(|name| self.evidence.file(name))
    }

    fn hinted(&self, hint: &str) -> bool {
        self.log.is_some_and(|log| log.hints.contains(hint))
    }

    /// Without an error text, PyTorch is the best guess unless the process was seen to hold no tensors.
    fn is_pytorch(&self) -> bool {
        let tensor_counts = || self.evidence.processes.tensor_counts();
        match self.matches.first() {
            Some(first) if first.message.program == "PyTorch" => true,
            _ if tensor_counts().any(|tensors| tensors.all > 0) => true,
            Some(first) => {
                self.hinted("pytorch") && ["Any program", "Python"].contains(&first.message.program.as_str())
            }
            None => tensor_counts().next().is_none(),
        }
    }

    /// Whether the process shared its own tensors with `share_memory()`. Copying them would not help.
    fn shares_on_purpose(&self) -> bool {
        let tensors = self.evidence.processes.tensor_counts().max_by_key(|tensors| tensors.all);
        self.hinted("share_memory") || tensors.is_some_and(|tensors| tensors.received < tensors.all / 2)
    }

    /// Whether `shmwarden ps` can still show a process of the job.
    fn still_runs(&self) -> bool {
        match self.evidence.job {
            Some(job) => job.status == JobStatus::Running,
            None => {
                self.log.is_none()
                    || self.evidence.processes.fds.is_some()
                    || self.evidence.processes.mappings.is_some()
            }
        }
    }

    fn release_tensors(&self) -> Vec<Fix> {
        if !self.is_pytorch() {
            return vec![code::close_unused(self.still_runs())];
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
        let half = (memory / 2 / MIB).max(1) * MIB;
        let summary = "Keep the loaders well under the limit; given your batch size, this prints how many workers fit";
        // 147MiB is only an example, which the user replaces.
        let command = format!("shmwarden size --batch-bytes 147MiB --shm-size {}", sizing::flag_size(half));
        let more = self.evidence.usage().cgroup_memory.map(|_| self.more_memory()).unwrap_or_default();
        let shrink = format!(
            "Or give /dev/shm a size of {}, so that a job gets an error instead of being killed",
            sizing::flag_size(half)
        );
        let fixes = [Fix::new("size", summary).shell(command)].into_iter().chain(more);
        fixes.chain([Fix::new("smaller_shm", shrink).by_admin()]).collect()
    }

    fn for_full_shm(&self) -> Vec<Fix> {
        let mount = self.evidence.usage().shm_bytes.filter(|_| self.is_here);
        let job = self.evidence.job;
        let others = job.map_or(mount.map(|mount| mount.used), |job| job.shm_bytes_of_others);
        let mut fixes = Vec::new();
        if mount.zip(others).is_some_and(|(mount, others)| others > mount.limit / 4) {
            fixes.extend([find_segments(), self.gc()]);
        }
        if self.evidence.processes.tensor_counts().any(|tensors| tensors.received > MAX_TENSORS_IN_FLIGHT) {
            fixes.push(code::copy_tensors());
        }
        fixes.extend(self.larger_shm(self.advised_shm_size(others.unwrap_or(0))));
        if self.is_pytorch() {
            let free = mount.map(|mount| mount.limit.saturating_sub(others.unwrap_or(0)));
            fixes.extend(code::fewer_workers(self.batch_bytes(), free, job.and_then(|job| job.workers)));
            fixes.extend([code::smaller_batches(), code::numpy_collate(), code::no_workers()]);
        } else if !fixes.iter().any(|fix| fix.id == "gc") {
            fixes.extend([find_segments(), self.gc()]);
        }
        fixes
    }

    /// Estimated as the largest single allocation that is known.
    fn batch_bytes(&self) -> Option<u64> {
        let files = self.named_files().map(|file| file.size_bytes);
        let requests = self.matches.iter().filter_map(|found| found.bytes);
        let largest_segment = self.evidence.job.and_then(|job| job.largest_segment_bytes);
        files.chain(requests).chain(largest_segment).max().filter(|&bytes| bytes > 0)
    }

    /// The size is generous: a failed job shows only that it needs more than it had, and unused space in
    /// a tmpfs costs nothing. `others` is the space that other jobs use.
    fn advised_shm_size(&self, others: u64) -> u64 {
        let current = self.evidence.usage().shm_bytes.filter(|_| self.is_here).map(|mount| mount.limit);
        let workers = self.evidence.job.and_then(|job| job.workers).unwrap_or(ASSUMED_WORKERS).max(1);
        let needed = self.batch_bytes().map(|bytes| match self.is_pytorch() {
            true => Loaders::one(bytes).peak_bytes(workers).unwrap_or(bytes),
            false => bytes,
        });
        let minimum = sizing::shm_size_for_peak(needed.unwrap_or(0).saturating_add(others).max(current.unwrap_or(0)));
        let usual = if needed.is_some() && current.is_some() { 2 * GIB } else { 8 * GIB };
        let generous = usual.max(current.unwrap_or(0).saturating_mul(2));
        let half_of_memory =
            self.evidence.usage().memory_ceiling().filter(|_| self.is_here).map_or(u64::MAX, |memory| {
                let step = if memory >= 2 * GIB { GIB } else { 64 * MIB };
                memory / 2 / step * step
            });
        minimum.max(generous.min(half_of_memory))
    }

    fn for_removal(&self) -> Vec<Fix> {
        let mut others = vec![Fix::new(
            "stop_cleaners",
            "Look for a cron job, a Slurm epilog or another job's script that empties /dev/shm. Have it run `shmwarden gc --apply` instead, which keeps the files in use",
        )];
        others.extend(self.is_pytorch().then(code::file_descriptor_strategy));
        let mut logind = self.disable_remove_ipc();
        logind.push(Fix::new(
            "stay_logged_in",
            "If logind is the cause and you are not root, keep one login to the node open while the job runs",
        ));
        let is_known = self.is_here && self.evidence.usage().shm_bytes.is_some();
        match self.evidence.host.remove_ipc {
            Some(_) if is_known => [logind, others].concat(),
            // The host's logind is not visible from here, and affects only a container that shares the host's /dev/shm.
            _ if self.in_container() => [others, logind].concat(),
            None if is_known || self.place == Place::HostedNotebook => others,
            _ => [logind, others].concat(),
        }
    }

    fn do_without_shm(&self) -> Fix {
        if self.is_pytorch() { code::no_workers() } else { code::use_threads() }
    }

    fn gc(&self) -> Fix {
        gc_command(self.names_a_young_torch_file())
    }

    /// Whether the log names a PyTorch file that `gc` would keep because of its age.
    fn names_a_young_torch_file(&self) -> bool {
        let mut torch_files = self.named_files().filter(|file| TorchName::parse(file.name.as_bytes()).is_some());
        torch_files.any(|file| file.age < self.evidence.settings.gc_min_age)
    }

    fn as_root(&self, command: &str) -> String {
        if self.evidence.host.is_root { command.into() } else { format!("sudo {command}") }
    }
}

pub fn gc() -> Fix {
    gc_command(false)
}

/// Lowers the minimum age for PyTorch only: `gc` keeps its files at any age while their creator or manager runs.
/// For producers such as NCCL, only the minimum age protects a file that a peer has not opened yet.
fn gc_command(young_torch_files: bool) -> Fix {
    let flags = if young_torch_files { " --producer torch --min-age 0s" } else { "" };
    let command = format!("shmwarden gc --apply{flags}");
    Fix::new("gc", "Remove the files that ended jobs left in /dev/shm; files in use are kept").shell(command)
}

pub fn why_kept() -> Fix {
    Fix::new("why_kept", "See why each file is kept").shell("shmwarden gc")
}

pub fn for_stale_torch_names(young: bool) -> Vec<Fix> {
    vec![code::upgrade_from_1_10(), gc_command(young), code::skip_stale_names()]
}

pub fn find_segments() -> Fix {
    Fix::new("find_segments", "See what else fills /dev/shm, including the files that ls cannot show")
        .shell("shmwarden ls")
}

fn find_holders() -> Fix {
    Fix::new("find_holders", "See which processes have the most open files").shell("shmwarden ps")
}
