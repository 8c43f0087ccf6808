//! Copies one stream from the job to where the caller wanted it. The destination sets the pace, as
//! it would without shmwarden; the watcher never does.
//!
//! The job's own pipe accepts output that a stalled reader has no room for, which would be lost if
//! the relay were killed. So the reader's pipe is then enlarged and gets a copy of that output, which
//! also stays in the job's pipe, where it blocks the job until the reader has caught up.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags};
use nix::unistd::{Pid, pipe2};

use super::backlog::Backlog;
use super::destination::{Destination, STALL_TIMEOUT, pipe_size, set_pipe_size};
use super::helper::{is_hung_up, wait_to_write};
use super::sys;
use super::terminal::Mirror;

const CHUNK: usize = 64 << 10;
/// Nothing announces that an enlarged pipe has drained.
const DRAIN_INTERVAL: Duration = Duration::from_millis(10);

pub struct Transfer {
    source: File,
    destination: Destination,
    mirror: Option<Mirror>,
    owners: [Pid; 2],
    buffer: Vec<u8>,
    /// Taken from the job, and not delivered yet.
    pending: Vec<u8>,
    last_progress: Instant,
    has_source_ended: bool,
    /// The size of the job's pipe, if the destination is a pipe too.
    pipe_size: Option<i32>,
    is_enlarged: bool,
    is_blocking_job: bool,
    /// How many bytes at the front of `source` have been taken already.
    taken_ahead: usize,
}

impl Transfer {
    pub fn new(source: File, destination: Destination, mirror: Option<Mirror>, owners: [Pid; 2]) -> Self {
        Self {
            pipe_size: pipe_size(&destination),
            source,
            destination,
            mirror,
            owners,
            buffer: vec![0; CHUNK],
            // The job's limit on address space is the relay's too, and the backlog may use it up.
            pending: Vec::with_capacity(4 * CHUNK),
            last_progress: Instant::now(),
            has_source_ended: false,
            is_enlarged: false,
            is_blocking_job: false,
            taken_ahead: 0,
        }
    }

    /// For how long the reader has taken nothing of what waits for it.
    pub fn waiting_for(&self) -> Option<Duration> {
        (!self.pending.is_empty()).then(|| self.last_progress.elapsed())
    }

    /// Adds what to wait for, and returns for how long at most.
    pub fn prepare_wait<'a>(&'a self, polled: &mut Vec<PollFd<'a>>, takes_more: bool) -> Option<Duration> {
        let only_if = |wanted, events| if wanted { events } else { PollFlags::empty() };
        polled.push(PollFd::new(self.destination.as_fd(), only_if(!self.pending.is_empty(), PollFlags::POLLOUT)));
        if takes_more && self.pending.is_empty() {
            polled.push(PollFd::new(self.source.as_fd(), only_if(!self.is_blocking_job, PollFlags::POLLIN)));
        }
        match (&self.mirror, self.waiting_for()) {
            (Some(mirror), _) => Some(mirror.interval(self.last_progress.elapsed())),
            (None, Some(_)) => (!self.is_enlarged).then_some(STALL_TIMEOUT),
            (None, None) => self.is_blocking_job.then_some(DRAIN_INTERVAL),
        }
    }

    pub fn take(&mut self, backlog: &mut Backlog) {
        self.copy_pipe_size();
        if self.pending.is_empty() {
            self.is_enlarged &= self.pipe_size.is_some_and(|size| !self.destination.shrink(size));
            // If other writers keep the enlarged pipe full, the job must get its turn too.
            self.is_blocking_job = self.is_enlarged && wait_to_write(&self.destination, Some(Duration::ZERO));
            if self.is_blocking_job && !is_hung_up(&self.source) {
                self.take_ahead(backlog);
            } else {
                self.read(backlog);
            }
        }
        self.update_mirror(self.has_source_ended);
    }

    pub fn take_all(&mut self, backlog: &mut Backlog) {
        self.copy_pipe_size();
        // A terminal counts only the first 4 KiB of what it holds.
        let uncounted = if self.mirror.is_some() { 2 * CHUNK } else { 0 };
        let (waiting, mut taken) = (self.unread_bytes() + uncounted, 0);
        while taken <= waiting
            && let length @ 1.. = self.read(backlog)
        {
            taken += length;
        }
        self.update_mirror(true);
    }

    /// Returns whether the size has changed.
    pub fn copy_window_size(&self) -> bool {
        self.mirror.as_ref().is_some_and(Mirror::copy_size)
    }

    /// Writes what the reader has room for. Returns false once the job or the reader has closed the stream.
    pub fn deliver(&mut self, is_urgent: bool) -> bool {
        let mut rest = &self.pending[..];
        let result = self.destination.write(&mut rest, Some(Duration::ZERO));
        if self.pending.drain(..self.pending.len() - rest.len()).len() > 0 {
            self.last_progress = Instant::now();
        }
        match (result.map_err(|error| error.kind()), self.pipe_size) {
            (Err(ErrorKind::WouldBlock), Some(size)) if is_urgent || self.waiting_for() >= Some(STALL_TIMEOUT) => {
                self.destination.enlarge(size);
                self.is_enlarged = true;
            }
            (Ok(()) | Err(ErrorKind::WouldBlock), _) => {}
            // Closing for an error that may pass would kill the job.
            (Err(_), _) => self.pending.clear(),
        }
        // A reader's leaving is noticed without a write, so that the job's very next one fails.
        !(is_hung_up(&self.destination) || self.has_source_ended && self.pending.is_empty())
    }

    /// Returns how much it removed from the job's pipe or terminal.
    fn read(&mut self, backlog: &mut Backlog) -> usize {
        let length = match self.source.read(&mut self.buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return 0,
            result => result.unwrap_or(0),
        };
        self.has_source_ended = length == 0;
        let old = self.taken_ahead.min(length);
        self.taken_ahead -= old;
        self.queue(old..length, backlog);
        length
    }

    /// Takes what is new in the job's pipe, and leaves it there.
    fn take_ahead(&mut self, backlog: &mut Backlog) {
        let unread = self.unread_bytes();
        if unread > self.taken_ahead
            && let Some(size) = self.pipe_size
            && let Ok((copy, input)) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)
        {
            set_pipe_size(&input, size);
            sys::tee(&self.source, &input, unread);
            self.buffer.resize(unread.max(CHUNK), 0);
            let length = File::from(copy).read(&mut self.buffer).unwrap_or(0).max(self.taken_ahead);
            self.queue(self.taken_ahead..length, backlog);
            self.taken_ahead = length;
        }
    }

    fn queue(&mut self, part: std::ops::Range<usize>, backlog: &mut Backlog) {
        let new = &self.buffer[part];
        if self.pending.is_empty() {
            self.last_progress = Instant::now();
        }
        backlog.add(new);
        self.pending.extend_from_slice(new);
    }

    fn unread_bytes(&self) -> usize {
        rustix::io::ioctl_fionread(&self.source).unwrap_or(0) as usize
    }

    /// The job may resize its pipe, and count on the reader's having that size.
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

    /// After a read, so that modes set before that output apply to it.
    fn update_mirror(&mut self, at_end: bool) {
        if let Some(mirror) = &mut self.mirror {
            mirror.update(self.owners, at_end);
        }
    }
}
