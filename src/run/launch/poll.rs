//! Waits for descriptors with `poll`.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Sleeps until one of `sources` can be read, or for `timeout`. Returns whether one can be read.
pub fn wait_for(sources: &[BorrowedFd], timeout: Option<Duration>) -> bool {
    let mut polled: Vec<_> = sources.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    poll(&mut polled, poll_timeout(timeout)).is_ok_and(|ready| ready > 0)
}

/// Sleeps until `file` is writable or has no reader. Returns false if `timeout` ran out first.
pub fn wait_writable(file: impl AsFd, timeout: Option<Duration>) -> bool {
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], poll_timeout(timeout)) != Ok(0)
}

/// Whether the other end of a pipe, socket or terminal is closed.
pub fn is_hung_up(file: impl AsFd) -> bool {
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

/// Rounds up to a millisecond, since a timeout of zero would cause a busy loop.
pub fn poll_timeout(timeout: Option<Duration>) -> PollTimeout {
    timeout.map(|timeout| u16::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(u16::MAX)).into()
}
