//! Reads this user's quota on /dev/shm. tmpfs has quotas from Linux 6.6, and systemd 258 sets one at login.

use std::os::fd::AsRawFd;
use std::path::Path;

use nix::libc;
use rustix::fs::CWD;

use crate::model::Usage;
use crate::probe::{mount_table, sys};

/// The unit of a limit in `dqblk`.
const BLOCK_BYTES: u64 = 1024;
/// The same number on every architecture. Not every target of the libc crate has the constant.
const SYS_QUOTACTL_FD: libc::c_long = 443;

/// Exists only if /dev/shm is mounted with user quotas. A seccomp filter may kill a process for the system call, so it is
/// not tried otherwise.
pub struct ShmQuota(());

impl ShmQuota {
    pub fn find() -> Option<Self> {
        let mount = mount_table::read(None, &["tmpfs"])
            .into_iter()
            .rfind(|mount| mount.mount_point == Path::new("/dev/shm"))?;
        ["usrquota", "quota"].into_iter().any(|option| mount.super_options.contains_key(option)).then_some(Self(()))
    }

    /// `None` if the user has no limit, or may not read it.
    pub fn read(&self) -> Option<Usage> {
        let (folder, uid) = (sys::open_folder(CWD, c"/dev/shm").ok()?, rustix::process::geteuid().as_raw());
        let command = libc::QCMD(libc::Q_GETQUOTA, libc::USRQUOTA);
        // SAFETY: `dqblk` has only integers, and Q_GETQUOTA writes one `dqblk`.
        let (result, quota) = unsafe {
            let mut quota: libc::dqblk = std::mem::zeroed();
            (libc::syscall(SYS_QUOTACTL_FD, folder.as_raw_fd(), command, uid, &raw mut quota), quota)
        };
        let limit = quota.dqb_bhardlimit.saturating_mul(BLOCK_BYTES);
        (result == 0 && limit > 0).then_some(Usage { used: quota.dqb_curspace, limit })
    }
}
