//! Which signals the job still needs to be sent.
//!
//! The job shares the supervisor's process group, so it gets the terminal's signals directly, and
//! also those that a launcher sends to a whole group or cgroup. A second SIGINT or SIGTERM often
//! means "skip the checkpoint", so only what came to the supervisor alone is passed on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::libc::{SI_KERNEL, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp, getppid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    pub signal: i32,
    /// 0 for the kernel, and for a process outside this PID namespace.
    pub sender: i32,
    pub from_kernel: bool,
}

impl Arrival {
    pub fn is_from_terminal(self) -> bool {
        self.from_kernel && matches!(self.signal, SIGINT | SIGQUIT | SIGTSTP | SIGTTIN | SIGTTOU | SIGWINCH)
    }

    /// Who would have had this signal without shmwarden, and has not: a process, or a group as a
    /// negative number.
    pub fn owed_to(self, job: Pid, went_to_group: bool) -> Option<Pid> {
        if went_to_group {
            own_group_of(job).map(|group| Pid::from_raw(-group.as_raw()))
        } else if self.sender == job.as_raw() {
            // The job meant its parent.
            Some(getppid()).filter(|parent| parent.as_raw() > 1)
        } else {
            Some(job)
        }
    }
}

/// The group that the job has made for itself, as `timeout` does, if that would have been the very
/// group that the supervisor leads in its place.
pub fn own_group_of(job: Pid) -> Option<Pid> {
    (getpgrp() == Pid::this() && getpgid(Some(job)) == Ok(job)).then_some(job)
}

/// The signals that have arrived and were not read yet. All must be blocked.
pub struct Signals(SignalFd);

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self(SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }
}

impl Iterator for Signals {
    type Item = Arrival;

    fn next(&mut self) -> Option<Arrival> {
        let info = self.0.read_signal().ok()??;
        Some(Arrival {
            signal: info.ssi_signo as i32,
            sender: info.ssi_pid as i32,
            from_kernel: info.ssi_code == SI_KERNEL,
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
