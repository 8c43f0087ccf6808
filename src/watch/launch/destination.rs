//! Writes to the caller's standard output or error without being held up by a stalled reader.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{O_NONBLOCK, PIPE_BUF};
use nix::sys::socket::{MsgFlags, getsockopt, send, setsockopt, sockopt};

use super::helper::{self, wait_for, wait_to_write};
use super::{WATCHER_NAME, job, sys};
use crate::probe::sys::path_of;

/// A reader that takes nothing for this long has stalled.
pub const STALL_TIMEOUT: Duration = Duration::from_millis(20);
/// Holds a full pipe, all that can be on its way to it, and a report.
const ENLARGED_BYTES: usize = 512 << 10;
pub const PRINT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Destination {
    file: File,
    kind: Kind,
}

enum Kind {
    Pipe { first_size: i32, nonblocking: bool },
    Socket,
    Other,
}

impl Destination {
    pub fn new(mut file: File) -> Self {
        let kind = if let Ok(first_size) = fcntl(&file, FcntlArg::F_GETPIPE_SZ) {
            // The caller's open file is shared, so its flags must stay. Another user's pipe cannot be reopened.
            let reopen = || File::options().write(true).custom_flags(O_NONBLOCK).open(path_of(&file)).ok();
            let own = sys::is_write_only(file.as_raw_fd()).then(reopen).flatten();
            Kind::Pipe { first_size, nonblocking: own.map(|own| file = own).is_some() }
        } else if file.metadata().is_ok_and(|facts| facts.file_type().is_socket()) {
            Kind::Socket
        } else {
            Kind::Other
        };
        Self { file, kind }
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self.kind, Kind::Pipe { .. })
    }

    /// Such a pipe can get another reader after the last one has left.
    pub fn is_named_pipe(&self) -> bool {
        self.is_pipe() && std::fs::read_link(path_of(&self.file)).is_ok_and(|target| target.is_absolute())
    }

    /// Advances `bytes` past what it writes. Fails with `WouldBlock` if nothing is taken for `timeout`.
    pub fn write(&self, bytes: &mut &[u8], timeout: Option<Duration>) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.write_once(bytes) {
                Ok(length) => *bytes = &bytes[length..],
                Err(error) if error.kind() == ErrorKind::WouldBlock && wait_to_write(&self.file, timeout) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn write_once(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut file = &self.file;
        match self.kind {
            Kind::Socket => Ok(send(file.as_raw_fd(), bytes, MsgFlags::MSG_DONTWAIT)?),
            Kind::Pipe { nonblocking: true, .. } => file.write(whole_lines(bytes)),
            _ if !wait_to_write(file, Some(Duration::ZERO)) => Err(ErrorKind::WouldBlock.into()),
            // A pipe that has room takes this much without blocking.
            Kind::Pipe { .. } => file.write(&bytes[..whole_lines(bytes).len().min(PIPE_BUF)]),
            Kind::Other => file.write(bytes),
        }
    }

    /// Enlarges the buffer of a pipe or socket, as far as the kernel allows.
    pub fn enlarge(&self) {
        match self.kind {
            Kind::Pipe { first_size, .. } => {
                let _ =
                    fcntl(&self.file, FcntlArg::F_SETPIPE_SZ(first_size.saturating_mul(2).max(ENLARGED_BYTES as i32)));
            }
            Kind::Socket if getsockopt(&self.file, sockopt::SndBuf).is_ok_and(|size| size < ENLARGED_BYTES / 2) => {
                let _ = setsockopt(&self.file, sockopt::SndBuf, &ENLARGED_BYTES);
            }
            _ => {}
        }
    }

    /// Gives a pipe its first size again. Returns false if it still holds more than that.
    pub fn shrink(&self) -> bool {
        let Kind::Pipe { first_size, .. } = self.kind else { return true };
        fcntl(&self.file, FcntlArg::F_SETPIPE_SZ(first_size)) != Err(Errno::EBUSY)
    }
}

impl AsFd for Destination {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Writes shmwarden's own words. What a stalled reader has no room for is left to a process that
/// waits for it, so the caller must have started no thread.
pub fn print(stream: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    let destination = Destination::new(stream.as_fd().try_clone_to_owned()?.into());
    let is_stalled =
        |result: &io::Result<()>| result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    let mut result = destination.write(&mut bytes, Some(STALL_TIMEOUT));
    if is_stalled(&result) {
        destination.enlarge();
        result = destination.write(&mut bytes, Some(PRINT_TIMEOUT));
    }
    if is_stalled(&result) { print_later(stream, bytes, None) } else { result }
}

/// Forks a process that waits for the end of the pipe `after`, and then for the reader of `stream`.
pub fn print_later(stream: impl AsFd, mut bytes: &[u8], after: Option<&File>) -> io::Result<()> {
    let destination = Destination::new(stream.as_fd().try_clone_to_owned()?.into());
    let keep: Vec<_> = after.into_iter().chain([&destination.file]).map(AsRawFd::as_raw_fd).collect();
    let work = || {
        helper::become_helper(WATCHER_NAME, &keep);
        job::close([], &[2]);
        if let Some(mut pipe) = after {
            while io::copy(&mut pipe, &mut io::sink()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                wait_for(&[pipe.as_fd()], None);
            }
        }
        let _ = destination.write(&mut bytes, None);
    };
    helper::fork(work).map(drop)
}

/// As many whole lines as a pipe takes in one piece, so that ranks which share it do not cut into
/// each other's lines.
fn whole_lines(bytes: &[u8]) -> &[u8] {
    match bytes.get(..PIPE_BUF).and_then(|piece| memchr::memrchr(b'\n', piece)) {
        Some(newline) if bytes.len() > PIPE_BUF => &bytes[..=newline],
        _ => bytes,
    }
}
