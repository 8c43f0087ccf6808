//! Reaches a mount through a process's root, as that process would.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::sys::{self, FileStatus};
use crate::model::{Device, Mount, Pid, Route, ShmMount, Usage, WallTime};

const MAX_LINKS: usize = 40;
/// A user chooses where their links lead, and forty can hold 80,000 steps.
const MAX_STEPS: usize = 128;

/// The root of a tmpfs. It pins all of that mount's memory, so it is never kept between scans.
pub struct OpenTmpfs {
    folder: OwnedFd,
    pub device: Device,
    pub behind_link: bool,
    pub born: Option<WallTime>,
    pub changed: WallTime,
    pub bytes: Option<Usage>,
    pub inodes: Option<Usage>,
}

impl OpenTmpfs {
    /// `None` when the route leads to nothing, or not to a tmpfs.
    pub fn open(route: &Route) -> io::Result<Option<Self>> {
        Self::open_in(open_root(CWD, root_path(route.through))?, &route.path)
    }

    /// The /dev/shm of the process whose folder this is.
    pub fn shm_of(process: impl AsFd) -> io::Result<ShmMount> {
        let tmpfs = Self::open_in(open_root(process, "root")?, Path::new("/dev/shm"))?;
        Ok(tmpfs.map_or(ShmMount::Absent, |tmpfs| ShmMount::On(tmpfs.device)))
    }

    fn open_in(root: OwnedFd, path: &Path) -> io::Result<Option<Self>> {
        let (folder, behind_link) = match resolve(root, path) {
            Ok(found) => found,
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let status = FileStatus::of_open(&folder)?;
        let totals = rustix::fs::fstatfs(&folder)?;
        if totals.f_type != nix::libc::TMPFS_MAGIC || status.file_type() != FileType::Directory {
            return Ok(None);
        }
        let usage = |total: u64, free: u64, unit: u64| {
            (total > 0).then(|| Usage {
                used: total.saturating_sub(free).saturating_mul(unit),
                limit: total.saturating_mul(unit),
            })
        };
        Ok(Some(Self {
            folder,
            device: status.device(),
            behind_link,
            born: status.birth(),
            changed: status.facts().touched,
            bytes: usage(totals.f_blocks, totals.f_bfree, totals.f_bsize as u64),
            inodes: usage(totals.f_files, totals.f_ffree, 1),
        }))
    }

    /// Opens a mount again. It counts as gone if its route now leads to another.
    pub fn reopen(mount: &Mount) -> io::Result<Self> {
        let same =
            |open: &Self| (open.device, open.born, open.behind_link) == (mount.device, mount.born, mount.behind_link);
        Self::open(&mount.route)?.filter(same).ok_or_else(|| Errno::NOENT.into())
    }

    /// A descriptor that can list the root.
    pub fn root(&self) -> io::Result<OwnedFd> {
        sys::open_folder(&self.folder, c".")
    }
}

/// Where a process's root is, or shmwarden's own.
pub fn root_path(process: Option<Pid>) -> String {
    process.map_or_else(|| "/".into(), |pid| format!("/proc/{pid}/root"))
}

/// A mere handle on what `path` is to a process with this root.
pub fn reach(root: &Path, path: &Path) -> io::Result<OwnedFd> {
    Ok(resolve(open_root(CWD, root)?, path)?.0)
}

fn open_root(at: impl AsFd, path: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(at, path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Walks `path` a step at a time, so that a link leads where it does for the root's own processes
/// and never out of that root. Also says whether a link was followed, which `openat2` could not.
fn resolve(root: OwnedFd, path: &Path) -> Result<(OwnedFd, bool), Errno> {
    let steps_of = |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
    let mut steps = steps_of(path.as_os_str().as_bytes());
    let (mut walked, mut links) = (Vec::new(), 0);
    for _ in 0..MAX_STEPS {
        let Some(step) = steps.pop() else { return Ok((walked.pop().unwrap_or(root), links > 0)) };
        match &step[..] {
            b"" | b"." => {}
            b".." => drop(walked.pop()),
            name => {
                let here = walked.last().unwrap_or(&root);
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                match rustix::fs::openat(here, name, flags | OFlags::DIRECTORY, Mode::empty()) {
                    Ok(folder) => walked.push(folder),
                    Err(Errno::NOTDIR) if links < MAX_LINKS => match rustix::fs::readlinkat(here, name, Vec::new()) {
                        Ok(target) => {
                            if target.as_bytes().starts_with(b"/") {
                                walked.clear();
                            }
                            steps.extend(steps_of(target.as_bytes()));
                            links += 1;
                        }
                        Err(_) if steps.is_empty() => {
                            walked.push(rustix::fs::openat(here, name, flags, Mode::empty())?)
                        }
                        Err(_) => return Err(Errno::NOTDIR),
                    },
                    Err(error) => return Err(error),
                }
            }
        }
    }
    Err(Errno::NAMETOOLONG)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_never_lead_out_of_the_root() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("run/shm")).unwrap();
        for (link, target) in
            [("absolute", "/run/shm"), ("climbing", "../../../run/shm"), ("outside", "/proc"), ("loop", "loop")]
        {
            symlink(target, root.path().join(link)).unwrap();
        }
        let reach = |path| {
            let (folder, behind_link) = resolve(open_root(CWD, root.path()).unwrap(), Path::new(path))?;
            Ok((FileStatus::of_open(folder).unwrap().id(), behind_link))
        };
        let shm = FileStatus::of_entry(CWD, root.path().join("run/shm")).unwrap().id();
        assert_eq!(reach("/run/shm"), Ok((shm, false)));
        assert_eq!(reach("/absolute"), Ok((shm, true)));
        assert_eq!(reach("/climbing"), Ok((shm, true)));
        assert_eq!(reach("/outside"), Err(Errno::NOENT));
        assert_eq!(reach("/loop"), Err(Errno::NOTDIR));
        symlink("run/../".repeat(100) + "run/shm", root.path().join("winding")).unwrap();
        assert_eq!(reach("/winding"), Err(Errno::NAMETOOLONG));
    }
}
