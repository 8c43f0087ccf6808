use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::{Device, ProcessId, SegmentId, ShmMount, Uid};

/// What ties a process to a job, and whose files it can open. It is read only for the processes
/// that may be a custodian or a custodian's client.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Connections {
    /// The uptime just before it was read.
    pub read_at: Duration,
    /// The last uptime at which it was known to hold.
    pub true_at: Duration,
    /// The users that it is, or can become or override.
    pub uids: Vec<RangeInclusive<Uid>>,
    pub shm: ShmMount,
    /// Every tmpfs that it has under any path. It is read only where a verdict depends on it.
    pub mounts: Option<Arc<[Device]>>,
    /// It has not run since this uptime, and waits for input: it is neither stopped nor ready to run.
    pub idle_since: Option<Duration>,
    /// What it does with SIGINT and SIGTERM.
    pub termination: Termination,
    /// The size of its program and libraries, which /proc shows even where it hides their names.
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
    /// The servers that its Unix sockets may lead to; `None` if some socket could lead to any.
    pub servers: Option<Vec<ProcessId>>,
    /// Inodes of the pipes that it can read and write, other than its standard streams.
    pub read_pipes: Vec<u64>,
    pub write_pipes: Vec<u64>,
    /// The files with a producer's name that it has open, in order.
    pub files: Vec<SegmentId>,
}

impl Connections {
    pub fn can_act_as(&self, uid: Uid) -> bool {
        self.uids.iter().any(|uids| uids.contains(&uid))
    }
}
