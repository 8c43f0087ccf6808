//! Copies one stream from the job to where the caller wanted it. The destination sets the pace, as
//! it would without shmwarden; the watcher never does.

use std::io::{ErrorKind, Read, Write};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use nix::libc::PIPE_BUF;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;

use super::backlog::Backlog;
use super::helper::{timeout, wait_to_write};
use super::streams::Relayed;
use super::terminal::Mirror;

const CHUNK: usize = 64 << 10;
/// The most that a pipe can hold. What comes after that was written after the request to flush.
const FLUSH_BYTES: usize = 1 << 20;
/// Nothing announces that a terminal's modes have changed.
const TERMINAL_INTERVAL: Duration = Duration::from_millis(40);
/// A program gives its modes up just after its last output, and the next one starts soon after.
const INTERVAL_AFTER_OUTPUT: Duration = Duration::from_millis(1);

pub struct Pump<'a> {
    stream: &'a Relayed,
    mirror: Option<Mirror<'a>>,
    to_pipe: bool,
    chunk: Vec<u8>,
    last_output: Instant,
}

impl<'a> Pump<'a> {
    pub fn new(stream: &'a Relayed) -> Self {
        let to_pipe = stream.destination.metadata().is_ok_and(|facts| facts.file_type().is_fifo());
        Self { stream, mirror: Mirror::new(stream), to_pipe, chunk: vec![0; CHUNK], last_output: Instant::now() }
    }

    /// Waits for output or for `interruption`, and passes on what came. Breaks when either side has
    /// closed the stream.
    pub fn step(&mut self, interruption: BorrowedFd, job: Option<Pid>, backlog: &mut Backlog) -> ControlFlow<()> {
        let mut polled = [
            // A reader that has gone is reported unasked, so the job's very next write can fail.
            PollFd::new(self.stream.destination.as_fd(), PollFlags::empty()),
            PollFd::new(self.stream.source.as_fd(), PollFlags::POLLIN),
            PollFd::new(interruption, PollFlags::POLLIN),
            PollFd::new(backlog.tap.as_fd(), PollFlags::POLLOUT),
        ];
        let count = polled.len() - usize::from(backlog.is_empty());
        let interval = self.mirror.as_ref().map(|mirror| {
            let may_be_ending = mirror.is_altered() && self.last_output.elapsed() < TERMINAL_INTERVAL;
            if may_be_ending { INTERVAL_AFTER_OUTPUT } else { TERMINAL_INTERVAL }
        });
        let _ = poll(&mut polled[..count], timeout(interval));
        if polled[0].any() == Some(true) {
            return Break(());
        }
        self.copy(job, backlog, false)?;
        Continue(())
    }

    /// Passes on all that the job has written so far.
    pub fn flush(&mut self, job: Option<Pid>, backlog: &mut Backlog) -> ControlFlow<()> {
        let mut copied = 0;
        while copied <= FLUSH_BYTES {
            match self.copy(job, backlog, true)? {
                0 => break,
                length => copied += length,
            }
        }
        Continue(())
    }

    fn copy(&mut self, job: Option<Pid>, backlog: &mut Backlog, flushing: bool) -> ControlFlow<(), usize> {
        let read = match (&self.stream.source).read(&mut self.chunk) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Continue(0),
            Ok(0) | Err(_) => Break(()),
            Ok(length) => Continue(length),
        };
        // After the read, so that modes set before this output apply to it.
        if let Some(mirror) = &mut self.mirror {
            mirror.update(job, flushing || read.is_break());
        }
        let length = read?;
        if length > 0 {
            self.last_output = Instant::now();
        }
        let delivery = self.deliver(&self.chunk[..length]);
        backlog.add(&self.chunk[..length]);
        delivery.map_continue(|()| length)
    }

    fn deliver(&self, mut bytes: &[u8]) -> ControlFlow<()> {
        let mut destination = &self.stream.destination;
        while !bytes.is_empty() {
            match destination.write(if self.to_pipe { whole_lines(bytes) } else { bytes }) {
                Ok(length) => bytes = &bytes[length..],
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::Interrupted => _ = wait_to_write(destination, None),
                    ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => return Break(()),
                    // A full disk may have room again later, and closing would kill the job.
                    _ => break,
                },
            }
        }
        Continue(())
    }
}

/// As many whole lines as a pipe takes in one piece, so that ranks which share it do not cut into
/// each other's lines.
fn whole_lines(bytes: &[u8]) -> &[u8] {
    match bytes.get(..PIPE_BUF).and_then(|piece| memchr::memrchr(b'\n', piece)) {
        Some(newline) if bytes.len() > PIPE_BUF => &bytes[..=newline],
        _ => bytes,
    }
}
