//! Lists and closes this process's descriptors.
//!
//! When the job closes a pipe or releases a lock, its peer notices only if no process of `run` has a copy.

use std::os::fd::RawFd;

use super::sys;

/// The open descriptors, without the three standard streams.
pub fn list() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let listed: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // The list includes the descriptor of the directory itself, which is closed by now.
    listed.into_iter().filter(|&fd| fd > 2 && std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok()).collect()
}

/// Whether this process holds an `fcntl` or `lockf` lock through `fd`.
pub fn has_record_lock(fd: RawFd) -> bool {
    std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).is_ok_and(|info| info.contains(" POSIX "))
}

/// Closes `descriptors`, and points the standard streams in `streams` at /dev/null.
pub fn close(descriptors: impl IntoIterator<Item = RawFd>, streams: &[RawFd]) {
    for fd in descriptors {
        let _ = nix::unistd::close(fd);
    }
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        streams.iter().for_each(|&stream| sys::replace_descriptor(stream, &null));
    }
}

/// Points standard error at /dev/null.
pub fn close_stderr() {
    close([], &[2]);
}
