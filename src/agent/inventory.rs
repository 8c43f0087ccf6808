//! The thread that keeps the inventory up to date. It is separate so that a flood of files or a huge process cannot
//! delay the reading of limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::analysis::Analysis;
use crate::monitor::Monitor;
use crate::probe::Pace;
use crate::text;

/// How often to check whether the CPU budget allows a new inventory.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps one job's thousands of files from flooding the journal. One more line counts the rest.
const MAX_WARNINGS_PER_INVENTORY: usize = 20;

pub fn run(shared: &Shared, mut monitor: Monitor) -> Result<(), String> {
    let mut config = shared.config();
    monitor.reconfigure(&config);
    publish(shared, monitor.scan().map_err(|error| error.to_string())?);
    let mut due = Instant::now() + POLL_INTERVAL;
    while shared.sleep_until(due) {
        due = Instant::now() + POLL_INTERVAL;
        if let Some(latest) = shared.inventory().filter(|_| !Arc::ptr_eq(&config, &shared.config())) {
            config = shared.config();
            monitor.reconfigure(&config);
            publish(shared, monitor.reconsider((*latest).clone()));
        }
        // An error here also occurs in the `reporting` thread, which logs it.
        if let Ok(Some(analysis)) = monitor.next_inventory(Pace::Routine) {
            let inventory = &analysis.snapshot.inventory;
            tracing::debug!(
                "new inventory: {}, {} and {}",
                text::counted(inventory.segments.len() as u64, "segment"),
                text::counted(inventory.holders.len() as u64, "holder"),
                text::counted(analysis.inventory.verdicts.orphans.len() as u64, "orphan"),
            );
            publish(shared, analysis);
        }
    }
    Ok(())
}

fn publish(shared: &Shared, analysis: Analysis) {
    let used_again = shared.update_ledger(|ledger| ledger.observe_inventory(&analysis));
    for used in used_again.iter().take(MAX_WARNINGS_PER_INVENTORY) {
        tracing::warn!("{}", used.description);
    }
    if let rest @ 1.. = used_again.len().saturating_sub(MAX_WARNINGS_PER_INVENTORY) {
        tracing::warn!(
            "{} that a dry run would have removed were used again",
            text::counted(rest as u64, "more object")
        );
    }
    shared.set_inventory(analysis);
}
