//! Wrappers for clocks, `open`, `statx` and folders, and parsers for the text of kernel files.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, Statx, StatxFlags, StatxTimestamp};
use rustix::path::Arg;

use crate::model::{Device, FileFacts, Moment, Pid, SegmentId, WallTime};

pub fn now() -> Moment {
    let wall = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
    Moment {
        wall: WallTime::new(wall.tv_sec, wall.tv_nsec as u32),
        uptime: clock(ClockId::CLOCK_BOOTTIME).unwrap_or_default(),
    }
}

/// The CPU time of another process. While this value stays the same, the process has changed nothing.
pub fn process_cpu(pid: Pid) -> Option<Duration> {
    // The kernel's encoding of a CPU clock. clock_getcpuclockid would cost a second system call.
    clock(ClockId::from_raw(!(pid as i32) << 3 | 2))
}

/// The CPU time of a thread of this process.
pub fn cpu_of_thread(thread: Pid) -> Option<Duration> {
    clock(ClockId::from_raw(!(thread as i32) << 3 | 6))
}

pub fn thread_cpu() -> Duration {
    clock(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap_or_default()
}

fn clock(id: ClockId) -> Option<Duration> {
    clock_gettime(id).ok().map(Duration::from)
}

/// Whether `descriptor` refers to the same open file in both threads. False if `kcmp` fails.
pub fn is_same_open_file(threads: [Pid; 2], descriptor: u32) -> bool {
    const KCMP_FILE: nix::libc::c_long = 0;
    let [first, second, descriptor] = [threads[0], threads[1], descriptor].map(|number| number as nix::libc::c_long);
    // SAFETY: `kcmp` has only integer arguments, and changes nothing.
    unsafe { nix::libc::syscall(nix::libc::SYS_kcmp, first, second, KCMP_FILE, descriptor, descriptor) == 0 }
}

pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(nix::libc::ENOENT | nix::libc::ESRCH))
}

pub fn open_folder(at: impl AsFd, path: impl Arg) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(at, path, flags, Mode::empty())?)
}

pub fn open_file(at: impl AsFd, path: impl Arg) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(at, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Reads a kernel file with a single `read`, which is enough for a file that is generated in one piece.
pub fn read_once(at: impl AsFd, path: impl Arg, buffer: &mut [u8]) -> io::Result<&[u8]> {
    let length = rustix::io::read(open_file(at, path)?, &mut *buffer)?;
    Ok(&buffer[..length])
}

pub fn read_all(at: impl AsFd, path: impl Arg) -> io::Result<Vec<u8>> {
    let mut text = Vec::with_capacity(4096);
    io::Read::read_to_end(&mut std::fs::File::from(open_file(at, path)?), &mut text)?;
    Ok(text)
}

/// Calls `visit` with each entry of a freshly opened folder, allocating nothing.
pub fn each_entry(folder: impl AsFd, mut visit: impl FnMut(&CStr)) -> io::Result<()> {
    let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        if entry.file_name() != c"." && entry.file_name() != c".." {
            visit(entry.file_name());
        }
    }
    Ok(())
}

/// The number at the start of `text`, after any blanks.
pub fn leading_number(text: &[u8]) -> Option<u64> {
    let text = text.trim_ascii_start();
    let digits = &text[..text.iter().take_while(|byte| byte.is_ascii_digit()).count()];
    digits.first()?;
    digits.iter().try_fold(0u64, |number, digit| number.checked_mul(10)?.checked_add((digit - b'0').into()))
}

/// The rest of the first line that starts with `key`.
pub fn line_after<'a>(text: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let start = memchr::memmem::find_iter(text, key).find(|&at| at == 0 || text[at - 1] == b'\n')? + key.len();
    let rest = &text[start..];
    Some(&rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())])
}

pub fn number_after(text: &[u8], key: &str) -> Option<u64> {
    leading_number(line_after(text, key)?)
}

pub fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The result of `statx`.
pub struct FileStatus(Statx);

impl FileStatus {
    /// The status of a folder's entry. A symbolic link is not followed.
    pub fn of_entry(folder: impl AsFd, name: impl Arg) -> io::Result<Self> {
        Self::read(folder, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS)
    }

    pub fn of_open(file: impl AsFd) -> io::Result<Self> {
        Self::read(file, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
    }

    /// The status of the target of a link in /proc, which may be on any file system. The request is for the
    /// type only, so a network file system does not call its server. tmpfs returns all fields anyway.
    pub fn behind_link(folder: impl AsFd, name: impl Arg) -> io::Result<Self> {
        Self::read(folder, name, AtFlags::empty(), StatxFlags::TYPE)
    }

    fn read(at: impl AsFd, path: impl Arg, flags: AtFlags, mask: StatxFlags) -> io::Result<Self> {
        let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
        Ok(Self(rustix::fs::statx(at, path, flags, mask | StatxFlags::BTIME)?))
    }

    pub fn device(&self) -> Device {
        Device::new(self.0.stx_dev_major, self.0.stx_dev_minor)
    }

    pub fn id(&self) -> SegmentId {
        SegmentId::file(self.device(), self.0.stx_ino)
    }

    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.0.stx_mode.into())
    }

    /// Whether something is mounted here. Always false before Linux 5.8.
    pub fn is_mount_point(&self) -> bool {
        self.0.stx_attributes.contains(rustix::fs::StatxAttributes::MOUNT_ROOT)
    }

    pub fn birth(&self) -> Option<WallTime> {
        (self.0.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| wall_time(self.0.stx_btime))
    }

    pub fn facts(&self) -> FileFacts {
        let changed = wall_time(self.0.stx_ctime);
        let born = self.birth().unwrap_or(changed);
        let written = born.max(changed).max(wall_time(self.0.stx_mtime));
        // Ignore a folder's access time, which shmwarden's own listing updates.
        let is_folder = self.file_type() == FileType::Directory;
        FileFacts {
            size_bytes: self.0.stx_size,
            allocated_bytes: self.0.stx_blocks * 512,
            uid: self.0.stx_uid,
            mode: self.0.stx_mode & 0o7777,
            links: self.0.stx_nlink.try_into().unwrap_or(u16::MAX),
            born,
            touched: if is_folder { written } else { written.max(wall_time(self.0.stx_atime)) },
        }
    }
}

fn wall_time(time: StatxTimestamp) -> WallTime {
    WallTime::new(time.tv_sec, time.tv_nsec)
}

/// A path that opens the same file as `handle`, even after a rename or an unlink.
pub fn path_of(handle: impl AsFd) -> String {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd())
}
