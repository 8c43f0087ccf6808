//! Reads one process's files in /proc.
//!
//! The files are parsed by hand because they are read for every process, many of them each second.
//! `smaps`, `smaps_rollup` and `environ` are never read: the first two stall a large job for
//! seconds, and the third holds secrets.

mod fields;
#[cfg(test)]
mod fuzzed;
pub mod maps;
mod pagemap;
mod pid_list;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub use fields::{CgroupPaths, Limits, Stat, Status};
pub use pagemap::PageSample;
pub use pid_list::{PidList, is_process, latest_pid, pids};
use rustix::fs::{CWD, SeekFrom};
use rustix::path::DecInt;

use super::namespaces;
use super::sys::{self, FileStatus};
use crate::model::{Pid, ProcessId};

/// Enough for an interpreter's long path and the module that it runs.
const COMMAND_LINE_BYTES: usize = 1024;
/// After this many closed descriptors in a row, the rest are listed instead of tried by number.
const MAX_GAP: u32 = 4;

/// Visits every descriptor in a freshly opened `fd` folder, and a few closed numbers. `visit` returns
/// whether the descriptor was open.
pub fn each_descriptor(folder: impl AsFd, mut visit: impl FnMut(u32, &CStr) -> bool) -> io::Result<()> {
    // The kernel assigns the lowest free number, so counting up finds nearly all descriptors. That saves
    // the lookup that listing the folder does for each. Stop if over a 16th of the numbers are closed.
    let (mut number, mut misses, mut last_found) = (0, 0, 0);
    while misses <= number / 16 && number <= last_found + MAX_GAP {
        match visit(number, DecInt::new(number).as_c_str()) {
            true => last_found = number,
            false => misses += 1,
        }
        number += 1;
    }
    // A descriptor's offset in the folder is its number, after `.` and `..`.
    rustix::fs::seek(&folder, SeekFrom::Start(u64::from(number) + 2))?;
    sys::each_entry(folder, |name| _ = sys::leading_number(name.to_bytes()).map(|number| visit(number as u32, name)))
}

fn numbered_entries(folder: OwnedFd) -> io::Result<Vec<Pid>> {
    let mut numbers = Vec::new();
    sys::each_entry(folder, |name| numbers.extend(sys::leading_number(name.to_bytes()).map(|number| number as Pid)))?;
    Ok(numbers)
}

/// A process's folder, held open so that every read is of that process even if its pid is reused.
pub struct ProcessFolder {
    folder: OwnedFd,
    pub id: ProcessId,
    /// The thread that the folder belongs to: the main one, unless that has exited.
    pub thread: Pid,
    pub stat: Stat,
}

impl ProcessFolder {
    /// A zombie without a live thread is reported as gone.
    pub fn open(pid: Pid) -> io::Result<Self> {
        let (folder, stat) = open_thread(pid)?;
        let id = ProcessId { pid, start_ticks: stat.start_ticks };
        if !stat.is_dead() {
            return Ok(Self { folder, id, thread: pid, stat });
        }
        // An exited main thread shows no descriptors or mappings, though the other threads still hold them all.
        for thread in numbered_entries(sys::open_folder(&folder, c"task")?)? {
            match open_thread(thread) {
                Ok((folder, live)) if !live.is_dead() => {
                    return Ok(Self { folder, id, thread, stat: Stat { command: stat.command, ..live } });
                }
                Err(error) if !sys::is_gone(&error) => return Err(error),
                _ => {}
            }
        }
        Err(rustix::io::Errno::SRCH.into())
    }

    /// As [`open`](Self::open), but a newer process with the same pid counts as gone.
    pub fn open_exactly(id: ProcessId) -> io::Result<Self> {
        let process = Self::open(id.pid)?;
        if process.id == id { Ok(process) } else { Err(rustix::io::Errno::SRCH.into()) }
    }

    pub fn status(&self) -> io::Result<Status> {
        // Read the whole file: a long list of groups comes before `NStgid`.
        Status::parse(&sys::read_all(self, c"status")?).ok_or_else(|| malformed("status"))
    }

