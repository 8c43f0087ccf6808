//! Finds known errors in a log of any size, as it streams by.
//!
//! Logs arrive wrapped, coloured, framed and interleaved. So each line is stripped of its prefix
//! and filed under the rank that wrote it (`lines`), and patterns are matched against a rank's text
//! with all spacing and line breaks taken out (`window`), where a wrap cannot be seen.

mod errno;
mod lines;
mod messages;
mod read;
mod recognise;
mod window;

use std::collections::BTreeSet;

pub use messages::{Message, Role};
pub use read::read;

use crate::model::{Cause, Pid};
use lines::Cleaner;
use window::Window;

/// A longer line is cut into pieces, which matching joins again like any other wrap.
const MAX_LINE: usize = 8 << 10;
/// More writers than this share windows, which only matters if their wrapped lines interleave.
const WINDOWS: usize = 61;
/// Names and pids kept of each kind of error.
const DETAILS: usize = 16;

/// What a log holds. There is one sighting for each kind of error, so this is bounded.
#[derive(Clone, Debug, Default)]
pub struct Log {
    /// In the order of the log.
    pub sightings: Vec<LogMatch>,
    /// Signs of where the job ran and what it used, by their ids in the table.
    pub hints: BTreeSet<&'static str>,
    /// Whether there was anything but blank space.
    pub has_text: bool,
}

/// The first time that a kind of error appears.
#[derive(Clone, Debug)]
pub struct LogMatch {
    pub message: &'static Message,
    /// The message's own role, or less where the log says that the program carried on.
    pub role: Role,
    pub line: u64,
    /// Orders sightings within a line too.
    position: (u64, usize),
    pub quote: String,
    pub times: u64,
    /// The size that was asked for.
    pub bytes: Option<u64>,
    /// Objects in /dev/shm that this and later appearances name.
    pub names: Vec<String>,
    pub pids: Vec<Pid>,
    /// How many segments the process had made, which PyTorch puts in its names from 1.10.
    pub counter: Option<u64>,
}

impl Log {
    /// Whether a real error about shared memory or a limit was printed.
    pub fn has_error(&self) -> bool {
        let ours = |sighting: &LogMatch| sighting.message.causes().any(|(cause, _)| cause != Cause::NotSharedMemory);
        self.sightings.iter().any(|sighting| sighting.role == Role::Error && ours(sighting))
    }

    /// Adds another stream of the same job, as if it came after this one.
    pub fn merge(&mut self, other: Self) {
        let end = self.sightings.last().map_or(0, |last| last.position.0);
        for mut sighting in other.sightings {
            sighting.position.0 += end + 1;
            self.add(sighting);
        }
        self.hints.extend(other.hints);
        self.has_text |= other.has_text;
    }

    /// Whether some line allows this cause.
    pub fn points_at(&self, cause: Cause) -> bool {
        self.sightings.iter().any(|sighting| sighting.message.causes().any(|(allowed, _)| allowed == cause))
    }

    pub fn is_of_pytorch(&self) -> bool {
        self.hints.contains("pytorch") || self.sightings.iter().any(|sighting| sighting.message.program == "PyTorch")
    }

    pub fn names(&self) -> BTreeSet<&str> {
        self.sightings.iter().flat_map(|sighting| &sighting.names).map(String::as_str).collect()
    }

    pub fn pids(&self) -> BTreeSet<Pid> {
        self.sightings.iter().flat_map(|sighting| sighting.pids.iter().copied()).collect()
    }

    fn add(&mut self, mut new: LogMatch) {
        let same = |old: &&mut LogMatch| std::ptr::eq(old.message, new.message) && old.role == new.role;
        match self.sightings.iter_mut().find(same) {
            Some(old) => {
                // Each writer's window is searched when it fills, so sightings come out of order.
                if new.position < old.position {
                    std::mem::swap(old, &mut new);
                }
                old.times += new.times;
                add_details(&mut old.names, new.names);
                add_details(&mut old.pids, new.pids);
            }
            None => self.sightings.push(new),
        }
        self.sightings.sort_by_key(|sighting| sighting.position);
    }
}

fn add_details<T: PartialEq>(kept: &mut Vec<T>, new: Vec<T>) {
    for detail in new {
        if kept.len() < DETAILS && !kept.contains(&detail) {
            kept.push(detail);
        }
    }
}

/// Takes a log in chunks of any size.
#[derive(Clone, Default)]
pub struct LogScanner {
    unfinished: Vec<u8>,
    finished_lines: u64,
    cleaner: Cleaner,
    windows: Vec<Window>,
    /// The window of the previous line, which a line without a prefix continues.
    current: usize,
    log: Log,
}

impl LogScanner {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = bytes.len().min(MAX_LINE - self.unfinished.len());
            let Some(end) = memchr::memchr2(b'\n', b'\r', &bytes[..room]) else {
                self.unfinished.extend_from_slice(&bytes[..room]);
                bytes = &bytes[room..];
                if self.unfinished.len() == MAX_LINE {
                    self.cut_long_line();
                }
                continue;
            };
            self.end_line(&bytes[..end]);
            self.finished_lines += u64::from(bytes[end] == b'\n');
            bytes = &bytes[end + 1..];
        }
    }

    /// Everything so far, as if the log ended here. More can be fed afterwards.
    pub fn log(&self) -> Log {
        let mut ended = self.clone();
        ended.end_line(b"");
        ended.windows.iter_mut().for_each(|window| window.search_to_end(&mut ended.log));
        ended.log
    }

    /// Cuts at a space where there is one, so as not to split an escape sequence.
    fn cut_long_line(&mut self) {
        let space = memchr::memrchr(b' ', &self.unfinished).filter(|&at| at > MAX_LINE / 2);
        let rest = self.unfinished.split_off(space.unwrap_or(MAX_LINE));
        self.end_line(b"");
        self.unfinished.extend(rest);
    }

    fn end_line(&mut self, end: &[u8]) {
        let Self { unfinished, cleaner, windows, current, log, .. } = self;
        let line = if unfinished.is_empty() {
            end
        } else {
            unfinished.extend_from_slice(end);
            &unfinished[..]
        };
        let number = self.finished_lines + 1;
        cleaner.clean(line, |writer, text| {
            if let Some(writer) = writer {
                *current = (writer % WINDOWS as u64) as usize;
            }
            if windows.len() <= *current {
                windows.resize_with(*current + 1, Window::default);
            }
            log.has_text = true;
            windows[*current].push(number, text, log);
        });
        unfinished.clear();
    }
}

#[cfg(test)]
mod page;
#[cfg(test)]
mod tests;
