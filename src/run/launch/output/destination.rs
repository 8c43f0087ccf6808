//! Writes to the launcher's standard output or error without blocking on a stalled reader.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{O_NONBLOCK, PIPE_BUF};
use nix::sys::socket::{MsgFlags, send};

use super::pseudo_terminal;
use crate::probe::sys::path_of;
use crate::run::launch::poll::wait_writable;
use crate::run::launch::sys;

/// A reader that reads nothing for this long counts as stalled.
pub const STALL_TIMEOUT: Duration = Duration::from_millis(20);
/// A terminal that polls as writable accepts about this much without blocking.
const TERMINAL_WRITE_BYTES: usize = 256;

pub struct Destination {
    file: File,
    kind: Kind,
}

enum Kind {
    Nonblocking,
    Socket,
    /// When the file polls as writable, it accepts this many bytes without blocking.
    Blocking(usize),
}

impl Destination {
    pub fn new(file: File) -> Self {
        // The open file is shared with the launcher, so O_NONBLOCK can be set only on a reopened copy. Reopening fails
        // for another user's file.
        let (reopened, kind) = if file.is_terminal() {
            (pseudo_terminal::reopen(&file), Kind::Blocking(TERMINAL_WRITE_BYTES))
        } else if pipe_size(&file).is_some() {
            let reopen = || File::options().write(true).custom_flags(O_NONBLOCK).open(path_of(&file)).ok();
            (sys::is_plain_output(file.as_raw_fd()).then(reopen).flatten(), Kind::Blocking(PIPE_BUF))
        } else if file.metadata().is_ok_and(|metadata| metadata.file_type().is_socket()) {
            (None, Kind::Socket)
        } else {
            (None, Kind::Blocking(usize::MAX))
        };
        reopened.map_or(Self { file, kind }, |file| Self { file, kind: Kind::Nonblocking })
    }

    /// Advances `bytes` past what was written. Fails with `WouldBlock` if the reader reads nothing for `timeout`.
    pub fn write(&self, bytes: &mut &[u8], timeout: Option<Duration>) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.write_once(bytes) {
                Ok(length) => *bytes = &bytes[length..],
                Err(error) if error.kind() == ErrorKind::WouldBlock && wait_writable(&self.file, timeout) => {}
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
            Kind::Nonblocking => file.write(whole_lines(bytes)),
            Kind::Blocking(_) if !wait_writable(file, Some(Duration::ZERO)) => Err(ErrorKind::WouldBlock.into()),
            Kind::Blocking(length) if bytes.len() <= length => file.write(bytes),
            Kind::Blocking(length) => file.write(&bytes[..whole_lines(bytes).len().min(length)]),
        }
    }

    /// Enlarges a pipe whose normal size is `size`, as far as the kernel allows.
    pub fn enlarge(&self, size: i32) {
        let wanted = enlarged(size);
        for size in [wanted, wanted / 2] {
            if pipe_size(self).is_some_and(|now| now < size) {
                set_pipe_size(self, size);
            }
        }
    }

    /// Undoes `enlarge`, unless another process has enlarged the pipe further. Returns false if the pipe is too full.
    pub fn shrink(&self, size: i32) -> bool {
        pipe_size(self) > Some(enlarged(size)) || fcntl(self, FcntlArg::F_SETPIPE_SZ(size)) != Err(Errno::EBUSY)
    }
}

/// The enlarged size of a pipe whose normal size is `size`. It must hold what is already in the pipe, the job's output
/// that has not been copied yet, and shmwarden's own report.
fn enlarged(size: i32) -> i32 {
    size.saturating_mul(4).max(512 << 10)
}

/// `None` if the file is not a pipe.
pub fn pipe_size(pipe: impl AsFd) -> Option<i32> {
    fcntl(pipe, FcntlArg::F_GETPIPE_SZ).ok()
}

pub fn set_pipe_size(pipe: impl AsFd, size: i32) {
    let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(size));
}

impl AsFd for Destination {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// The whole lines that fit in one atomic write, so that jobs that share a pipe do not split each other's lines.
/// Returns all of `bytes` if they fit, or if the first line does not.
fn whole_lines(bytes: &[u8]) -> &[u8] {
    match bytes.get(..PIPE_BUF).and_then(|piece| memchr::memrchr(b'\n', piece)) {
        Some(newline) if bytes.len() > PIPE_BUF => &bytes[..=newline],
        _ => bytes,
    }
}
