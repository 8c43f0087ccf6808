//! One stream in the relay: its transfer to the reader, the watcher's copy, and what the supervisor
//! is told of both. Nothing here blocks, since a neglected stream must not hold up the other.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use nix::unistd::Pid;

use super::backlog::Backlog;
use super::relay::{Flush, Notice};
use super::streams::Channel;
use super::transfer::Transfer;

pub struct Pump {
    /// `None` once the job or the reader has closed the stream.
    transfer: Option<Transfer>,
    backlog: Backlog,
    /// The request that is being served.
    flush: Option<Flush>,
}

impl Pump {
    /// `owners` are the supervisor and the job, for whom the terminal is used.
    pub fn new(Channel { source, destination, mirror, tap, .. }: Channel, owners: [Pid; 2]) -> Self {
        let transfer = Some(Transfer::new(source, destination, mirror, owners));
        Self { transfer, backlog: Backlog::new(tap), flush: None }
    }

    /// Adds what to wait for, and returns for how long at most.
    pub fn prepare_wait<'a>(&'a self, polled: &mut Vec<PollFd<'a>>) -> Option<Duration> {
        polled.extend((!self.backlog.is_empty()).then(|| PollFd::new(self.backlog.tap.as_fd(), PollFlags::POLLOUT)));
        self.transfer.as_ref()?.prepare_wait(polled, self.flush.is_none())
    }

    /// Takes all that the job has written so far, and then nothing until that is passed on. So a daemon
    /// that keeps on writing is not chased.
    pub fn start_flush(&mut self, flush: Flush) {
        self.flush = Some(flush);
        if let Some(transfer) = &mut self.transfer
            && (flush.is_last || transfer.waiting_for().is_none())
        {
            transfer.take_all(&mut self.backlog);
        }
    }

    pub fn take(&mut self, notify: impl Fn(Notice)) {
        if let Some(transfer) = self.transfer.as_mut().filter(|_| self.flush.is_none()) {
            transfer.take(&mut self.backlog);
            if transfer.copy_window_size() {
                notify(Notice::Resized);
            }
        }
    }

    /// Returns false once the stream is closed and the watcher has had all of it.
    pub fn deliver(&mut self, notify: impl Fn(Notice)) -> bool {
        self.backlog.offer();
        if self.transfer.take_if(|transfer| !transfer.deliver(self.flush.is_some())).is_some() {
            notify(Notice::Closed);
        }
        let Some(transfer) = &self.transfer else {
            let has_ended = self.backlog.is_handed_over();
            if has_ended {
                notify(Notice::Ended { has_skipped: self.backlog.has_skipped });
            }
            return !has_ended;
        };
        let waiting = transfer.waiting_for();
        let is_done = |flush: &mut Flush| {
            waiting.is_none_or(|time| time >= flush.timeout) && (!flush.is_last || self.backlog.is_handed_over())
        };
        if self.flush.take_if(is_done).is_some() {
            notify(Notice::Flushed { has_skipped: self.backlog.has_skipped, is_stalled: waiting.is_some() });
        }
        true
    }
}
