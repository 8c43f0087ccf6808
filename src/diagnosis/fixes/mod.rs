//! The fixes for each cause, chosen and filled in from what is known of the job.
//!
//! `facts` answers questions about the job. `space`, `tensors`, `memory` and `files` choose among the fixes for their
//! causes. The texts are in `code`, `programs`, `limits` and `rescue`. Every cause has a fix that needs no control
//! over the container.

mod code;
mod facts;
mod files;
mod limits;
mod memory;
mod programs;
mod rescue;
mod space;
mod tensors;

pub use files::{for_stale_torch_names, gc, why_kept};

use super::evidence::Evidence;
use super::finding::{Fix, Language};
use super::log::{Log, LogMatch};
use super::scoring;
use crate::model::{Cause, Place};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// What is known of one failure or risk, from which the fixes are chosen.
pub struct FixContext<'a> {
    evidence: &'a Evidence,
    place: Place,
    log: Option<&'a Log>,
    matches: &'a [&'a LogMatch],
    /// Whether the evidence is known to describe the host where the job ran.
    is_here: bool,
    /// False if the files that fill the mount are known not to be PyTorch's.
    may_be_pytorch: bool,
}

impl<'a> FixContext<'a> {
    pub fn new(evidence: &'a Evidence) -> Self {
        let place = evidence.settings.place.as_ref().unwrap_or(&evidence.host.place).clone();
        Self { evidence, place, log: None, matches: &[], is_here: true, may_be_pytorch: true }
    }

    /// For a mount that is filling, whose segments are known.
    pub fn for_mount(evidence: &'a Evidence, has_tensors: bool) -> Self {
        Self { may_be_pytorch: has_tensors, ..Self::new(evidence) }
    }

