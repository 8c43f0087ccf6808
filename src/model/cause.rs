use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Device, Moment, Pid, ProcessId, Uid, Usage, WorkloadId};

/// Why a job failed, or will.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    ShmFull,
    ShmInodes,
    FdLimit,
    SystemFdLimit,
    MapCount,
    AddressSpace,
    MemoryLimit,
    NodeMemory,
    StaleName,
    RemovedExternally,
    Permission,
    EmptyTensor,
    NotSharedMemory,
    /// There is no /dev/shm.
    ShmMissing,
    /// A limit of System V segments, such as `kernel.shmmni`.
    SysvLimit,
    /// A known bug in a library.
    LibraryFault,
    /// Ended jobs left objects behind.
    Orphans,
    /// shmwarden cannot see or do all that its config asks for.
    AgentLimited,
}

impl Cause {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ShmFull => "shm_full",
            Self::ShmInodes => "shm_inodes",
            Self::FdLimit => "fd_limit",
            Self::SystemFdLimit => "system_fd_limit",
            Self::MapCount => "map_count",
            Self::AddressSpace => "address_space",
            Self::MemoryLimit => "memory_limit",
            Self::NodeMemory => "node_memory",
            Self::StaleName => "stale_name",
            Self::RemovedExternally => "removed_externally",
            Self::Permission => "permission",
            Self::EmptyTensor => "empty_tensor",
            Self::NotSharedMemory => "not_shared_memory",
            Self::ShmMissing => "shm_missing",
            Self::SysvLimit => "sysv_limit",
            Self::LibraryFault => "library_fault",
            Self::Orphans => "orphans",
            Self::AgentLimited => "agent_limited",
        }
    }
}

/// A refusal or an OOM kill, reported by the kernel as it happened. The process may be gone.
#[derive(Clone, Debug, PartialEq)]
pub struct LimitHit {
    pub time: Moment,
    pub cause: Cause,
    pub process: ProcessId,
    pub own_pid: Pid,
    pub pid_namespace: u32,
    pub command: Arc<str>,
    pub uid: Uid,
    pub workload: Arc<WorkloadId>,
    /// The tmpfs that was full.
    pub device: Option<Device>,
    /// The resource at that instant, where the hook can tell.
    pub usage: Option<Usage>,
}
