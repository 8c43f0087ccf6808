//! The metrics. `table` declares them, and each other file fills in one section.
//!
//! A scrape is built from the latest report alone, so a series ends when its subject does.

mod agent;
mod labels;
mod limits;
mod mounts;
mod selection;
mod sheet;
mod table;
#[cfg(test)]
mod tests;
mod workloads;

use super::report::{Health, Report};
use crate::model::Moment;
use selection::Selection;
use sheet::Sheet;

/// The text format. Before the first report there is only the agent's own state.
pub fn encode(report: Option<&Report>, health: &Health, now: Moment) -> Vec<u8> {
    let mut sheet = Sheet::default();
    agent::write_health(&mut sheet, health);
    if let Some(report) = report {
        let selection = Selection::of(report);
        agent::write_report(&mut sheet, report, now);
        mounts::write(&mut sheet, report, &selection, now);
        workloads::write(&mut sheet, report, &selection);
        limits::write(&mut sheet, report, &selection, now);
    }
    sheet.encode()
}
