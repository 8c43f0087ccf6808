//! Reads blocked signals from a signalfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::libc::{SI_KERNEL, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReceivedSignal {
    pub signal: i32,
    /// The sender's pid. It is 0 for the kernel, and for a process outside this PID namespace.
    pub sender: i32,
    pub from_kernel: bool,
}

impl ReceivedSignal {
    /// Whether a terminal sent the signal. If so, every process of the foreground process group received it.
    pub fn is_from_terminal(self) -> bool {
        self.from_kernel && matches!(self.signal, SIGINT | SIGQUIT | SIGTSTP | SIGTTIN | SIGTTOU | SIGWINCH)
    }

    pub fn is_stop(self) -> bool {
        matches!(self.signal, SIGTSTP | SIGTTIN | SIGTTOU)
    }
}

/// Iterates over the pending signals without waiting. All signals must be blocked.
pub struct SignalReader(SignalFd);

impl SignalReader {
    pub fn new() -> io::Result<Self> {
        Ok(Self(SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }
}

impl Iterator for SignalReader {
    type Item = ReceivedSignal;

    fn next(&mut self) -> Option<ReceivedSignal> {
        let info = self.0.read_signal().ok()??;
        Some(ReceivedSignal {
            signal: info.ssi_signo as i32,
            sender: info.ssi_pid as i32,
            from_kernel: info.ssi_code == SI_KERNEL,
        })
    }
}

impl AsFd for SignalReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
