//! Creates and lists files in the sandbox's /dev/shm.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::sandbox::scratch;

pub const PAGE: u64 = 4096;

pub fn path(name: impl AsRef<Path>) -> PathBuf {
    // Panics outside a sandbox.
    scratch("");
    Path::new("/dev/shm").join(name)
}

/// Content that shmwarden recognises as PyTorch's or NCCL's: a page that begins and ends with a reference count.
pub fn leftover_content() -> Vec<u8> {
    [&1u32.to_ne_bytes()[..], &[0; PAGE as usize - 12], &1u32.to_ne_bytes()].concat()
}

/// Creates a leftover: a file of one page that no process holds, with the mode and content that producers use.
pub fn leave(name: impl AsRef<Path>) {
    let mut file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(path(name)).unwrap();
    file.write_all(&leftover_content()).unwrap();
}

pub fn leave_as(uid: u32, name: &str) {
    leave(name);
    std::os::unix::fs::chown(path(name), Some(uid), Some(uid)).unwrap();
}

pub fn exists(name: &str) -> bool {
    path(name).symlink_metadata().is_ok()
}

/// The sorted names in /dev/shm that start with `prefix`.
pub fn names(prefix: &str) -> Vec<String> {
    let names = path("").read_dir().unwrap().map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned());
    let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).collect();
    names.sort();
    names
}

pub fn used_bytes() -> u64 {
    let totals = nix::sys::statvfs::statvfs(&path("")).unwrap();
    (totals.blocks() - totals.blocks_free()) * totals.fragment_size()
}
