//! The system calls that raise a limit. Each change first checks that the limit is still the one that was judged.

use std::io;

use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fsconfig_set_flag, fsconfig_set_string, fspick};
use rustix::process::{Pid, Rlimit, prlimit};

use super::facts::OpenMount;
use crate::model::{ProcessId, Resource};
use crate::probe::proc::ProcessFolder;

fn changed_meanwhile() -> io::Error {
    io::Error::other("another program changed the limit at the same time")
}

/// Unlike `mount`, `fsconfig` works on a descriptor from another mount namespace, and keeps the other options.
pub fn resize(mount: &OpenMount, resource: Resource, old: u64, new: u64) -> io::Result<()> {
    let context = fspick(&mount.tmpfs, c"", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    fsconfig_set_string(&context, if resource == Resource::ShmInodes { "nr_inodes" } else { "size" }, new.to_string())?;
    // Some kernels take a missing `noswap` as a request to turn swap on, and refuse it.
    if mount.noswap {
        fsconfig_set_flag(&context, "noswap")?;
    }
    if mount.tmpfs.read_usage(resource)?.map(|usage| usage.limit) != Some(old) {
        return Err(changed_meanwhile());
    }
    Ok(fsconfig_reconfigure(&context)?)
}

/// `prlimit` takes a pid, and always sets both limits. So the start time and both limits are read just before it.
pub fn raise_fd_limit(id: ProcessId, soft: u64, hard: u64, new: u64) -> io::Result<()> {
    let process = ProcessFolder::open_exactly(id)?;
    let limits = process.limits()?;
    if (limits.open_fds, limits.open_fds_hard) != (Some(soft), Some(hard)) {
        return Err(changed_meanwhile());
    }
    let pid = Pid::from_raw(process.thread as i32).ok_or(rustix::io::Errno::SRCH)?;
    let set = |limits| prlimit(Some(pid), rustix::process::Resource::Nofile, limits);
    let replaced = set(Rlimit { current: Some(new), maximum: Some(hard) })?;
    if replaced != (Rlimit { current: Some(soft), maximum: Some(hard) }) {
        set(replaced)?;
        return Err(changed_meanwhile());
    }
    Ok(())
}
