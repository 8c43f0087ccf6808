//! What was observed about an object's custodians. `custodians.rs` gathers it, and `history.rs` keeps it.

use serde::{Deserialize, Serialize};

use crate::model::ProcessId;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Evidence {
    /// Every custodian to which a holder of the object was ever connected.
    pub(super) connected: Vec<ProcessId>,
    /// The pipes of the trackers among those custodians.
    pub(super) pipes: Vec<u64>,
    /// The custodians that slept from before the object's birth until it was first seen without a holder.
    pub(super) idle: Option<Vec<ProcessId>>,
}
