//! Writes the metrics about the agent itself: its errors, its cost and its blind spots.

use super::labels::Labels;
use super::samples::Samples;
use super::table::*;
use crate::config::Mode;
use crate::export::report::{AgentReport, Health};
use crate::model::{BlindSpot, GcStage, Moment, ScanCost};
use crate::producers::Collected;

pub fn write_health(samples: &mut Samples, health: &Health) {
    samples.add(&BUILD_INFO, &Labels::of("version", env!("CARGO_PKG_VERSION")), 1);
    samples.add(&CONFIG_SUCCESSFUL, Labels::NONE, u64::from(health.config_error.is_none()));
    samples.add(&WEB_CONFIG_SUCCESSFUL, Labels::NONE, u64::from(!health.web_config_rejected));
    samples.add(&CERTIFICATE_EXPIRY, Labels::NONE, health.certificate_expiry.map(|expiry| expiry.as_secs()));
    let errors = health.errors;
    for (source, count) in [("scan", errors.scan), ("incidents", errors.incidents), ("socket", errors.socket)] {
        samples.add(&ERRORS, &Labels::of("source", source), count);
    }

    let collection = &health.collection;
    for mode in [Mode::Off, Mode::DryRun, Mode::Enforce] {
        samples.add(&GC_MODE, &Labels::of("mode", &mode.to_string()), u64::from(mode == collection.mode));
    }
    samples.add(&GC_PASSES, Labels::NONE, collection.passes);
    samples.add(&GC_SUCCESSFUL, Labels::NONE, u64::from(collection.failure.is_none()));
    for stage in GcStage::ALL {
        samples.add(&GC_ERRORS, &Labels::of("stage", stage.as_str()), *collection.errors.get(&stage).unwrap_or(&0));
    }
    for (producer, amount) in &collection.removed {
        samples.add(&GC_REMOVED, &Labels::of("producer", producer), amount.count);
        samples.add(&GC_FREED, &Labels::of("producer", producer), amount.bytes);
    }
    for (producer, &count) in &health.leaks.used_again {
        samples.add(&GC_USED_AGAIN, &Labels::of("producer", producer), count);
    }
}

pub fn write_report(samples: &mut Samples, report: &AgentReport, health: &Health, now: Moment) {
    let snapshot = &report.analysis.snapshot;
    // Start each counter at 0. Otherwise rate() would miss its first increase.
    let catalogue = &report.analysis.inventory.catalogue;
    for producer in catalogue.iter().filter(|producer| producer.collected != Collected::Never) {
        samples.add(&GC_REMOVED, &Labels::of("producer", &producer.name), 0);
        samples.add(&GC_FREED, &Labels::of("producer", &producer.name), 0);
        samples.add(&GC_USED_AGAIN, &Labels::of("producer", &producer.name), 0);
    }
    samples.add(
        &PROBE_INFO,
        &Labels::of("probe", snapshot.probe.kind.as_str()).and("reason", snapshot.probe.reason_code),
        1,
    );
    for &(hook, attached) in &snapshot.probe.hooks {
        samples.add(&PROBE_HOOK, &Labels::of("hook", hook), u64::from(attached));
    }
    let limits_read_at = snapshot.time.uptime.max(health.unchanged_at);
    for (data, read_at) in [
        ("limits", limits_read_at),
        ("mappings", snapshot.mappings_counted_at.unwrap_or(limits_read_at)),
        ("process_details", snapshot.details_read_at.unwrap_or(limits_read_at)),
        ("listing", snapshot.inventory.oldest_listing()),
        ("holders", snapshot.inventory.holders_read_at),
    ] {
        samples.add_float(
            &DATA_AGE,
            &Labels::of("data", data),
            now.uptime.saturating_sub(read_at).as_millis() as f64 / 1000.0,
        );
    }
    for spot in BlindSpot::ALL {
        samples.add(&BLIND_SPOTS, &Labels::of("reason", spot.as_str()), snapshot.blind_spots.count(spot));
    }
    let ScanCost { limits, inventory, collection } = report.scan_cost;
    for (scan, cost) in [("limits", limits), ("inventory", inventory), ("collection", collection)] {
        samples.add_float(&SCAN_CPU, &Labels::of("scan", scan), cost.as_secs_f64());
    }
    samples.add_float(&AGENT_CPU, Labels::NONE, report.own_usage.cpu.as_secs_f64());
    samples.add(&AGENT_RESIDENT, Labels::NONE, report.own_usage.resident_bytes);
    samples.add(&AGENT_FDS, Labels::NONE, report.own_usage.open_fds);
}
