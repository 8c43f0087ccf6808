//! Returns freed memory to the kernel. Each inventory is built while the previous one still exists, and glibc would
//! keep that peak in each of its arenas. musl does not need this.

#[cfg(target_env = "gnu")]
use nix::libc;

/// Must be called before any thread starts.
pub fn configure_allocator() {
    // SAFETY: `mallopt` only sets allocator parameters, and no other thread exists yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Setting the threshold stops glibc from raising it, so freed large tables go back to the kernel.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 * 1024);
    }
}

pub fn release_unused() {
    // SAFETY: `malloc_trim` takes the allocator's locks, and touches only free memory.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
