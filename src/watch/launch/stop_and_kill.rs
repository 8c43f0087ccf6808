//! Passes on the two signals that the supervisor cannot catch. This runs in the relay, which is
//! outside the job's process group and sees what has become of the supervisor.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::libc::{SIGCONT, SIGKILL, SIGSTOP};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::helper::{HELPER_TIMEOUT, Link};
use super::sys;
use crate::probe::proc::ProcessFolder;

/// Only a parent is told that a process has stopped.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct StopAndKill {
    supervisor: Pid,
    /// Then a process group that the job makes for itself stands for the supervisor's.
    leads_group: bool,
    job: Pid,
    /// The signal monitor. What happens to it too was sent to the whole group.
    monitor: Pid,
    /// The monitor sends a message here if it outlives the supervisor.
    survival: Link<(), bool>,
    /// The process or group that a SIGSTOP was passed on to.
    stopped: Option<Pid>,
    /// Whether the job has been seen stopped since the supervisor stopped.
    job_was_stopped: bool,
}

impl StopAndKill {
    /// For the supervisor to call.
    pub fn new(job: Pid, monitor: Pid, survival: Link<(), bool>) -> Self {
        let supervisor = Pid::this();
        let leads_group = getpgrp() == supervisor;
        Self { supervisor, leads_group, job, monitor, survival, stopped: None, job_was_stopped: false }
    }

    /// Stops the job if the supervisor is stopped, and continues the supervisor if only the job was continued.
    pub fn poll(&mut self) {
        if state(self.supervisor) != Some(b'T') {
            return;
        }
        let job_is_stopped = is_stopped(self.job);
        if self.job_was_stopped && !job_is_stopped {
            return sys::send(self.supervisor, SIGCONT);
        }
        self.job_was_stopped = job_is_stopped;
        if self.stopped.is_none() {
            let has_own_group = self.leads_group && getpgid(Some(self.job)) == Ok(self.job);
            let group = (has_own_group && state(self.monitor) == Some(b'T')).then(|| self.own_group());
            self.stopped = group.or((!job_is_stopped).then_some(self.job)).inspect(|&to| sys::send(to, SIGSTOP));
        }
    }

    /// The supervisor stops because the job has.
    pub fn note_stop(&mut self) {
        self.job_was_stopped = true;
    }

    /// Continues `target`, and whatever was stopped from here.
    pub fn pass_continue_on(&mut self, target: Option<Pid>) {
        self.job_was_stopped = false;
        // A group has a negative number, and includes the job.
        if let Some(target) = target.into_iter().chain(self.stopped.take()).min() {
            sys::send(target, SIGCONT);
        }
    }

    /// The supervisor has died before the job.
    pub fn pass_kill_on(self) {
        sys::send(self.job, SIGKILL);
        if self.leads_group && self.survival.receive(HELPER_TIMEOUT).is_err() {
            sys::send(self.own_group(), SIGKILL);
        }
    }

    /// It exists only if the job has made it.
    fn own_group(&self) -> Pid {
        Pid::from_raw(-self.job.as_raw())
    }
}

impl AsRawFd for StopAndKill {
    fn as_raw_fd(&self) -> RawFd {
        self.survival.as_raw_fd()
    }
}

/// A process that /proc hides counts as stopped, and one that has ended does not.
pub fn is_stopped(pid: Pid) -> bool {
    let is_hidden = || !std::path::Path::new(&format!("/proc/{pid}/stat")).exists() && getpgid(Some(pid)).is_ok();
    state(pid).map_or_else(is_hidden, |state| matches!(state, b'T' | b't'))
}

fn state(pid: Pid) -> Option<u8> {
    ProcessFolder::open(pid.as_raw() as u32).ok().map(|folder| folder.stat.state)
}
