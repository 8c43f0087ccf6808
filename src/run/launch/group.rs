//! A job that leads a process group knows that group by its own pid, and the launcher knows it by
//! the supervisor's. So there are two groups, and what is sent to the supervisor's is passed on.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::signal::killpg;
use nix::unistd::{Pid, getpgrp, setpgid, tcgetpgrp, tcsetpgrp};

use super::destination::pipe_size;
use super::helper::{Helper, is_hung_up, wait_for};
use super::kill::KillOnClose;
use super::signals::{self, Monitor, Signals};
use super::{job, sys};

pub const MONITOR_NAME: &str = "group-monitor";
/// Nothing announces that a group has no process left.
const EMPTY_INTERVAL: Duration = Duration::from_millis(100);

/// Whether the job starts as the leader of a group, as it would alone. A terminal has one foreground
/// group, so a pipeline on a terminal stays in one.
pub fn is_needed_from_start() -> bool {
    let is_pipeline = pipe_size(io::stdout()).or(pipe_size(io::stderr())).is_some();
    getpgrp() == Pid::this() && !(is_pipeline && File::open("/dev/tty").is_ok())
}

/// The job's own group.
pub struct Group {
    job: Pid,
    /// In the supervisor's group.
    pub monitor: Monitor,
    /// Held by the monitor too, so that SIGKILL to the supervisor alone spares the job's workers.
    kill: KillOnClose,
    /// The controlling terminal.
    terminal: Option<File>,
}

impl Group {
    /// Makes the supervisor a leader too, with `helpers` in its group.
    pub fn follow(job: Pid, signal_monitor: &Monitor, helpers: impl IntoIterator<Item = Pid>) -> io::Result<Self> {
        signal_monitor.leave_group();
        let supervisor = Pid::this();
        for pid in std::iter::once(supervisor).chain(helpers) {
            let _ = setpgid(pid, supervisor);
        }
        let kill = KillOnClose::new(sys::group(job))?;
        let work = |link| {
            job::close([], &[2]);
            let _ = std::env::set_current_dir("/");
            signals::monitor(&link, supervisor);
            pass_signals_to_leftovers(job);
            kill.cancel();
        };
        let monitor = Helper::start(MONITOR_NAME, &kill.descriptors(), work).inspect_err(|_| kill.cancel())?;
        Ok(Self { job, monitor, kill, terminal: File::open("/dev/tty").ok() })
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// Puts the job in the foreground if the supervisor is there. Returns whether it did.
    pub fn hand_terminal_over(&self) -> bool {
        self.move_foreground(getpgrp(), self.job)
    }

    /// Returns whether the job was in the foreground.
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

/// A launcher may signal the group after its leader has ended.
fn pass_signals_to_leftovers(job: Pid) {
    let Ok(mut signals) = Signals::new() else { return };
    while killpg(job, None).is_ok() {
        wait_for(&[signals.as_fd()], Some(EMPTY_INTERVAL));
        signals.by_ref().for_each(|arrival| sys::send(sys::group(job), arrival.signal));
    }
}
