//! Writes the metrics that say who left shared memory behind.

use super::labels::{Labels, OTHER};
use super::samples::Samples;
use super::selection::Selection;
use super::table::*;
use crate::analysis::Analysis;
use crate::analysis::ledger::{LeakTotals, Owner};
use crate::export::visibility::ROOT;
use crate::model::Uid;

/// Users decide how many owners and producers a mount has. The smaller groups are merged as `(other)`.
const MAX_UNCOLLECTED_GROUPS: usize = 32;

/// A viewer other than root gets only their own series.
pub fn write(samples: &mut Samples, analysis: &Analysis, totals: &LeakTotals, selection: &Selection, viewer: Uid) {
    let is_visible = |uid| [ROOT, uid].contains(&viewer);
    let labels = |owner: &Owner| Labels::of("user", &owner.user).and("producer", &owner.producer);
    for (owner, bytes) in totals.leaked.iter().filter(|(owner, _)| is_visible(owner.uid)) {
        samples.add(&LEAKED, &labels(owner).and("workload", owner.workload.as_deref().unwrap_or(OTHER)), bytes);
    }
    for (owner, bytes) in totals.would_free.iter().filter(|(owner, _)| is_visible(owner.uid)) {
        samples.add(&GC_WOULD_FREE, &labels(owner), bytes);
    }
    let groups = &analysis.inventory.breakdown.uncollected;
    for (rank, group) in groups.iter().filter(|group| is_visible(group.uid)).enumerate() {
        let mount = selection.mount_label(group.device);
        let labels = match rank {
            ..MAX_UNCOLLECTED_GROUPS => mount
                .and("user", &analysis.snapshot.user(group.uid))
                .and("producer", &analysis.inventory.catalogue.get(group.producer).name),
            _ => mount.and("user", OTHER).and("producer", OTHER),
        };
        samples.add(&UNCOLLECTED, &labels, group.amount.bytes);
    }
    if viewer == ROOT {
        // These exist from the start, so a node without leaks reports 0 and `increase` counts their first bytes.
        let other = Labels::of("user", OTHER).and("producer", OTHER);
        samples.add(&GC_WOULD_FREE, &other, totals.would_free.other_bytes);
        samples.add(&LEAKED, &other.and("workload", OTHER), totals.leaked.other_bytes);
        let folded = groups.len().saturating_sub(MAX_UNCOLLECTED_GROUPS);
        samples.add(&FOLDED, &Labels::of("what", "uncollected_groups"), folded as u64);
    }
}
