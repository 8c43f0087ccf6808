//! The agent's own work, cost and blind spots.

use super::labels::Labels;
use super::sheet::Sheet;
use super::table::*;
use crate::config::GcMode;
use crate::export::report::{AgentReport, Health};
use crate::model::GcStage;
use crate::model::ScanCost;
use crate::model::{BlindSpot, Moment};
use crate::producers::Collected;

pub fn write_health(sheet: &mut Sheet, health: &Health) {
    sheet.count(&BUILD_INFO, &Labels::of("version", env!("CARGO_PKG_VERSION")), 1);
    sheet.count(&CONFIG_SUCCESSFUL, Labels::NONE, u64::from(health.config_error.is_none()));
    sheet.count(&WEB_CONFIG_SUCCESSFUL, Labels::NONE, u64::from(!health.web_config_rejected));
    sheet.count(&CERTIFICATE_EXPIRY, Labels::NONE, health.certificate_expiry.map(|expiry| expiry.as_secs()));
    let errors = health.errors;
    for (source, count) in [("scan", errors.scan), ("incidents", errors.incidents), ("socket", errors.socket)] {
        sheet.count(&ERRORS, &Labels::of("source", source), count);
    }

    let collection = &health.collection;
    for mode in [GcMode::Off, GcMode::DryRun, GcMode::Enforce] {
        sheet.count(&GC_MODE, &Labels::of("mode", &mode.to_string()), u64::from(mode == collection.mode));
    }
    sheet.count(&GC_PASSES, Labels::NONE, collection.passes);
    sheet.count(&GC_SUCCESSFUL, Labels::NONE, u64::from(collection.failure.is_none()));
    for stage in GcStage::ALL {
        sheet.count(&GC_ERRORS, &Labels::of("stage", stage.as_str()), *collection.errors.get(&stage).unwrap_or(&0));
    }
    for (producer, amount) in &collection.removed {
        sheet.count(&GC_REMOVED, &Labels::of("producer", producer), amount.count);
        sheet.count(&GC_FREED, &Labels::of("producer", producer), amount.bytes);
    }
}

pub fn write_report(sheet: &mut Sheet, report: &AgentReport, now: Moment) {
    let snapshot = &report.analysis.snapshot;
    // A counter that starts at its first increase hides that increase from rate().
    for producer in report.analysis.inventory.catalogue.iter().filter(|producer| producer.collected != Collected::Never)
    {
        sheet.count(&GC_REMOVED, &Labels::of("producer", &producer.name), 0);
        sheet.count(&GC_FREED, &Labels::of("producer", &producer.name), 0);
    }
    sheet.count(
        &PROBE_INFO,
        &Labels::of("probe", snapshot.probe.kind.as_str()).and("reason", &snapshot.probe.reason),
        1,
    );
    for &(hook, attached) in &snapshot.probe.hooks {
        sheet.count(&PROBE_HOOK, &Labels::of("hook", hook), u64::from(attached));
    }
    for (data, read_at) in [
        ("limits", snapshot.time.uptime),
        ("mappings", snapshot.mappings_counted_at.unwrap_or(snapshot.time.uptime)),
        ("process_details", snapshot.details_read_at.unwrap_or(snapshot.time.uptime)),
        ("listing", snapshot.inventory.oldest_listing()),
        ("holders", snapshot.inventory.holders_read_at),
    ] {
        sheet.put(&DATA_AGE, &Labels::of("data", data), now.uptime.saturating_sub(read_at).as_millis() as f64 / 1000.0);
    }
    for spot in BlindSpot::ALL {
        sheet.count(&BLIND_SPOTS, &Labels::of("reason", spot.as_str()), snapshot.blind_spots.count(spot));
    }
    let ScanCost { limits, inventory, collection } = report.scan_cost;
    for (scan, cost) in [("limits", limits), ("inventory", inventory), ("collection", collection)] {
        sheet.put(&SCAN_CPU, &Labels::of("scan", scan), cost.as_secs_f64());
    }
    sheet.put(&AGENT_CPU, Labels::NONE, report.footprint.cpu.as_secs_f64());
    sheet.count(&AGENT_RESIDENT, Labels::NONE, report.footprint.resident_bytes);
    sheet.count(&AGENT_FDS, Labels::NONE, report.footprint.open_fds);
}
