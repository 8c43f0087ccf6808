//! What is known of the machine and the job, as plain data. `None` is unknown, never zero.

use std::fmt;
use std::time::Duration;

use crate::model::{Cause, Device, FileFacts, Pid, Usage, WallTime};
use crate::text;

/// With `job` set, the usages are the job's peaks. Without, they are the machine as it is now.
/// The default knows nothing, which is `explain --offline`.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub place: Place,
    /// The user named the place, so signs in the log do not count.
    pub place_is_given: bool,
    /// Whether commands for root can do without `sudo`.
    pub is_root: bool,
    pub job: Option<WatchedJob>,
    /// The /dev/shm that the job has.
    pub shm_device: Option<Device>,
    pub shm_bytes: Option<Usage>,
    pub shm_inodes: Option<Usage>,
    pub shm_is_missing: bool,
    /// Why this user cannot create files there.
    pub shm_closed_by: Option<String>,
    /// The part of `shm_bytes` that was not the job's.
    pub shm_bytes_of_others: Option<u64>,
    /// The inodes that were in use when the job started.
    pub shm_inodes_at_start: Option<u64>,
    /// The apparent size of the job's largest segment, which stands in for the size of a batch.
    pub largest_segment_bytes: Option<u64>,
    /// The most DataLoader or pool workers that ran at once.
    pub workers: Option<u64>,
    /// The process that came nearest to each of these limits.
    pub fds: Option<ProcessUsage>,
    pub mappings: Option<ProcessUsage>,
    pub address_space: Option<ProcessUsage>,
    /// The limits that a process started here gets.
    pub limits: Limits,
    /// The tightest memory cgroup, and the part of its usage that is shared memory.
    pub memory: Option<Usage>,
    pub memory_shared_bytes: Option<u64>,
    pub node_memory: Option<Usage>,
    pub system_fds: Option<Usage>,
    /// Files in /dev/shm: those that the log names, and those that the job left.
    pub files: Vec<ShmFile>,
    /// Names from the log that are not in /dev/shm.
    pub absent_files: Vec<String>,
    /// Those of them that the watcher saw there earlier.
    pub vanished_files: Vec<String>,
    /// Refusals and OOM kills that are known to be this job's.
    pub hits: Vec<Hit>,
    /// Those from about the time of the log that may be another job's.
    pub nearby_hits: Vec<Hit>,
    /// Where logind's `RemoveIPC` is turned on, if it is and applies to this user.
    pub remove_ipc: Option<String>,
    /// The configured `gc.min_age`. Without it, fixes assume the default.
    pub gc_min_age: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub fds: Option<u64>,
    pub fds_hard: Option<u64>,
    pub mappings: Option<u64>,
    pub address_space: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct WatchedJob {
    pub started: WallTime,
    pub ending: JobStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobStatus {
    Running,
    Exited(i32),
    Signalled(i32),
}

impl JobStatus {
    pub fn failed(self) -> bool {
        !matches!(self, Self::Running | Self::Exited(0))
    }

    /// Also where a shell in between has turned the signal into a status.
    pub fn by_signal(self, signal: nix::sys::signal::Signal) -> bool {
        self == Self::Signalled(signal as i32) || self == Self::Exited(128 + signal as i32)
    }
}

/// One process against one of its own limits.
#[derive(Clone, Debug, Default)]
pub struct ProcessUsage {
    pub pid: Pid,
    pub command: String,
    pub usage: Usage,
    /// For descriptors: how far the process may raise its limit.
    pub hard_limit: Option<u64>,
    /// How many of the descriptors or mappings are PyTorch's segments.
    pub tensors: Option<u64>,
    /// How many of those another process made.
    pub received_tensors: Option<u64>,
}

impl fmt::Display for ProcessUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.command, self.pid)
    }
}

#[derive(Clone, Debug, Default)]
pub struct ShmFile {
    /// Within /dev/shm.
    pub name: String,
    pub size_bytes: u64,
    pub allocated_bytes: u64,
    pub born: WallTime,
    pub age: Duration,
    /// It is known to be younger than the process in its name, or than the log.
    pub too_young: bool,
    /// Its owner and mode, if they shut this user out.
    pub closed_by: Option<String>,
}

impl ShmFile {
    pub fn new(name: &str, facts: FileFacts, now: WallTime) -> Self {
        let FileFacts { size_bytes, allocated_bytes, born, .. } = facts;
        Self { name: name.into(), size_bytes, allocated_bytes, born, age: now.since(born), ..Self::default() }
    }
}

#[derive(Clone, Debug)]
pub struct Hit {
    pub cause: Cause,
    /// A sentence that says who saw what, such as "The kernel killed python (pid 7) for lack of memory."
    pub description: String,
}

/// Where the job runs, which decides what a fix looks like.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// Fixes are given for every common place.
    #[default]
    Unknown,
    Shell,
    Docker,
    Compose,
    Podman,
    Kubernetes,
    Airflow,
    Slurm,
    /// A service, with its name where that is known.
    Systemd(Option<String>),
    /// Colab, Kaggle and the like, where nothing outside the notebook can be changed.
    HostedNotebook,
}

impl Place {
    pub const NAMES: [&str; 9] =
        ["shell", "docker", "compose", "podman", "kubernetes", "airflow", "slurm", "systemd", "notebook"];

    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "shell" => Self::Shell,
            "docker" => Self::Docker,
            "compose" => Self::Compose,
            "podman" => Self::Podman,
            "kubernetes" => Self::Kubernetes,
            "airflow" => Self::Airflow,
            "slurm" => Self::Slurm,
            "systemd" => Self::Systemd(None),
            "notebook" => Self::HostedNotebook,
            _ => return None,
        })
    }
}

impl Measured {
    pub fn file(&self, name: &str) -> Option<&ShmFile> {
        self.files.iter().find(|file| file.name == name)
    }

    /// The watched job's own part of `shm_bytes`.
    pub fn own_shm_bytes(&self) -> Option<u64> {
        Some(self.shm_bytes?.used.saturating_sub(self.shm_bytes_of_others?))
    }

    pub fn fd_limit(&self) -> Option<u64> {
        self.fds.as_ref().map(|process| process.usage.limit).or(self.limits.fds)
    }

    pub fn fd_hard_limit(&self) -> Option<u64> {
        self.fds.as_ref().and_then(|process| process.hard_limit).or(self.limits.fds_hard)
    }

    pub fn mapping_limit(&self) -> Option<u64> {
        self.mappings.as_ref().map(|process| process.usage.limit).or(self.limits.mappings)
    }

    /// The most memory that the job can have: its cgroup's limit or the node's size.
    pub fn memory_ceiling(&self) -> Option<u64> {
        [self.memory, self.node_memory].into_iter().flatten().map(|usage| usage.limit).min()
    }
}

/// `60 MiB of 64 MiB`.
pub fn bytes_of(usage: Usage) -> String {
    format!("{} of {}", text::bytes(usage.used), text::bytes(usage.limit))
}

/// `1,019 of 1,024`.
pub fn number_of(usage: Usage) -> String {
    format!("{} of {}", text::number(usage.used), text::number(usage.limit))
}
