//! Passes on SIGSTOP, which the supervisor cannot catch. This runs in the relay, which is outside
//! the supervisor's process group and sees what has become of it.

use nix::libc::{SIGCONT, SIGSTOP};
use nix::unistd::{Pid, getpgid};

use super::sys;
use crate::probe::proc::ProcessFolder;

#[derive(Clone, Copy)]
pub struct StopForwarder {
    supervisor: Pid,
    job: Pid,
    /// What stops it too was sent to the whole group.
    pub group_monitor: Option<Pid>,
    /// The process or group that a SIGSTOP was passed on to.
    stopped: Option<Pid>,
    /// Whether the job has been seen stopped since the supervisor stopped.
    job_was_stopped: bool,
}

impl StopForwarder {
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
            return sys::send(self.supervisor, SIGCONT);
        }
        self.job_was_stopped = job_is_stopped;
        // The monitor may stop a moment after the supervisor.
        let group = (self.group_monitor.and_then(state) == Some(b'T')).then(|| sys::group(self.job));
        if let Some(target) = group.or((!job_is_stopped).then_some(self.job))
            && self.stopped.is_none_or(|stopped| target < stopped)
        {
            sys::send(*self.stopped.insert(target), SIGSTOP);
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
}

/// A process that /proc hides counts as stopped, and one that has ended does not.
pub fn is_stopped(pid: Pid) -> bool {
    let is_hidden = || !std::path::Path::new(&format!("/proc/{pid}/stat")).exists() && getpgid(Some(pid)).is_ok();
    state(pid).map_or_else(is_hidden, |state| matches!(state, b'T' | b't'))
}

fn state(pid: Pid) -> Option<u8> {
    ProcessFolder::open(pid.as_raw() as u32).ok().map(|folder| folder.stat.state)
}
