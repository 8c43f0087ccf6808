//! Sums each user's data files and holes in each mount.

use std::time::Duration;

use super::verdicts::Verdicts;
use crate::model::{ContentsByOwner, Inventory, Kind};
use crate::producers::Catalogue;

/// A program creates a segment at once. A file that was written for longer is being copied or downloaded.
const MIN_WRITE_TIME: Duration = Duration::from_secs(2);

pub fn of(inventory: &Inventory, verdicts: &Verdicts) -> ContentsByOwner {
    let mut by_owner = ContentsByOwner::default();
    for (segment, judgement) in inventory.segments.iter().zip(&verdicts.by_segment) {
        let Some(facts) = segment.facts else { continue };
        let contents = by_owner.entry((segment.id.device, facts.uid)).or_default();
        contents.allocated_bytes += facts.allocated_bytes;
        contents.hole_bytes =
            contents.hole_bytes.saturating_add(facts.size_bytes.saturating_sub(facts.allocated_bytes));
        let is_like_a_segment = !segment.holders.is_empty() && facts.touched.since(facts.born) < MIN_WRITE_TIME;
        if segment.kind == Kind::Named && judgement.producer == Catalogue::OTHER && !is_like_a_segment {
            contents.data_bytes += facts.allocated_bytes;
            contents.data_files += 1;
        }
    }
    by_owner
}
