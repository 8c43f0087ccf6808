//! Starting the job with what shmwarden itself was started with, and ending as it did.

use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use nix::libc::{SIGCHLD, SIGPIPE, SIGXFSZ};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow};
use serde::{Deserialize, Serialize};

use super::inherited::Inherited;
use super::sys;
use crate::diagnosis::JobStatus;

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

/// The command, and the inherited state that the supervisor has to change for itself.
pub struct Job<'a> {
    arguments: &'a [OsString],
    blocked: SigSet,
    sigchld_ignored: bool,
    inherited: Inherited,
}

impl<'a> Job<'a> {
    /// Blocks every signal, so that each waits to be read, in the helpers too.
    pub fn new(arguments: &'a [OsString]) -> io::Result<Self> {
        let blocked = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let job = Self { arguments, blocked, sigchld_ignored: sys::is_ignored(SIGCHLD), inherited: Inherited::take() };
        // While it is ignored, the kernel throws exit statuses away.
        sys::set_ignored(SIGCHLD, false);
        Ok(job)
    }

    /// Turns this process into the job. Returns only if that fails.
    pub fn exec(&self) -> io::Error {
        let (blocked, sigchld_ignored) = (self.blocked, self.sigchld_ignored);
        let dispositions =
            [(SIGPIPE, sys::sigpipe_was_ignored()), (SIGCHLD, sigchld_ignored), (SIGXFSZ, sys::is_ignored(SIGXFSZ))];
        let restore = move || {
            for (signal, ignored) in dispositions {
                // Ignoring a signal discards it. Our own writes and children may have left these pending.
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

/// The descriptors above the standard three that are open now.
pub fn open_descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let listed: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // The listing's own descriptor is in it, and is closed by now.
    listed.into_iter().filter(|&fd| fd > 2 && std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok()).collect()
}

/// Whether this process holds a lock of `fcntl` or `lockf` through `fd`.
pub fn has_record_lock(fd: RawFd) -> bool {
    std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).is_ok_and(|info| info.contains(" POSIX "))
}

/// Closes `descriptors`, and points the standard streams in `streams` at /dev/null. The other end of
/// a pipe or a lock learns that the job has closed it only if no copy stays open here.
pub fn close(descriptors: impl IntoIterator<Item = RawFd>, streams: &[RawFd]) {
    for fd in descriptors {
        let _ = nix::unistd::close(fd);
    }
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        streams.iter().for_each(|&stream| sys::replace_descriptor(stream, &null));
    }
}
