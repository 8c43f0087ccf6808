//! The metrics. `table` declares them, and each other file fills in one section.
//!
//! A scrape is built from the latest report alone, so a series ends when its subject does.

mod agent;
mod labels;
mod limited;
mod limits;
mod mounts;
mod selection;
mod sheet;
mod table;
#[cfg(test)]
mod tests;
mod workloads;

use super::report::{AgentReport, Health};
use super::visibility::ROOT;
use crate::model::{Moment, Uid};
use labels::Labels;
use selection::Selection;
use sheet::Sheet;

/// The text format, as `viewer` may see it. Before the first report there is only the agent's own state.
pub fn encode(report: Option<&AgentReport>, health: &Health, viewer: Uid, now: Moment) -> Vec<u8> {
    let mut sheet = Sheet::default();
    agent::write_health(&mut sheet, health);
    sheet.count(&table::SCRAPE_LIMITED, Labels::NONE, u64::from(viewer != ROOT));
    if let Some(report) = report {
        agent::write_report(&mut sheet, report, now);
        if viewer == ROOT {
            let selection = Selection::of(report);
            mounts::write(&mut sheet, report, &selection, now);
            workloads::write(&mut sheet, report, &selection);
            limits::write(&mut sheet, report, &selection, now);
        } else {
            limited::write(&mut sheet, report, viewer, now);
        }
    }
    sheet.encode()
}
