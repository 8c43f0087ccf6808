//! What is known of the host and the job, as plain data. `None` means unknown, never zero.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::config::Config;
use crate::incidents::Incident;
use crate::model::{Cause, HostFacts, Pid, Place, Removal, SharedUsage, ShmFile, Usage, WallTime};
use crate::producers::Catalogue;
use crate::text;

/// The input of a diagnosis, besides the log. A command builds it once, and diagnosis only reads it.
/// In the default value nothing is known, as with `explain --offline`.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub settings: UserSettings,
    pub host: HostFacts,
    /// Present only if `run` watched the job.
    pub job: Option<JobFacts>,
    pub processes: WorstProcesses,
    pub growth: JobGrowth,
    pub files: FileEvidence,
    /// The most relevant first.
    pub incidents: Vec<MatchedIncident>,
    /// shmwarden's own removals of files that the log names, newest first.
    pub removals: Vec<Removal>,
}

/// What the flags and the config say.
#[derive(Clone, Debug)]
pub struct UserSettings {
    /// Overrides the place that the host or the log suggests.
    pub place: Option<Place>,
    pub has_rescue_flag: bool,
    pub gc_min_age: Duration,
    pub catalogue: Arc<Catalogue>,
}

impl UserSettings {
    pub fn new(place: Option<Place>, config: &Config) -> Self {
        Self { place, has_rescue_flag: false, gc_min_age: config.gc.min_age.0, catalogue: config.catalogue().into() }
    }
}

impl Default for UserSettings {
    fn default() -> Self {
        Self { place: None, has_rescue_flag: false, gc_min_age: Duration::ZERO, catalogue: Catalogue::new([]).into() }
    }
}

/// What `run` measured while it watched a job.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobFacts {
    pub started: WallTime,
    pub status: JobStatus,
    pub peaks: SharedUsage,
    /// The part of `peaks.shm_bytes` that other jobs used.
    pub shm_bytes_of_others: Option<u64>,
    pub shm_inodes_at_start: Option<u64>,
    /// The apparent size of the job's largest segment, used as an estimate of the batch size.
    pub largest_segment_bytes: Option<u64>,
    /// The least that a process held in tensors from workers, when it held any. That is about one batch.
    pub batch_bytes: Option<u64>,
    /// The peak of the tensors that `--rescue` kept out of /dev/shm. `None` if it does not move them.
    pub rescued_bytes: Option<u64>,
    /// The most DataLoader or pool workers that one process had at once.
    pub workers: Option<u64>,
    /// The most processes that had workers at once, or the launcher's `LOCAL_WORLD_SIZE`.
    pub ranks: u64,
    pub oom_kills: Option<OomKills>,
    /// The kernel's count of OOM kills could be read, and did not change while the job ran.
    pub had_no_oom_kill: bool,
    /// The job's output is unknown, and the peaks may lack the job's last moments.
    pub watcher_died: bool,
}

/// What grew steadily in a watched job.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobGrowth {
    pub tensors: Option<KeptTensors>,
    pub worker_memory: Option<WorkerMemory>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SteadyRise {
    pub from: u64,
    pub to: u64,
    pub elapsed: Duration,
}

impl SteadyRise {
    pub fn per_second(self) -> f64 {
        (self.to - self.from) as f64 / self.elapsed.as_secs_f64()
    }
}

/// The tensors that one process received and did not release, at their peak.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeptTensors {
    pub pid: Pid,
    /// `from` equals `to` if the rise was too fast to be seen.
    pub count: SteadyRise,
    pub bytes: u64,
    /// `None` under the `file_system` strategy, where a tensor has no descriptor.
    pub fds: Option<Usage>,
    pub mappings: Option<Usage>,
}

/// The memory that one worker shares with no other process.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerMemory {
    pub pid: Pid,
    pub bytes: SteadyRise,
    /// Most of the growth is pages that the worker shared with its parent until it wrote to them.
    pub is_copy_of_parent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JobStatus {
    #[default]
    Running,
    Exited(i32),
    Signalled(i32),
}

impl JobStatus {
    pub fn failed(self) -> bool {
        !matches!(self, Self::Running | Self::Exited(0))
    }

    /// Also true if a shell in between turned the signal into an exit status.
    pub fn ended_by(self, signal: Signal) -> bool {
        self == Self::Signalled(signal as i32) || self == Self::Exited(128 + signal as i32)
    }
}

/// The OOM kills that the kernel counted while a watched job ran.
#[derive(Clone, Copy, Debug)]
pub struct OomKills {
    pub count: u64,
    pub cause: Cause,
    /// False if only the node's counter could be read.
    pub in_job_cgroup: bool,
    /// False if the victim may belong to another job.
    pub is_this_job: bool,
}

