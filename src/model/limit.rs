//! The resources that a job can run out of, and their usage.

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

    /// For descriptors: whether the count exceeds the limit only because some were inherited with high
    /// numbers, as after `exec 200>lock`. The other cause is a limit lowered beneath the count. The kernel
    /// assigns the lowest free number, so in that case the descriptor whose number equals the limit is open.
    pub fn has_inherited_high_fds(self, is_open: impl FnOnce(u64) -> bool) -> bool {
        self.used > self.limit && !is_open(self.limit)
    }

    /// For descriptors: whether at most two are free. A program may set its limit from a count of its
    /// descriptors, and listing /proc/self/fd counts one too many.
    pub fn is_at_fd_limit(self) -> bool {
        self.free() <= 2
    }

    /// For descriptors: whether the limit was lowered to forbid new ones, as OpenSSH's sandbox does,
    /// instead of being filled. The kernel does not record which happened, so this guesses from the
    /// numbers.
    pub fn is_lowered_fd_limit(self) -> bool {
        // People choose limits such as 32, 50, 75, 127 or 65,535. A limit such as 43 is probably a count of open files.
        let is_round = [8, 10, 25].into_iter().any(|unit| self.limit.is_multiple_of(unit));
        let chosen = is_round || self.limit >= 255 || (self.limit + 1).is_power_of_two();
        // Opening files never puts a process over its limit.
        self.limit < Self::MIN_USABLE_FDS || self.used > self.limit || (self.is_at_fd_limit() && !chosen)
    }

    /// No job runs under a lower limit on descriptors. POSIX promises 20.
    pub const MIN_USABLE_FDS: u64 = 16;

    /// For inodes: whether the mount's root uses the only inode. Container runtimes hide paths with such mounts.
    pub fn allows_no_files(self) -> bool {
        self.limit <= 1
    }
}

/// Something that a job can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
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
        self.into()
    }

    pub fn is_bytes(self) -> bool {
        matches!(self, Self::ShmBytes | Self::CgroupMemory | Self::NodeMemory)
    }
}

/// What a limit applies to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    Node,
    /// Holds the mount's id.
    Mount(Arc<str>),
    Workload(Arc<WorkloadId>),
}

impl Scope {
    pub fn as_str(&self) -> &'static str {
        self.into()
    }
}

/// The usage and limit of one resource of one node, mount or workload.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub resource: Resource,
    pub scope: Scope,
    pub usage: Usage,
    /// For descriptors and mappings: the workload's process that is nearest its limit. `usage` is that process's.
    pub process: Option<ProcessId>,
}
