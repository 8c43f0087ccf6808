//! Keeps the resident size near what is in use. Each inventory is built beside the last, and glibc
//! would keep that peak for ever, once for each of its arenas. musl needs no help.

#[cfg(target_env = "gnu")]
use nix::libc;

/// Call it before any thread starts.
pub fn prefer_small() {
    // SAFETY: these only set numbers in the allocator, which no other thread is using yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Setting it stops it from rising, so that large tables go back to the kernel when freed.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 * 1024);
    }
}

pub fn release_unused() {
    // SAFETY: it takes the allocator's locks, and touches only free memory.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
