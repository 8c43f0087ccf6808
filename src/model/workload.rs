//! A workload: the pod, container, batch job, unit or user that a process belongs to.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CgroupMemory, Uid};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WorkloadKind {
    Pod,
    Container,
    Slurm,
    Pbs,
    Lsf,
    /// A slot. Its cgroup does not name the job that runs in it.
    Htcondor,
    Unit,
    /// A cgroup that no known manager made.
    Cgroup,
    #[default]
    User,
}

impl WorkloadKind {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn has_job_number(self) -> bool {
        matches!(self, Self::Slurm | Self::Pbs | Self::Lsf)
    }
}

/// A workload's names. Fields that do not apply are empty.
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

    /// False until the workload's name is found. Until then, `name` holds an id.
    pub fn is_named(&self) -> bool {
        match self.kind {
            // A job's number starts with a digit, and Slurm's other id with `s`.
            _ if self.hpc_job.starts_with('s') => false,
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

/// For use in a sentence: `pod vision/train-7`, `job 81234`.
impl fmt::Display for WorkloadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.hpc_job.is_empty() {
            return write!(f, "job {}", self.hpc_job);
        }
        if self.kind == WorkloadKind::Htcondor {
            return write!(f, "HTCondor {}", self.name.trim_start_matches("htcondor-"));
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
    /// The user of the oldest process that does not run as root, or 0 if all do.
    pub uid: Uid,
    pub processes: u32,
    /// The workload's own cgroup, if it has one that can be read.
    pub memory: Option<Arc<CgroupMemory>>,
    /// Of the cgroups that limit the workload's processes, the one with the least free memory.
    pub tightest: Option<Arc<CgroupMemory>>,
}
