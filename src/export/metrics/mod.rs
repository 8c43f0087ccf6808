//! The Prometheus metrics. `table.rs` declares every metric, and `agent.rs`, `leaks.rs`, `limits.rs`,
//! `mounts.rs`, `relief.rs` and `workloads.rs` write the values.
//!
//! A scrape is built from the latest report alone, so a series ends when its mount, workload or process does.

mod agent;
mod labels;
mod leaks;
mod limits;
mod mounts;
mod relief;
mod samples;
mod selection;
mod table;
#[cfg(test)]
mod tests;
mod user_view;
mod workloads;

use super::report::{AgentReport, Health};
use super::visibility::ROOT;
use crate::model::{Moment, Uid};
use labels::Labels;
use samples::Samples;
use selection::Selection;

/// Encodes the metrics that `viewer` may see, in Prometheus's text format. Before the first report there are only
/// metrics about the agent itself.
pub fn encode(report: Option<&AgentReport>, health: &Health, viewer: Uid, now: Moment) -> Vec<u8> {
    let mut samples = Samples::default();
    agent::write_health(&mut samples, health);
    relief::write(&mut samples, health, viewer, now);
    samples.add(&table::SCRAPE_LIMITED, Labels::NONE, u64::from(viewer != ROOT));
    if let Some(report) = report {
        agent::write_report(&mut samples, report, health, now);
        if viewer == ROOT {
            let selection = Selection::of(report);
            mounts::write(&mut samples, report, &selection, now);
            leaks::write(&mut samples, &report.analysis, &health.leaks, &selection, viewer);
            workloads::write(&mut samples, report, &selection);
            limits::write(&mut samples, report, &selection, now);
        } else {
            user_view::write(&mut samples, report, health, viewer, now);
        }
    }
    samples.encode()
}
