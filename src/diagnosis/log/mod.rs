//! Finds known errors in a log of any size, as it streams by.
//!
//! Logs may be wrapped, coloured, framed and interleaved. So `lines` strips each line's prefix and
//! identifies its writer, such as a rank. `search` then matches patterns against each writer's text
//! with all spaces and line breaks removed, so that wrapping has no effect. `recognise` checks each match.

mod errno;
mod figures;
mod journal;
mod lines;
mod messages;
mod read;
mod recognise;
mod search;
mod window;

use std::collections::BTreeSet;
use std::io;

pub use figures::{Figure, Figures};
#[cfg(test)]
pub use messages::table;
pub use messages::{Message, Role};
pub use read::read_log;

use crate::model::{Cause, Pid};
use journal::Journal;
use lines::Cleaner;
use search::Searcher;

// The next three limits keep memory use bounded for a log of any size.
/// A longer line is cut into pieces, which are matched like a wrapped line.
const MAX_LINE_BYTES: usize = 8 << 10;
/// Writers may share a searcher, which matters only if their wrapped lines interleave. A prime
/// spreads the writers' hashes evenly.
const MAX_SEARCHERS: usize = 61;
/// The maximum number of names, and of pids, kept for each kind of error.
const MAX_DETAILS: usize = 16;

/// What was found in a log. The size is bounded, because each kind of error has one match.
#[derive(Clone, Debug, Default)]
pub struct Log {
    /// In the order of the log.
    pub matches: Vec<LogMatch>,
    /// Signs of where the job ran and what it used, by their ids in the table.
    pub hints: BTreeSet<&'static str>,
    pub figures: Figures,
    /// False if the log was empty or blank.
    pub has_text: bool,
}

/// The first time that a kind of error appears.
#[derive(Clone, Debug)]
pub struct LogMatch {
    pub message: &'static Message,
    /// The message's role, or `Warning` if the log shows that the program continued.
    pub role: Role,
    pub line: u64,
    /// The line and the column, for sorting.
    position: (u64, usize),
    pub quote: String,
    pub times: u64,
    /// The size that was asked for.
    pub bytes: Option<u64>,
    /// Objects in /dev/shm that this and later appearances name.
    pub names: Vec<String>,
    pub pids: Vec<Pid>,
    /// How many segments the process had created. PyTorch 1.10 and later put this in the name.
    pub counter: Option<u64>,
}

impl Log {
    /// Whether a real error about shared memory or a limit was printed.
    pub fn has_error(&self) -> bool {
        let is_relevant = |found: &LogMatch| found.message.causes().any(|(cause, _)| cause != Cause::NotSharedMemory);
        self.matches.iter().any(|found| found.role == Role::Error && is_relevant(found))
    }

    /// Adds another stream of the same job, as if it came after this one.
    pub fn merge(&mut self, other: Self) {
        let end = self.matches.last().map_or(0, |last| last.position.0);
        for mut found in other.matches {
            found.position.0 += end + 1;
            self.add(found);
        }
        self.hints.extend(other.hints);
        self.figures.merge(other.figures);
        self.has_text |= other.has_text;
    }

    /// Adds what a job's command line or script says about the job. That text is not output, so it has no errors.
    /// The limits that a source asks for count only for a job that runs elsewhere, where they cannot be measured.
    pub fn add_source(&mut self, source: Self, runs_elsewhere: bool) {
        if runs_elsewhere {
            self.hints.extend(source.hints.get("ipc_host"));
            self.figures.merge(source.figures.clone());
        }
        let is_wanted = |id: &&str| messages::table().iter().any(|message| message.id == *id && message.in_source);
        self.hints.extend(source.hints.into_iter().filter(is_wanted));
        for figure in [Figure::Workers, Figure::Prefetch, Figure::Ranks] {
            source.figures.get(figure).inspect(|&value| self.figures.add(figure, value));
        }
    }

    /// Whether some message in the log can have this cause.
    pub fn points_to(&self, cause: Cause) -> bool {
        self.matches.iter().any(|found| found.message.causes().any(|(allowed, _)| allowed == cause))
    }

    pub fn is_from_pytorch(&self) -> bool {
        self.hints.contains("pytorch") || self.matches.iter().any(|found| found.message.program == "PyTorch")
    }

    pub fn names(&self) -> BTreeSet<&str> {
        self.matches.iter().flat_map(|found| &found.names).map(String::as_str).collect()
    }

    pub fn pids(&self) -> BTreeSet<Pid> {
        self.matches.iter().flat_map(|found| found.pids.iter().copied()).collect()
    }

    fn add(&mut self, mut new: LogMatch) {
        let same = |old: &&mut LogMatch| std::ptr::eq(old.message, new.message) && old.role == new.role;
        match self.matches.iter_mut().find(same) {
            Some(old) => {
                // Each writer's lines are searched in batches, so matches arrive out of order.
                if new.position < old.position {
                    std::mem::swap(old, &mut new);
                }
                old.times += new.times;
                add_details(&mut old.names, new.names);
                add_details(&mut old.pids, new.pids);
            }
            None => self.matches.push(new),
        }
        self.matches.sort_by_key(|found| found.position);
    }
}

fn add_details<T: PartialEq>(kept: &mut Vec<T>, new: Vec<T>) {
    for detail in new {
        if kept.len() < MAX_DETAILS && !kept.contains(&detail) {
            kept.push(detail);
        }
    }
}

/// Scans a log that arrives in chunks of any size.
#[derive(Clone, Default)]
pub struct LogScanner {
    unfinished: Vec<u8>,
    finished_lines: u64,
    journal: Journal,
    cleaner: Cleaner,
    searchers: Vec<Searcher>,
    /// The searcher of the previous line. A line without a prefix goes there too.
    current: usize,
    log: Log,
}

impl LogScanner {
    pub fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let length = bytes.len().min(MAX_LINE_BYTES - self.unfinished.len());
            let Some(end) = memchr::memchr2(b'\n', b'\r', &bytes[..length]) else {
                self.unfinished.extend_from_slice(&bytes[..length]);
                bytes = &bytes[length..];
                if self.unfinished.len() == MAX_LINE_BYTES {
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
        ended.searchers.iter_mut().for_each(|searcher| searcher.search_to_end(&mut ended.log));
        ended.log
    }

    /// Cuts at a space where there is one, so as not to split an escape sequence.
    fn cut_long_line(&mut self) {
        let space = memchr::memrchr(b' ', &self.unfinished).filter(|&at| at > MAX_LINE_BYTES / 2);
        let rest = self.unfinished.split_off(space.unwrap_or(MAX_LINE_BYTES));
        self.end_line(b"");
        self.unfinished.extend(rest);
    }

    fn end_line(&mut self, end: &[u8]) {
        let Self { unfinished, journal, cleaner, searchers, current, log, .. } = self;
        let line = if unfinished.is_empty() {
            end
        } else {
            unfinished.extend_from_slice(end);
            &unfinished[..]
        };
        let number = self.finished_lines + 1;
        cleaner.clean(journal.message_in(line).unwrap_or(line), |writer, text| {
            if let Some(writer) = writer {
                *current = (writer % MAX_SEARCHERS as u64) as usize;
            }
            if searchers.len() <= *current {
                searchers.resize_with(*current + 1, Searcher::default);
            }
            log.has_text = true;
            searchers[*current].push(number, text, log);
        });
        unfinished.clear();
    }
}

impl io::Write for LogScanner {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
