//! Starting the job with what shmwarden itself was started with, and ending as it did.

use std::ffi::OsString;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use nix::libc::{SIGCHLD, SIGPIPE};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::sys;
use crate::diagnosis::Ending;

/// How the job's first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(i32),
}

impl Exit {
    /// As a shell gives it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }

    /// Ends this process in the same way. A container's first process cannot die of its own signal,
    /// and gets the status that a shell would report.
    pub fn imitate(self) -> ExitCode {
        if let Self::Signal(signal) = self {
            // A core file of ours would replace the job's.
            let _ = prctl::set_dumpable(false);
            sys::suffer(signal);
        }
        self.status().into()
    }
}

impl From<Exit> for Ending {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit::Code(code) => Self::Exited(code.into()),
            Exit::Signal(signal) => Self::Signalled(signal),
        }
    }
}

/// The inherited state that the supervisor has to change for itself.
#[derive(Clone, Copy)]
pub struct Inherited {
    blocked: SigSet,
    sigchld_ignored: bool,
    dies_with_parent: bool,
}

impl Inherited {
    /// Blocks every signal, so that each waits to be read, in the helpers too.
    pub fn take_over_signals() -> io::Result<Self> {
        let inherited = Self {
            blocked: SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?,
            sigchld_ignored: sys::is_ignored(SIGCHLD),
            dies_with_parent: prctl::get_pdeathsig() == Ok(Some(Signal::SIGKILL)),
        };
        // While it is ignored, the kernel throws exit statuses away.
        sys::set_ignored(SIGCHLD, false);
        Ok(inherited)
    }

    /// Starts the job, with standard output and error replaced where given.
    pub fn spawn(self, arguments: &[OsString], [stdout, stderr]: [Option<OwnedFd>; 2]) -> io::Result<Pid> {
        let mut command = self.command(arguments);
        if let Some(stdout) = stdout {
            command.stdout(stdout);
        }
        if let Some(stderr) = stderr {
            command.stderr(stderr);
        }
        Ok(Pid::from_raw(command.spawn()?.id() as i32))
    }

    /// Turns this process into the job. Returns only if that fails.
    pub fn exec(self, arguments: &[OsString]) -> io::Error {
        self.command(arguments).exec()
    }

    fn command(self, arguments: &[OsString]) -> Command {
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]);
        let restore = move || {
            sys::set_ignored(SIGPIPE, sys::sigpipe_was_ignored());
            sys::set_ignored(SIGCHLD, self.sigchld_ignored);
            for fd in (0..3).filter(|&fd| sys::was_closed(fd)) {
                nix::unistd::close(fd)?;
            }
            if self.dies_with_parent {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
            }
            Ok(self.blocked.thread_set_mask()?)
        };
        // SAFETY: the closure makes plain system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(restore) };
        command
    }
}

/// The descriptors above the standard three that are open now.
pub fn open_descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let listed: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // The listing's own descriptor is in it, and is closed by now.
    listed.into_iter().filter(|&fd| fd > 2 && std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok()).collect()
}

/// Closes `descriptors` and the standard streams in `streams`. The other end of a pipe or a lock
/// learns that the job has let go of it only if no copy stays open here.
pub fn let_go(descriptors: impl IntoIterator<Item = RawFd>, streams: &[RawFd]) {
    for fd in descriptors {
        let _ = nix::unistd::close(fd);
    }
    let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") else { return };
    for stream in streams {
        let _ = match stream {
            0 => nix::unistd::dup2_stdin(&null),
            1 => nix::unistd::dup2_stdout(&null),
            _ => nix::unistd::dup2_stderr(&null),
        };
    }
}
