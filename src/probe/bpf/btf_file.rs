//! Gives the bytes of `/sys/kernel/btf/vmlinux`.
//!
//! The kernel returns one page for each read, so reading 6 MB costs about 8 ms of CPU. From Linux 6.16 the file can be
//! mapped instead.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Deref;
use std::os::fd::AsRawFd;

use nix::libc;

pub struct BtfFile(Contents);

enum Contents {
    Mapped { start: *mut libc::c_void, length: usize },
    Copied(Vec<u8>),
}

impl BtfFile {
    pub fn open() -> io::Result<Self> {
        let mut file = File::open("/sys/kernel/btf/vmlinux")?;
        let length = file.metadata()?.len() as usize;
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
        };
        if start != libc::MAP_FAILED {
            return Ok(Self(Contents::Mapped { start, length }));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(Self(Contents::Copied(bytes)))
    }
}

impl Deref for BtfFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self.0 {
            // SAFETY: the mapping has this length and lasts as long as `self`, and the kernel's BTF never changes.
            Contents::Mapped { start, length } => unsafe { std::slice::from_raw_parts(start.cast(), length) },
            Contents::Copied(ref bytes) => bytes,
        }
    }
}

impl Drop for BtfFile {
    fn drop(&mut self) {
        if let Contents::Mapped { start, length } = self.0 {
            // SAFETY: `open` made this mapping, and no slice of it outlives `self`.
            unsafe { libc::munmap(start, length) };
        }
    }
}
