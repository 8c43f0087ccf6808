//! Copies one stream from the job to its destination. A slow reader slows the job, as it would without shmwarden. A
//! slow watcher never does.
//!
//! When the reader stalls, the job's pipe still accepts output, which would be lost if the relay were killed. So the
//! relay enlarges the reader's pipe and copies that output there with `tee`. The output also stays in the job's pipe,
//! where it blocks the job until the reader has caught up.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags};
use nix::unistd::{Pid, pipe2};

use super::watcher_queue::WatcherQueue;
use crate::run::launch::output::destination::{Destination, STALL_TIMEOUT, pipe_size, set_pipe_size};
use crate::run::launch::output::pseudo_terminal::PseudoTerminal;
use crate::run::launch::poll::{is_hung_up, wait_writable};
use crate::run::launch::sys;

/// The default size of a pipe.
const CHUNK_BYTES: usize = 64 << 10;
/// The kernel has no event for an enlarged pipe that has drained, so the relay polls.
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub struct Copier {
    source: File,
    destination: Destination,
    pty: Option<PseudoTerminal>,
    supervisor_and_job: [Pid; 2],
    buffer: Vec<u8>,
    /// Read from the job, but not delivered yet.
    pending: Vec<u8>,
    last_progress: Instant,
    has_source_ended: bool,
    /// The size of the job's pipe, if the destination is a pipe too.
    pipe_size: Option<i32>,
    /// Whether the reader's pipe is enlarged.
    is_enlarged: bool,
    /// Whether output is left in the job's pipe, so that the job blocks until the reader catches up.
    is_blocking_job: bool,
    /// How many bytes at the front of `source` were already copied by `peek`.
    peeked_bytes: usize,
}

impl Copier {
    pub fn new(
        source: File,
        destination: Destination,
        pty: Option<PseudoTerminal>,
        supervisor_and_job: [Pid; 2],
    ) -> Self {
        Self {
            pipe_size: pipe_size(&destination),
            source,
            destination,
            pty,
            supervisor_and_job,
            buffer: vec![0; CHUNK_BYTES],
            // Reserved now: the relay has the job's limit on address space, and the watcher's queue may use it up.
            pending: Vec::with_capacity(4 * CHUNK_BYTES),
            last_progress: Instant::now(),
            has_source_ended: false,
            is_enlarged: false,
            is_blocking_job: false,
            peeked_bytes: 0,
        }
    }

    /// How long the reader has read nothing. `None` if no output is pending.
    pub fn stalled_for(&self) -> Option<Duration> {
        (!self.pending.is_empty()).then(|| self.last_progress.elapsed())
    }

