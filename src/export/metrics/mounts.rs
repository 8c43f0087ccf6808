//! Writes the metrics about mounts, segments and orphans.

use super::labels::{Labels, OTHER};
use super::samples::Samples;
use super::selection::Selection;
use super::table::*;
use crate::analysis::Analysis;
use crate::export::report::AgentReport;
use crate::model::{Moment, Mount, Scope};

/// These limit the label sets, since users decide how many producers and owners a mount has. The rest are merged as
/// `(other)`.
const MAX_SEGMENT_GROUPS: usize = 160;
const MAX_ORPHAN_GROUPS: usize = 32;

pub fn write(samples: &mut Samples, report: &AgentReport, selection: &Selection, now: Moment) {
    let analysis = &report.analysis;
    for mount in &analysis.snapshot.mounts {
        write_mount(samples, mount, analysis, selection);
    }

    let (breakdown, catalogue) = (&analysis.inventory.breakdown, &analysis.inventory.catalogue);
    for (rank, (class, amount)) in breakdown.classes.iter().enumerate() {
        let labels = match rank {
            ..MAX_SEGMENT_GROUPS => {
                selection.mount_label(class.device).and("producer", &catalogue.get(class.producer).name)
            }
            _ => Labels::of("mount", OTHER).and("producer", OTHER),
        };
        let labels = labels.and("kind", class.kind.as_str()).and("verdict", class.verdict.as_str());
        samples.add(&SEGMENTS, &labels, amount.count);
        samples.add(&SEGMENT_BYTES, &labels, amount.bytes);
    }
    for (&(verdict, reason), amount) in &breakdown.unheld {
        let labels = Labels::of("verdict", verdict.as_str()).and("reason", reason);
        samples.add(&UNHELD, &labels, amount.count);
        samples.add(&UNHELD_BYTES, &labels, amount.bytes);
    }
    for (rank, leak) in breakdown.leaks.iter().enumerate() {
        let (origin, mount) = (&leak.origin, selection.mount_label(leak.origin.device));
        let labels = match rank {
            ..MAX_ORPHAN_GROUPS => mount
                .and("producer", &catalogue.get(origin.producer).name)
                .and("user", &analysis.snapshot.user(origin.uid))
                .and("workload", origin.workload.as_ref().map_or("", |workload| &workload.name)),
            _ => mount.and("producer", OTHER).and("user", OTHER).and("workload", OTHER),
        };
        samples.add(&ORPHANS, &labels, leak.amount.count);
        samples.add(&ORPHAN_BYTES, &labels, leak.amount.bytes);
        samples.add(&ORPHAN_AGE, &labels, now.wall.since(leak.oldest).as_secs());
    }
    for (what, count) in [
        ("mounts", selection.folded_mounts),
        ("segment_groups", breakdown.classes.len().saturating_sub(MAX_SEGMENT_GROUPS)),
        ("orphan_groups", breakdown.leaks.len().saturating_sub(MAX_ORPHAN_GROUPS)),
    ] {
        samples.add(&FOLDED, &Labels::of("what", what), count as u64);
    }
}

pub fn write_mount(samples: &mut Samples, mount: &Mount, analysis: &Analysis, selection: &Selection) {
    let (labels, split, scope) =
        (selection.mount_label(mount.device), analysis.split(mount), Scope::Mount(mount.id.clone()));
    if selection.contains(&scope) {
        samples.add(&MOUNT_INFO, &selection.labels(&scope).and("device", &mount.device.to_string()), 1);
    }
    samples.add(&MOUNT_SIZE, &labels, mount.bytes.map(|bytes| bytes.limit));
    samples.add(&MOUNT_USED, &labels, split.used);
    samples.add(&MOUNT_NAMED, &labels, split.named);
    samples.add(&MOUNT_UNLINKED, &labels, split.unlinked);
    samples.add(&MOUNT_UNATTRIBUTED, &labels, split.unattributed);
    samples.add(&MOUNT_INODES, &labels, mount.inodes.map(|inodes| inodes.limit));
    samples.add(&MOUNT_INODES_USED, &labels, mount.inodes.map(|inodes| inodes.used));
}
