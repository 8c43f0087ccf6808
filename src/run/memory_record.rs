//! What the watcher passes to the supervisor about memory, so that an OOM kill can be explained without the watcher.

use serde::{Deserialize, Serialize};

use crate::model::Usage;

/// The figures that cannot be read after the job has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryRecord {
    /// The count of OOM kills in the cgroup of `run` before the job started.
    pub oom_kills_at_start: Option<u64>,
    pub cgroup_peak: Option<Usage>,
    /// The shared part of `cgroup_peak`.
    pub cgroup_shared_bytes: Option<u64>,
    pub node_peak: Option<Usage>,
}
