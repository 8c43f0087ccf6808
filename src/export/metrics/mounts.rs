//! Mounts, their segments and their orphans.

use super::labels::{Labels, OTHER};
use super::selection::Selection;
use super::sheet::Sheet;
use super::table::*;
use crate::analysis::Analysis;
use crate::export::report::AgentReport;
use crate::model::{Moment, Mount, Scope};

/// Users choose their files' names, and so how many producers and owners a mount has.
const MAX_CLASSES: usize = 160;
const MAX_LEAKS: usize = 32;

pub fn write(sheet: &mut Sheet, report: &AgentReport, selection: &Selection, now: Moment) {
    let analysis = &report.analysis;
    for mount in &analysis.snapshot.mounts {
        write_mount(sheet, mount, analysis, selection);
    }

    let (breakdown, catalogue) = (&analysis.inventory.breakdown, &analysis.inventory.catalogue);
    for (rank, (class, amount)) in breakdown.classes.iter().enumerate() {
        let labels = match rank {
            ..MAX_CLASSES => selection.mount(class.device).and("producer", &catalogue.get(class.producer).name),
            _ => Labels::of("mount", OTHER).and("producer", OTHER),
        };
        let labels = labels.and("kind", class.kind.as_str()).and("verdict", class.verdict.as_str());
        sheet.count(&SEGMENTS, &labels, amount.count);
        sheet.count(&SEGMENT_BYTES, &labels, amount.bytes);
    }
    for (&(verdict, reason), amount) in &breakdown.unheld {
        let labels = Labels::of("verdict", verdict.as_str()).and("reason", reason);
        sheet.count(&UNHELD, &labels, amount.count);
        sheet.count(&UNHELD_BYTES, &labels, amount.bytes);
    }
    for (rank, leak) in breakdown.leaks.iter().enumerate() {
        let (origin, mount) = (&leak.origin, selection.mount(leak.origin.device));
        let labels = match rank {
            ..MAX_LEAKS => mount
                .and("producer", &catalogue.get(origin.producer).name)
                .and("user", &analysis.snapshot.user(origin.uid))
                .and("workload", origin.workload.as_ref().map_or("", |workload| &workload.name)),
            _ => mount.and("producer", OTHER).and("user", OTHER).and("workload", OTHER),
        };
        sheet.count(&ORPHANS, &labels, leak.amount.count);
        sheet.count(&ORPHAN_BYTES, &labels, leak.amount.bytes);
        sheet.count(&ORPHAN_AGE, &labels, now.wall.since(leak.oldest).as_secs());
    }
    for (what, count) in [
        ("mounts", selection.folded_mounts),
        ("segment_groups", breakdown.classes.len().saturating_sub(MAX_CLASSES)),
        ("orphan_groups", breakdown.leaks.len().saturating_sub(MAX_LEAKS)),
    ] {
        sheet.count(&FOLDED, &Labels::of("what", what), count as u64);
    }
}

pub fn write_mount(sheet: &mut Sheet, mount: &Mount, analysis: &Analysis, selection: &Selection) {
    let (labels, split, scope) = (selection.mount(mount.device), analysis.split(mount), Scope::Mount(mount.id.clone()));
    if selection.has(&scope) {
        sheet.count(&MOUNT_INFO, &selection.labels(&scope).and("device", &mount.device.to_string()), 1);
    }
    sheet.count(&MOUNT_SIZE, &labels, mount.bytes.map(|bytes| bytes.limit));
    sheet.count(&MOUNT_USED, &labels, split.used);
    sheet.count(&MOUNT_NAMED, &labels, split.named);
    sheet.count(&MOUNT_UNLINKED, &labels, split.unlinked);
    sheet.count(&MOUNT_UNATTRIBUTED, &labels, split.unattributed);
    sheet.count(&MOUNT_INODES, &labels, mount.inodes.map(|inodes| inodes.limit));
    sheet.count(&MOUNT_INODES_USED, &labels, mount.inodes.map(|inodes| inodes.used));
}
