use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ProcessId, WorkloadId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub used: u64,
    pub limit: u64,
}

impl Usage {
    /// From 0 to 1. A limit can be lowered beneath what is in use, which counts as full.
    pub fn ratio(self) -> f64 {
        match self.used {
            0 => 0.0,
            used if used >= self.limit => 1.0,
            used => used as f64 / self.limit as f64,
        }
    }

    pub fn free(self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    pub fn capped(self) -> Self {
        Self { used: self.used.min(self.limit), ..self }
    }

    /// For descriptors: whether those beyond the limit were inherited with high numbers, as after
    /// `exec 200>lock`. The kernel gives out the lowest free number, so a process that lowered its
    /// limit beneath its count has the number of the limit itself open.
    pub fn has_inherited_high_fds(self, is_open: impl FnOnce(u64) -> bool) -> bool {
        self.used > self.limit && !is_open(self.limit)
    }

    /// For descriptors: none is free, or so few that the limit may have been set from a count of
    /// them. Listing /proc/self/fd counts one too many.
    pub fn is_at_fd_limit(self) -> bool {
        self.free() <= 2
    }

    /// For descriptors: whether the limit was set to forbid new ones, as OpenSSH's sandbox does,
    /// and was not filled. The kernel does not record which came first, so this goes by the numbers.
    pub fn is_lowered_fd_limit(self) -> bool {
        // People choose 32, 50, 75, 127 or 65,535. A limit such as 43 is a count of what was open.
        let is_round = [8, 10, 25].into_iter().any(|unit| self.limit.is_multiple_of(unit));
        let chosen = is_round || self.limit >= 255 || (self.limit + 1).is_power_of_two();
        // Opening files never takes a process past its limit.
        self.limit < Self::MIN_USABLE_FDS || self.used > self.limit || (self.is_at_fd_limit() && !chosen)
    }

    /// No job runs under a lower limit on descriptors. POSIX promises 20.
    pub const MIN_USABLE_FDS: u64 = 16;

    /// For inodes: the mount's root takes the only one, as where a runtime masks a path.
    pub fn allows_no_files(self) -> bool {
        self.limit <= 1
    }
}

/// Something that a job can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    ShmBytes,
    ShmInodes,
    OpenFds,
    Mappings,
    CgroupMemory,
    NodeMemory,
    SystemFds,
}

impl Resource {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ShmBytes => "shm_bytes",
            Self::ShmInodes => "shm_inodes",
            Self::OpenFds => "open_fds",
            Self::Mappings => "mappings",
            Self::CgroupMemory => "cgroup_memory",
            Self::NodeMemory => "node_memory",
            Self::SystemFds => "system_fds",
        }
    }

    pub fn is_bytes(self) -> bool {
        matches!(self, Self::ShmBytes | Self::CgroupMemory | Self::NodeMemory)
    }
}

/// Whose limit it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    Node,
    /// By the mount's id.
    Mount(Arc<str>),
    Workload(Arc<WorkloadId>),
}

impl Scope {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Mount(_) => "mount",
            Self::Workload(_) => "workload",
        }
    }
}

/// One resource of one node, mount or workload, against its limit.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub resource: Resource,
    pub scope: Scope,
    pub usage: Usage,
    /// For descriptors and mappings: the workload's worst process, whose figures these are.
    pub process: Option<ProcessId>,
}