    /// The log may come from another host, unless this host confirms the cause or `run` watched the job.
    pub fn with_log(evidence: &'a Evidence, log: &'a Log, matches: &'a [&'a LogMatch], confirmed: bool) -> Self {
        let is_here = confirmed || evidence.job.is_some();
        let hinted = Place::NAMED.into_iter().rfind(|(name, _)| log.hints.contains(name)).map(|(_, place)| place);
        let detected = match (&evidence.host.place, hinted) {
            (Place::Kubernetes, Some(Place::Airflow)) => Place::Airflow,
            (here, _) if is_here => here.clone(),
            (_, Some(hinted)) => hinted,
            (Place::Shell | Place::Docker, None) => Place::Unknown,
            (here, None) => here.clone(),
        };
        Self {
            evidence,
            place: evidence.settings.place.clone().unwrap_or(detected),
            log: Some(log),
            matches,
            is_here,
            may_be_pytorch: true,
        }
    }

    /// The best fix first.
    pub fn fixes(&self, cause: Cause) -> Vec<Fix> {
        let mut fixes = self.for_cause(cause);
        if let Some((fix, is_fallback)) = self.message_fix(cause) {
            let after_limits = fixes.iter().rposition(|fix| fix.needs_admin).map_or(fixes.len().min(1), |at| at + 1);
            fixes.insert(if is_fallback { after_limits } else { 0 }, fix);
        }
        if self.hinted("macos") && self.evidence.job.is_none() {
            // PyTorch has only the file_system strategy there.
            fixes.retain(|fix| !fix.snippet.as_ref().is_some_and(|code| code.contains("set_sharing_strategy")));
        }
        fixes
    }

    fn for_cause(&self, cause: Cause) -> Vec<Fix> {
        match cause {
            Cause::ShmFull => self.for_full_shm(),
            Cause::ShmQuota => self.for_quota(),
            Cause::ShmInodes => self.gc().into_iter().chain(self.for_count(vec![self.more_inodes()])).collect(),
            Cause::FdLimit => self.for_descriptors(),
            Cause::SystemFdLimit => [vec![find_holders()], self.for_count(vec![self.file_max()])].concat(),
            Cause::MapCount => self.for_count(self.more_mappings().into_iter().collect()),
            Cause::AddressSpace => self.more_address_space().into_iter().chain([self.smaller_batches()]).collect(),
            Cause::MemoryLimit => self.for_memory(self.more_memory()),
            Cause::NodeMemory => self.for_memory(Vec::new()),
            Cause::ProcessLimit => self.for_processes(),
            Cause::StaleName => self.for_stale_name(),
            Cause::NameClash => vec![code::unique_name()],
            Cause::RemovedExternally => self.for_removal(),
            Cause::ShmNotShared => self.share_shm().into_iter().chain([code::send_data()]).collect(),
            Cause::Permission => self.allow_shm_access().into_iter().chain([self.do_without_shm()]).collect(),
            Cause::ShmMissing => [self.do_without_shm()].into_iter().chain(self.mount_shm()).collect(),
            Cause::TempFolder => vec![code::short_temp_folder()],
            Cause::ForkserverFds => vec![code::use_fork(), code::stack_tensors()],
            Cause::EmptyTensor => code::for_empty_tensor(),
            Cause::SysvLimit => self.sysv_limits(),
            Cause::Killed if self.message_fix(cause).is_none() => vec![find_killer()],
            Cause::Orphans => vec![gc()],
            Cause::NotSharedMemory if scoring::is_only_bus_error(self.matches, self.evidence) => {
                vec![code::keep_mapped_files()]
            }
            Cause::Killed
            | Cause::CudaIpc
            | Cause::NotSharedMemory
            | Cause::LibraryFault
            | Cause::Uncollected
            | Cause::AgentLimited => Vec::new(),
        }
    }

    /// The fix that `messages.toml` gives for the matched error text, and whether it is only a fallback.
    fn message_fix(&self, cause: Cause) -> Option<(Fix, bool)> {
        let mut messages = self.matches.iter().map(|found| found.message);
        let entry =
            messages.find_map(|message| message.fix.as_ref().filter(|_| message.usual_cause() == Some(cause)))?;
        let fix = Fix { needs_admin: entry.needs_admin, ..Fix::new("program_setting", &entry.summary) };
        let fix = match (&entry.shell, &entry.python, &entry.yaml) {
            (Some(command), ..) if entry.needs_admin => fix.shell(self.as_root(command)),
            (Some(command), ..) => fix.shell(command),
            (_, Some(code), _) => fix.python(code),
            (.., Some(yaml)) => fix.paste(Language::Yaml, yaml),
            _ => fix,
        };
        Some((fix, entry.is_fallback))
    }

    fn for_processes(&self) -> Vec<Fix> {
        let has_one_thread = self.is_here && self.evidence.job.is_some() && self.evidence.host.has_one_omp_thread;
        let mut fixes = Vec::from_iter((!has_one_thread).then(code::fewer_threads));
        fixes.extend(self.more_processes());
        fixes.extend(self.has_loader().then(|| self.no_workers()));
        fixes
    }

    fn do_without_shm(&self) -> Fix {
        if self.is_pytorch() { self.no_workers() } else { code::use_threads() }
    }

    fn as_root(&self, command: &str) -> String {
        if self.evidence.host.is_root { command.into() } else { format!("sudo {command}") }
    }
}

pub fn find_segments() -> Fix {
    Fix::new("find_segments", "See what fills /dev/shm, including the files that ls cannot show").shell("shmwarden ls")
}

fn find_holders() -> Fix {
    Fix::new("find_holders", "See which processes have the most open files").shell("shmwarden ps")
}

fn find_killer() -> Fix {
    Fix::new(
        "find_killer",
        "Find what sent the signal: the job's own code, a watchdog, a time limit, `docker stop`, earlyoom or \
         systemd-oomd. The last two log each kill",
    )
    .shell("journalctl -u earlyoom -u systemd-oomd --since -1h")
}
