//! Keeps `run`'s own processes from using up the job's process limit.
//!
//! The number of processes that the job will start is unknown. So under a low limit that cannot be raised, `run` starts
//! the job without a supervisor or helpers, and does not observe it.

use std::io;
use std::path::Path;

use nix::libc::RLIM_INFINITY;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::helper_process;
use crate::text;

/// The supervisor and its five helpers, each with one thread.
const OWN_TASKS: u64 = 6;
/// With room for fewer processes and threads than this, a job may need them all. A higher value would leave jobs
/// unwatched under systemd's default limit, which is about 1,100 on a machine with 1 GiB of memory.
const MIN_FREE_TASKS: u64 = 1024;

/// Holds the original `ulimit -u`, and restores it when dropped.
pub struct RaisedProcessLimit {
    soft: u64,
    hard: u64,
}

impl RaisedProcessLimit {
    /// Raises `ulimit -u` by [`OWN_TASKS`], as far as the hard limit allows. Fails if the job could run short.
    pub fn raise() -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC)?;
        let original = Self { soft, hard };
        let can_raise = soft.checked_add(OWN_TASKS).is_some_and(|raised| raised <= hard);
        let limit = if !cgroup_has_room() {
            "its cgroup's process limit (pids.max)"
        } else if soft == RLIM_INFINITY || can_raise || original.user_has_room()? {
            setrlimit(Resource::RLIMIT_NPROC, soft.saturating_add(OWN_TASKS).min(hard), hard)?;
            return Ok(original);
        } else {
            "its process limit (ulimit -u)"
        };
        let minimum = text::number(MIN_FREE_TASKS);
        Err(io::Error::other(format!(
            "{limit} has room for fewer than {minimum} more processes, and the job may need them all"
        )))
    }

    /// Whether the user may start [`MIN_FREE_TASKS`] more tasks. Lowers the limit by that much, tries to fork, and
    /// leaves the limit lowered. Only the kernel can count a user's processes in every namespace, and only the kernel
    /// knows which users are exempt.
    fn user_has_room(&self) -> io::Result<bool> {
        setrlimit(Resource::RLIMIT_NPROC, (self.soft + 1).saturating_sub(MIN_FREE_TASKS), self.hard)?;
        Ok(helper_process::fork(|| {}).map(|child| nix::sys::wait::waitpid(child, None)).is_ok())
    }
}

impl Drop for RaisedProcessLimit {
    fn drop(&mut self) {
        let _ = setrlimit(Resource::RLIMIT_NPROC, self.soft, self.hard);
    }
}

fn cgroup_has_room() -> bool {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    memberships.lines().all(|line| {
        let (mount, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", path),
            [_, "pids", path] => ("/sys/fs/cgroup/pids", path),
            _ => return true,
        };
        // Check every ancestor, and skip missing ones: in a container, /proc may give the cgroup's path on the host
        // while the cgroup itself is mounted at the root.
        Path::new(path).ancestors().all(|cgroup| {
            let read = |name| {
                let text = std::fs::read_to_string(format!("{mount}{}/{name}", cgroup.display())).ok()?;
                text.trim().parse::<u64>().ok()
            };
            read("pids.max").zip(read("pids.current")).is_none_or(|(max, current)| current + MIN_FREE_TASKS <= max)
        })
    })
}