    /// Adds the descriptors to poll, and returns the timeout for that poll.
    pub fn prepare_wait<'a>(&'a self, polled: &mut Vec<PollFd<'a>>, may_read: bool) -> Option<Duration> {
        let only_if = |wanted, events| if wanted { events } else { PollFlags::empty() };
        polled.push(PollFd::new(self.destination.as_fd(), only_if(!self.pending.is_empty(), PollFlags::POLLOUT)));
        if may_read && self.pending.is_empty() {
            polled.push(PollFd::new(self.source.as_fd(), only_if(!self.is_blocking_job, PollFlags::POLLIN)));
        }
        match (&self.pty, self.stalled_for()) {
            (Some(pty), _) => Some(pty.interval(self.last_progress.elapsed())),
            (None, Some(_)) => (!self.is_enlarged).then_some(STALL_TIMEOUT),
            (None, None) => self.is_blocking_job.then_some(DRAIN_CHECK_INTERVAL),
        }
    }

    pub fn read_available(&mut self, queue: &mut WatcherQueue) {
        self.copy_pipe_size();
        if self.pending.is_empty() {
            self.is_enlarged &= self.pipe_size.is_some_and(|size| !self.destination.shrink(size));
            // Do not block the job while the enlarged pipe is full: other writers could keep it full forever.
            self.is_blocking_job = self.is_enlarged && wait_writable(&self.destination, Some(Duration::ZERO));
            if self.is_blocking_job && !is_hung_up(&self.source) {
                self.peek(queue);
            } else {
                self.read(queue);
            }
        }
        self.update_pty(self.has_source_ended);
    }

    pub fn read_all(&mut self, queue: &mut WatcherQueue) {
        self.copy_pipe_size();
        // FIONREAD counts only the first 4 KiB in a terminal.
        let uncounted = if self.pty.is_some() { 2 * CHUNK_BYTES } else { 0 };
        let (waiting, mut taken) = (self.unread_bytes() + uncounted, 0);
        while taken <= waiting
            && let length @ 1.. = self.read(queue)
        {
            taken += length;
        }
        self.update_pty(true);
    }

    /// Copies the real terminal's window size to the pty. Returns whether the size has changed.
    pub fn copy_window_size(&self) -> bool {
        self.pty.as_ref().is_some_and(PseudoTerminal::copy_size)
    }

    /// Writes what the reader has room for. Returns false once the job or the reader has closed the stream.
    pub fn deliver(&mut self, is_urgent: bool) -> bool {
        let mut rest = &self.pending[..];
        let result = self.destination.write(&mut rest, Some(Duration::ZERO));
        if self.pending.drain(..self.pending.len() - rest.len()).len() > 0 {
            self.last_progress = Instant::now();
        }
        match (result.map_err(|error| error.kind()), self.pipe_size) {
            (Err(ErrorKind::WouldBlock), Some(size)) if is_urgent || self.stalled_for() >= Some(STALL_TIMEOUT) => {
                self.destination.enlarge(size);
                self.is_enlarged = true;
            }
            (Ok(()) | Err(ErrorKind::WouldBlock), _) => {}
            // The error may be temporary, and closing the stream would kill the job with SIGPIPE.
            (Err(_), _) => self.pending.clear(),
        }
        // A closed reader is detected without a write, so that the job's very next write fails.
        !(is_hung_up(&self.destination) || self.has_source_ended && self.pending.is_empty())
    }

    /// Returns how many bytes it read from the job's pipe or terminal.
    fn read(&mut self, queue: &mut WatcherQueue) -> usize {
        let length = match self.source.read(&mut self.buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return 0,
            result => result.unwrap_or(0),
        };
        self.has_source_ended = length == 0;
        let old = self.peeked_bytes.min(length);
        self.peeked_bytes -= old;
        self.enqueue(old..length, queue);
        length
    }

    /// Copies the new bytes in the job's pipe, without removing them.
    fn peek(&mut self, queue: &mut WatcherQueue) {
        let unread = self.unread_bytes();
        if unread > self.peeked_bytes
            && let Some(size) = self.pipe_size
            && let Ok((copy, input)) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)
        {
            set_pipe_size(&input, size);
            sys::tee(&self.source, &input, unread);
            self.buffer.resize(unread.max(CHUNK_BYTES), 0);
            let length = File::from(copy).read(&mut self.buffer).unwrap_or(0).max(self.peeked_bytes);
            self.enqueue(self.peeked_bytes..length, queue);
            self.peeked_bytes = length;
        }
    }

    fn enqueue(&mut self, part: std::ops::Range<usize>, queue: &mut WatcherQueue) {
        let new = &self.buffer[part];
        if self.pending.is_empty() {
            self.last_progress = Instant::now();
        }
        queue.add(new);
        self.pending.extend_from_slice(new);
    }

    fn unread_bytes(&self) -> usize {
        rustix::io::ioctl_fionread(&self.source).unwrap_or(0) as usize
    }

    /// The job may resize its pipe, and then expects the reader's pipe to have that size.
    fn copy_pipe_size(&mut self) {
        if let Some((old, new)) = self.pipe_size.zip(pipe_size(&self.source))
            && old != new
        {
            self.pipe_size = Some(new);
            if new > old && pipe_size(&self.destination) < Some(new) {
                set_pipe_size(&self.destination, new);
            }
        }
    }

    /// Called after a read, so that modes which the job set before that output apply to it.
    fn update_pty(&mut self, at_end: bool) {
        if let Some(pty) = &mut self.pty {
            pty.update(self.supervisor_and_job, at_end);
        }
    }
}