    pub fn anonymous_bytes(&self) -> Option<u64> {
        Some(sys::number_after(&sys::read_all(self, c"status").ok()?, "RssAnon:")? << 10)
    }

    /// What the process and the children that it has reaped wrote to pipes, sockets and memory, but not to a disk.
    pub fn bytes_written_to_memory(&self) -> Option<u64> {
        let counters = sys::read_all(self, c"io").ok()?;
        Some(sys::number_after(&counters, "wchar:")?.saturating_sub(sys::number_after(&counters, "write_bytes:")?))
    }

    pub fn limits(&self) -> io::Result<Limits> {
        Ok(Limits::parse(sys::read_once(self, c"limits", &mut [0; 2048])?))
    }

    pub fn cgroup(&self) -> io::Result<String> {
        Ok(self.cgroups()?.0.to_string())
    }

    pub fn cgroups(&self) -> io::Result<CgroupPaths> {
        Ok(fields::cgroups(sys::read_once(self, c"cgroup", &mut [0; 16 * 1024])?))
    }

    pub fn command_line(&self) -> io::Result<String> {
        let mut buffer = [0; COMMAND_LINE_BYTES];
        let arguments = sys::read_once(self, c"cmdline", &mut buffer)?;
        Ok(String::from_utf8_lossy(arguments).trim_end_matches('\0').replace('\0', " "))
    }

    /// The number of a namespace, given as `ns/pid` or the like.
    pub fn namespace(&self, link: &CStr) -> Option<u32> {
        namespaces::id(self, link)
    }

    /// Whether a thread has its own mount namespace. `unshare` moves only the thread that calls it.
    pub fn has_thread_with_other_mounts(&self) -> bool {
        let own = self.namespace(c"ns/mnt");
        let differs =
            |thread| namespaces::id(self, format!("task/{thread}/ns/mnt")).is_some_and(|other| Some(other) != own);
        sys::open_folder(self, c"task").and_then(numbered_entries).is_ok_and(|threads| threads.into_iter().any(differs))
    }

    pub fn open_fds(&self) -> io::Result<u64> {
        // From Linux 6.2 the folder's size is the count, at a hundredth of the cost of listing it.
        let mut count = FileStatus::of_entry(self, c"fd")?.facts().size_bytes;
        if count == 0 {
            sys::each_entry(sys::open_folder(self, c"fd")?, |_| count += 1)?;
        }
        Ok(count)
    }

    /// Visits each descriptor of a file in the process's /dev/shm, or of a tensor in a memfd, with the start of the path
    /// that /proc shows.
    pub fn each_shm_descriptor(&self, mut visit: impl FnMut(&[u8], &FileStatus)) -> io::Result<()> {
        let (folder, mut buffer) = (sys::open_folder(self, c"fd")?, [0; 64]);
        sys::each_entry(&folder, |fd| {
            let length = rustix::fs::readlinkat_raw(&folder, fd, &mut buffer[..]).unwrap_or(0);
            if (buffer[..length].starts_with(b"/dev/shm/") || buffer[..length].starts_with(b"/memfd:torch_"))
                && let Ok(status) = FileStatus::behind_link(&folder, fd)
            {
                visit(&buffer[..length], &status);
            }
        })
    }

    pub fn count_mappings(&self) -> io::Result<u64> {
        maps::read(self, |_| {})
    }
}

pub fn is_fd_open(pid: Pid, fd: u64) -> bool {
    FileStatus::of_entry(CWD, format!("/proc/{pid}/fd/{fd}")).is_ok()
}

impl AsFd for ProcessFolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

fn open_thread(thread: Pid) -> io::Result<(OwnedFd, Stat)> {
    let folder = sys::open_folder(CWD, format!("/proc/{thread}"))?;
    let stat = Stat::read(&folder, c"stat")?;
    Ok((folder, stat))
}

fn malformed(file: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the process's {file} file has an unexpected format"))
}
