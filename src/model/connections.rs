//! The evidence that links a process to a job and to that job's custodians, as `docs/safety.md` defines them.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::{Device, ProcessId, SegmentId, ShmMount, Uid};

/// A process's sockets, pipes, users and mounts. They are read only for a process that may be a custodian
/// or a custodian's client.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Connections {
    /// The uptime just before the process was read.
    pub read_at: Duration,
    /// The last uptime at which these values were known to be current.
    pub valid_at: Duration,
    /// The users that the process runs as, can become, or can override with a capability.
    pub uids: Vec<RangeInclusive<Uid>>,
    pub shm: ShmMount,
    /// Every tmpfs in the process's mount table. Read only if a verdict depends on it.
    pub mounts: Option<Arc<[Device]>>,
    /// The process has not run since this uptime, and waits for input: it is neither stopped nor runnable.
    pub idle_since: Option<Duration>,
    /// How the process handles SIGINT and SIGTERM.
    pub termination: Termination,
    /// The size of the program and its libraries, which /proc shows even where it hides their names.
    pub code_bytes: u64,
    /// `None` if permission was denied.
    pub descriptors: Option<Arc<Descriptors>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Termination {
    #[default]
    Accepted,
    Blocked,
    Ignored,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Descriptors {
    /// The servers that the process's Unix sockets may be connected to. `None` if any server is possible.
    pub servers: Option<Vec<ProcessId>>,
    /// The inodes of the pipes whose read end the process has. Both lists leave out the standard streams.
    pub read_pipes: Vec<u64>,
    pub write_pipes: Vec<u64>,
    /// The open files that have a producer's name, sorted.
    pub files: Vec<SegmentId>,
}

impl Connections {
    pub fn can_act_as(&self, uid: Uid) -> bool {
        self.uids.iter().any(|uids| uids.contains(&uid))
    }
}
