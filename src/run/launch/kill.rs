//! Passes on SIGKILL, which the supervisor cannot catch.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::SIGKILL;
use nix::unistd::{Pid, pipe2};

use super::sys;

/// Has the kernel kill a process or group when the last process that holds this drops it or dies.
/// That happens before the holder's parent learns of its death, and cannot hit a reused pid.
pub struct KillOnClose([OwnedFd; 2]);

impl KillOnClose {
    /// A group has a negative number.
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

    /// For every holder.
    pub fn cancel(&self) {
        for end in &self.0 {
            let _ = fcntl(end, FcntlArg::F_SETFL(OFlag::empty()));
        }
    }
}
