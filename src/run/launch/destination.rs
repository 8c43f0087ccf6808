//! Writes to the caller's standard output or error without being held up by a stalled reader.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{O_NONBLOCK, PIPE_BUF};
use nix::sys::socket::{MsgFlags, send};

use super::helper::{self, wait_for, wait_to_write};
use super::{WATCHER_NAME, job, sys, terminal};
use crate::probe::sys::path_of;

/// A reader that takes nothing for this long has stalled.
pub const STALL_TIMEOUT: Duration = Duration::from_millis(20);
pub const PRINT_TIMEOUT: Duration = Duration::from_millis(500);
/// A terminal that has room takes about this much without blocking.
const TERMINAL_PIECE: usize = 256;

pub struct Destination {
    file: File,
    kind: Kind,
}

enum Kind {
    Nonblocking,
    Socket,
    /// When it has room, it takes this many bytes without blocking.
    Blocking(usize),
}

impl Destination {
    pub fn new(file: File) -> Self {
        // The caller's open file is shared, so its flags must stay. Another user's cannot be reopened.
        let (own, kind) = if file.is_terminal() {
            (terminal::reopen(&file), Kind::Blocking(TERMINAL_PIECE))
        } else if pipe_size(&file).is_some() {
            let reopen = || File::options().write(true).custom_flags(O_NONBLOCK).open(path_of(&file)).ok();
            (sys::is_plain_output(file.as_raw_fd()).then(reopen).flatten(), Kind::Blocking(PIPE_BUF))
        } else if file.metadata().is_ok_and(|facts| facts.file_type().is_socket()) {
            (None, Kind::Socket)
        } else {
            (None, Kind::Blocking(usize::MAX))
        };
        own.map_or(Self { file, kind }, |file| Self { file, kind: Kind::Nonblocking })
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
            Kind::Nonblocking => file.write(whole_lines(bytes)),
            Kind::Blocking(_) if !wait_to_write(file, Some(Duration::ZERO)) => Err(ErrorKind::WouldBlock.into()),
            Kind::Blocking(length) if bytes.len() <= length => file.write(bytes),
            Kind::Blocking(length) => file.write(&bytes[..whole_lines(bytes).len().min(length)]),
        }
    }

    /// Enlarges a pipe whose own size is `size`, as far as the kernel allows.
    pub fn enlarge(&self, size: i32) {
        let wanted = enlarged(size);
        for size in [wanted, wanted / 2] {
            if pipe_size(self).is_some_and(|now| now < size) {
                set_pipe_size(self, size);
            }
        }
    }

    /// Undoes that, unless somebody has enlarged the pipe further. Returns false if it still holds too much.
    pub fn shrink(&self, size: i32) -> bool {
        pipe_size(self) > Some(enlarged(size)) || fcntl(self, FcntlArg::F_SETPIPE_SZ(size)) != Err(Errno::EBUSY)
    }
}

/// Holds a full pipe of `size` bytes, all that can be on its way to it, and a report.
fn enlarged(size: i32) -> i32 {
    size.saturating_mul(4).max(512 << 10)
}

/// `None` if it is no pipe.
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

/// Writes shmwarden's own words. What a stalled reader has no room for is left to a process that
/// waits for it, so the caller must have started no thread.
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
