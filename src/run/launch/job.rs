//! Executes the job with the state that shmwarden was started with, and exits as the job did.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use nix::libc::{SIGCHLD, SIGPIPE, SIGXFSZ};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow};
use serde::{Deserialize, Serialize};

use super::inherited::InheritedState;
use super::sys;
use crate::diagnosis::JobStatus;

/// How the job's first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(i32),
}

impl Exit {
    /// The exit status as a shell reports it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }

    /// Ends this process as the job ended. A container's first process cannot kill itself with a signal, so it returns
    /// the status that a shell would report.
    pub fn imitate(self) -> ExitCode {
        if let Self::Signal(signal) = self {
            // The supervisor's core file would overwrite the job's.
            let _ = prctl::set_dumpable(false);
            sys::raise(signal);
        }
        self.status().into()
    }
}

impl From<Exit> for JobStatus {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit::Code(code) => Self::Exited(code.into()),
            Exit::Signal(signal) => Self::Signalled(signal),
        }
    }
}

/// The job's command, and the original values of the state that the supervisor changes for itself.
pub struct Job<'a> {
    arguments: &'a [OsString],
    blocked: SigSet,
    sigchld_ignored: bool,
    inherited: InheritedState,
}

impl<'a> Job<'a> {
    /// Blocks every signal. The supervisor and the helpers read their signals from a signalfd.
    pub fn new(arguments: &'a [OsString]) -> io::Result<Self> {
        let blocked = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let job =
            Self { arguments, blocked, sigchld_ignored: sys::is_ignored(SIGCHLD), inherited: InheritedState::take() };
        // While SIGCHLD is ignored, the kernel discards exit statuses.
        sys::set_ignored(SIGCHLD, false);
        Ok(job)
    }

    /// Executes the job in this process. Returns only if that fails.
    pub fn exec(&self) -> io::Error {
        let (blocked, sigchld_ignored) = (self.blocked, self.sigchld_ignored);
        let dispositions =
            [(SIGPIPE, sys::sigpipe_was_ignored()), (SIGCHLD, sigchld_ignored), (SIGXFSZ, sys::is_ignored(SIGXFSZ))];
        let restore = move || {
            for (signal, ignored) in dispositions {
                // shmwarden's own writes and children may have left this signal pending. Ignoring it discards it.
                sys::set_ignored(signal, true);
                sys::set_ignored(signal, ignored);
            }
            for fd in (0..3).filter(|&fd| sys::was_closed(fd)) {
                nix::unistd::close(fd)?;
            }
            Ok(blocked.thread_set_mask()?)
        };
        let mut command = Command::new(&self.arguments[0]);
        self.inherited.restore(&mut command);
        // SAFETY: the closure makes plain system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(restore) };
        command.args(&self.arguments[1..]).exec()
    }
}
