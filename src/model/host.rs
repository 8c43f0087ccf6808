//! The settings and limits of the place where a job would run. `None` means unknown, never zero.

use std::time::Duration;

use serde::Serialize;

use super::{Device, FileFacts, Usage, WallTime};

/// The node or container as one process sees it. In the default value, nothing is known.
#[derive(Clone, Debug, Default)]
pub struct HostFacts {
    pub place: Place,
    /// If true, suggested commands need no `sudo`.
    pub is_root: bool,
    pub limits: ProcessLimits,
    /// `OMP_NUM_THREADS` is 1.
    pub has_one_omp_thread: bool,
    pub usage: SharedUsage,
    /// The device of /dev/shm.
    pub shm_device: Option<Device>,
    pub shm_is_missing: bool,
    /// Why this user cannot create files in /dev/shm, such as "a read-only mount".
    pub shm_denied_by: Option<String>,
    /// The file or default that turns on logind's `RemoveIPC`, if the setting applies to this user.
    pub remove_ipc: Option<String>,
}

/// The limits that a new process inherits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessLimits {
    pub fds: Option<u64>,
    pub fds_hard: Option<u64>,
    pub mappings: Option<u64>,
    pub address_space: Option<u64>,
}

/// The usage of the resources that processes share.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedUsage {
    pub shm_bytes: Option<Usage>,
    pub shm_inodes: Option<Usage>,
    /// This user's bytes in /dev/shm against their quota, if they have one.
    pub shm_quota: Option<Usage>,
    /// Of the memory cgroup with the least headroom.
    pub cgroup_memory: Option<Usage>,
    /// The part of `cgroup_memory` that is shared memory.
    pub cgroup_shared_bytes: Option<u64>,
    pub node_memory: Option<Usage>,
    pub system_fds: Option<Usage>,
}

impl SharedUsage {
    /// The most memory that a job can use: the cgroup's limit or the node's size.
    pub fn memory_ceiling(&self) -> Option<u64> {
        [self.cgroup_memory, self.node_memory].into_iter().flatten().map(|usage| usage.limit).min()
    }
}

/// Where a job runs, which decides the form of a fix.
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
    /// A service, with its name if known.
    Systemd(Option<String>),
    /// Colab, Kaggle, SageMaker, Lambda and the like, where nothing outside the program can be changed.
    Hosted,
}

impl Place {
    /// The values of `--place`. If a log hints at several places, the last in this list wins.
    pub const NAMED: [(&str, Self); 10] = [
        ("shell", Self::Shell),
        ("docker", Self::Docker),
        ("compose", Self::Compose),
        ("podman", Self::Podman),
        ("kubernetes", Self::Kubernetes),
        ("airflow", Self::Airflow),
        ("slurm", Self::Slurm),
        ("systemd", Self::Systemd(None)),
        ("notebook", Self::Hosted),
        ("hosted", Self::Hosted),
    ];
}

/// The result of looking up names in /dev/shm.
#[derive(Clone, Debug, Default)]
pub struct FileLookup {
    pub present: Vec<ShmFile>,
    pub absent: Vec<String>,
}

impl FileLookup {
    pub fn contains(&self, name: &str) -> bool {
        self.present.iter().any(|file| file.name == name) || self.absent.iter().any(|absent| absent == name)
    }
}

#[derive(Clone, Debug, Default)]
pub struct ShmFile {
    /// Relative to /dev/shm.
    pub name: String,
    pub size_bytes: u64,
    pub allocated_bytes: u64,
    pub born: WallTime,
    pub age: Duration,
    /// Why this user cannot open the file, such as "owner 0 and mode 600".
    pub denied_by: Option<String>,
}

impl ShmFile {
    pub fn new(name: &str, facts: FileFacts, now: WallTime) -> Self {
        let FileFacts { size_bytes, allocated_bytes, born, .. } = facts;
        Self { name: name.into(), size_bytes, allocated_bytes, born, age: now.since(born), denied_by: None }
    }
}

/// A feature that the running kernel lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct MissingFeature {
    pub feature: &'static str,
    /// The kernel version or setting that provides the feature.
    pub needs: &'static str,
    /// The effect on shmwarden of lacking the feature.
    pub cost: &'static str,
}

impl MissingFeature {
    pub const FILE_LEASES: &str = "file_leases";

    pub fn stops_collection(&self) -> bool {
        self.feature == Self::FILE_LEASES
    }
}
