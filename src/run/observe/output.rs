//! Reads what the job prints, and prints the watcher's messages between the job's lines.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::fs::inotify;

use crate::diagnosis::{Log, LogScanner};
use crate::probe::sys;
use crate::run::launch::{self, Tap};

/// The default capacity of a pipe.
const CHUNK_BYTES: usize = 64 << 10;
/// How far behind a log file the watcher may fall before it skips ahead.
const MAX_BEHIND_BYTES: u64 = 256 << 20;
/// Bounds the delay of a report. After this time, the watcher skips to the last [`TAIL_BYTES`].
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// The error that ended a job is near the end of its output.
const TAIL_BYTES: u64 = 4 << 20;

pub struct OutputReader<'a> {
    /// Standard error first.
    streams: Vec<Stream<'a>>,
    /// An inotify descriptor, which becomes readable when a log file grows.
    changes: Option<File>,
    /// How much the job has printed since the watcher's last message.
    pub bytes_since_message: usize,
    /// Whether some of the output was not read.
    pub has_skipped: bool,
    /// The job has ended, and the rest of its standard error waits for the reader.
    pub stderr_is_stalled: bool,
    /// The watcher's own messages. They appear in a log file, and must not be scanned as the job's output.
    own_messages: Vec<Vec<u8>>,
}

struct Stream<'a> {
    tap: &'a Tap,
    scanner: LogScanner,
    chunk: Vec<u8>,
    length: usize,
    ended: bool,
    mid_line: bool,
}

impl<'a> OutputReader<'a> {
    pub fn new(taps: &'a [Tap]) -> Self {
        let follow_files = || {
            let changes = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC).ok()?;
            for tap in taps.iter().filter(|tap| tap.is_log_file) {
                inotify::add_watch(&changes, sys::path_of(&tap.file), inotify::WatchFlags::MODIFY).ok()?;
            }
            Some(File::from(changes))
        };
        Self {
            streams: taps
                .iter()
                .map(|tap| Stream {
                    tap,
                    scanner: LogScanner::default(),
                    chunk: vec![0; CHUNK_BYTES],
                    length: 0,
                    ended: false,
                    mid_line: false,
                })
                .collect(),
            changes: taps.iter().any(|tap| tap.is_log_file).then(follow_files).flatten(),
            bytes_since_message: 0,
            has_skipped: false,
            stderr_is_stalled: false,
            own_messages: Vec::new(),
        }
    }

    /// The descriptors that become readable when the job prints.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pipes = self.streams.iter().filter(|stream| !stream.tap.is_log_file && !stream.ended);
        pipes.map(|stream| &stream.tap.file).chain(&self.changes).map(AsFd::as_fd)
    }

    /// Reads a chunk of each stream, to be scanned next. Returns whether there was any.
    pub fn fetch(&mut self) -> bool {
        if let Some(changes) = &mut self.changes {
            let _ = changes.read(&mut [0; 4096]);
        }
        for stream in &mut self.streams {
            let mut file = &stream.tap.file;
            let read = file.read(&mut stream.chunk);
            (stream.ended, stream.length) = (matches!(read, Ok(0)), read.unwrap_or(0));
        }
        if self.is_behind() {
            self.skip_to_last(MAX_BEHIND_BYTES);
        }
        self.streams.iter().any(|stream| stream.length > 0)
    }

    pub fn scan(&mut self) {
        for stream in &mut self.streams {
            let mut bytes = &stream.chunk[..stream.length];
            stream.mid_line = bytes.last().map_or(stream.mid_line, |&last| last != b'\n');
            if stream.tap.is_stderr {
                self.own_messages.retain(|message| {
                    let Some(start) = memchr::memmem::find(bytes, message) else { return true };
                    stream.scanner.feed(&bytes[..start]);
                    bytes = &bytes[start + message.len()..];
                    false
                });
            }
            stream.scanner.feed(bytes);
            self.bytes_since_message += bytes.len();
        }
    }

    /// Whether more was waiting after the last chunk.
    pub fn is_behind(&self) -> bool {
        self.streams.iter().any(|stream| stream.length == CHUNK_BYTES)
    }

    /// Reads all that is waiting, but gives up on a daemon that keeps writing.
    pub fn catch_up(&mut self) {
        let deadline = Instant::now() + CATCH_UP_TIMEOUT;
        while self.fetch() {
            self.scan();
            if !self.is_behind() {
                return;
            } else if Instant::now() >= deadline {
                return self.read_tail();
            }
        }
    }

    fn read_tail(&mut self) {
        self.skip_to_last(TAIL_BYTES);
        for _ in 0..=TAIL_BYTES as usize / CHUNK_BYTES {
            self.fetch();
            self.scan();
        }
    }

    fn skip_to_last(&mut self, bytes: u64) {
        for stream in self.streams.iter().filter(|stream| stream.tap.is_log_file) {
            self.has_skipped |= skip_ahead(&stream.tap.file, bytes).unwrap_or(false);
        }
    }

    /// Whether standard output and standard error are in the middle of a line. True for an unread stream.
    pub fn mid_line(&self) -> [bool; 2] {
        let of = |is_wanted: fn(&Tap) -> bool| {
            self.streams.iter().find(|stream| is_wanted(stream.tap)).is_none_or(|stream| stream.mid_line)
        };
        [of(|tap| tap.is_stdout), of(|tap| tap.is_stderr)]
    }

    pub fn log(&self) -> Log {
        let mut log = Log::default();
        self.streams.iter().for_each(|stream| log.merge(stream.scanner.log()));
        log
    }

    /// Writes to standard error in one piece, on a line of its own.
    pub fn print(&mut self, mut message: Vec<u8>) {
        if message.is_empty() {
            return;
        }
        if let Some(stream) = self.streams.iter().find(|stream| stream.tap.is_stderr && self.stderr_is_stalled) {
            message.insert(0, b'\n');
            return drop(launch::print_later(io::stderr(), &message, Some(&stream.tap.file)));
        }
        self.catch_up();
        if self.streams.iter_mut().any(|stream| stream.tap.is_stderr && std::mem::take(&mut stream.mid_line)) {
            message.insert(0, b'\n');
        }
        let _ = launch::print(io::stderr(), &message);
        self.bytes_since_message = 0;
        if self.streams.iter().any(|stream| stream.tap.is_log_file && stream.tap.is_stderr) {
            self.own_messages.push(message);
        }
    }
}

/// Returns whether more than `keep` bytes were left to read.
fn skip_ahead(mut file: &File, keep: u64) -> io::Result<bool> {
    let start = file.metadata()?.len().saturating_sub(keep);
    let is_behind = file.stream_position()? < start;
    if is_behind {
        file.seek(SeekFrom::Start(start))?;
    }
    Ok(is_behind)
}
