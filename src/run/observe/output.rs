//! Reads what the job prints, and puts the watcher's own words between its lines.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::fs::inotify;

use crate::diagnosis::{Log, LogScanner};
use crate::probe::sys;
use crate::run::launch::{self, Tap};

const CHUNK: usize = 64 << 10;
/// How far behind a log file the watcher may fall before it skips ahead.
const MAX_BEHIND: u64 = 256 << 20;
/// How long it tries to catch up before it skips to the last [`TAIL_BYTES`].
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
const TAIL_BYTES: u64 = 4 << 20;

pub struct Output<'a> {
    /// Standard error first.
    streams: Vec<Stream<'a>>,
    /// Tells when a log file grows.
    changes: Option<File>,
    /// What the job has printed since the watcher last spoke.
    pub bytes_since_speaking: usize,
    /// Whether some of the output was not read.
    pub has_skipped: bool,
    /// The job has ended, and the rest of its standard error waits for the reader.
    pub stderr_is_stalled: bool,
    /// The watcher's own words, which it will meet again in a log file.
    echoes: Vec<Vec<u8>>,
}

struct Stream<'a> {
    tap: &'a Tap,
    scanner: LogScanner,
    chunk: Vec<u8>,
    length: usize,
    ended: bool,
    mid_line: bool,
}

impl<'a> Output<'a> {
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
                    scanner: LogScanner::new(),
                    chunk: vec![0; CHUNK],
                    length: 0,
                    ended: false,
                    mid_line: false,
                })
                .collect(),
            changes: taps.iter().any(|tap| tap.is_log_file).then(follow_files).flatten(),
            bytes_since_speaking: 0,
            has_skipped: false,
            stderr_is_stalled: false,
            echoes: Vec::new(),
        }
    }

    /// What becomes readable when the job prints.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pipes = self.streams.iter().filter(|stream| !stream.tap.is_log_file && !stream.ended);
        pipes.map(|stream| &stream.tap.file).chain(&self.changes).map(AsFd::as_fd)
    }

    /// Takes a chunk of each stream, to be scanned next. Returns whether there was any.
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
            self.skip_to_last(MAX_BEHIND);
        }
        self.streams.iter().any(|stream| stream.length > 0)
    }

    pub fn scan(&mut self) {
        for stream in &mut self.streams {
            let mut bytes = &stream.chunk[..stream.length];
            stream.mid_line = bytes.last().map_or(stream.mid_line, |&last| last != b'\n');
            if stream.tap.is_stderr {
                self.echoes.retain(|echo| {
                    let Some(start) = memchr::memmem::find(bytes, echo) else { return true };
                    stream.scanner.feed(&bytes[..start]);
                    bytes = &bytes[start + echo.len()..];
                    false
                });
            }
            stream.scanner.feed(bytes);
            self.bytes_since_speaking += bytes.len();
        }
    }

    /// Whether more was waiting after the last chunk.
    pub fn is_behind(&self) -> bool {
        self.streams.iter().any(|stream| stream.length == CHUNK)
    }

    /// Reads all that is waiting, but does not chase a daemon that keeps on writing.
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
        for _ in 0..=TAIL_BYTES as usize / CHUNK {
            self.fetch();
            self.scan();
        }
    }

    fn skip_to_last(&mut self, bytes: u64) {
        for stream in self.streams.iter().filter(|stream| stream.tap.is_log_file) {
            self.has_skipped |= skip_ahead(&stream.tap.file, bytes).unwrap_or(false);
        }
    }

    /// Whether standard output and standard error stand in the middle of a line, as one that is not read may.
    pub fn mid_line(&self) -> [bool; 2] {
        let of =
            |is_it: fn(&Tap) -> bool| self.streams.iter().find(|one| is_it(one.tap)).is_none_or(|one| one.mid_line);
        [of(|tap| tap.is_stdout), of(|tap| tap.is_stderr)]
    }

    pub fn log(&self) -> Log {
        let mut log = Log::default();
        self.streams.iter().for_each(|stream| log.merge(stream.scanner.log()));
        log
    }

    /// Writes to standard error in one piece, on a line of its own.
    pub fn say(&mut self, mut words: Vec<u8>) {
        if words.is_empty() {
            return;
        }
        if let Some(stream) = self.streams.iter().find(|stream| stream.tap.is_stderr && self.stderr_is_stalled) {
            words.insert(0, b'\n');
            return drop(launch::print_later(io::stderr(), &words, Some(&stream.tap.file)));
        }
        self.catch_up();
        if self.streams.iter_mut().any(|stream| stream.tap.is_stderr && std::mem::take(&mut stream.mid_line)) {
            words.insert(0, b'\n');
        }
        let _ = launch::print(io::stderr(), &words);
        self.bytes_since_speaking = 0;
        if self.streams.iter().any(|stream| stream.tap.is_log_file && stream.tap.is_stderr) {
            self.echoes.push(words);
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
