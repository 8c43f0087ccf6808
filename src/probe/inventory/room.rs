//! Bounds the inventory's memory, whatever is on the node.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Together these keep the agent within its unit's MemoryMax.
const MAX_SEGMENTS: usize = 400_000;
/// A holding is one process's hold on one segment.
pub const MAX_HOLDINGS: usize = 4_000_000;

pub fn most_segments(max_files_per_user: usize) -> usize {
    max_files_per_user.saturating_mul(2).max(MAX_SEGMENTS)
}

/// Places that many parties share. Each may have as many as it leaves, so a flood gets half of
/// them, a second flood a quarter, and a modest party finds room even after a dozen floods.
pub struct Room(AtomicUsize);

impl Room {
    pub fn new(places: usize, taken: usize) -> Self {
        Self(places.saturating_sub(taken).into())
    }

    pub fn set(&self, places: usize, taken: usize) {
        self.0.store(places.saturating_sub(taken), Relaxed);
    }

    /// Takes a place for a party that has `taken` already, if it may have another.
    pub fn take(&self, taken: usize) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| (taken < left).then(|| left - 1)).is_ok()
    }

    /// Swaps the places that a party had for as many as it wants and may have.
    pub fn swap(&self, had: usize, wanted: usize) -> usize {
        let granted = |left: usize| wanted.min((left + had) / 2);
        self.0.fetch_update(Relaxed, Relaxed, |left| Some(left + had - granted(left))).map_or(0, granted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_leave_room_for_those_who_come_later() {
        let room = Room::new(1000, 200);
        let flood = || (0..).take_while(|&taken| room.take(taken)).count();
        assert_eq!(
            [flood(), flood(), room.swap(0, usize::MAX), room.swap(100, 10), room.swap(0, 7)],
            [400, 200, 100, 10, 7]
        );
    }
}
