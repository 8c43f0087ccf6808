//! The job's parent, which stands in for the launcher.
//!
//! It exits when the launcher does. The job then gets its parent-death signal and a new `getppid`,
//! as it would alone, while the supervisor adopts it and goes on. It also exits when the job does,
//! so that the supervisor always collects the status itself.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, setpgid};
use serde::{Deserialize, Serialize};

use super::helper::{self, Helper, Link, become_helper, wait_for};
use super::job::{self, Job};
use super::signals::{self, Arrival, Monitor, Signals};
use super::streams::Replacement;
use super::sys;

pub const NAME: &str = "job-parent";

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Forked {
        job: i32,
        monitor: i32,
    },
    /// With the signal that stopped it.
    JobStopped(i32),
    SignalFromJob(Arrival),
}

pub type Parent = Helper<(), Notice>;

/// The parent and its two children.
pub struct Forked {
    pub job: Pid,
    /// The job's process waits for a message here before its `exec`, and answers with the errno if that fails.
    pub start: Link<bool, i32>,
    pub parent: Parent,
    pub monitor: Monitor,
}

pub fn fork(job: &Job, output: Vec<Replacement>, leads_group: bool) -> io::Result<Forked> {
    let supervisor = Pid::this();
    let (link, parents_end) = Link::pair()?;
    let (start, jobs_end) = Link::<bool, i32>::pair()?;
    let (questions, monitors_end) = Link::pair()?;
    let run_job = || {
        // With these open here, neither this process nor the supervisor would see the other's link close.
        job::close([start.as_raw_fd(), parents_end.as_raw_fd()], &[]);
        if jobs_end.wait().is_some() {
            for Replacement { numbers, file } in &output {
                numbers.iter().for_each(|&number| sys::replace_descriptor(number, file));
            }
            jobs_end.send(job.exec().raw_os_error().unwrap_or(nix::libc::EINVAL));
        }
    };
    let run_monitor = || {
        become_helper(signals::MONITOR_NAME, &[monitors_end.as_raw_fd()]);
        job::close([], &[2]);
        signals::monitor(&monitors_end, supervisor);
    };
    let pid = helper::fork(|| {
        // In this order, since the monitor must have no signal that the job has not had.
        let Ok(job) = helper::fork(run_job) else { return };
        let Ok(monitor) = helper::fork(run_monitor) else { return };
        if leads_group {
            let _ = setpgid(job, job);
        }
        become_helper(NAME, &[parents_end.as_raw_fd()]);
        job::close([], &[2]);
        let Ok(signals) = Signals::new() else { return };
        parents_end.send(Notice::Forked { job: job.as_raw(), monitor: monitor.as_raw() });
        serve(&parents_end, job, signals);
    })?;
    drop(parents_end);
    let parent = Parent { pid, link };
    let Some(Notice::Forked { job, monitor }) = parent.link.wait() else {
        return Err(io::Error::other("a helper process could not be started"));
    };
    let (job, monitor) = (Pid::from_raw(job), Monitor { pid: Pid::from_raw(monitor), link: questions });
    Ok(Forked { job, start, parent, monitor })
}

/// Until the job has ended or the supervisor has closed the link.
fn serve(link: &Link<Notice, ()>, job: Pid, mut signals: Signals) {
    let change = |flags| waitid(Id::Pid(job), flags | WaitPidFlag::WNOHANG);
    loop {
        wait_for(&[link.as_fd(), signals.as_fd()], None);
        // Read first, since the SIGCHLD of any later change must end the next wait.
        let mut arrivals: Vec<_> = signals.by_ref().collect();
        let has_ended = change(WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) != Ok(WaitStatus::StillAlive);
        if has_ended {
            arrivals.extend(&mut signals);
        }
        for arrival in arrivals {
            if arrival.sender == job.as_raw() && arrival.signal != nix::libc::SIGCHLD {
                link.send(Notice::SignalFromJob(arrival));
            }
        }
        if let Ok(WaitStatus::Stopped(_, signal)) = change(WaitPidFlag::WSTOPPED) {
            link.send(Notice::JobStopped(signal as i32));
        }
        if has_ended || link.receive(Duration::ZERO).is_err() {
            return;
        }
    }
}
