//! What the agent reports about itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How the agent is doing. It is for every user, so it names no file and no process.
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
    /// What is out of its sight, each as a phrase.
    pub blind_spots: Vec<String>,
    /// What an operator should mend, each as a sentence.
    pub troubles: Vec<String>,
    /// Under systemd, this gives it a privilege that its config calls for and that it lacks.
    pub privilege_command: Option<String>,
}

/// CPU time used by each kind of scan since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScanCost {
    pub limits: Duration,
    pub inventory: Duration,
    pub collection: Duration,
}

/// Where a collection pass can fail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum GcStage {
    Scan,
    Audit,
    Permission,
    Remove,
}

impl GcStage {
    pub const ALL: [Self; 4] = [Self::Scan, Self::Audit, Self::Permission, Self::Remove];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Scan => "scan",
            Self::Audit => "audit",
            Self::Permission => "permission",
            Self::Remove => "remove",
        }
    }
}
