//! Keeps `run`'s own processes from counting against the job. Nothing tells how many the job will
//! start, so under a low limit that cannot be raised all of them are left to it.

use std::io;
use std::path::Path;

use nix::libc::RLIM_INFINITY;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::helper;
use crate::text;

/// The supervisor and its helpers, none of which starts a thread.
const OWN_TASKS: u64 = 6;
/// Jobs do reach limits of up to 1,024 processes and threads. systemd's default is just above that on
/// a machine with 1 GiB of memory.
const MIN_FREE_TASKS: u64 = 1024;

/// Dropping it gives this process the `ulimit -u` that it had.
pub struct Room {
    soft: u64,
    hard: u64,
}

impl Room {
    pub fn make() -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC)?;
        let room = Self { soft, hard };
        let can_raise = soft.checked_add(OWN_TASKS).is_some_and(|raised| raised <= hard);
        let limit = if !cgroup_has_room() {
            "its cgroup's process limit (pids.max)"
        } else if soft == RLIM_INFINITY || can_raise || room.user_has_enough()? {
            setrlimit(Resource::RLIMIT_NPROC, soft.saturating_add(OWN_TASKS).min(hard), hard)?;
            return Ok(room);
        } else {
            "its process limit (ulimit -u)"
        };
        let least = text::number(MIN_FREE_TASKS);
        Err(io::Error::other(format!("{limit} has room for fewer than {least} more, and it may need them all")))
    }

    /// Forks under a lowered limit. Only the kernel can count a user's processes in every namespace, and
    /// knows who is exempt.
    fn user_has_enough(&self) -> io::Result<bool> {
        setrlimit(Resource::RLIMIT_NPROC, (self.soft + 1).saturating_sub(MIN_FREE_TASKS), self.hard)?;
        Ok(helper::fork(|| {}).map(|child| nix::sys::wait::waitpid(child, None)).is_ok())
    }
}

impl Drop for Room {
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
        // In a container the mount's root may be the cgroup itself, under whatever path.
        Path::new(path).ancestors().all(|cgroup| {
            let read = |name| {
                let text = std::fs::read_to_string(format!("{mount}{}/{name}", cgroup.display())).ok()?;
                text.trim().parse::<u64>().ok()
            };
            read("pids.max").zip(read("pids.current")).is_none_or(|(max, current)| current + MIN_FREE_TASKS <= max)
        })
    })
}
