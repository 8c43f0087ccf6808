//! Puts the compiled `preload.c` in a memfd. The job loads it as `/proc/SERVER/fd/N`, so it needs no folder that is
//! writable and allows execution.

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::libc::{F_SETLEASE, F_UNLCK, F_WRLCK};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::resource::{Resource, getrlimit};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

const CODE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const NAME: &str = "shmwarden-rescue";
/// As in `preload.c`.
const SOCKET_PLACEHOLDER: &[u8] = b"@the path of the socket of the server@";

pub fn create_empty() -> io::Result<File> {
    // A write past this limit would raise SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < CODE.len() as u64 {
        return Err(io::Error::other("the limit on file size (ulimit -f) is too low"));
    }
    Ok(memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

pub fn write(mut memfd: File, socket_path: &str) -> io::Result<()> {
    let mut code = CODE.to_vec();
    let start = memchr::memmem::find(CODE, SOCKET_PLACEHOLDER).ok_or(io::ErrorKind::InvalidData)?;
    let mut field = &mut code[start..start + SOCKET_PLACEHOLDER.len()];
    field.fill(0);
    field.write_all(socket_path.as_bytes())?;
    memfd.write_all(&code)?;
    Ok(fcntl_add_seals(&memfd, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?)
}

/// Opens and maps the library as the dynamic linker will. A security module may refuse that.
pub fn check(path: &str) -> io::Result<()> {
    let (file, access) = (File::open(path)?, ProtFlags::PROT_READ | ProtFlags::PROT_EXEC);
    // SAFETY: the kernel chooses the address, and nothing refers to the mapping.
    unsafe { Ok(munmap(mmap(None, NonZeroUsize::MIN, access, MapFlags::MAP_PRIVATE, file, 0)?, 1)?) }
}

pub fn is_at(path: &str) -> bool {
    std::fs::read_link(path).is_ok_and(|target| target.as_os_str() == &*format!("/memfd:{NAME} (deleted)"))
}

/// Whether any process has the library loaded. The kernel grants a write lease only if no other process has the file
/// open or mapped. `None` where leases do not work.
pub fn is_loaded(library: impl AsFd) -> Option<bool> {
    let fd = std::os::fd::AsRawFd::as_raw_fd(&library.as_fd());
    // SAFETY: F_SETLEASE takes an integer, and the descriptor is open.
    let set_lease = |lease: i32| Errno::result(unsafe { nix::libc::fcntl(fd, F_SETLEASE, lease) });
    match set_lease(F_WRLCK).and_then(|_| set_lease(F_UNLCK)) {
        Ok(_) => Some(false),
        Err(Errno::EAGAIN) => Some(true),
        Err(_) => None,
    }
}
