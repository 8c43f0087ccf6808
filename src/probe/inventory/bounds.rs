//! Bounds the inventory's memory, however many files and processes the node has.

/// This and `MAX_HOLDINGS` keep the agent within its unit's MemoryMax.
const MAX_SEGMENTS: usize = 195_000;
/// A holding is one process holding one segment.
pub const MAX_HOLDINGS: usize = 4_000_000;

/// `MAX_SEGMENTS`, or more if needed: a [`Quota`](crate::model::Quota) gives one user at most two thirds of its slots.
pub fn max_segments(max_files_per_user: usize) -> usize {
    max_files_per_user.saturating_add(max_files_per_user.div_ceil(2)).max(MAX_SEGMENTS)
}
