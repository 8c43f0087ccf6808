//! What the agent hands over to be exported.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::analysis::{Amount, Analysis};
use crate::config::{GcMode, Metrics};
use crate::forecast::LimitStatus;
use crate::incidents::Incident;
use crate::model::GcStage;
use crate::model::ScanCost;
use crate::model::{Cause, ProcessId};

/// The result of one tick.
pub struct AgentReport {
    pub analysis: Analysis,
    pub limit_statuses: Vec<LimitStatus>,
    /// The processes that get series of their own.
    pub top_processes: Vec<ProcessId>,
    pub bounds: Metrics,
    pub incident_counts: BTreeMap<Cause, u64>,
    /// Oldest first.
    pub incidents: Arc<[Arc<Incident>]>,
    pub scan_cost: ScanCost,
    pub footprint: Footprint,
}

/// What the agent itself uses.
#[derive(Default)]
pub struct Footprint {
    pub cpu: Duration,
    pub resident_bytes: Option<u64>,
    pub open_fds: Option<u64>,
}

/// How the agent's own work is going. Counts are since its start.
#[derive(Clone, Default)]
pub struct Health {
    pub errors: Errors,
    /// Why the config file is not the one in effect.
    pub config_error: Option<String>,
    pub web_config_rejected: bool,
    /// Since the Unix epoch.
    pub certificate_expiry: Option<Duration>,
    pub collection: Collection,
}

#[derive(Clone, Copy, Default)]
pub struct Errors {
    pub scan: u64,
    pub incidents: u64,
    pub socket: u64,
}

#[derive(Clone, Default)]
pub struct Collection {
    pub mode: GcMode,
    pub passes: u64,
    /// By producer.
    pub removed: BTreeMap<String, Amount>,
    pub errors: BTreeMap<GcStage, u64>,
    /// What went wrong in the latest pass.
    pub failure: Option<String>,
}
