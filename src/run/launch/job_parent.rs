//! The `job-parent` process, which is the job's parent in place of the launcher.
//!
//! The parent exits when the launcher does. The job then gets its parent-death signal and a new `getppid`, as it would
//! without `run`, and the supervisor adopts the job. The parent also exits when the job does, without reaping it, so
//! the supervisor always gets the exit status.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, setpgid};
use serde::{Deserialize, Serialize};

use super::helper_process::{self, HelperProcess, become_helper};
use super::job::Job;
use super::link::Link;
use super::output::Replacement;
use super::poll::wait_for;
use super::signal_monitor::{self, SignalMonitor};
use super::signals::{ReceivedSignal, SignalReader};
use super::{descriptors, sys};

pub const NAME: &str = "job-parent";

#[derive(Serialize, Deserialize)]
pub enum ParentMessage {
    Forked {
        job: i32,
        monitor: i32,
    },
    /// Holds the signal that stopped the job.
    JobStopped(i32),
    /// The job has signalled its parent, or a process group that includes the parent.
    SignalFromJob(ReceivedSignal),
}

pub type JobParent = HelperProcess<(), ParentMessage>;

/// The parent and its two children.
pub struct ForkedJob {
    pub job: Pid,
    /// The job's process waits for a message on this link before its `exec`. If `exec` fails, it sends the errno.
    pub start: Link<bool, i32>,
    pub parent: JobParent,
    pub monitor: SignalMonitor,
}

/// Forks the parent, which forks the job's process and the signal monitor.
pub fn fork(job: &Job, output: Vec<Replacement>, leads_group: bool) -> io::Result<ForkedJob> {
    let supervisor = Pid::this();
    let (link, parent_end) = Link::pair()?;
    let (start, job_end) = Link::<bool, i32>::pair()?;
    let (monitor_link, monitor_end) = Link::pair()?;
    let run_job = || {
        // If these stayed open here, neither this process nor the supervisor would see the other's link close.
        descriptors::close([start.as_raw_fd(), parent_end.as_raw_fd()], &[]);
        if job_end.wait().is_some() {
            for Replacement { numbers, file } in &output {
                numbers.iter().for_each(|&number| sys::replace_descriptor(number, file));
            }
            job_end.send(job.exec().raw_os_error().unwrap_or(nix::libc::EINVAL));
        }
    };
    let run_monitor = || {
        become_helper(signal_monitor::NAME, &[monitor_end.as_raw_fd()]);
        descriptors::close_stderr();
        signal_monitor::serve(&monitor_end, supervisor);
    };
    let pid = helper_process::fork(|| {
        // The job is forked first, so that the monitor never receives a signal that the job has missed.
        let Ok(job) = helper_process::fork(run_job) else { return };
        let Ok(monitor) = helper_process::fork(run_monitor) else { return };
        if leads_group {
            let _ = setpgid(job, job);
        }
        become_helper(NAME, &[parent_end.as_raw_fd()]);
        descriptors::close_stderr();
        let Ok(signals) = SignalReader::new() else { return };
        parent_end.send(ParentMessage::Forked { job: job.as_raw(), monitor: monitor.as_raw() });
        serve(&parent_end, job, signals);
    })?;
    drop(parent_end);
    let parent = JobParent { pid, link };
    let Some(ParentMessage::Forked { job, monitor }) = parent.link.wait() else {
        return Err(io::Error::other("a helper process could not be started"));
    };
    let (job, monitor) = (Pid::from_raw(job), SignalMonitor { pid: Pid::from_raw(monitor), link: monitor_link });
    Ok(ForkedJob { job, start, parent, monitor })
}

/// Reports the job's stops and signals to the supervisor, until the job exits or the link closes.
fn serve(link: &Link<ParentMessage, ()>, job: Pid, mut signals: SignalReader) {
    let state_change = |flags| waitid(Id::Pid(job), flags | WaitPidFlag::WNOHANG);
    loop {
        wait_for(&[link.as_fd(), signals.as_fd()], None);
        // Signals are read first, so that the SIGCHLD of any later change ends the next wait.
        let mut unread: Vec<_> = signals.by_ref().collect();
        let has_ended = state_change(WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) != Ok(WaitStatus::StillAlive);
        if has_ended {
            unread.extend(&mut signals);
        }
        for received in unread {
            if received.sender == job.as_raw() && received.signal != nix::libc::SIGCHLD {
                link.send(ParentMessage::SignalFromJob(received));
            }
        }
        if let Ok(WaitStatus::Stopped(_, signal)) = state_change(WaitPidFlag::WSTOPPED) {
            link.send(ParentMessage::JobStopped(signal as i32));
        }
        if has_ended || link.receive(Duration::ZERO).is_err() {
            return;
        }
    }
}
