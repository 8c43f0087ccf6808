//! Copies one stream from the job to where the caller wanted it. The destination sets the pace, as
//! it would without shmwarden; the watcher never does.
//!
//! The job's own pipe accepts output that a stalled reader has no room for, which would be lost if
//! the relay were killed. So the pump then enlarges the reader's pipe and copies that output over,
//! but also leaves it in the job's pipe, where it blocks the job until the reader has caught up.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::libc::{O_NONBLOCK, O_PATH};
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{Pid, pipe2};

use super::backlog::Backlog;
use super::destination::{Destination, STALL_TIMEOUT};
use super::helper::{Link, is_hung_up, poll_timeout, wait_for, wait_to_write};
use super::relay::{Flush, Notice};
use super::streams::Channel;
use super::sys;
use super::terminal::Mirror;
use crate::probe::sys::path_of;

const CHUNK: usize = 64 << 10;
/// Nothing announces that a terminal's modes have changed.
const TERMINAL_INTERVAL: Duration = Duration::from_millis(40);
/// A program gives its modes up just after its last output, and the next one starts soon after.
const INTERVAL_AFTER_OUTPUT: Duration = Duration::from_millis(1);
/// Nor does anything announce that a named pipe has a reader again, or that an enlarged one has drained.
const READER_INTERVAL: Duration = Duration::from_millis(10);

pub struct Pump<'a> {
    source: File,
    destination: Destination,
    is_named_pipe: bool,
    mirror: Option<Mirror>,
    backlog: Backlog,
    requests: Link<(), Flush>,
    /// The request to flush that is being served.
    flush: Option<Flush>,
    notify: &'a dyn Fn(Notice),
    /// The supervisor and the job, for whom the terminal is used.
    owners: [Pid; 2],
    is_enlarged: bool,
    /// How many bytes at the front of `source` have been delivered already.
    delivered_ahead: usize,
    last_output: Instant,
}

impl<'a> Pump<'a> {
    pub fn new(channel: Channel, requests: Link<(), Flush>, notify: &'a dyn Fn(Notice), owners: [Pid; 2]) -> Self {
        Self {
            source: channel.source,
            is_named_pipe: channel.destination.is_named_pipe(),
            destination: channel.destination,
            mirror: channel.mirror,
            backlog: Backlog::new(channel.tap),
            requests,
            flush: None,
            notify,
            owners,
            is_enlarged: false,
            delivered_ahead: 0,
            last_output: Instant::now(),
        }
    }

    /// Until the job or the reader has closed the stream.
    pub fn run(mut self) {
        let mut buffer = vec![0; CHUNK];
        while self.step(&mut buffer).is_continue() {}
        drop((self.source, self.destination, self.mirror));
        (self.notify)(Notice::Closed);
        self.backlog.hand_over();
        (self.notify)(Notice::Ended { has_skipped: self.backlog.has_skipped });
    }

    fn step(&mut self, buffer: &mut [u8]) -> ControlFlow<()> {
        let is_blocking_job = self.is_enlarged && self.reader_is_behind();
        self.wait(is_blocking_job);
        // Noticed before any write, so that the job's very next one fails.
        if !self.is_named_pipe && is_hung_up(&self.destination) {
            return Break(());
        }
        if self.has_flush_request() {
            self.flush(buffer)
        } else if is_blocking_job && !is_hung_up(&self.source) {
            self.copy_ahead(buffer)
        } else {
            self.copy(buffer).map_continue(drop)
        }
    }

    fn reader_is_behind(&mut self) -> bool {
        self.is_enlarged = !self.destination.shrink();
        // If other writers keep the enlarged pipe full, the job must get its turn too.
        self.is_enlarged && wait_to_write(&self.destination, Some(Duration::ZERO)) && !is_hung_up(&self.destination)
    }

    fn wait(&self, is_blocking_job: bool) {
        let output = if is_blocking_job { PollFlags::empty() } else { PollFlags::POLLIN };
        let mut polled =
            vec![PollFd::new(self.source.as_fd(), output), PollFd::new(self.requests.as_fd(), PollFlags::POLLIN)];
        polled.extend((!self.is_named_pipe).then(|| PollFd::new(self.destination.as_fd(), PollFlags::empty())));
        polled.extend((!self.backlog.is_empty()).then(|| PollFd::new(self.backlog.tap.as_fd(), PollFlags::POLLOUT)));
        let timeout = match &self.mirror {
            _ if self.flush.is_some() => Some(Duration::ZERO),
            Some(mirror) if mirror.is_altered() && self.last_output.elapsed() < TERMINAL_INTERVAL => {
                Some(INTERVAL_AFTER_OUTPUT)
            }
            Some(_) => Some(TERMINAL_INTERVAL),
            None => is_blocking_job.then_some(READER_INTERVAL),
        };
        let _ = poll(&mut polled, poll_timeout(timeout));
    }

