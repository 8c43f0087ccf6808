//! The data that the agent publishes for scrapes and for commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::relief_history::ReliefHistory;
use crate::analysis::ledger::LeakTotals;
use crate::analysis::{Amount, Analysis};
use crate::config::{Metrics, Mode};
use crate::forecast::LimitStatus;
use crate::incidents::Incident;
use crate::model::{Cause, GcStage, ProcessId, ScanCost};

/// The node's state, published when it has changed.
pub struct AgentReport {
    pub analysis: Analysis,
    pub limit_statuses: Vec<LimitStatus>,
    /// The processes that get series of their own.
    pub top_processes: Vec<ProcessId>,
    pub metrics_config: Metrics,
    pub incident_counts: BTreeMap<Cause, u64>,
    /// Oldest first.
    pub incidents: Arc<[Arc<Incident>]>,
    pub scan_cost: ScanCost,
    pub own_usage: OwnUsage,
}

/// The resources that the agent itself uses.
#[derive(Default)]
pub struct OwnUsage {
    pub cpu: Duration,
    pub resident_bytes: Option<u64>,
    pub open_fds: Option<u64>,
}

/// The state of the agent's own work. Counts start at 0 when the agent starts.
#[derive(Clone, Default)]
pub struct Health {
    /// The last uptime at which the limits were read and found to be as in the latest report.
    pub unchanged_at: Duration,
    pub errors: ErrorCounts,
    /// Why the config file was refused, while the previous config stays in effect.
    pub config_error: Option<String>,
    pub web_config_rejected: bool,
    /// When the TLS certificate expires, since the Unix epoch.
    pub certificate_expiry: Option<Duration>,
    pub collection: CollectorHealth,
    pub leaks: Arc<LeakTotals>,
    pub relief_mode: Mode,
    pub relief: Arc<ReliefHistory>,
}

#[derive(Clone, Copy, Default)]
pub struct ErrorCounts {
    pub scan: u64,
    pub incidents: u64,
    pub socket: u64,
}

#[derive(Clone, Default)]
pub struct CollectorHealth {
    pub mode: Mode,
    pub passes: u64,
    /// By producer.
    pub removed: BTreeMap<String, Amount>,
    pub errors: BTreeMap<GcStage, u64>,
    /// The error of the latest pass, if it failed.
    pub failure: Option<String>,
}
