//! Supports a job that leads a process group.
//!
//! The job names its group by its own pid, but the launcher names the group by the supervisor's pid. So there are two
//! groups, and signals to the supervisor's group are forwarded to the job's. The `group-monitor` process is in the
//! supervisor's group, and shows which signals were sent to that whole group.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::signal::killpg;
use nix::unistd::{Pid, getpgrp, setpgid, tcgetpgrp, tcsetpgrp};

use super::helper_process::HelperProcess;
use super::output::destination::pipe_size;
use super::poll::{is_hung_up, wait_for};
use super::sigkill::KillOnClose;
use super::signal_monitor::{self, SignalMonitor};
use super::signals::SignalReader;
use super::{descriptors, sys};

pub const MONITOR_NAME: &str = "group-monitor";
/// The kernel has no event for a process group that becomes empty, so the monitor polls.
const EMPTY_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Whether the job starts as a group leader. It does if the launcher made `run` one, except in a pipeline on a
/// terminal: a terminal has one foreground group, and the whole pipeline must be in that group.
pub fn job_starts_as_leader() -> bool {
    let is_pipeline = pipe_size(io::stdout()).or(pipe_size(io::stderr())).is_some();
    getpgrp() == Pid::this() && !(is_pipeline && File::open("/dev/tty").is_ok())
}

/// The process group that the job leads.
pub struct JobGroup {
    job: Pid,
    /// The `group-monitor` process.
    pub monitor: SignalMonitor,
    /// Kills the job's group once both the supervisor and the monitor are dead. So SIGKILL to the supervisor alone
    /// spares the job's workers.
    kill: KillOnClose,
    /// The controlling terminal.
    terminal: Option<File>,
}

impl JobGroup {
    /// Makes the supervisor a group leader too, moves `helpers` into its group, and starts the monitor there.
    pub fn start(job: Pid, signal_monitor: &SignalMonitor, helpers: impl IntoIterator<Item = Pid>) -> io::Result<Self> {
        signal_monitor.leave_group();
        let supervisor = Pid::this();
        for pid in std::iter::once(supervisor).chain(helpers) {
            let _ = setpgid(pid, supervisor);
        }
        let kill = KillOnClose::new(sys::process_group(job))?;
        let work = |link| {
            descriptors::close_stderr();
            let _ = std::env::set_current_dir("/");
            signal_monitor::serve(&link, supervisor);
            forward_until_group_is_empty(job);
            kill.cancel();
        };
        let monitor = HelperProcess::start(MONITOR_NAME, &kill.descriptors(), work).inspect_err(|_| kill.cancel())?;
        Ok(Self { job, monitor, kill, terminal: File::open("/dev/tty").ok() })
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// Puts the job in the foreground if the supervisor is there. Returns whether it did.
    pub fn give_terminal_to_job(&self) -> bool {
        self.move_foreground(getpgrp(), self.job)
    }

    /// Puts the supervisor in the foreground if the job is there. Returns whether it did.
    pub fn take_terminal_back(&self) -> bool {
        self.move_foreground(self.job, getpgrp())
    }

    fn move_foreground(&self, from: Pid, to: Pid) -> bool {
        self.terminal
            .as_ref()
            .is_some_and(|terminal| tcgetpgrp(terminal) == Ok(from) && tcsetpgrp(terminal, to).is_ok())
    }

    /// Ends the monitor, unless the job has left processes in its group.
    pub fn finish(self) {
        if is_hung_up(&self.monitor.link) {
            self.kill.cancel();
        } else if killpg(self.job, None).is_ok() {
            self.monitor.link.close();
            std::mem::forget(self.monitor);
        }
    }
}

/// Runs in the monitor after the supervisor has exited, since the launcher may still signal the group.
fn forward_until_group_is_empty(job: Pid) {
    let Ok(mut signals) = SignalReader::new() else { return };
    while killpg(job, None).is_ok() {
        wait_for(&[signals.as_fd()], Some(EMPTY_CHECK_INTERVAL));
        signals.by_ref().for_each(|received| sys::send_signal(sys::process_group(job), received.signal));
    }
}
