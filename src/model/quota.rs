//! Divides a bounded list among users, so that one user cannot fill it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Slots that many users or processes share. Each may hold at most twice as many slots as remain free. So each
/// user with a flood of files gets two thirds of what the others left, and some slots are left after ten such users.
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
        self.0.fetch_update(Relaxed, Relaxed, |free| (taken / 2 < free).then(|| free - 1)).is_ok()
    }

    /// Gives back `had` slots and takes up to `wanted`. Returns how many were granted.
    pub fn swap(&self, had: usize, wanted: usize) -> usize {
        let granted = |free: usize| wanted.min((free + had) * 2 / 3);
        self.0.fetch_update(Relaxed, Relaxed, |free| Some(free + had - granted(free))).map_or(0, granted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_leave_slots_for_later_users() {
        let quota = Quota::new(1100, 200);
        let flood = || (0..).take_while(|&taken| quota.take(taken)).count();
        assert_eq!(
            [flood(), flood(), quota.swap(0, usize::MAX), quota.swap(66, 10), quota.swap(0, 7)],
            [600, 200, 66, 10, 7]
        );
    }
}
