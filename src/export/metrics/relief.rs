//! Writes the metrics about the limits that relief raised.

use std::time::Duration;

use super::labels::Labels;
use super::samples::Samples;
use super::table::*;
use crate::config::Mode;
use crate::export::report::Health;
use crate::export::visibility;
use crate::model::{Moment, Relief, ReliefOutcome, Resource, Uid};

/// Longer than the half hour that the alert looks back.
const SHOWN_FOR: Duration = Duration::from_secs(3600);

/// A viewer other than root gets the totals, and only their own workloads.
pub fn write(samples: &mut Samples, health: &Health, viewer: Uid, now: Moment) {
    for mode in [Mode::Off, Mode::DryRun, Mode::Enforce] {
        samples.add(&RELIEF_MODE, &Labels::of("mode", &mode.to_string()), u64::from(mode == health.relief_mode));
    }
    let labels = |resource: Resource, outcome: ReliefOutcome| {
        Labels::of("resource", resource.as_str()).and("outcome", outcome.as_str())
    };
    for resource in Relief::RESOURCES {
        for outcome in ReliefOutcome::ALL {
            // Start each counter at 0 once relief is on. Otherwise rate() would miss its first increase.
            let count = health.relief.counts.get(&(resource, outcome)).copied();
            let count = count.or((health.relief_mode != Mode::Off).then_some(0));
            samples.add(&RELIEF_DECISIONS, &labels(resource, outcome), count);
        }
    }
    for relief in visibility::reliefs(viewer, health.relief.latest(SHOWN_FOR, now.wall)) {
        let labels = labels(relief.resource, relief.outcome).and("mount", relief.mount.as_deref().unwrap_or(""));
        let Some(workload) = &relief.workload_id else { continue };
        let labels = labels.and_workload(workload, &relief.user);
        samples.add_float(&RELIEF_TIME, &labels, relief.time.unix_seconds());
    }
}
