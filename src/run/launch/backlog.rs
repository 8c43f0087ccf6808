//! The watcher's copy of a stream, as far as it has not read it yet.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

/// How far the watcher may fall behind. Then the oldest goes, since errors come last.
const MAX_BYTES: usize = 4 << 20;
/// A watcher that takes nothing for this long is stuck.
const WATCHER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Backlog {
    pub tap: File,
    bytes: VecDeque<u8>,
    /// Since when the rest is waited for, without the watcher taking any.
    awaited_since: Option<Instant>,
    pub has_skipped: bool,
}

impl Backlog {
    pub fn new(tap: File) -> Self {
        Self { tap, bytes: VecDeque::new(), awaited_since: None, has_skipped: false }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn add(&mut self, new: &[u8]) {
        let excess = (self.bytes.len() + new.len()).saturating_sub(MAX_BYTES);
        self.bytes.drain(..excess);
        // The job's limit on address space is the relay's too, and an abort would lose output.
        let has_memory = self.bytes.try_reserve(new.len()).is_ok();
        if has_memory {
            self.bytes.extend(new);
        }
        self.has_skipped |= excess > 0 || !has_memory;
    }

    /// Whether the watcher has taken everything. Drops the rest if the watcher is stuck.
    pub fn is_handed_over(&mut self) -> bool {
        if !self.is_empty() && self.awaited_since.get_or_insert_with(Instant::now).elapsed() >= WATCHER_TIMEOUT {
            self.has_skipped = true;
            self.bytes.clear();
        }
        self.is_empty()
    }

    /// Never waits.
    pub fn offer(&mut self) {
        while !self.is_empty() {
            match self.tap.write(self.bytes.as_slices().0) {
                Ok(length) => {
                    self.bytes.drain(..length);
                    self.awaited_since = None;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.bytes.clear(),
            }
        }
    }
}
