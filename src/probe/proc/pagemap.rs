//! Estimates how much anonymous memory a process still shares with its parent.
//!
//! `smaps` has that figure, but holds the process's mmap lock while it walks every page. This reads a sample of
//! `pagemap`, and each read holds the lock for a few microseconds.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{ProcessFolder, maps};
use crate::probe::sys;

const BLOCK_PAGES: u64 = 64;
/// With this many blocks, one block stands for under 1% of the memory.
const BLOCKS: u64 = 256;
/// Bounds the cost if the process has grown since the stride was chosen.
const MAX_BLOCKS: usize = 4 * BLOCKS as usize;
const PRESENT: u64 = 1 << 63;
const EXCLUSIVE: u64 = 1 << 56;

/// Reads the same addresses each time, so that two estimates differ only where the pages did.
#[derive(Default)]
pub struct PageSample {
    stride_pages: Option<u64>,
}

impl PageSample {
    pub fn shared_anonymous_bytes(&mut self, process: &ProcessFolder) -> io::Result<u64> {
        let page_bytes = rustix::param::page_size() as u64;
        let ranges = maps::writable_anonymous_ranges(process)?;
        let pages = ranges.iter().map(|range| (range.end - range.start) / page_bytes).sum::<u64>();
        let stride = *self.stride_pages.get_or_insert((pages / BLOCKS).max(BLOCK_PAGES));
        let blocks = ranges.iter().flat_map(|range| {
            let (first, end) = ((range.start / page_bytes).next_multiple_of(stride), range.end / page_bytes);
            (first..end).step_by(stride as usize).map(move |page| (page, BLOCK_PAGES.min(end - page)))
        });
        let (pagemap, mut buffer) = (File::from(sys::open_file(process, c"pagemap")?), [0; 8 * BLOCK_PAGES as usize]);
        let mut shared = 0;
        for (page, count) in blocks.take(MAX_BLOCKS) {
            let entries = &mut buffer[..8 * count as usize];
            pagemap.read_exact_at(entries, 8 * page)?;
            let flags = entries.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry));
            shared += flags.filter(|flags| flags & (PRESENT | EXCLUSIVE) == PRESENT).count() as u64;
        }
        Ok(shared * stride / BLOCK_PAGES * page_bytes)
    }
}
