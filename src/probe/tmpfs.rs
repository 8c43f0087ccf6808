//! Opens a tmpfs through a process's root, resolving the path as that process would.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, StatFs};
use rustix::io::Errno;

use super::sys::{self, FileStatus};
use crate::model::{Device, Mount, MountPath, Pid, Resource, ShmMount, Usage, WallTime};

/// The kernel's own limit on symbolic links in one path.
const MAX_LINKS: usize = 40;
/// Bounds the time to resolve one path. Without it, a user's 40 links could expand to 80,000 path components.
const MAX_COMPONENTS: usize = 128;

/// The open root of a tmpfs. It pins all of that mount's memory, so it is never kept between scans.
pub struct OpenTmpfs {
    folder: OwnedFd,
    pub device: Device,
    /// The path to the mount follows a symbolic link.
    pub behind_link: bool,
    pub born: Option<WallTime>,
    pub changed: WallTime,
    pub bytes: Option<Usage>,
    pub inodes: Option<Usage>,
}

impl OpenTmpfs {
    /// `None` if the path does not exist or is not on a tmpfs.
    pub fn open(location: &MountPath) -> io::Result<Option<Self>> {
        Self::open_in(open_root(CWD, root_path(location.pid))?, &location.path)
    }

    /// The /dev/shm of a process, given its folder in /proc.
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
        Ok(Some(Self {
            folder,
            device: status.device(),
            behind_link,
            born: status.birth(),
            changed: status.facts().touched,
            bytes: usage_in(&totals, Resource::ShmBytes),
            inodes: usage_in(&totals, Resource::ShmInodes),
        }))
    }

    /// Opens a mount again. The mount counts as gone if its location now has another mount.
    pub fn reopen(mount: &Mount) -> io::Result<Self> {
        let same =
            |open: &Self| (open.device, open.born, open.behind_link) == (mount.device, mount.born, mount.behind_link);
        Self::open(&mount.location)?.filter(same).ok_or_else(|| Errno::NOENT.into())
    }

    /// The bytes or the inodes as they are now. `None` without a limit.
    pub fn read_usage(&self, resource: Resource) -> io::Result<Option<Usage>> {
        Ok(usage_in(&rustix::fs::fstatfs(&self.folder)?, resource))
    }

    /// A descriptor that can list the root.
    pub fn root(&self) -> io::Result<OwnedFd> {
        sys::open_folder(&self.folder, c".")
    }
}

impl AsFd for OpenTmpfs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

fn usage_in(totals: &StatFs, resource: Resource) -> Option<Usage> {
    let (total, free, unit) = match resource {
        Resource::ShmInodes => (totals.f_files, totals.f_ffree, 1),
        _ => (totals.f_blocks, totals.f_bfree, totals.f_bsize as u64),
    };
    let used = total.saturating_sub(free);
    (total > 0).then(|| Usage { used: used.saturating_mul(unit), limit: total.saturating_mul(unit) })
}

/// The path of a process's root. `None` is shmwarden's own root.
pub fn root_path(process: Option<Pid>) -> String {
    process.map_or_else(|| "/".into(), |pid| format!("/proc/{pid}/root"))
}

/// An `O_PATH` descriptor of `path`, resolved inside `root`.
pub fn open_in_root(root: &Path, path: &Path) -> io::Result<OwnedFd> {
    Ok(resolve(open_root(CWD, root)?, path)?.0)
}

fn open_root(at: impl AsFd, path: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(at, path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Resolves `path` one component at a time, so that no link leads out of `root`. Also returns whether a
/// link was followed, which `openat2` cannot report.
fn resolve(root: OwnedFd, path: &Path) -> Result<(OwnedFd, bool), Errno> {
    let components_of = |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
    let mut components = components_of(path.as_os_str().as_bytes());
    let (mut walked, mut links) = (Vec::new(), 0);
    for _ in 0..MAX_COMPONENTS {
        let Some(component) = components.pop() else { return Ok((walked.pop().unwrap_or(root), links > 0)) };
        match &component[..] {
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
                            components.extend(components_of(target.as_bytes()));
                            links += 1;
                        }
                        // Not a link and not a folder, which only the last component may be.
                        Err(_) if components.is_empty() => {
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
        let open_in_root = |path| {
            let (folder, behind_link) = resolve(open_root(CWD, root.path()).unwrap(), Path::new(path))?;
            Ok((FileStatus::of_open(folder).unwrap().id(), behind_link))
        };
        let shm = FileStatus::of_entry(CWD, root.path().join("run/shm")).unwrap().id();
        assert_eq!(open_in_root("/run/shm"), Ok((shm, false)));
        assert_eq!(open_in_root("/absolute"), Ok((shm, true)));
        assert_eq!(open_in_root("/climbing"), Ok((shm, true)));
        assert_eq!(open_in_root("/outside"), Err(Errno::NOENT));
        assert_eq!(open_in_root("/loop"), Err(Errno::NOTDIR));
        symlink("run/../".repeat(100) + "run/shm", root.path().join("winding")).unwrap();
        assert_eq!(open_in_root("/winding"), Err(Errno::NAMETOOLONG));
    }
}
