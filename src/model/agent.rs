//! What the agent reports about itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Relief;

/// The agent's state. Every user may read it, so it names no other user's file or process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentStatus {
    pub version: String,
    pub gc_mode: String,
    pub probe: String,
    pub probe_reason: String,
    /// Hooks for limit hits that could not be attached.
    pub missing_hooks: Vec<String>,
    pub data_age_seconds: u64,
    /// The description of each blind spot.
    pub blind_spots: Vec<String>,
    /// Problems that an operator should fix, each as a sentence.
    pub troubles: Vec<String>,
    /// Under systemd: the command that grants a privilege that the config needs and the agent lacks.
    pub privilege_command: Option<String>,
    /// Present if `gc.mode` is `dry-run`.
    pub dry_run: Option<DryRunStatus>,
    pub relief_mode: String,
    /// What relief decided in the last day about the workloads that the client may see, newest first.
    pub relief: Vec<Relief>,
}

/// What dry runs have found since the agent started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DryRunStatus {
    pub would_free_bytes: u64,
    /// How many of the objects that would have been removed were used again.
    pub used_again: u64,
    /// A sentence about each of the latest such objects that the client may see, oldest first.
    pub latest_used_again: Vec<String>,
}

/// The CPU time used by each kind of scan since the agent started.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScanCost {
    pub limits: Duration,
    pub inventory: Duration,
    pub collection: Duration,
}

/// Where a collection pass can fail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum GcStage {
    Scan,
    Audit,
    Permission,
    Remove,
}

impl GcStage {
    pub const ALL: [Self; 4] = [Self::Scan, Self::Audit, Self::Permission, Self::Remove];

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
