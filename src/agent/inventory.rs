//! The thread that keeps the inventory up to date. It is separate so that a flood of files or a huge process cannot
//! delay the reading of limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::monitor::Monitor;
use crate::text;

/// How often to check whether the CPU budget allows a new inventory.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub fn run(shared: &Shared, mut monitor: Monitor) -> Result<(), String> {
    let mut config = shared.config();
    monitor.reconfigure(&config);
    shared.set_inventory(monitor.scan().map_err(|error| error.to_string())?);
    let mut due = Instant::now() + POLL_INTERVAL;
    while shared.sleep_until(due) {
        due = Instant::now() + POLL_INTERVAL;
        if let Some(latest) = shared.inventory().filter(|_| !Arc::ptr_eq(&config, &shared.config())) {
            config = shared.config();
            monitor.reconfigure(&config);
            shared.set_inventory(monitor.reconsider((*latest).clone()));
        }
        // An error here also occurs in the `reporting` thread, which logs it.
        if let Ok(Some(analysis)) = monitor.next_inventory() {
            let inventory = &analysis.snapshot.inventory;
            tracing::debug!(
                "new inventory: {}, {} and {}",
                text::counted(inventory.segments.len() as u64, "segment"),
                text::counted(inventory.holders.len() as u64, "holder"),
                text::counted(analysis.inventory.verdicts.orphans.len() as u64, "orphan"),
            );
            shared.set_inventory(analysis);
        }
    }
    Ok(())
}
