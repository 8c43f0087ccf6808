//! Finds out which changes this process may make, without making one.

use rustix::io::Errno;
use rustix::mount::{FsPickFlags, fspick};
use rustix::thread::CapabilitySet;

use crate::model::Uid;
use crate::probe;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CannotResize {
    #[error("that needs root, or CAP_SYS_ADMIN")]
    NotPermitted,
    #[error("that needs fspick(2), which Linux has from 5.2, and which a system call filter may forbid")]
    NoSystemCall,
}

#[derive(Clone, Copy)]
pub struct Privileges {
    pub resize: Result<(), CannotResize>,
    has_sys_resource: bool,
    uid: Uid,
}

impl Privileges {
    /// The systemd drop-in that grants everything.
    pub const DROP_IN: &str = "relief.conf";

    pub fn own() -> Self {
        let has = |needed| rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed));
        // The kernel checks the permission before it finds that the path is empty.
        let resize = match fspick(rustix::fs::CWD, c"", FsPickFlags::FSPICK_CLOEXEC) {
            _ if !has(CapabilitySet::SYS_ADMIN) => Err(CannotResize::NotPermitted),
            Err(Errno::NOSYS) => Err(CannotResize::NoSystemCall),
            Err(Errno::PERM) => Err(CannotResize::NotPermitted),
            _ => Ok(()),
        };
        Self { resize, has_sys_resource: has(CapabilitySet::SYS_RESOURCE), uid: rustix::process::getuid().as_raw() }
    }

    /// If /proc is of another PID namespace, its pids mean other processes to `prlimit`.
    pub fn may_raise_fds_of(self, uid: Uid) -> bool {
        probe::proc_is_own() && (self.has_sys_resource || uid == self.uid)
    }

    /// What an agent that enforces cannot do, as a sentence.
    pub fn problem(self) -> Option<String> {
        let mounts = self.resize.err().map(|why| format!("enlarge a mount ({why})"));
        let fds = (!self.has_sys_resource)
            .then(|| "raise other users' limits on open files (that needs CAP_SYS_RESOURCE)".into());
        let missing = Vec::from_iter(mounts.into_iter().chain(fds)).join(" or ");
        (!missing.is_empty()).then(|| format!("relief.mode is \"enforce\", but the agent cannot {missing}"))
    }
}
