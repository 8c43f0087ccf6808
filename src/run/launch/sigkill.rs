//! Forwards SIGKILL, which the supervisor cannot catch.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::SIGKILL;
use nix::unistd::{Pid, pipe2};

use super::sys;

/// A pipe that makes the kernel kill a process or group when the last process that holds the pipe drops it or dies. The
/// kill happens before that process's parent learns of the death, and cannot hit a reused pid.
pub struct KillOnClose([OwnedFd; 2]);

impl KillOnClose {
    /// A negative `target` is a process group.
    pub fn new(target: Pid) -> io::Result<Self> {
        let ends: [OwnedFd; 2] = pipe2(OFlag::O_CLOEXEC)?.into();
        // Whichever end closes first, the other one sends its signal.
        for end in &ends {
            sys::set_io_signal(end, target, SIGKILL)?;
            fcntl(end, FcntlArg::F_SETFL(OFlag::O_ASYNC))?;
        }
        Ok(Self(ends))
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        self.0.each_ref().map(AsRawFd::as_raw_fd)
    }

    /// Cancels the kill for all processes that hold the pipe.
    pub fn cancel(&self) {
        for end in &self.0 {
            let _ = fcntl(end, FcntlArg::F_SETFL(OFlag::empty()));
        }
    }
}
