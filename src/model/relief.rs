//! A limit that relief raised, or decided not to raise.

use serde::{Deserialize, Serialize};

use super::{Pid, Resource, Uid, WallTime, WorkloadId, rfc3339};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ReliefOutcome {
    Raised,
    /// In a dry run.
    WouldRaise,
    /// A cap or a rule forbids the change.
    Refused,
    /// The change was allowed, but the audit log or the kernel returned an error.
    Failed,
}

impl ReliefOutcome {
    pub const ALL: [Self; 4] = [Self::Raised, Self::WouldRaise, Self::Refused, Self::Failed];

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Also the JSON of `grow`, and a record of the audit log. `docs/relief.md` describes the fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relief {
    #[serde(with = "rfc3339")]
    pub time: WallTime,
    pub outcome: ReliefOutcome,
    pub resource: Resource,
    pub mount: Option<String>,
    pub device: Option<String>,
    pub pid: Option<Pid>,
    pub command: Option<String>,
    /// The process's user, or the user of the mount's workload.
    pub uid: Uid,
    pub user: String,
    pub workload: Option<String>,
    pub workload_id: Option<WorkloadId>,
    pub used: Option<u64>,
    pub old_limit: Option<u64>,
    /// For a refusal, the limit that was asked for.
    pub new_limit: u64,
    /// The highest limit that the caps allow.
    pub max_limit: Option<u64>,
    /// Why the change was refused or failed.
    pub reason: Option<String>,
}

impl Relief {
    pub const RESOURCES: [Resource; 3] = [Resource::ShmBytes, Resource::ShmInodes, Resource::OpenFds];
    /// The audit log's `by` for the `grow` command.
    pub const BY_COMMAND: &str = "grow";

    /// One sentence, without a full stop. Names are not escaped.
    pub fn summary(&self) -> String {
        let amount = if self.resource.is_bytes() { text::bytes } else { text::number };
        let (mount, command) = (self.mount.as_deref().unwrap_or_default(), self.command.as_deref().unwrap_or_default());
        let limit = match self.resource {
            Resource::ShmBytes => format!("the size of {mount}"),
            Resource::ShmInodes => format!("the inode limit of {mount}"),
            _ => {
                let workload = self.workload_id.as_ref().map(|id| format!(", {id}")).unwrap_or_default();
                format!("the soft limit on open files of {command} (pid {}{workload})", self.pid.unwrap_or_default())
            }
        };
        let from = self.old_limit.map(|old| format!(" from {}", amount(old))).unwrap_or_default();
        let change = format!("{limit}{from} to {}", amount(self.new_limit));
        match self.outcome {
            ReliefOutcome::Raised => format!("raised {change}"),
            ReliefOutcome::WouldRaise => format!("dry run: would raise {change}"),
            ReliefOutcome::Refused | ReliefOutcome::Failed => {
                format!("cannot raise {change}: {}", self.reason.as_deref().unwrap_or_default())
            }
        }
    }
}
