//! Queues the watcher's copy of a stream, so that a slow watcher never blocks the job.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

/// How far the watcher may fall behind. Beyond this the oldest bytes are dropped, since errors come last.
const MAX_BYTES: usize = 4 << 20;
/// A watcher that reads nothing for this long counts as stuck.
const WATCHER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct WatcherQueue {
    pub tap: File,
    bytes: VecDeque<u8>,
    /// When `is_drained` first found unread bytes. Cleared whenever the watcher reads.
    stalled_since: Option<Instant>,
    pub has_skipped: bool,
}

impl WatcherQueue {
    pub fn new(tap: File) -> Self {
        Self { tap, bytes: VecDeque::new(), stalled_since: None, has_skipped: false }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn add(&mut self, new: &[u8]) {
        let excess = (self.bytes.len() + new.len()).saturating_sub(MAX_BYTES);
        let new = &new[new.len().saturating_sub(MAX_BYTES)..];
        self.bytes.drain(..excess.min(self.bytes.len()));
        // The relay has the job's limit on address space. A failed allocation would abort it and lose output.
        let has_memory = self.bytes.try_reserve(new.len()).is_ok();
        if has_memory {
            self.bytes.extend(new);
        }
        self.has_skipped |= excess > 0 || !has_memory;
    }

    /// Whether the queue is empty. Empties the queue if the watcher is stuck.
    pub fn is_drained(&mut self) -> bool {
        if !self.is_empty() && self.stalled_since.get_or_insert_with(Instant::now).elapsed() >= WATCHER_TIMEOUT {
            self.has_skipped = true;
            self.bytes.clear();
        }
        self.is_empty()
    }

    /// Writes as much as the tap accepts without blocking.
    pub fn write_available(&mut self) {
        while !self.is_empty() {
            match self.tap.write(self.bytes.as_slices().0) {
                Ok(length) => {
                    self.bytes.drain(..length);
                    self.stalled_since = None;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.bytes.clear(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_write_that_is_larger_than_the_queue_is_kept() {
        let mut queue = WatcherQueue::new(tempfile::tempfile().unwrap());
        queue.add(b"old");
        queue.add(&[&[b'a'; 10][..], &vec![b'z'; MAX_BYTES]].concat());
        assert!(queue.has_skipped && queue.bytes.len() == MAX_BYTES && queue.bytes[0] == b'z');
    }
}
