//! The watcher's copy of a stream, as far as it has not read it yet.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::time::Duration;

use super::helper::wait_to_write;

/// How far the watcher may fall behind. Then the oldest goes, since errors come last.
const MOST_BYTES: usize = 4 << 20;
/// A watcher that takes nothing for this long is stuck.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Backlog<'a> {
    pub tap: &'a File,
    bytes: VecDeque<u8>,
}

impl<'a> Backlog<'a> {
    pub fn new(tap: &'a File) -> Self {
        Self { tap, bytes: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Never waits.
    pub fn add(&mut self, new: &[u8]) {
        self.bytes.drain(..(self.bytes.len() + new.len()).saturating_sub(MOST_BYTES));
        self.bytes.extend(new);
        self.offer();
    }

    /// Waits until the watcher has taken everything, or is stuck.
    pub fn hand_over(&mut self) {
        while !self.is_empty() && wait_to_write(self.tap, Some(PATIENCE)) {
            self.offer();
        }
        self.bytes.clear();
    }

    fn offer(&mut self) {
        while !self.is_empty() {
            match self.tap.write(self.bytes.as_slices().0) {
                Ok(length) => drop(self.bytes.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.bytes.clear(),
            }
        }
    }
}
