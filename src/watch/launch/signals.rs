//! Which signals the job still needs to be sent.
//!
//! The job shares the supervisor's process group, so it gets the terminal's signals directly, and
//! also those that a launcher sends to a whole group, cgroup or process tree. A second SIGINT or
//! SIGTERM often means "skip the checkpoint", so only what missed the job is passed on. The signal
//! monitor tells which that is: it has the job's group, cgroup and parent, and gets what the job gets.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::libc::{SI_KERNEL, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp};
use serde::{Deserialize, Serialize};

use super::helper::{HELPER_TIMEOUT, Helper, Link, wait_for};
use super::stop_and_kill::is_stopped;

pub const MONITOR_NAME: &str = "signal-monitor";
/// A signal that the supervisor has not asked about by then did not go to the supervisor.
const MAX_SIGNAL_AGE: Duration = Duration::from_secs(5);
const MAX_SIGNALS: usize = 1024;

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

    pub fn is_stop(self) -> bool {
        matches!(self.signal, SIGTSTP | SIGTTIN | SIGTTOU)
    }

    /// Who would have had this signal without shmwarden, and has not: a process, or a group as a
    /// negative number. If the monitor does not answer, a signal twice is better than none.
    pub fn owed_to(self, job: Pid, monitor: &Monitor) -> Option<Pid> {
        if self.is_from_terminal() || self.reached(monitor) == Some(true) {
            own_group_of(job).map(|group| Pid::from_raw(-group.as_raw()))
        } else {
            Some(job)
        }
    }

    /// Whether the monitor has had this signal too. It says so once for each that it had.
    pub fn reached(self, monitor: &Monitor) -> Option<bool> {
        monitor.link.send(self);
        // A late answer to an earlier question may come first.
        std::iter::from_fn(|| monitor.link.receive(HELPER_TIMEOUT).ok()?)
            .find_map(|(asked, reached)| (asked == self).then_some(reached))
    }
}

/// The group that the job has made for itself, as `timeout` does, if that would have been the very
/// group that the supervisor leads in its place.
pub fn own_group_of(job: Pid) -> Option<Pid> {
    (getpgrp() == Pid::this() && getpgid(Some(job)) == Ok(job)).then_some(job)
}

pub type Monitor = Helper<Arrival, (Arrival, bool)>;

/// The work of the signal monitor, until the supervisor is gone.
pub fn monitor(link: &Link<(Arrival, bool), Arrival>, supervisor: Pid) {
    let Ok(mut signals) = Signals::new() else { return };
    let mut received: Vec<(Arrival, Instant)> = Vec::new();
    loop {
        wait_for(&[link.as_fd(), signals.as_fd()], (!received.is_empty()).then_some(MAX_SIGNAL_AGE / 5));
        let Ok(question) = link.receive(Duration::ZERO) else { return };
        let now = Instant::now();
        if is_stopped(supervisor) {
            // It cannot ask.
            received.iter_mut().for_each(|(_, time)| *time = now);
        }
        received.retain(|(_, time)| now - *time < MAX_SIGNAL_AGE);
        received.extend(signals.by_ref().map(|arrival| (arrival, now)));
        received.drain(..received.len().saturating_sub(MAX_SIGNALS));
        if let Some(asked) = question {
            let found = received.iter().position(|(arrival, _)| *arrival == asked);
            link.send((asked, found.map(|index| received.remove(index)).is_some()));
        }
    }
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
