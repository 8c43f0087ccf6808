//! Process state that `exec` keeps but `fork` does not: timers, the subreaper flag, the pid and children.
//!
//! The supervisor passes this state to the job. Children cannot be passed on, so a job that would inherit one runs
//! unwatched.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::libc::{ITIMER_PROF, ITIMER_REAL, ITIMER_VIRTUAL, S_IRUSR, itimerval};
use nix::sys::prctl;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use super::sys;
use crate::model::RESCUE_SERVER;

const TIMERS: [i32; 3] = [ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF];
/// systemd sets these to the pid of the process that its other variables are meant for.
const PID_VARIABLES: [&str; 3] = ["LISTEN_PID", "WATCHDOG_PID", "SYSTEMD_EXEC_PID"];

pub struct InheritedState {
    pid: Pid,
    timers: [itimerval; 3],
    is_subreaper: bool,
}

impl InheritedState {
    /// Saves the state, and stops this process's timers.
    pub fn take() -> Self {
        let timers = TIMERS.map(|timer| sys::replace_timer(timer, None));
        Self { pid: Pid::this(), timers, is_subreaper: prctl::get_child_subreaper() == Ok(true) }
    }

    /// Restores the state in the process that is about to execute `command`.
    pub fn restore(&self, command: &mut Command) {
        for (timer, value) in TIMERS.into_iter().zip(self.timers) {
            sys::replace_timer(timer, Some(value));
        }
        let _ = prctl::set_child_subreaper(self.is_subreaper);
        for name in PID_VARIABLES {
            if self.pid != Pid::this() && std::env::var(name) == Ok(self.pid.to_string()) {
                // LISTEN_PIDFDID identifies the supervisor's pidfd. Without it, the job checks only the pid.
                command.env(name, Pid::this().to_string()).env_remove("LISTEN_PIDFDID");
            }
        }
    }
}

/// Fails if this process has a child that the job may want to wait for. A child that reads the job's output, as in
/// `2> >(tee log)`, does not count, since it exits only after the job.
pub fn check_children() -> io::Result<()> {
    if waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT).is_err() {
        return Ok(());
    }
    let processes = procfs::process::all_processes().map_err(io::Error::other)?;
    // As a container's first process, this one has adopted the server.
    let stats = processes.filter_map(|process| process.ok()?.stat().ok()).filter(|stat| stat.comm != RESCUE_SERVER);
    match stats.filter(|stat| stat.ppid == Pid::this().as_raw()).find(|child| !reads_output(child.pid)) {
        None => Ok(()),
        Some(child) => Err(io::Error::other(format!(
            "it inherits a child process (pid {}), and a watched job could not wait for that child. \
             To watch the job, start shmwarden without `exec`, and not as the last command of `sh -c`",
            child.pid
        ))),
    }
}

fn reads_output(pid: i32) -> bool {
    let outputs = [1, 2].map(|fd| fs::read_link(format!("/proc/self/fd/{fd}")).ok());
    let listed = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().map(|entry| entry.path());
    // Check descriptor 0 again at the end, since the child may move the pipe there during the listing.
    listed.chain([format!("/proc/{pid}/fd/0").into()]).any(|link| {
        let is_for_reading = link.symlink_metadata().is_ok_and(|metadata| metadata.mode() & S_IRUSR != 0);
        is_for_reading && fs::read_link(link).is_ok_and(|to| !to.is_absolute() && outputs.contains(&Some(to)))
    })
}
