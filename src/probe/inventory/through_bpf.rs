//! Reads which segments one process holds, through the BPF iterators.

use std::io;

use super::holdings::{DELETED, Holdings, HoldingsReader};
use crate::model::{Kind, Name, ProcessId, Segment, SegmentId};
use crate::probe::bpf::{DescribedSegment, Hold, Iterators};

impl HoldingsReader {
    /// `None` if BPF's result may be incomplete, as for a process whose main thread has exited.
    pub(super) fn read_through_bpf(&self, iterators: &Iterators, id: ProcessId) -> Option<Holdings> {
        let mut holdings = Holdings::default();
        let mut read = self.read_lockless(iterators, id, &mut holdings);
        if read.as_ref().is_ok_and(|&whole| !whole) {
            holdings = Holdings::default();
            read = self.read_with_iterators(iterators, id, &mut holdings);
        }
        // Only /proc distinguishes shared huge pages from private ones.
        let has_huge_pages = holdings.segments.iter().any(|id| self.internal.huge.contains(&id.device));
        if read.unwrap_or(false) && !has_huge_pages {
            return Some(holdings);
        }
        self.abandon(&holdings);
        None
    }

    /// Lists the process's segments without its mmap lock, and then reads the name and size of each unlinked one.
    /// Returns false, before that second step, if the walk did not see every mapping.
    fn read_lockless(&self, iterators: &Iterators, id: ProcessId, holdings: &mut Holdings) -> io::Result<bool> {
        let (mut libraries, mut unlinked_ids, mut open) = (0, Vec::new(), 0);
        // A segment can appear twice, as a descriptor and as a mapping, so allow twice the maximum.
        let held = |how, segment, unlinked| {
            if self.count_and_record(how, segment, holdings)
                && unlinked
                && unlinked_ids.len() < self.max_per_process.saturating_mul(2)
            {
                unlinked_ids.push(segment);
                open += usize::from(how == Hold::Descriptor);
            }
        };
        let mut also_open = 0;
        let mapped_again = |device, count| also_open += if self.is_watched(device) { count } else { 0 };
        let Some(mappings) =
            iterators.lockless_walk(id, held, mapped_again, |name| libraries |= self.libraries_in(name))?
        else {
            return Ok(false);
        };
        (holdings.mappings, holdings.libraries) = (mappings, libraries);
        holdings.shm_mappings += also_open;
        let mut undescribed = self.unclaimed(&unlinked_ids);
        // The walk reports descriptors before mappings, so the first `open` ids came from descriptors.
        let is_open = unlinked_ids[..open].iter().any(|segment| undescribed.contains(segment));
        // Try descriptors first: that is cheaper, and does not take the process's mmap lock.
        for how in is_open.then_some(Hold::Descriptor).into_iter().chain([Hold::Mapping]) {
            if !undescribed.is_empty() {
                let wanted = |found: DescribedSegment| {
                    if undescribed.remove(&found.id) {
                        self.describe_if_unlinked(&found, holdings);
                    }
                };
                iterators.describe(id.pid, how, wanted, |_| {})?;
            }
        }
        Ok(true)
    }

    /// Uses the kernel's `task_file` and `task_vma` iterators, of which the second takes the process's mmap lock.
    /// Returns false if the process exited or called `exec` meanwhile.
    fn read_with_iterators(&self, iterators: &Iterators, id: ProcessId, holdings: &mut Holdings) -> io::Result<bool> {
        let state = || Ok::<_, io::Error>(iterators.task(id.pid)?.filter(|task| task.id() == id && task.is_complete()));
        let Some(before) = state()? else { return Ok(false) };
        let mut libraries = 0;
        // Read descriptors first, so that a file that is mapped and then closed meanwhile is still found.
        for how in [Hold::Descriptor, Hold::Mapping] {
            let each = |found: DescribedSegment| {
                if self.count_and_record(how, found.id, holdings) {
                    self.describe_if_unlinked(&found, holdings);
                }
            };
            iterators.describe(id.pid, how, each, |name| libraries |= self.libraries_in(name))?;
        }
        // The iterators stop without an error if the main thread exits.
        let Some(after) = state()?.filter(|after| after.execs == before.execs) else { return Ok(false) };
        (holdings.mappings, holdings.libraries) = (after.mappings.into(), libraries);
        Ok(true)
    }

    /// Counts a descriptor or mapping. Returns whether the file is a segment and was recorded.
    fn count_and_record(&self, how: Hold, id: SegmentId, holdings: &mut Holdings) -> bool {
        if !self.is_watched(id.device) {
            return false;
        }
        match how {
            Hold::Descriptor => holdings.shm_fds += 1,
            Hold::Mapping => holdings.shm_mappings += 1,
        }
        self.hold(id, holdings)
    }

    fn describe_if_unlinked(&self, &DescribedSegment { id, facts, path }: &DescribedSegment, holdings: &mut Holdings) {
        if facts.links == 0 && self.claim(id, holdings) {
            holdings.described.push(if self.internal.contains(id.device) {
                self.describe(id, &[b"/", path, DELETED].concat(), Some(facts))
            } else {
                Segment { id, kind: Kind::Unlinked, name: Name::new(path), facts: Some(facts), ..Segment::default() }
            });
        }
    }
}
