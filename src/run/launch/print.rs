//! Prints shmwarden's own messages, even if the reader has stalled.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use super::output::destination::{Destination, STALL_TIMEOUT, pipe_size};
use super::poll::{wait_for, wait_writable};
use super::{WATCHER_NAME, descriptors, helper_process};

/// The longest that a message waits for a stalled reader before `run` carries on.
const PRINT_TIMEOUT: Duration = Duration::from_millis(500);

/// Writes `bytes` to `stream`. If the reader has stalled, a forked process writes the rest later. Because of that fork,
/// the caller must be single-threaded.
pub fn print(stream: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    let destination = Destination::new(stream.as_fd().try_clone_to_owned()?.into());
    let is_stalled =
        |result: &io::Result<()>| result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    let mut result = destination.write(&mut bytes, Some(STALL_TIMEOUT));
    if is_stalled(&result) {
        destination.enlarge(pipe_size(&destination).map_or(0, |size| size / 2));
        result = destination.write(&mut bytes, Some(PRINT_TIMEOUT));
    }
    if is_stalled(&result) { print_later(stream, bytes, None) } else { result }
}

/// Writes a short message, or drops it if the reader has stalled. It does not fork, since the job that this process is
/// about to execute would inherit the child.
pub fn print_before_exec(mut stream: impl AsFd + Write, bytes: &[u8]) {
    if wait_writable(&stream, Some(PRINT_TIMEOUT)) {
        let _ = stream.write_all(bytes);
    }
}

/// Forks a process that waits for end of file on the pipe `after`, and then writes `bytes` to `stream`.
pub fn print_later(stream: impl AsFd, mut bytes: &[u8], after: Option<&File>) -> io::Result<()> {
    let destination = Destination::new(stream.as_fd().try_clone_to_owned()?.into());
    let keep: Vec<_> =
        after.map(File::as_fd).into_iter().chain([destination.as_fd()]).map(|fd| fd.as_raw_fd()).collect();
    let work = || {
        helper_process::become_helper(WATCHER_NAME, &keep);
        descriptors::close_stderr();
        if let Some(mut pipe) = after {
            while io::copy(&mut pipe, &mut io::sink()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                wait_for(&[pipe.as_fd()], None);
            }
        }
        let _ = destination.write(&mut bytes, None);
    };
    helper_process::fork(work).map(drop)
}
