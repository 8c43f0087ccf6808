//! The causes of a job's failure, and the kernel's reports of them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Device, Moment, Pid, ProcessId, Uid, Usage, WorkloadId};

/// Why a job failed, or will.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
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
    /// The failure has a cause other than shared memory.
    NotSharedMemory,
    /// There is no /dev/shm.
    ShmMissing,
    /// A limit of System V segments, such as `kernel.shmmni`.
    SysvLimit,
    /// The user's quota on /dev/shm.
    ShmQuota,
    /// Two processes that share objects have separate /dev/shm mounts.
    ShmNotShared,
    /// Several processes of one job created the same name.
    NameClash,
    /// `ulimit -u` or a cgroup's `pids.max`.
    ProcessLimit,
    /// `TMPDIR` does not suit the sockets through which processes pass tensors.
    TempFolder,
    /// Python's forkserver passes only about 250 descriptors to a new process.
    ForkserverFds,
    /// Processes could not share a tensor that is on a GPU.
    CudaIpc,
    /// A process or a scheduler killed the job. The kernel did not.
    Killed,
    /// A known bug in a library.
    LibraryFault,
    /// Ended jobs left objects behind.
    Orphans,
    /// No process holds some objects, and no rule collects them.
    Uncollected,
    /// shmwarden cannot see or do all that its config asks for.
    AgentLimited,
}

impl Cause {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A failed allocation or an OOM kill, reported by a BPF hook as it happened. The process may be gone.
#[derive(Clone, Debug, PartialEq)]
pub struct LimitHit {
    pub time: Moment,
    pub cause: Cause,
    pub process: ProcessId,
    /// The pid in the process's own PID namespace.
    pub own_pid: Pid,
    pub pid_namespace: u32,
    pub command: Arc<str>,
    pub uid: Uid,
    pub workload: Arc<WorkloadId>,
    /// The tmpfs that was full.
    pub device: Option<Device>,
    /// The usage at that instant, if the hook reports it.
    pub usage: Option<Usage>,
}
