//! Whether the limits on processes have room for the helpers. Nothing tells how many the job will
//! start, so under a low limit all of them are left to it.

use std::io;
use std::path::Path;

use nix::libc::RLIM_INFINITY;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::helper;

/// Processes and threads. The supervisor and its helpers take up to seven.
const MIN_FREE_TASKS: u64 = 200;

pub fn check() -> io::Result<()> {
    let limit = if !user_has_room()? {
        "its process limit (ulimit -u)"
    } else if !cgroup_has_room() {
        "its cgroup's process limit (pids.max)"
    } else {
        return Ok(());
    };
    Err(io::Error::other(format!("{limit} has room for fewer than {MIN_FREE_TASKS} more, and it may need them all")))
}

/// Forks under a lowered limit. Only the kernel can count a user's processes in every namespace, and
/// knows who is exempt.
fn user_has_room() -> io::Result<bool> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC)?;
    if soft == RLIM_INFINITY {
        return Ok(true);
    }
    setrlimit(Resource::RLIMIT_NPROC, (soft + 1).saturating_sub(MIN_FREE_TASKS), hard)?;
    let child = helper::fork(|| {});
    setrlimit(Resource::RLIMIT_NPROC, soft, hard)?;
    // A full cgroup refuses the fork too, and is reported as what it is.
    Ok(child.map(|child| nix::sys::wait::waitpid(child, None)).is_ok() || !cgroup_has_room())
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
