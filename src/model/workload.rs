use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CgroupMemory, Uid};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkloadKind {
    Pod,
    Container,
    Slurm,
    Pbs,
    Lsf,
    Unit,
    /// A cgroup that no known manager made.
    Cgroup,
    #[default]
    User,
}

impl WorkloadKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Container => "container",
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
            Self::Lsf => "lsf",
            Self::Unit => "unit",
            Self::Cgroup => "cgroup",
            Self::User => "user",
        }
    }
}

/// What people call a group of processes. Parts that do not apply are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkloadId {
    pub kind: WorkloadKind,
    /// `vision/train-7`, `web`, `slurm-81234`, `sshd.service` or `alice`. The containers of one
    /// pod share it.
    pub name: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub hpc_job: String,
}

impl WorkloadId {
    pub fn new(kind: WorkloadKind, name: impl Into<String>) -> Self {
        Self { kind, name: name.into(), ..Self::default() }
    }

    /// If not, its name could not be looked up, and it goes by an id in the meantime.
    pub fn is_named(&self) -> bool {
        match self.kind {
            WorkloadKind::Pod => !self.pod.is_empty(),
            WorkloadKind::Container => self.name.len() != 12 || !self.name.bytes().all(|byte| byte.is_ascii_hexdigit()),
            _ => true,
        }
    }

    /// Whether both are the same job, counting the containers of a pod as one.
    pub fn same_job(&self, other: &Self) -> bool {
        self.kind == other.kind && self.name == other.name
    }
}

/// As it reads in a sentence: `pod vision/train-7`, `job 81234`.
impl fmt::Display for WorkloadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.hpc_job.is_empty() {
            return write!(f, "job {}", self.hpc_job);
        }
        write!(f, "{} {}", self.kind.as_str(), self.name)?;
        if self.kind == WorkloadKind::Pod && !self.container.is_empty() {
            write!(f, " ({})", self.container)?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    pub id: Arc<WorkloadId>,
    /// The user of its oldest process that is not root's, or root.
    pub uid: Uid,
    pub processes: u32,
    /// The workload's own cgroup, where it has one that can be read.
    pub memory: Option<Arc<CgroupMemory>>,
    /// Of the limited cgroups above its processes, the one with the least headroom.
    pub tightest: Option<Arc<CgroupMemory>>,
}
