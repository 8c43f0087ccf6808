//! Keeps the inventory up to date. It has a thread of its own, so that no flood of files and no
//! huge process delays the limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::monitor::Monitor;

/// How often the budget is asked.
const POLL_EVERY: Duration = Duration::from_secs(1);

pub fn run(shared: &Shared, mut monitor: Monitor) -> Result<(), String> {
    let mut config = shared.config();
    monitor.reconfigure(&config);
    shared.set_inventory(monitor.scan().map_err(|error| error.to_string())?);
    let mut due = Instant::now() + POLL_EVERY;
    while shared.sleep_until(due) {
        due = Instant::now() + POLL_EVERY;
        if let Some(latest) = shared.inventory().filter(|_| !Arc::ptr_eq(&config, &shared.config())) {
            config = shared.config();
            monitor.reconfigure(&config);
            shared.set_inventory(monitor.reconsider((*latest).clone()));
        }
        // Whatever fails here also fails for the limits, which report it.
        if let Ok(Some(analysis)) = monitor.next_inventory() {
            shared.set_inventory(analysis);
        }
    }
    Ok(())
}
