//! One stream in the relay: writes to the reader and the watcher, and reports to the supervisor.
//!
//! Nothing here blocks, since a stalled stream must not delay the other.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use nix::unistd::Pid;

use super::copier::Copier;
use super::messages::{Flush, StreamEvent};
use super::watcher_queue::WatcherQueue;
use crate::run::launch::output::StreamEnds;

pub struct RelayedStream {
    /// `None` once the job or the reader has closed the stream.
    copier: Option<Copier>,
    queue: WatcherQueue,
    /// The flush in progress.
    flush: Option<Flush>,
}

impl RelayedStream {
    pub fn new(StreamEnds { source, destination, pty, tap, .. }: StreamEnds, supervisor_and_job: [Pid; 2]) -> Self {
        let copier = Some(Copier::new(source, destination, pty, supervisor_and_job));
        Self { copier, queue: WatcherQueue::new(tap), flush: None }
    }

    /// Adds the descriptors to poll, and returns the timeout for that poll.
    pub fn prepare_wait<'a>(&'a self, polled: &mut Vec<PollFd<'a>>) -> Option<Duration> {
        polled.extend((!self.queue.is_empty()).then(|| PollFd::new(self.queue.tap.as_fd(), PollFlags::POLLOUT)));
        self.copier.as_ref()?.prepare_wait(polled, self.flush.is_none())
    }

    /// Reads all that the job has written so far, and nothing more until that is delivered. So the flush ends even if a
    /// daemon keeps writing.
    pub fn start_flush(&mut self, flush: Flush) {
        self.flush = Some(flush);
        if let Some(copier) = &mut self.copier
            && (flush.is_last || copier.stalled_for().is_none())
        {
            copier.read_all(&mut self.queue);
        }
    }

    pub fn read_available(&mut self, notify: impl Fn(StreamEvent)) {
        if let Some(copier) = self.copier.as_mut().filter(|_| self.flush.is_none()) {
            copier.read_available(&mut self.queue);
            if copier.copy_window_size() {
                notify(StreamEvent::Resized);
            }
        }
    }

    /// Writes to the reader and the watcher. Returns false once the stream is closed and the watcher has all of it.
    pub fn deliver(&mut self, notify: impl Fn(StreamEvent)) -> bool {
        self.queue.write_available();
        if self.copier.take_if(|copier| !copier.deliver(self.flush.is_some())).is_some() {
            notify(StreamEvent::Closed);
        }
        let Some(copier) = &self.copier else {
            let has_ended = self.queue.is_drained();
            if has_ended {
                notify(StreamEvent::Ended { has_skipped: self.queue.has_skipped });
            }
            return !has_ended;
        };
        let waiting = copier.stalled_for();
        let is_done = |flush: &mut Flush| {
            waiting.is_none_or(|time| time >= flush.timeout) && (!flush.is_last || self.queue.is_drained())
        };
        if self.flush.take_if(is_done).is_some() {
            notify(StreamEvent::Flushed { has_skipped: self.queue.has_skipped, is_stalled: waiting.is_some() });
        }
        true
    }
}