    fn has_flush_request(&mut self) -> bool {
        if self.flush.is_none() {
            self.flush = self.requests.receive(Duration::ZERO).ok().flatten();
        }
        self.flush.is_some()
    }

    /// Passes on all that the job has written so far, but does not chase a daemon that keeps on writing.
    fn flush(&mut self, buffer: &mut [u8]) -> ControlFlow<()> {
        // A terminal counts only the first 4 KiB of what it holds.
        let uncounted = if self.mirror.is_some() { 2 * CHUNK } else { 0 };
        let (waiting, mut copied) = (rustix::io::ioctl_fionread(&self.source).unwrap_or(0) as usize + uncounted, 0);
        while copied <= waiting {
            match self.copy(buffer)? {
                0 => break,
                length => copied += length,
            }
        }
        self.answer_flush();
        Continue(())
    }

    fn answer_flush(&mut self) {
        let Some(flush) = self.flush.take() else { return };
        if flush == Flush::ToWatcherToo {
            self.backlog.hand_over();
        }
        (self.notify)(Notice::Flushed { has_skipped: self.backlog.has_skipped });
    }

    /// Returns how much it took from the job.
    fn copy(&mut self, buffer: &mut [u8]) -> ControlFlow<(), usize> {
        let read = match self.source.read(buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Continue(0),
            Ok(0) | Err(_) => Break(()),
            Ok(length) => Continue(length),
        };
        // After the read, so that modes set before this output apply to it.
        if let Some(mirror) = &mut self.mirror {
            mirror.update(self.owners, self.flush.is_some() || read.is_break());
            if mirror.copy_size() {
                (self.notify)(Notice::Resized);
            }
        }
        let length = read?;
        let delivered = self.delivered_ahead.min(length);
        self.delivered_ahead -= delivered;
        self.deliver(&buffer[delivered..length]).map_continue(|()| length)
    }

    /// Delivers what is new in the job's pipe, and leaves it there.
    fn copy_ahead(&mut self, buffer: &mut [u8]) -> ControlFlow<()> {
        let is_new =
            rustix::io::ioctl_fionread(&self.source).is_ok_and(|waiting| waiting > self.delivered_ahead as u64);
        let length = if is_new { peek(&self.source, buffer).unwrap_or(0) } else { 0 };
        let new = buffer.get(self.delivered_ahead..length).unwrap_or_default();
        self.delivered_ahead += new.len();
        self.deliver(new)
    }

    fn deliver(&mut self, mut bytes: &[u8]) -> ControlFlow<()> {
        self.backlog.add(bytes);
        if !bytes.is_empty() {
            self.last_output = Instant::now();
        }
        while let Err(error) = self.destination.write(&mut bytes, Some(STALL_TIMEOUT)) {
            match error.kind() {
                // A socket gets its extra room last, for the end of the output.
                ErrorKind::WouldBlock if self.destination.is_pipe() || self.has_flush_request() => {
                    self.destination.enlarge();
                    self.is_enlarged = self.destination.is_pipe();
                }
                ErrorKind::WouldBlock => {}
                ErrorKind::BrokenPipe if self.is_named_pipe => self.wait_for_reader().map_or(Break(()), Continue)?,
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => return Break(()),
                // A full disk may have room again later, and closing would kill the job.
                _ => break,
            }
        }
        Continue(())
    }

    /// Makes the job's writes fail until the named pipe has a reader again. Fails if the job closes
    /// the stream first. Closing as soon as the reader has left would not do: a write just after its
    /// return would kill the job.
    fn wait_for_reader(&mut self) -> io::Result<()> {
        // This kind of descriptor keeps the pipe, and is no reader of it.
        self.source = File::options().read(true).custom_flags(O_PATH).open(path_of(&self.source))?;
        (self.notify)(Notice::Closed);
        loop {
            wait_for(&[self.requests.as_fd()], Some(READER_INTERVAL));
            if self.has_flush_request() {
                self.answer_flush();
            }
            let source = File::options().read(true).custom_flags(O_NONBLOCK).open(path_of(&self.source))?;
            if !is_hung_up(&self.destination) {
                self.source = source;
                return Ok(());
            } else if is_hung_up(&source) {
                return Err(ErrorKind::BrokenPipe.into());
            }
        }
    }
}

/// Reads from a pipe without consuming.
fn peek(pipe: &File, buffer: &mut [u8]) -> io::Result<usize> {
    let (copy, input) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    sys::tee(pipe, &input, buffer.len());
    File::from(copy).read(buffer)
}