/// One of the agent's incidents, from about the time of a log.
#[derive(Clone, Debug)]
pub struct MatchedIncident {
    pub incident: Incident,
    /// False if the incident may belong to another job.
    pub is_this_job: bool,
    /// The time from the incident to the log's last write.
    pub before_log_end: Duration,
    /// The log has the incident's pid, but the incident is from another container.
    pub needs_workload_flag: bool,
}

/// For each per-process limit, the job's process that came nearest to the limit.
#[derive(Clone, Debug, Default)]
pub struct WorstProcesses {
    pub fds: Option<ProcessUsage>,
    pub mappings: Option<ProcessUsage>,
    pub address_space: Option<ProcessUsage>,
}

impl WorstProcesses {
    /// The tensors among the descriptors and among the mappings, where they were counted.
    pub fn tensor_counts(&self) -> impl Iterator<Item = TensorCounts> {
        [&self.fds, &self.mappings].into_iter().flatten().filter_map(|process| process.tensors)
    }
}

/// One process's usage of one per-process limit.
#[derive(Clone, Debug, Default)]
pub struct ProcessUsage {
    pub pid: Pid,
    pub command: String,
    pub usage: Usage,
    /// For descriptors: how far the process may raise its limit.
    pub hard_limit: Option<u64>,
    /// The descriptors or mappings in `usage` that are PyTorch segments.
    pub tensors: Option<TensorCounts>,
}

impl fmt::Display for ProcessUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.command, self.pid)
    }
}

/// The PyTorch segments that a process holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TensorCounts {
    pub all: u64,
    /// The segments that another process created.
    pub received: u64,
}

impl TensorCounts {
    pub fn add(&mut self, is_received: bool) {
        self.all += 1;
        self.received += u64::from(is_received);
    }
}

/// Files in /dev/shm: those that the log names, and those that a watched job left.
#[derive(Clone, Debug, Default)]
pub struct FileEvidence {
    pub present: Vec<ShmFile>,
    pub absent: Vec<String>,
    /// The absent files that existed while the job ran.
    pub vanished: Vec<String>,
    /// The present files that are newer than the log, or than the process whose pid is in their name.
    pub too_new: Vec<String>,
    pub leftovers: Leftovers,
}

/// Whether /dev/shm has files that `gc` would probably remove.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leftovers {
    pub old_enough: bool,
    /// PyTorch's files that are below the minimum age, and whose creator has ended.
    pub young_tensors: bool,
}

impl Evidence {
    /// A watched job's peaks, or else the host's current usage.
    pub fn usage(&self) -> &SharedUsage {
        self.job.as_ref().map_or(&self.host.usage, |job| &job.peaks)
    }

    pub fn file(&self, name: &str) -> Option<&ShmFile> {
        self.files.present.iter().find(|file| file.name == name)
    }

    /// The watched job's own part of the peak in /dev/shm.
    pub fn own_shm_bytes(&self) -> Option<u64> {
        let job = self.job?;
        Some(job.peaks.shm_bytes?.used.saturating_sub(job.shm_bytes_of_others?))
    }

    pub fn rescued_bytes(&self) -> Option<u64> {
        self.job?.rescued_bytes
    }

    pub fn job_ended_by(&self, signal: Signal) -> bool {
        self.job.is_some_and(|job| job.status.ended_by(signal))
    }

    /// The causes of the incidents and OOM kills that are known to be this job's.
    pub fn recorded_causes(&self) -> impl Iterator<Item = Cause> {
        let incidents = self.incidents.iter().filter(|matched| matched.is_this_job);
        let kills = self.job.and_then(|job| job.oom_kills).filter(|kills| kills.is_this_job);
        incidents.map(|matched| matched.incident.cause).chain(kills.map(|kills| kills.cause))
    }

    pub fn fd_limit(&self) -> Option<u64> {
        self.processes.fds.as_ref().map(|process| process.usage.limit).or(self.host.limits.fds)
    }

    pub fn fd_hard_limit(&self) -> Option<u64> {
        self.processes.fds.as_ref().and_then(|process| process.hard_limit).or(self.host.limits.fds_hard)
    }

    pub fn mapping_limit(&self) -> Option<u64> {
        self.processes.mappings.as_ref().map(|process| process.usage.limit).or(self.host.limits.mappings)
    }
}

/// `60 MiB of 64 MiB`.
pub fn bytes_text(usage: Usage) -> String {
    format!("{} of {}", text::bytes(usage.used), text::bytes(usage.limit))
}

/// `1,019 of 1,024`.
pub fn count_text(usage: Usage) -> String {
    format!("{} of {}", text::number(usage.used), text::number(usage.limit))
}
