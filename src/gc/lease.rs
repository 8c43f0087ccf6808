//! Write leases. The kernel grants a write lease only while no other open file description exists. That covers
//! mappings, descriptors in flight on a socket, and processes that /proc does not show.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::libc;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Missing from the libc crate for glibc.
const F_SETSIG: libc::c_int = 10;

static ANY_LEASE_GRANTED: AtomicBool = AtomicBool::new(false);

/// A process that opens the file blocks until this is dropped, so hold it only for microseconds.
pub struct Lease(OwnedFd);

impl Lease {
    /// Fails with `AGAIN` if the file is open elsewhere.
    pub fn take(file: OwnedFd) -> Result<Self, Errno> {
        // The kernel signals the lease's holder when a process opens the file. The default, SIGIO, would kill
        // shmwarden. SIGURG is ignored by default.
        fcntl(&file, F_SETSIG, libc::SIGURG)?;
        fcntl(&file, libc::F_SETLEASE, libc::F_WRLCK)?;
        ANY_LEASE_GRANTED.store(true, Ordering::Relaxed);
        Ok(Self(file))
    }

    /// Whether no process has tried to open the file since the lease was taken.
    pub fn is_unbroken(&self) -> bool {
        fcntl(&self.0, libc::F_GETLEASE, 0) == Ok(libc::F_WRLCK)
    }
}

impl AsFd for Lease {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether a refused lease shows that the file is open. Before Linux 5.3, tmpfs refuses every write lease. Testing that
/// would mean creating a file in a job's mount, so the kernel version decides. A lease that was granted on an older
/// kernel shows that the fix was backported.
pub fn refusal_means_held() -> bool {
    let is_recent =
        || procfs::KernelVersion::current().is_ok_and(|version| version >= procfs::KernelVersion::new(5, 3, 0));
    ANY_LEASE_GRANTED.load(Ordering::Relaxed) || is_recent()
}

/// Raises the descriptor limit. All files of a folder are leased at once, and each lease needs a descriptor.
pub fn allow_many_leases() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn fcntl(file: &OwnedFd, command: libc::c_int, argument: libc::c_int) -> Result<libc::c_int, Errno> {
    // SAFETY: the descriptor is open, and each command used here takes an integer, not a pointer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw())),
        result => Ok(result),
    }
}
