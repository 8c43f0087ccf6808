//! Logs the orphans that the collector has removed or would remove.

use std::collections::BTreeMap;

use crate::analysis::verdicts::Candidate;
use crate::analysis::{Amount, Analysis, Origin};
use crate::text;

/// Keeps a pass with many owners from flooding the journal. One more line counts the remaining orphans.
const MAX_LINES_PER_PASS: usize = 20;

/// Logs one line for each mount, producer and owner, since one leak can be thousands of files.
pub fn log_orphans<'a>(verb: &str, orphans: impl Iterator<Item = &'a Candidate>, analysis: &Analysis) {
    let mut groups: BTreeMap<Origin, (Amount, &Candidate)> = BTreeMap::new();
    for orphan in orphans {
        groups
            .entry(Origin::of(orphan))
            .or_insert((Amount::default(), orphan))
            .0
            .add(orphan.object.facts.allocated_bytes);
    }
    let (snapshot, inventory) = (&analysis.snapshot, &analysis.inventory);
    for (origin, (amount, first)) in groups.iter().take(MAX_LINES_PER_PASS) {
        tracing::info!(
            "{verb} {} ({}){} of user {}{}, under {}: {}{}",
            text::counted(amount.count, &format!("{} orphan", inventory.catalogue.get(origin.producer).name)),
            text::bytes(amount.bytes),
            snapshot.mount(origin.device).map(|mount| format!(" in {}", mount.id)).unwrap_or_default(),
            snapshot.user(origin.uid),
            origin.workload.as_ref().map(|workload| format!(", left by {workload}")).unwrap_or_default(),
            inventory.policy.rule_name(first.rule),
            first.object.name.text(),
            if amount.count > 1 { " and others" } else { "" },
        );
    }
    let rest: u64 = groups.values().skip(MAX_LINES_PER_PASS).map(|(amount, _)| amount.count).sum();
    if rest > 0 {
        tracing::info!("{verb} {} of other owners and mounts", text::counted(rest, "orphan"));
    }
}
