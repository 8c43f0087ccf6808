//! Bounds the inventory's memory, however many files and processes the node has.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// This and `MAX_HOLDINGS` keep the agent within its unit's MemoryMax.
const MAX_SEGMENTS: usize = 400_000;
/// A holding is one process holding one segment.
pub const MAX_HOLDINGS: usize = 4_000_000;

/// `MAX_SEGMENTS`, or more if needed: a [`Quota`] gives one user at most half of its slots.
pub fn max_segments(max_files_per_user: usize) -> usize {
    max_files_per_user.saturating_mul(2).max(MAX_SEGMENTS)
}

/// Slots that many users or processes share. Each may hold at most as many slots as remain free. So the first
/// user with a flood of files gets half, the second a quarter, and some slots are left after a dozen such users.
pub struct Quota(AtomicUsize);

impl Quota {
    pub fn new(slots: usize, taken: usize) -> Self {
        Self(slots.saturating_sub(taken).into())
    }

    pub fn set(&self, slots: usize, taken: usize) {
        self.0.store(slots.saturating_sub(taken), Relaxed);
    }

    /// Takes one slot for a user that already has `taken`. Returns false if the user may have no more.
    pub fn take(&self, taken: usize) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |free| (taken < free).then(|| free - 1)).is_ok()
    }

    /// Gives back `had` slots and takes up to `wanted`. Returns how many were granted.
    pub fn swap(&self, had: usize, wanted: usize) -> usize {
        let granted = |free: usize| wanted.min((free + had) / 2);
        self.0.fetch_update(Relaxed, Relaxed, |free| Some(free + had - granted(free))).map_or(0, granted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_leave_slots_for_later_users() {
        let quota = Quota::new(1000, 200);
        let flood = || (0..).take_while(|&taken| quota.take(taken)).count();
        assert_eq!(
            [flood(), flood(), quota.swap(0, usize::MAX), quota.swap(100, 10), quota.swap(0, 7)],
            [400, 200, 100, 10, 7]
        );
    }
}
