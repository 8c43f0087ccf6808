//! Forwards SIGSTOP, which the supervisor cannot catch.
//!
//! The relay process does this by polling the supervisor's state. The relay is outside the supervisor's process group,
//! so it is not stopped with that group.

use nix::libc::{SIGCONT, SIGSTOP};
use nix::unistd::{Pid, getpgid};

use super::sys;
use crate::probe::proc::ProcessFolder;

#[derive(Clone, Copy)]
pub struct SigstopForwarder {
    supervisor: Pid,
    job: Pid,
    /// If the group monitor is stopped too, the SIGSTOP was sent to the whole group.
    pub group_monitor: Option<Pid>,
    /// The process or group that SIGSTOP was forwarded to.
    stopped: Option<Pid>,
    /// Whether the job has been seen stopped since the supervisor stopped.
    job_was_stopped: bool,
}

impl SigstopForwarder {
    pub fn new(supervisor: Pid, job: Pid) -> Self {
        Self { supervisor, job, group_monitor: None, stopped: None, job_was_stopped: false }
    }

    /// Stops the job if the supervisor is stopped, and continues the supervisor if only the job was continued.
    pub fn poll(&mut self) {
        if state(self.supervisor) != Some(b'T') {
            return;
        }
        let job_is_stopped = is_stopped(self.job);
        if self.job_was_stopped && !job_is_stopped {
            return sys::send_signal(self.supervisor, SIGCONT);
        }
        self.job_was_stopped = job_is_stopped;
        // The monitor may stop a moment after the supervisor.
        let group = (self.group_monitor.and_then(state) == Some(b'T')).then(|| sys::process_group(self.job));
        // A group has a negative number, so `target < stopped` extends a stop from the job to its group.
        if let Some(target) = group.or((!job_is_stopped).then_some(self.job))
            && self.stopped.is_none_or(|stopped| target < stopped)
        {
            sys::send_signal(*self.stopped.insert(target), SIGSTOP);
        }
    }

    /// Records that the supervisor is stopping because the job has stopped.
    pub fn supervisor_is_stopping(&mut self) {
        self.job_was_stopped = true;
    }

    /// Continues `target`, and the process or group that `poll` has stopped.
    pub fn forward_sigcont(&mut self, target: Option<Pid>) {
        self.job_was_stopped = false;
        // A group has a negative number, and includes the job.
        if let Some(target) = target.into_iter().chain(self.stopped.take()).min() {
            sys::send_signal(target, SIGCONT);
        }
    }
}

/// A process that /proc hides counts as stopped. A process that has exited does not.
pub fn is_stopped(pid: Pid) -> bool {
    let is_hidden = || !std::path::Path::new(&format!("/proc/{pid}/stat")).exists() && getpgid(Some(pid)).is_ok();
    state(pid).map_or_else(is_hidden, |state| matches!(state, b'T' | b't'))
}

fn state(pid: Pid) -> Option<u8> {
    ProcessFolder::open(pid.as_raw() as u32).ok().map(|folder| folder.stat.state)
}
