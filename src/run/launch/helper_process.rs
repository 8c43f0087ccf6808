//! Forks, names and reaps the supervisor's helper processes.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::Link;
use super::{descriptors, sys};

/// How long the supervisor waits for a helper to answer or exit, so that a stuck helper cannot hang `run`.
pub const HELPER_TIMEOUT: Duration = Duration::from_secs(2);

/// A helper and the link to it. Dropping this closes the link, which makes the helper exit, and reaps the helper.
pub struct HelperProcess<Out, In> {
    pub pid: Pid,
    pub link: Link<Out, In>,
}

impl<Out: Serialize + DeserializeOwned, In: Serialize + DeserializeOwned> HelperProcess<Out, In> {
    /// Forks a process that [becomes a helper](become_helper), runs `work` and exits.
    pub fn start(name: &str, keep: &[RawFd], work: impl FnOnce(Link<In, Out>)) -> io::Result<Self> {
        let (link, theirs) = Link::pair()?;
        let pid = fork(|| {
            become_helper(name, &[keep, &[theirs.as_raw_fd()]].concat());
            work(theirs);
        })?;
        Ok(Self { pid, link })
    }
}

impl<Out, In> Drop for HelperProcess<Out, In> {
    /// Reaps the helper, since a container without an init would keep the zombie forever.
    fn drop(&mut self) {
        self.link.close();
        let deadline = Instant::now() + HELPER_TIMEOUT;
        while waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Forks a process that runs `work` and exits. The child drops only the values that `work` owns.
pub fn fork(work: impl FnOnce()) -> io::Result<Pid> {
    match sys::fork()? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => std::process::exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()),
    }
}

/// Names a forked process, and closes all its descriptors except `keep` and standard error. All signals stay blocked.
pub fn become_helper(name: &str, keep: &[RawFd]) {
    descriptors::close(descriptors::list().into_iter().filter(|fd| !keep.contains(fd)), &[0, 1]);
    let _ = rename(name);
    // Continue when the parent exits: a stopped helper would never notice that its link has closed.
    let _ = prctl::set_pdeathsig(Signal::SIGCONT);
    // A helper's core file would overwrite the job's.
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
}

/// Replaces the process name and the command line. `ps` then distinguishes the helpers, and a `pkill` aimed at the job
/// or at shmwarden does not match them.
fn rename(name: &str) -> Result<(), Box<dyn std::error::Error>> {
    prctl::set_name(&std::ffi::CString::new(name)?)?;
    let stat = procfs::process::Process::myself()?.stat()?;
    let (start, end) = stat.arg_start.zip(stat.arg_end).ok_or("no arguments")?;
    let mut title = name.as_bytes().to_vec();
    title.resize((end - start).saturating_sub(1) as usize, 0);
    Ok(std::fs::File::options().write(true).open("/proc/self/mem")?.write_all_at(&title, start)?)
}
